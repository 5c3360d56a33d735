"""Applies rules to a copy of the fp32 model: in `auto` where they measurably help, or all that were named."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from halfcheck.gpu.formats import Format
from halfcheck.gpu.measure.ranges import Ranges
from halfcheck.rewrites import driver
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.registry import RULES
from halfcheck.rewrites.rule import Proposal, Purpose, Refusal, Rule
from halfcheck.rewrites.structure.walk import names
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.models.conversion import Converted
from halfcheck.service.audit.repair.plan import Gain, Plan, Risk, RuleSite
from halfcheck.service.audit.repair.regions import Region, out_of_range
from halfcheck.service.audit.repair.sites import measure_sites


def apply_named(original: Converted, rules: Sequence[Rule], sample: Scenario) -> tuple[Plan, ir.Model]:
    model, applied, refused = original.source.clone(), [], []
    for rule in rules:
        proposals = [outcome for outcome in driver.propose(model, rule) if isinstance(outcome, Proposal)]
        gains = {
            p.root: gain for p, gain in measure_sites(model, proposals, [sample], original.converter).items()
        }
        outcomes = driver.apply_everywhere(model, rule)
        for outcome in outcomes:
            if isinstance(outcome, Refusal):
                refused.append(RuleSite(rule, origin(outcome.node), outcome.reason))
            else:
                applied.append(_applied(outcome, "It was asked for by name.", gains.get(outcome.root)))
        if not outcomes:
            refused.append(RuleSite(rule, None, "Nothing in the model matches it."))
    return Plan(tuple(applied), refused=tuple(refused)), model


@dataclass(frozen=True)
class Needs:
    """Why a site might be rewritten."""

    regions: Mapping[ir.Node, list[Region]]
    """What stays in fp32 unless a rule does better."""
    ranges: Ranges
    half: Format
    lower: Mapping[str, str]
    """Nodes to trade for more widely supported ops, with the reason."""
    banned: Mapping[Rule, str]
    """Rules that were tried and failed as a whole, with the reason."""

    def objection(self, proposal: Proposal) -> str | None:
        """Why a site is not worth measuring."""
        rule = proposal.rule
        if rule in self.banned:
            return self.banned[rule]
        if rule.purpose is Purpose.PLACEMENT:
            return None if origin(proposal.root) in self.lower else "No target needs this op lowered."
        if rule.purpose is Purpose.MASK or self._serves_an_angle(proposal):
            return None
        regions = [region for node in proposal.nodes for region in self.regions.get(node, ())]
        if not regions:
            return "Nothing here is at risk in fp16."
        if not all(region.replaceable for region in regions):
            return "These nodes stay in fp32 anyway."
        if out_of_range(proposal.root.outputs[0], self.ranges, self.half):
            return "Its result would still be too near overflow."
        at_risk = (node for region in regions if region.whole for node in region.nodes)
        if not all(node in proposal.nodes or node.op_type == "Cast" for node in at_risk):
            return "It would mend only a part of what is at risk here."
        return None

    def decide(self, proposal: Proposal, gain: Gain | None) -> tuple[bool, str, Gain | None]:
        """Whether to apply it, why, and the measurement that says so."""
        if proposal.rule.purpose is Purpose.PLACEMENT:
            return True, self.lower[origin(proposal.root)], gain
        if self._serves_an_angle(proposal):
            return True, "As a product, this angle can stay in fp32 with no fp32 MatMul.", None
        if gain is None:
            return False, "No sample reaches it, so it could not be measured.", None
        if gain.after > thresholds.SOUND_SITE_ROUNDOFFS * self.half.roundoff:
            return False, "The rewritten nodes are still inaccurate in fp16.", gain
        if proposal.rule.purpose is Purpose.MASK:
            return True, "It replaces a mask value that is infinite in fp16.", gain
        if gain.after < thresholds.LEAST_GAIN * gain.before:
            return True, "It lowers the error of these nodes in fp16.", gain
        return False, "It does not measurably lower the error.", gain

    def _serves_an_angle(self, proposal: Proposal) -> bool:
        risks = (region.risk for region in self.regions.get(proposal.root, ()))
        return proposal.rule.purpose is Purpose.ANGLE and Risk.ANGLE in risks


def apply_helpful(original: Converted, needs: Needs, scenarios: Sequence[Scenario]) -> tuple[Plan, ir.Model]:
    wanted, applied, refused = [], [], []
    for rule in (rule for rule in RULES.values() if rule.purpose is not Purpose.HALF_SUMS):
        for outcome in driver.propose(original.source, rule):
            if isinstance(outcome, Refusal):
                refused.append(RuleSite(rule, origin(outcome.node), outcome.reason))
            elif objection := needs.objection(outcome):
                refused.append(RuleSite(rule, origin(outcome.root), objection))
            else:
                wanted.append(outcome)
    gains = measure_sites(original.source, wanted, scenarios, original.converter)
    mended_by: dict[ir.Node, Rule] = {}
    for proposal in wanted:
        keep, reason, gain = needs.decide(proposal, gains.get(proposal))
        if earlier := next(filter(None, map(mended_by.get, proposal.nodes)), None):
            keep, reason = False, f"{earlier.name} already mends these nodes."
        if keep:
            applied.append(_applied(proposal, reason, gain))
            mended_by |= dict.fromkeys(proposal.nodes, proposal.rule)
        else:
            refused.append(RuleSite(proposal.rule, origin(proposal.root), reason, gain=gain))
    return Plan(tuple(applied), refused=tuple(refused)), _with_rules(original.source, applied)


def _applied(proposal: Proposal, reason: str, gain: Gain | None) -> RuleSite:
    replaces = frozenset(names(proposal.nodes))
    return RuleSite(proposal.rule, origin(proposal.root), reason, replaces, gain, tuple(proposal.warnings))


def _with_rules(model: ir.Model, sites: Sequence[RuleSite]) -> ir.Model:
    roots: dict[Rule, set[str | None]] = defaultdict(set)
    for site in sites:
        roots[site.rule].add(site.root)
    model = model.clone() if sites else model
    for rule, chosen in roots.items():
        proposals = (p for p in driver.propose(model, rule) if isinstance(p, Proposal))
        driver.apply(model, [proposal for proposal in proposals if proposal.root.name in chosen])
    return model
