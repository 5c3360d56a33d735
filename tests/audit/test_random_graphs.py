"""Seeded properties of whole audits, on random graphs that mix every kind of fault."""

import numpy as np
import onnx
import pytest

from halfcheck.gpu.simulation.program import run_reference, simulate
from halfcheck.service.audit.models.load import load_model
from tests.faults import LAST
from tests.support import parse

# Each keeps the shape [8, 8] and is finite for finite inputs: {x} and {z} are earlier values, {y} the result.
STEPS = [
    "{y} = MatMul({x}, {w})",
    "{y} = Gemm({x}, {w}, {z})",
    "{y} = Add({x}, {z})",
    "{y} = Sub({x}, {z})",
    "{y} = Mul({x}, {c})",
    "{y} = Add({x}, {c})",
    "{y} = Relu({x})",
    "{y} = Tanh({x})",
    "{y} = Transpose({x})",
    "{y} = Softmax({x})",
    "{y}a = Mul({x}, {x}) {y}b = Add({y}a, {c}) {y} = Sqrt({y}b)",
    "{y}a = Abs({x}) {y}b = Add({y}a, {c}) {y} = Log({y}b)",
    "{y}a = Tanh({x}) {y}b = Mul({y}a, twenty) {y}c = Exp({y}b) {y}d = Add({y}c, one) {y} = Log({y}d)",
    "{y}a = Pow({x}, two) {y}b = ReduceMean({y}a, last) {y}c = Add({y}b, {c}) {y}d = Sqrt({y}c) "
    "{y} = Div({x}, {y}d)",
]


def random_model(seed):
    generator = np.random.default_rng(seed)
    lines, constants = [], {"one": 1.0, "two": 2.0, "twenty": 20.0, "last": LAST}
    for i in range(1, 7):
        constants[f"w{i}"] = (generator.normal(size=(8, 8)) * 10 ** generator.uniform(-2, 2)).astype(
            np.float32
        )
        constants[f"c{i}"] = float(10 ** generator.uniform(-8, 3))
        names = {"x": f"v{i - 1}", "z": f"v{generator.integers(i)}", "y": f"v{i}", "w": f"w{i}", "c": f"c{i}"}
        lines.append(str(generator.choice(STEPS)).format(**names))
    values = (generator.normal(size=(8, 8)) * 10 ** generator.uniform(-4, 4)).astype(np.float32)
    return parse(f"g (float[8, 8] v0) => (float[8, 8] v6) {{ {' '.join(lines)} }}", **constants), {
        "v0": values
    }


@pytest.mark.parametrize("seed", range(40))
def test_verdict_findings_and_file_agree(run_audit, tmp_path, seed):
    model, feeds = random_model(seed)
    report = run_audit(model, feeds)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert bool(errors) == (report.verdict != "safe")
    assert {finding.node for finding in report.findings} <= {entry.node for entry in report.runs[0].placement}
    assert report.fixed.written == (report.verdict != "unsafe")
    if report.fixed.written:
        onnx.checker.check_model(tmp_path / "fixed.onnx", full_check=True)
        expected = run_reference(load_model(tmp_path / "model.onnx").model, feeds)["v6"].astype(np.float64)
        result = simulate(load_model(tmp_path / "fixed.onnx").model, feeds)["v6"]
        assert np.linalg.norm(result - expected) <= 1e-2 * np.linalg.norm(expected)
