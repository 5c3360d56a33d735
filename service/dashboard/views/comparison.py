"""What changed between two reports."""

from dataclasses import dataclass
from typing import Literal

from halfcheck.service.audit.report import Report
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.runs import Run
from halfcheck.service.gate.decision import BASELINE_SLACK

Direction = Literal["better", "worse", "same"]


@dataclass
class FindingChange:
    finding: Finding
    number: int
    """Its anchor in its own report."""
    nodes: list[str]
    """Those of its nodes where the other report lacks it."""


@dataclass
class RunChange:
    before: Run | None
    after: Run | None
    run: Run
    """Either of the two, for what they share: graph, precision and device."""

    @property
    def direction(self) -> Direction | None:
        if not (self.before and self.after) or self.before.error is None or self.after.error is None:
            return None
        if self.before.passed != self.after.passed:
            return "better" if self.after.passed else "worse"
        # As in the gate, a change within the rounding between machines is none.
        if self.after.error > self.before.error * BASELINE_SLACK:
            return "worse"
        return "better" if self.before.error > self.after.error * BASELINE_SLACK else "same"

    @property
    def placed(self) -> bool:
        return any(run and run.placement_summary for run in (self.before, self.after))

    @property
    def moved_to_cpu(self) -> list[str]:
        return _newly_on_cpu(self.before, self.after)

    @property
    def moved_off_cpu(self) -> list[str]:
        return _newly_on_cpu(self.after, self.before)


@dataclass
class Comparison:
    before: Report
    after: Report
    new: list[FindingChange]
    vanished: list[FindingChange]
    runs: list[RunChange]
    caveats: list[str]


def compare(before: Report, after: Report) -> Comparison:
    earlier, later = ({(r.device, r.precision, r.graph): r for r in each.runs} for each in (before, after))
    return Comparison(
        before,
        after,
        new=_findings_only_in(after, before),
        vanished=_findings_only_in(before, after),
        runs=[RunChange(earlier.get(key), later.get(key), run) for key, run in (earlier | later).items()],
        caveats=_caveats(before, after),
    )


def _findings_only_in(report: Report, other: Report) -> list[FindingChange]:
    """Compared node by node, so that a fault that spreads, or that turns from a risk to an error, is new."""
    known = {(f.severity, f.kind, f.device, node) for f in other.findings for node in f.nodes or [f.node]}
    return [
        FindingChange(f, number, nodes)
        for number, f in enumerate(report.findings, start=1)
        if (nodes := [n for n in f.nodes or [f.node] if (f.severity, f.kind, f.device, n) not in known])
    ]


def _newly_on_cpu(before: Run | None, after: Run | None) -> list[str]:
    if not (before and before.placement_summary and after and after.placement_summary):
        return []
    already = {placed.node for placed in before.placement if placed.fallback}
    return [placed.node for placed in after.placement if placed.fallback and placed.node not in already]


def _caveats(before: Report, after: Report) -> list[str]:
    differs = {
        "precision": before.precision != after.precision,
        "tolerance": before.tolerance != after.tolerance,
        "samples": before.samples != after.samples,
        "model's inputs or outputs": (before.model.inputs, before.model.outputs)
        != (after.model.inputs, after.model.outputs),
    }
    return [what for what, changed in differs.items() if changed]
