"""Raises the effort until a candidate holds in simulation, then answers what the target devices object to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from halfcheck.gpu.measure.ranges import Ranges, observe_ranges
from halfcheck.rewrites.registry import RULES
from halfcheck.rewrites.rule import Purpose, Rule
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.compare.comparison import Expectation
from halfcheck.service.audit.devices.faults import device_faults
from halfcheck.service.audit.devices.runs import fallbacks
from halfcheck.service.audit.devices.target import Target
from halfcheck.service.audit.repair import regions
from halfcheck.service.audit.repair.build import Candidate, build
from halfcheck.service.audit.repair.plan import Plan, Risk
from halfcheck.service.audit.repair.planner import Draft, Effort, Problem, complete, regions_at_risk
from halfcheck.service.audit.repair.rules import Needs, apply_helpful
from halfcheck.service.audit.repair.shares import half_flop_share
from halfcheck.service.audit.report.findings import Finding


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    holds: bool
    device_findings: tuple[Finding, ...]
    """What the devices were found to get wrong, in the original or in a candidate."""


def search(problem: Problem, targets: Sequence[Target], device_findings: tuple[Finding, ...]) -> Found:
    on_cpu = fallbacks(targets, problem.original)
    refused = walk.names(problem.original.program.schedule.refused_nodes())
    lower = dict.fromkeys(on_cpu, "It takes the node off the CPU fallback.")
    lower |= dict.fromkeys(refused, "ONNX Runtime's CPU provider cannot run it as it is.")
    banned: dict[Rule, str] = {}
    draft, used_in_fp32 = _draft(problem, lower, banned)
    if used_in_fp32 > thresholds.INEXACT_RULES_MAY_USE:
        inexact = (rule for rule in RULES.values() if not rule.exact)
        banned = dict.fromkeys(inexact, "It is not an identity, and it changes this model's results in fp32.")
        draft, _ = _draft(problem, lower, banned)
    found = _climb(problem, draft, targets, device_findings)
    # A rule stays only if it leaves no fallback behind, and a lowering only if the tolerance holds too.
    replaced = {name: rule for name, rule in draft.plan.replaced.items() if targets and name not in refused}
    left = fallbacks(targets, found.candidate.converted) if replaced else set()
    dropped: dict[Rule, str] = {}
    for name, rule in replaced.items():
        lowers = rule.purpose is Purpose.PLACEMENT
        if name in left and (lowers or name not in on_cpu):
            dropped[rule] = "The rewritten nodes would run on the CPU instead of the target."
        elif lowers and not found.holds:
            dropped[rule] = "The lowered model misses the tolerance."
    if not dropped:
        return found
    return _climb(problem, _draft(problem, lower, banned | dropped)[0], targets, found.device_findings)


def _draft(problem: Problem, lower: Mapping[str, str], banned: Mapping[Rule, str]) -> tuple[Draft, float]:
    """With the share of the tolerance that its rules use up before anything is rounded."""
    original, ranges = problem.original, problem.ranges
    source, half = original.source, original.program.half
    heavy = (node for node in source.graph.all_nodes() if node.op_type in walk.BILINEAR_OPS)
    large = [node for node in heavy if regions.out_of_range(node.outputs[0], ranges, half)]
    streams = regions.large_streams(source, ranges, half)
    at_risk = regions_at_risk(problem, Draft(Plan(), source, ranges), streams, Effort.TARGETED)
    needs = Needs(regions.by_node([*at_risk, regions.Region(Risk.RANGE, large)]), ranges, half, lower, banned)
    plan, model = apply_helpful(original, needs, [each.scenario for each in problem.expectations])
    if not plan.rules:
        return Draft(plan, model, ranges), 0.0
    program, ranges, used = original.converter.program(model).unrounded(), Ranges(), 0.0
    for expectation in problem.expectations:
        outputs, seen = observe_ranges(program, expectation.scenario.feeds)
        ranges, used = ranges.join(seen), max(used, expectation.compare_outputs(outputs).tolerance_used)
    return Draft(plan, model, ranges), used


def _climb(problem: Problem, draft: Draft, targets: Sequence[Target], findings: tuple[Finding, ...]) -> Found:
    def attempt(effort: Effort) -> Candidate:
        wrong = {node for finding in findings for node in finding.nodes}
        return build(complete(problem, draft, effort, wrong), draft.model, problem.original)

    effort, best = Effort.TARGETED, attempt(Effort.TARGETED)
    for higher, expectations, limit in (
        (Effort.ALL_STREAMS, problem.expectations, thresholds.PLAN_MAY_USE),
        (Effort.ALL_BUT_MATMULS, problem.expectations, 1),
        (Effort.HARMFUL_MATMULS, problem.samples, 1),
    ):
        if _exceeds(best, expectations, limit) and _earns_its_place(
            costlier := attempt(higher), best, problem
        ):
            effort, best = higher, costlier
    if _exceeds(best, problem.samples, 1):
        return Found(best, False, findings)
    for _ in range(thresholds.DEVICE_ROUNDS):
        runs = [target.compare(best.converted.program, problem.samples, "fp16") for target in targets]
        found = device_faults(runs, best.converted, problem.samples)
        known = {node for finding in findings for node in finding.nodes}
        new = [finding for finding in found if not known.issuperset(finding.nodes)]
        if not new:
            return Found(best, not found, findings)
        findings = (*findings, *new)
        best = attempt(effort)
    return Found(best, False, findings)


def _used(candidate: Candidate, expectations: Sequence[Expectation]) -> float:
    return max(each.compare(candidate.converted.program).tolerance_used for each in expectations)


def _exceeds(candidate: Candidate, expectations: Sequence[Expectation], limit: float) -> bool:
    """Stops at the first run that does, which spares the others."""
    return any(_used(candidate, [each]) > limit for each in expectations)


def _earns_its_place(costlier: Candidate, cheaper: Candidate, problem: Problem) -> bool:
    samples, everything = problem.samples, problem.expectations
    shares = [half_flop_share(each.converted.model, problem.flops) for each in (costlier, cheaper)]
    if shares[0] < min(shares[1], thresholds.LEAST_HALF_SHARE):
        return False
    if _exceeds(cheaper, samples, 1):
        return not _exceeds(costlier, samples, 1) or _used(costlier, samples) < thresholds.LEAST_GAIN * _used(
            cheaper, samples
        )
    if _exceeds(costlier, samples, 1):
        return False
    mends = _exceeds(cheaper, everything, 1) and not _exceeds(costlier, everything, 1)
    return mends or _exceeds(cheaper, everything, _used(costlier, everything) / thresholds.LEAST_GAIN)
