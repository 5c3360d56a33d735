import numpy as np
import onnx_ir as ir
import pytest

from halfcheck.service.audit import AuditOptions, audit


@pytest.fixture
def run_audit(tmp_path):
    """Audits a model on the given samples, with no GPU. The fixed model goes to `tmp_path / "fixed.onnx"`."""

    def run(model, *samples, **options):
        ir.save(model, tmp_path / "model.onnx")
        inputs = [tmp_path / f"sample{i}.npz" for i in range(len(samples))]
        for path, feeds in zip(inputs, samples, strict=True):
            np.savez(path, **feeds)
        options = {"devices": ["none"], "fixed": tmp_path / "fixed.onnx"} | options
        return audit(tmp_path / "model.onnx", AuditOptions(inputs=inputs, **options))

    return run
