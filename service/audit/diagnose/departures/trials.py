"""Runs the candidate with some regions taken from the reference, to find the fewest that it needs."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence

from halfcheck.service.audit.compare.comparison import Comparison, Expectation
from halfcheck.service.audit.compare.matching import Matching
from halfcheck.service.audit.compare.regions import Region, joints_of

_PRUNING_TRIALS = 24


class Trials:
    """Each mixture runs once on a scenario, with nothing rounded to half precision."""

    def __init__(self, matching: Matching, regions: Sequence[Region]) -> None:
        self._matching = matching
        self._regions = frozenset(regions)
        self._known: dict[tuple[frozenset[Region], Expectation], Comparison] = {}

    def restoring(self, regions: Iterable[Region], expectation: Expectation) -> Comparison:
        key = (frozenset(regions), expectation)
        if key not in self._known:
            route = self._matching.graft.route(joints_of(key[0]))
            outputs = self._matching.stepper.attempt(route, expectation.scenario.feeds)
            self._known[key] = expectation.compare_outputs(outputs)
        return self._known[key]

    def alone(self, regions: Iterable[Region], expectation: Expectation) -> Comparison:
        """The reference with only these regions taken from the candidate."""
        return self.restoring(self._regions.difference(regions), expectation)

    def fewest(
        self, order: Sequence[Region], limits: Mapping[Expectation, float], certain: Iterable[Region]
    ) -> list[Region]:
        """The shortest start of `order` that holds, less what it holds without.

        `limits` are shares of the tolerance. `certain` regions fail by themselves, so they need no trial.
        """
        scenarios = list(limits)

        def holds(regions: Sequence[Region]) -> bool:
            for each in scenarios:
                if self.restoring(regions, each).tolerance_used > limits[each]:
                    # What failed last is likeliest to fail next.
                    scenarios.sort(key=lambda other: other is not each)
                    return False
            return True

        def holds_on_first(length: int) -> bool:
            return self.restoring(order[:length], scenarios[0]).tolerance_used <= limits[scenarios[0]]

        length = 0
        while length < len(order) and not holds(order[:length]):
            step = 1
            while length + step < len(order) and not holds_on_first(length + step):
                length, step = length + step, min(2 * step, length + step)
            length = bisect_left(
                range(len(order)), True, length + 1, min(length + step, len(order)), key=holds_on_first
            )
        return _pruned(list(order[:length]), set(certain), holds)


def _pruned(
    needed: list[Region], certain: set[Region], holds: Callable[[Sequence[Region]], bool]
) -> list[Region]:
    """Tries to do without ever smaller blocks, the least harmful first. The last was needed to get there."""
    blocks = [[region for region in needed[:-1] if region not in certain]]
    for _ in range(_PRUNING_TRIALS):
        if not blocks or not (block := blocks.pop()):
            break
        rest = [region for region in needed if region not in block]
        if holds(rest):
            needed = rest
        elif len(block) > 1:
            blocks += [block[: len(block) // 2], block[len(block) // 2 :]]
    return needed
