"""Buys accuracy: takes the remedies with the most gain for their cost, then drops the needless ones."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from halfcheck.gpu.simulation.program import Program
from halfcheck.rewrites.chunk import can_chunk
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.compare.comparison import Expectation
from halfcheck.service.audit.diagnose.sources import Source, error_sources
from halfcheck.service.audit.repair.build import Candidate, build
from halfcheck.service.audit.repair.cost import Costs
from halfcheck.service.audit.repair.plan import Chunk, Risk
from halfcheck.service.audit.repair.planner import Draft, complete
from halfcheck.service.audit.repair.problem import Problem
from halfcheck.service.audit.repair.shares import half_flop_share


@dataclass(frozen=True)
class Budget:
    deadline: float
    """On the monotonic clock."""
    report: Callable[[float], None]
    """Told the seconds that are left, as the search goes on."""

    def is_spent(self) -> bool:
        left = self.deadline - time.monotonic()
        self.report(max(left, 0))
        return left <= 0


@dataclass(frozen=True, eq=False)
class Option:
    """A stretch of the fp32 graph that could stay so, or whose sums could be split."""

    nodes: frozenset[ir.Node]
    gain: float
    """The share of the squared error that it is measured to cause."""
    cost: float
    chunks: Mapping[ir.Node, int] = field(default_factory=dict)

    @property
    def is_heavy(self) -> bool:
        return any(node.op_type in walk.HEAVY_OPS for node in self.nodes)


@dataclass(frozen=True, eq=False)
class Point:
    """A candidate, with its error and its cost."""

    candidate: Candidate
    options: tuple[Option, ...]
    on_samples: float
    """The share of the tolerance that it uses."""
    overall: float
    """The same with the variants."""
    worst: tuple[Program, Expectation]
    half_share: float

    def beats(self, other: "Point") -> bool:
        """More fp32 must earn its place."""
        now, before = (
            (self.on_samples, other.on_samples) if other.on_samples > 1 else (self.overall, other.overall)
        )
        crosses = any(now <= limit < before for limit in (1, thresholds.PLAN_MAY_USE))
        return self.on_samples <= max(1, other.on_samples) and (
            crosses or now < thresholds.LEAST_GAIN * before
        )


@dataclass(frozen=True)
class Shopping:
    problem: Problem
    draft: Draft
    kept: Mapping[ir.Node, Risk]
    """What stays in fp32 beside the draft's regions, whatever is bought."""
    costs: Costs
    budget: Budget

    def point(self, options: Sequence[Option] = (), candidate: Candidate | None = None) -> Point:
        problem = self.problem
        candidate = candidate or self.candidate(options)
        runs = [
            (p, each)
            for p in problem.scope.programs(candidate.converted.program)
            for each in problem.expectations
        ]
        used = {run: run[1].compare(run[0]).tolerance_used for run in runs}
        on_samples = {run: share for run, share in used.items() if run[1] in problem.samples}
        # A sample that fails comes before any variant.
        deciding = on_samples if max(on_samples.values()) > 1 else used
        share = half_flop_share(candidate.converted.model, problem.flops)
        worst = max(deciding, key=deciding.__getitem__)
        return Point(candidate, tuple(options), max(on_samples.values()), max(used.values()), worst, share)

    def improve(self, start: Point) -> tuple[Point, list[Point]]:
        """The best point that is still a half-precision model, and all that were tried."""
        least_share = min(thresholds.LEAST_HALF_SHARE, start.half_share)
        tried, best = [start], start
        for _ in range(thresholds.ACCURACY_ROUNDS):
            latest = tried[-1]
            if latest.overall <= thresholds.PLAN_MAY_USE or self.budget.is_spent():
                break
            if not (
                bought := self._best_buys(latest, spare_heavy=best.overall <= thresholds.MATMULS_SPARED_UP_TO)
            ):
                break
            tried.append(point := self.point([*latest.options, *bought]))
            if point.half_share >= least_share:
                best = point if point.beats(best) else best
            elif best.on_samples <= 1:
                break
        return self._pruned(best), tried

    def candidate(self, options: Sequence[Option]) -> Candidate:
        kept = {**{node: Risk.ROUNDING for option in options for node in option.nodes}, **self.kept}
        plan = complete(self.problem, self.draft, kept)
        in_fp32 = {remedy.node for remedy in plan.kept_fp32}
        chunks = (
            Chunk(n.name or "", origin(n), length)
            for n, length in _chunks(options).items()
            if n.name not in in_fp32
        )
        return build(replace(plan, chunks=tuple(chunks)), self.draft.model, self.problem)

    def _best_buys(self, point: Point, *, spare_heavy: bool) -> list[Option]:
        program, expectation = point.worst
        offers = [
            option for option in self._options(error_sources(program, expectation), point) if option.gain
        ]
        offers = [option for option in offers if not (spare_heavy and option.is_heavy)]
        offers.sort(key=lambda option: -option.gain / max(option.cost, 1))
        used = expectation.compare(program).tolerance_used
        wanted = 1 - (thresholds.PLAN_MAY_USE / used) ** 2
        # What no offer can remove is not chased with ever worse buys.
        wanted = min(wanted, thresholds.MOST_GAIN_PER_ROUND * sum(option.gain for option in offers))
        bought: list[Option] = []
        for option in offers:
            if sum(each.gain for each in bought) < wanted:
                bought.append(option)
        return bought if sum(each.gain for each in bought) >= 1 - thresholds.LEAST_GAIN or used > 1 else []

    def _options(self, sources: Sequence[Source], point: Point) -> Iterator[Option]:
        program, in_fp32 = point.worst[0], point.candidate.converted.kept_fp32
        order = {node: position for position, node in enumerate(program.model.graph.all_nodes())}
        converted, drafted = list(order), {node.name: node for node in self.draft.model.graph.all_nodes()}
        for source in sources:
            summing = (
                drafted[n.name]
                for n in source.nodes
                if n in program.departures.half_sums and n.name in drafted
            )
            if chunks := _shorter_sums(summing, _chunks(point.options)):
                # Parts a quarter as long leave about a quarter of the squared error.
                yield Option(frozenset(), source.share * 3 / 4, self.costs.of_chunking(chunks), chunks)
                continue
            positions = [order[node] for node in source.nodes]
            span = [
                drafted[n.name] for n in converted[min(positions) : max(positions) + 1] if n.name in drafted
            ]
            # A result that the next node rounds has gained nothing.
            following = [reader for node in span for reader in walk.readers(node)]
            cast_ends = [
                drafted[n.name]
                for c in source.nodes
                if c.name not in drafted
                for n in walk.readers(c)
                if n.name in drafted
            ]
            light = (node for node in (*span, *following, *cast_ends) if node.op_type not in walk.HEAVY_OPS)
            heavy = (
                drafted[n.name] for n in source.nodes if n.op_type in walk.HEAVY_OPS and n.name in drafted
            )
            nodes = frozenset(
                node for node in (*light, *heavy) if node.name not in in_fp32 and walk.float_inputs(node)
            )
            if nodes:
                yield Option(nodes, source.share, self.costs.of_widening(nodes))

    def _pruned(self, point: Point) -> Point:
        """Tries to do without each of the costliest options."""
        limit = max(point.overall, thresholds.PLAN_MAY_USE) if point.on_samples <= 1 else -math.inf
        costliest = sorted(point.options, key=lambda option: -option.cost)[: thresholds.PRUNING_TRIES]
        for option in costliest if len(point.options) > 1 and limit > 0 else ():
            if self.budget.is_spent():
                break
            rest = [each for each in point.options if each is not option]
            candidate, (program, expectation) = self.candidate(rest), point.worst
            # The run that was worst usually tells, and spares the others.
            if (
                expectation.compare(candidate.converted.program.on(program.arithmetic)).tolerance_used
                <= limit
            ):
                cheaper = self.point(rest, candidate)
                point = cheaper if cheaper.overall <= limit and cheaper.on_samples <= 1 else point
        return point


def _chunks(options: Sequence[Option]) -> dict[ir.Node, int]:
    """A later option has the shorter parts."""
    return {node: length for option in options for node, length in option.chunks.items()}


def _shorter_sums(nodes: Iterable[ir.Node], now: Mapping[ir.Node, int]) -> dict[ir.Node, int]:
    chunks = {}
    for node in nodes:
        fitting = (
            n for n in thresholds.CHUNK_LENGTHS if n < now.get(node, math.inf) and can_chunk(node, 2 * n - 1)
        )
        if length := next(fitting, None):
            chunks[node] = length
    return chunks
