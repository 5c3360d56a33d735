import numpy as np
import onnx_ir as ir
import pytest

from halfcheck.service.audit import AuditOptions, audit
from halfcheck.service.example import write_example


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """The paths of a model that overflows, and of its inputs."""
    return write_example(tmp_path_factory.mktemp("example"))


@pytest.fixture
def run_audit(tmp_path):
    """Audits a model on the given samples, by default with no GPU. It writes `tmp_path / "fixed.onnx"`."""

    def run(model, *samples, **options):
        ir.save(model, tmp_path / "model.onnx")
        inputs = [tmp_path / f"sample{i}.npz" for i in range(len(samples))]
        for path, feeds in zip(inputs, samples, strict=True):
            np.savez(path, **feeds)
        options = {"devices": ["none"], "fixed": tmp_path / "fixed.onnx"} | options
        return audit(tmp_path / "model.onnx", AuditOptions(inputs=inputs, **options))

    return run
