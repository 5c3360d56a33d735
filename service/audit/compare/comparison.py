"""Two programs on a scenario: the reference, and one that is held to it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from halfcheck.gpu.interpreter.schedule import Schedule
from halfcheck.gpu.measure.paired import Measurement, run_paired
from halfcheck.gpu.simulation.program import Outputs, Program
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.compare.ties import Ranking
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.report.runs import OutputMetrics


@dataclass(frozen=True)
class Comparison:
    scenario: Scenario
    outputs: list[OutputMetrics]
    measurement: Measurement = field(default_factory=Measurement)
    """Of each tensor. Empty unless the two ran side by side."""

    @property
    def passed(self) -> bool:
        return metrics.passed(self.outputs)

    @property
    def tolerance_used(self) -> float:
        return metrics.tolerance_used(self.outputs)


class Expectation:
    """The reference's outputs on a scenario. Each program is compared with them only once."""

    def __init__(
        self, scenario: Scenario, outputs: Outputs, judge: metrics.Judge, rankings: Sequence[Ranking] = ()
    ) -> None:
        self.scenario = scenario
        self.outputs = outputs
        self.judge = judge
        self.rankings = rankings
        self._yardstick = metrics.Yardstick(judge, outputs, rankings)
        # A result goes when its graph does, so that the candidates of a search are not kept alive.
        self._results: WeakKeyDictionary[Schedule, dict[object, Comparison]] = WeakKeyDictionary()

    def compare(self, program: Program) -> Comparison:
        known = self._results.get(program.schedule, {}).get((program.arithmetic, program.only))
        return known or self.record(program, program.attempt(self.scenario.feeds))

    def compare_outputs(self, outputs: Outputs | Exception, *, detailed: bool = True) -> Comparison:
        return Comparison(self.scenario, self._yardstick.assess(outputs, detailed=detailed))

    def measure(self, program: Program, *, own_errors: bool) -> Comparison:
        """Compare every tensor too, with the same graph unrounded."""
        paired = run_paired(program, self.scenario.feeds, own_errors=own_errors)
        self.record(program.unrounded(), paired.unrounded)
        return Comparison(self.scenario, self.record(program, paired.rounded).outputs, paired.measurement)

    def record(self, program: Program, outputs: Outputs | Exception) -> Comparison:
        """Compare what `program` gave in a run that was made anyway."""
        results = self._results.setdefault(program.schedule, {})
        key = (program.arithmetic, program.only)
        if key not in results:
            # Only whole runs on samples are reported with all their figures.
            is_trial = self.scenario.is_derived or bool(program.only and program.only.nodes)
            results[key] = self.compare_outputs(outputs, detailed=not is_trial)
        return results[key]


def worst_of(programs: Iterable[Program], expectation: Expectation) -> Comparison:
    return max(map(expectation.compare, programs), key=lambda comparison: comparison.tolerance_used)


def compare_all(program: Program, expectations: Iterable[Expectation]) -> list[Comparison]:
    return [expectation.compare(program) for expectation in expectations]


def worst_outputs(comparisons: Sequence[Comparison]) -> list[OutputMetrics]:
    return metrics.worst([comparison.outputs for comparison in comparisons])
