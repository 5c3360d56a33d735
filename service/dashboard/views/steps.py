"""Runs of many steps, each on the sample where it fares worst."""

import math
from dataclasses import dataclass

from halfcheck.service.audit.report import Report
from halfcheck.service.audit.report.runs import Run
from halfcheck.service.audit.report.steps import StepsResult
from halfcheck.service.dashboard import formatting


@dataclass
class SteppedRun:
    run: Run
    sample: str
    steps: StepsResult

    @property
    def title(self) -> str:
        device = "" if self.run.device == "simulated" else f" on {formatting.device(self.run.device)}"
        return formatting.label(self.run.graph) + device

    @property
    def legend(self) -> str:
        if self.run.device == "simulated":
            return self.title
        return f"{self.title} ({'software adapter' if self.run.hardware is False else self.run.evidence})"


def stepped_runs(report: Report) -> list[SteppedRun]:
    found = []
    for run in report.runs:
        stepped = [SteppedRun(run, each.sample, each.steps) for each in run.samples if each.steps]
        if stepped and run.precision == report.precision:
            found.append(max(stepped, key=lambda each: _badness(each.steps)))
    return found


def _badness(steps: StepsResult) -> tuple[bool, bool, float]:
    worst = max((each.error for each in steps.errors), default=math.inf)
    return not all(each.passed for each in steps.errors), steps.divergence is not None, worst
