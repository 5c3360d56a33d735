from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest

from halfcheck.gpu.providers import PROVIDERS
from halfcheck.gpu.providers.base import DeviceError
from halfcheck.service.audit import AuditOptions, audit
from halfcheck.service.audit.devices.target import MeasuredTarget
from tests.support import require


@pytest.fixture(scope="package")
def webgpu():
    """The real provider, in one child process that the tests share."""
    try:
        target = MeasuredTarget(PROVIDERS["webgpu"], seed=0)
    except DeviceError as error:
        require(False, f"WebGPU ({error})")
    with closing(target):
        yield target


@pytest.fixture
def run_audit(tmp_path):
    def run(model, feeds, **options):
        ir.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "inputs.npz", **feeds)
        return audit(tmp_path / "model.onnx", AuditOptions(inputs=[tmp_path / "inputs.npz"], **options))

    return run
