"""Models that arrive in half precision, broken or invalid."""

import numpy as np
import onnx
import pytest

from halfcheck.gpu.runtime import cpu_session
from tests.faults import LAST, changed, normal
from tests.support import parse

ZERO, MINUS_INFINITY = np.float16(0), np.float16(-np.inf)


def errors(report):
    return {(f.kind, f.node) for f in report.findings if f.severity == "error"}


def run_fixed(tmp_path, feeds):
    return cpu_session(tmp_path / "fixed.onnx", optimize=True).run(None, feeds)[0]


@pytest.mark.parametrize(
    "tail",
    [
        "[guard] g = Add(s, lost) r = Sqrt(g) y = Div(x, r)",
        "r = Sqrt(s) [guard] g = Clip(r, lost) i = Reciprocal(g) y = Mul(x, i)",
        "[guard] g = Max(s, lost) l = Log(g) y = Add(x, l)",
    ],
)
def test_a_guard_stored_as_zero_is_named_and_restored(run_audit, tmp_path, tail):
    graph = f"g (float16[3, 8] x) => (float16[3, 8] y) {{ s = ReduceSumSquare(x, last) {tail} }}"
    feeds = {"x": np.float16(changed(normal(3, 8), 1, 0))}
    report = run_audit(parse(graph, last=LAST, lost=ZERO), feeds)
    assert (report.verdict, report.findings[0].kind, report.findings[0].node) == (
        "repaired",
        "constant_underflow",
        "guard",
    )
    assert "stored as 0" in report.findings[0].message
    assert report.self_compared and "only with itself" in report.basis
    assert np.isfinite(run_fixed(tmp_path, feeds)).all()


def test_a_mask_stored_as_infinity_is_named_and_restored(run_audit, tmp_path):
    graph = """g (float16[2, 8] s, float16[2, 8] drop) => (float16[2, 8] y) {
        [bias] b = Mul(drop, lost) m = Add(s, b) y = Softmax(m) }"""
    feeds = {"s": np.float16(normal(2, 8)), "drop": changed(np.zeros((2, 8), np.float16), (1, 7), 1)}
    report = run_audit(parse(graph, lost=MINUS_INFINITY), feeds)
    assert (report.verdict, errors(report)) == ("repaired", {("constant_overflow", "bias")})
    result = run_fixed(tmp_path, feeds)
    assert result[1, 7] == 0 and np.allclose(result.sum(axis=1), 1, atol=1e-2)


@pytest.mark.parametrize("node", ["Div(x, lost)", "Mul(x, lost)"])
def test_a_value_that_is_lost_asks_for_the_source_and_gets_no_file(run_audit, node):
    graph = f"g (float16[4, 3] x) => (float16[4, 3] y) {{ [scale] y = {node} }}"
    size = 2e4 if "Div" in node else 1e-2
    report = run_audit(
        parse(graph, lost=np.float16([1e4, np.inf, 2e4])), {"x": np.float16(normal(4, 3, scale=size))}
    )
    assert (report.verdict, errors(report), report.fixed.written) == (
        "unsafe",
        {("lost_constant", "scale")},
        False,
    )
    assert "fp32 file" in report.findings[0].remedy


def test_an_infinite_limit_is_no_fault(run_audit):
    graph = "g (float16[8] x) => (float16[8] y) { y = Clip(x, low, high) }"
    report = run_audit(parse(graph, low=ZERO, high=np.float16(np.inf)), {"x": np.float16(normal(8))})
    assert (report.verdict, report.findings) == ("safe", [])


def test_a_nan_with_no_ruined_constant_is_traced_to_where_it_begins(run_audit):
    graph = "g (float16[9] x) => (float16[9] y) { n = Neg(x) [root] r = Sqrt(n) y = Add(r, x) }"
    report = run_audit(parse(graph), {"x": np.float16([-1, -2, -3, -4, -5, -6, 1, 2, 3])})
    assert (report.verdict, errors(report)) == ("unsafe", {("non_finite", "root")})


def test_a_file_that_the_runtime_refuses_is_named_and_mended(run_audit, tmp_path):
    graph = """g (float16[4] x, int32[4] n) => (float16[4] y) {
        [widen] f = Cast<to = 1>(n) [add] y = Add(x, f) }"""
    feeds = {"x": np.float16(normal(4)), "n": np.int32([1, 2, 3, 4])}
    report = run_audit(parse(graph), feeds)
    assert report.verdict == "repaired"
    assert errors(report) <= {("type_mismatch", "widen"), ("type_mismatch", "add")} and errors(report)
    onnx.checker.check_model(tmp_path / "fixed.onnx", full_check=True)
    np.testing.assert_allclose(run_fixed(tmp_path, feeds), feeds["x"] + feeds["n"], rtol=2e-3)


def test_one_weight_in_fp16_does_not_spare_a_model_its_conversion(run_audit):
    graph = """g (float[8] x) => (float[8] y) {
        f = Cast<to = 1>(w) [sq] p = Mul(x, x) r = Sqrt(p) y = Mul(r, f) }"""
    report = run_audit(parse(graph, w=np.float16(normal(8))), {"x": normal(8, mean=500)})
    assert (report.verdict, errors(report)) == ("repaired", {("activation_overflow", "sq")})
    assert not report.self_compared


def test_a_mean_variance_normalization_in_fp16_gets_a_fixed_model(run_audit):
    graph = "g (float16[2, 3, 4, 4] x) => (float16[2, 3, 4, 4] y) { y = MeanVarianceNormalization(x) }"
    report = run_audit(parse(graph), {"x": np.float16(normal(2, 3, 4, 4))})
    assert report.fixed.verified and report.fixed.written
