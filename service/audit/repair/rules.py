"""Applies rules to a copy of the fp32 model: in `auto` where they measurably help, or all that were named."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from halfcheck.gpu.formats import FP16
from halfcheck.gpu.measure.ranges import Survey
from halfcheck.rewrites import driver
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.registry import RULES
from halfcheck.rewrites.rule import Proposal, Refusal, Rule
from halfcheck.rewrites.structure.walk import names
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.repair.changes import Changes
from halfcheck.service.audit.repair.regions import ANGLE, Region, out_of_range
from halfcheck.service.audit.repair.sites import SiteError, measure_sites
from halfcheck.service.audit.subject import Subject

# A rewritten site may be this far off: a few roundings.
_SOUND_SITE = 4 * FP16.roundoff
_LEAST_GAIN = 0.8


@dataclass
class Rewritten:
    model: ir.Model
    changes: Changes = field(default_factory=Changes)
    replaced: dict[str, str] = field(default_factory=dict)
    """The rule that took the place of each original node."""


def apply_named(subject: Subject, rules: Sequence[Rule], samples: Sequence[Sample]) -> Rewritten:
    result = Rewritten(subject.wide.clone())
    for rule in rules:
        proposals = [
            outcome for outcome in driver.propose(result.model, rule) if isinstance(outcome, Proposal)
        ]
        errors = {p.root: e for p, e in measure_sites(subject, result.model, proposals, samples).items()}
        outcomes = driver.apply_everywhere(result.model, rule)
        for outcome in outcomes:
            if isinstance(outcome, Refusal):
                result.changes.add(rule, [origin(outcome.node)], "refused", outcome.reason)
            else:
                reason = "It was asked for by name."
                error = errors.get(outcome.root)
                result.changes.add(rule, [origin(outcome.root)], "kept", reason, error, outcome.warnings)
        if not outcomes:
            result.changes.add(rule, [], "refused", "Nothing in the model matches it.")
    return result


@dataclass(frozen=True)
class Needs:
    """Why a site might be rewritten."""

    regions: list[Region]
    """What stays in fp32 unless a rule does better."""
    survey: Survey
    lower: dict[str, str]
    """Nodes to trade for more widely supported ops, with the reason."""
    banned: dict[str, str]
    """Rules that were tried and failed as a whole, with the reason."""


def apply_helpful(subject: Subject, needs: Needs, samples: Sequence[Sample]) -> Rewritten:
    return _Selection(subject, needs).run(samples)


class _Selection:
    def __init__(self, subject: Subject, needs: Needs) -> None:
        self._subject = subject
        self._needs = needs
        self._result = Rewritten(subject.wide)
        self._fixed_in_fp32 = {node for r in needs.regions if not r.replaceable for node in r.nodes}
        self._angles = {node for region in needs.regions if region.reason == ANGLE for node in region.nodes}
        self._regions_of: dict[ir.Node, list[Region]] = {}
        for region in needs.regions:
            for node in region.nodes:
                self._regions_of.setdefault(node, []).append(region)

    def run(self, samples: Sequence[Sample]) -> Rewritten:
        subject, result = self._subject, self._result
        wanted: list[Proposal] = []
        for rule in RULES.values():
            for outcome in driver.propose(subject.wide, rule):
                if isinstance(outcome, Refusal):
                    result.changes.add(rule, [origin(outcome.node)], "refused", outcome.reason)
                elif objection := self._objection(outcome):
                    result.changes.add(rule, [origin(outcome.root)], "refused", objection)
                else:
                    wanted.append(outcome)
        errors = measure_sites(subject, subject.wide, wanted, samples)
        chosen: dict[Rule, set[str]] = {}
        for proposal in wanted:
            if self._decide(proposal, errors.get(proposal)):
                chosen.setdefault(proposal.rule, set()).update(names([proposal.root]))
        if chosen:
            result.model = subject.wide.clone()
        for rule, roots in chosen.items():
            proposals = (p for p in driver.propose(result.model, rule) if isinstance(p, Proposal))
            driver.apply(result.model, [proposal for proposal in proposals if proposal.root.name in roots])
        return result

    def _objection(self, proposal: Proposal) -> str | None:
        """Why a site is not worth measuring."""
        rule, needs = proposal.rule, self._needs
        if rule.name in needs.banned:
            return needs.banned[rule.name]
        if rule.lowers:
            return None if origin(proposal.root) in needs.lower else "No target needs this op lowered."
        if self._serves_an_angle(proposal) or self._drops_a_huge_constant(proposal):
            return None
        if not self._fixed_in_fp32.isdisjoint(proposal.nodes):
            return "These nodes stay in fp32 anyway."
        regions = [region for node in proposal.nodes for region in self._regions_of.get(node, ())]
        if not regions:
            return "Nothing here is at risk in fp16."
        if out_of_range(proposal.root.outputs[0], needs.survey):
            return "Its result would still be too near overflow."
        if any(region.whole and not self._covers(proposal, region.nodes) for region in regions):
            return "It would mend only a part of what is at risk here."
        return None

    def _covers(self, proposal: Proposal, nodes: Collection[ir.Node]) -> bool:
        return all(node in proposal.nodes or node.op_type == "Cast" for node in nodes)

    def _serves_an_angle(self, proposal: Proposal) -> bool:
        return proposal.rule.name == "outer_product" and proposal.root in self._angles

    def _drops_a_huge_constant(self, proposal: Proposal) -> bool:
        """A mask constant is a fault whether or not the samples are padded."""
        return proposal.rule.name == "safe_mask"

    def _decide(self, proposal: Proposal, error: SiteError | None) -> bool:
        result, rule = self._result, proposal.rule
        if earlier := next(
            (result.replaced[name] for name in names(proposal.nodes) if name in result.replaced), None
        ):
            keep, reason = False, f"{earlier} already mends these nodes."
        elif rule.lowers:
            keep, reason = True, self._needs.lower[origin(proposal.root)]
        elif self._serves_an_angle(proposal):
            keep, reason, error = True, "As a product, this angle can stay in fp32 with no fp32 MatMul.", None
        elif error is None:
            keep, reason = False, "No sample reaches it, so it could not be measured."
        elif self._drops_a_huge_constant(proposal) and error.after <= _SOUND_SITE:
            keep, reason = True, "It replaces a mask value that is infinite in fp16."
        elif error.after > _SOUND_SITE:
            keep, reason = False, "The rewritten nodes are still inaccurate in fp16."
        elif error.after < _LEAST_GAIN * error.before:
            keep, reason = True, "It lowers the error of these nodes in fp16."
        else:
            keep, reason = False, "It does not measurably lower the error."
        site = [origin(proposal.root)]
        result.changes.add(
            rule, site, "kept" if keep else "refused", reason, error, proposal.warnings if keep else ()
        )
        if keep:
            result.replaced |= dict.fromkeys(names(proposal.nodes), rule.name)
        return keep
