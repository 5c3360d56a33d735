"""Runs side by side, and the nodes that they left on the CPU."""

from collections import defaultdict
from dataclasses import dataclass

from halfcheck.service.audit.report.base import GraphName
from halfcheck.service.audit.report.runs import Run


@dataclass
class RunRow:
    device: str
    precision: str
    runs: dict[GraphName, Run]

    @property
    def adapter_run(self) -> Run | None:
        return next((run for run in self.runs.values() if run.hardware is not None), None)

    @property
    def shared_note(self) -> str | None:
        notes = [run.note for run in self.runs.values()]
        return notes[0] if notes == [notes[0]] * 2 else None


@dataclass
class FallbackGroup:
    intended: bool
    reason: str
    op_types: list[str]
    nodes: list[str]


def run_rows(runs: list[Run]) -> list[RunRow]:
    """One row for each device and precision, with the rows of a device together."""
    rows: dict[tuple[str, str], RunRow] = {}
    for run in runs:
        key = (run.device, run.precision)
        rows.setdefault(key, RunRow(*key, runs={})).runs[run.graph] = run
    devices = list(dict.fromkeys(run.device for run in runs))
    return sorted(rows.values(), key=lambda row: devices.index(row.device))


def placed_runs(runs: list[Run]) -> list[Run]:
    """Those in half precision come first."""
    placed = [run for row in run_rows(runs) for run in row.runs.values() if run.placement_summary]
    return sorted(placed, key=lambda run: run.precision in ("fp32", "tf32"))


def fallback_groups(run: Run) -> list[FallbackGroup]:
    """The nodes that share a reason. Those that nobody intended come first."""
    by_reason = defaultdict(list)
    for placed in run.placement:
        if placed.fallback:
            by_reason[placed.fallback == "intended", placed.reason or "No reason was given."].append(placed)
    groups = [
        FallbackGroup(intended, reason, sorted({p.op_type for p in nodes}), [p.node for p in nodes])
        for (intended, reason), nodes in by_reason.items()
    ]
    return sorted(groups, key=lambda group: (group.intended, -len(group.nodes)))
