"""The arithmetic of each provider that can be predicted."""

import onnx_ir as ir

from halfcheck.gpu.simulation import fusions, webgpu
from halfcheck.gpu.simulation.arithmetic import Arithmetic, Departures


def _cuda(model: ir.Model) -> Departures:
    return Departures(fused=fusions.inner_nodes(fusions.layer_norms(model) + fusions.rms_norms(model)))


ARITHMETICS = {
    each.name: each for each in (Arithmetic("cuda", _cuda), Arithmetic("webgpu", webgpu.departures))
}


def cause_of_departure(device: str, op_type: str) -> str | None:
    """Why the device's kernel for this op is known to differ from the ideal one."""
    return webgpu.cause_of_departure(op_type) if device == "webgpu" else None
