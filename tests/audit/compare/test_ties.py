import numpy as np
import pytest

from tests.faults import normal
from tests.support import parse

PICK = """g (float[2, 400] x, float[2, 400, 6] rows) => (float[2, 50, 6] y, int64[2, 50] at) {
    [score] s = %s
    [top] best, at = TopK(s, k)
    [lift] index = Unsqueeze(at, two)
    [widen] indices = Expand(index, shape)
    [pick] y = GatherElements<axis = 1>(rows, indices)
}"""


def audit(run_audit, score, x, **options):
    constants = {"k": np.array([50]), "two": np.array([2]), "shape": np.array([2, 50, 6])}
    return run_audit(parse(PICK % score, **constants), {"x": x, "rows": normal(2, 400, 6)}, **options)


@pytest.mark.parametrize("seed", range(3))
def test_near_equal_scores_that_swap_are_a_warning(run_audit, seed):
    report = audit(run_audit, "Abs(x)", normal(2, 400, mean=10, seed=seed))
    assert (report.verdict, report.fixed.verified) == ("safe", True)
    assert {(f.kind, f.node) for f in report.findings if f.kind == "near_tie"} == {("near_tie", "top")}


def test_scores_that_are_ruined_still_fail(run_audit):
    report = audit(run_audit, "Mul(x, x)", normal(2, 400, scale=400), rewrites="none")
    assert report.verdict == "unsafe"
    assert "score" in {finding.node for finding in report.findings if finding.severity == "error"}


def test_scores_that_are_all_nearly_equal_are_not_let_through(run_audit):
    report = audit(run_audit, "Abs(x)", normal(2, 400, mean=10, scale=1e-4), rewrites="none")
    assert report.verdict == "unsafe"
