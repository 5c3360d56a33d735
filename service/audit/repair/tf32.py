"""Keeps a repair whole on CUDA, whose fp32 products have only fp16's digits by default."""

from collections.abc import Sequence
from dataclasses import replace

from halfcheck.gpu.interpreter.cores import side_by_side
from halfcheck.rewrites.rescale import can_rescale
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.compare.comparison import Expectation, worst_of
from halfcheck.service.audit.repair.accuracy import Point
from halfcheck.service.audit.repair.build import Candidate, build
from halfcheck.service.audit.repair.planner import Draft
from halfcheck.service.audit.repair.problem import Problem


def holding_with_tf32(
    best: Point, tried: Sequence[Point], problem: Problem, draft: Draft
) -> tuple[Point, Candidate]:
    """The best point, compensated if need be, or a more accurate one if it then fails.

    Compensation moves last digits, and so draws every later rounding anew.
    """
    least_share = min(thresholds.LEAST_HALF_SHARE, best.half_share)
    safer = [point for point in tried if point.half_share >= least_share and point.beats(best)]
    for point in (best, *safer):
        compensated = _compensated(point.candidate, problem, draft)
        if compensated is None or _holds(compensated, problem):
            return point, compensated or point.candidate
    return best, best.candidate


def _holds(candidate: Candidate, problem: Problem) -> bool:
    programs = problem.scope_with_tf32.programs(candidate.converted.program)
    return all(side_by_side(lambda sample: worst_of(programs, sample).passed, problem.samples))


def _compensated(candidate: Candidate, problem: Problem, draft: Draft) -> Candidate | None:
    """The candidate with its fp32 products compensated, if TF32 takes the margin of a run that holds."""
    program, nodes = candidate.converted.program, {node.name: node for node in draft.model.graph.all_nodes()}
    products = tuple(kept for kept in candidate.plan.kept_fp32 if can_rescale(nodes[kept.node]))
    if not products or problem.scope_with_tf32 == problem.scope:
        return None

    def breaks(expectation: Expectation) -> bool:
        with_it, without = (
            worst_of(scope.programs(program), expectation)
            for scope in (problem.scope_with_tf32, problem.scope)
        )
        allowed = max(thresholds.VARIANTS_MAY_USE, without.tolerance_used / thresholds.LEAST_GAIN)
        return without.passed and with_it.tolerance_used > min(1, allowed)

    if not any(side_by_side(breaks, problem.expectations)):
        return None
    return build(replace(candidate.plan, compensated=products), draft.model, problem)
