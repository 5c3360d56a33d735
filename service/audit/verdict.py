"""Evidence in, verdict out. Nothing here runs a model."""

from collections.abc import Sequence

from halfcheck.service.audit.report import Verdict
from halfcheck.service.audit.report.repair import FixedModel
from halfcheck.service.audit.report.runs import Run


def deciding_runs(runs: Sequence[Run], *, runs_in_fp32: bool = True) -> list[Run]:
    """Those in half precision. A predicted placement with no numbers is only an outlook.

    A device that did not run the model speaks against it, unless ONNX Runtime cannot run it in fp32 either.
    """
    return [
        run
        for run in runs
        if run.precision in {"fp16", "bf16"}
        if run.passed is not None or (runs_in_fp32 and run.evidence != "predicted")
    ]


def holds(deciding: Sequence[Run]) -> bool:
    return all(run.passed for run in deciding)


def decide(deciding: Sequence[Run], fixed: FixedModel | None) -> Verdict:
    """`deciding` are the original's runs."""
    if holds(deciding):
        return "safe"
    return "repaired" if fixed and fixed.verified else "unsafe"
