"""What the simulator does differently to stand for one provider."""

import onnx_ir as ir

from halfcheck.gpu.simulation import fusions, webgpu
from halfcheck.gpu.simulation.program import Profile


def device_profile(device: str, model: ir.Model) -> Profile:
    """`device` is `webgpu` or `cuda`."""
    if device == "webgpu":
        return webgpu.profile(model)
    # CUDA's kernels accumulate in fp32, as the plain simulation does.
    norms = fusions.layer_norms(model) + fusions.rms_norms(model)
    inner = fusions.inner_nodes(norms)
    return Profile(device, fused_nodes=lambda _: inner)


def cause_of_departure(device: str, op_type: str) -> str | None:
    """Why the device's kernel for this op is known to differ from the plain simulation."""
    return webgpu.cause_of_departure(op_type) if device == "webgpu" else None
