"""The verdict in a sentence, and what it rests on."""

import math
from collections.abc import Sequence

from halfcheck.service.audit.report import SampleInfo, Verdict
from halfcheck.service.audit.report.figures import count, error
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.repair import FixedModel
from halfcheck.service.audit.report.runs import Run, StressResult


def summarise(
    verdict: Verdict,
    deciding: Sequence[Run],
    runs: Sequence[Run],
    findings: Sequence[Finding],
    fixed: FixedModel | None,
) -> str:
    """`deciding` are the original's half-precision runs, among all `runs`."""
    precision = deciding[0].precision
    worst = max(run.error or 0.0 for run in deciding)
    if verdict == "safe":
        warnings = sum(finding.severity == "warning" for finding in findings)
        caveat = f", with {count(warnings, 'warning')} about other inputs or devices" if warnings else ""
        return f"The model holds in {precision} (error {error(worst)}){caveat}."
    failing = [run for run in deciding if not run.passed]
    where = "" if failing[0].device == "simulated" else f" on {failing[0].device}"
    causes = sum(finding.severity == "error" for finding in findings)
    figures = [_failing_figure(failing)] if math.isfinite(worst) and failing[0].passed is False else []
    figures += [count(causes, "root cause")] if causes else []
    verb = "breaks" if failing[0].passed is False else "does not run"
    broken = f"The model {verb} in {precision}{where}" + (f" ({', '.join(figures)})" if figures else "")
    if fixed is None:
        return f"{broken}."
    if verdict == "repaired":
        return f"{broken}; the fixed model holds (error {error(fixed.error)})."
    still = [r for r in runs if (r.graph, r.precision, r.passed) == ("rewritten", precision, False)]
    finite = still and all(math.isfinite(run.error or 0.0) for run in still)
    figure = f" ({_failing_figure(still)})" if finite else ""
    return f"{broken}, and the rewritten model fails verification too{figure}."


def _failing_figure(runs: Sequence[Run]) -> str:
    """An error within the tolerance would not say why the model breaks."""
    failed = [output for run in runs for output in run.outputs if not output.passed]
    if any(output.relative_l2 > output.tolerance for output in failed):
        return f"error {error(max(run.error or 0.0 for run in runs))}"
    return f"error {error(max(output.worst_row or 0.0 for output in failed))} in its worst row"


def basis(samples: Sequence[SampleInfo], deciding: Sequence[Run], stress: Sequence[StressResult]) -> str:
    precision = deciding[0].precision
    measured = [run for run in deciding if run.evidence == "measured"]
    places = [
        f"{run.device} ({run.adapter}{'' if run.hardware else ', a software adapter'})" for run in measured
    ]
    how = f"Simulated {precision}" + (f", and measured on {' and '.join(places)}," if places else "")
    generated = samples[0].generated
    sentences = [f"{how} on {count(len(samples), 'generated sample' if generated else 'given sample')}."]
    if not any(run.hardware for run in measured):
        sentences.append("Not run on GPU hardware.")
    if generated:
        sentences.append(
            "Generated inputs are weak evidence: real ones often reach far larger values, so give some."
        )
    for graph, label in (("original", "original"), ("rewritten", "rewritten model")):
        ran = [result for result in stress if result.graph == graph and result.passed is not None]
        failed = [result.variant.replace("_", " ") for result in ran if not result.passed]
        if failed and (graph == "rewritten" or deciding[0].passed):
            sentences.append(f"The {label} fails on stress variants: {', '.join(failed)}.")
    return " ".join(sentences)
