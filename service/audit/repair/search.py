"""Raises the effort until a candidate holds in simulation, then answers what the target devices object to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from halfcheck.rewrites.registry import RULES
from halfcheck.service.audit import metrics
from halfcheck.service.audit.devices import Targets
from halfcheck.service.audit.repair.planner import Brief, Candidate, Effort, Planner
from halfcheck.service.audit.repair.shares import fp16_flop_share
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.study import Observation, judge_of
from halfcheck.service.audit.subject import Subject

_MOST_DEVICE_ROUNDS = 4
_MOST_FP32_STRAIN = 0.1
# With most of its arithmetic back in fp32, a model is no longer an fp16 model.
_LEAST_FP16_SHARE = 0.5
# Inputs that the plan never saw need some of the tolerance too.
_COMFORTABLE_STRAIN = 0.5


@dataclass
class Search:
    subject: Subject
    brief: Brief
    observations: Sequence[Observation]
    """Of the samples that are not held out."""
    targets: Targets
    device_findings: list[Finding] = field(default_factory=list)
    """What the devices were found to get wrong, in the original or in a candidate."""

    def best(self) -> Candidate:
        subject, sample = self.subject, self.observations[0].sample
        fallbacks = self.targets.fallbacks(subject.plain, sample) if self.targets else set()
        required = {
            node.name or "": "ONNX Runtime's CPU provider cannot run it as it is."
            for node in subject.simulator.refused_nodes()
        }
        lower = dict.fromkeys(fallbacks, "It takes the node off the CPU fallback.") | required
        planner, banned = Planner(subject, self.brief, lower, {}), {}
        if planner.fp32_strain > _MOST_FP32_STRAIN:
            inexact = (name for name, rule in RULES.items() if not rule.exact)
            banned = dict.fromkeys(
                inexact, "It is not an identity, and it changes this model's results in fp32."
            )
            planner = Planner(subject, self.brief, lower, banned)
        candidate, holds = self._climb(planner)
        if not self.targets:
            return candidate
        # A rule stays only if it leaves no fallback behind, and a lowering only if the tolerance holds too.
        left = self.targets.fallbacks(candidate.half, sample) if candidate.replaced else set()
        settled = len(banned)
        for name, rule in candidate.replaced.items():
            if name in required:
                continue
            if name in left and (RULES[rule].lowers or name not in fallbacks):
                banned[rule] = "The rewritten nodes would run on the CPU instead of the target."
            elif RULES[rule].lowers and not holds:
                banned[rule] = "The lowered model misses the tolerance."
        return (
            self._climb(Planner(subject, self.brief, lower, banned))[0]
            if len(banned) > settled
            else candidate
        )

    def _climb(self, planner: Planner) -> tuple[Candidate, bool]:
        tried: list[tuple[float, Effort, Candidate]] = []
        for effort in Effort:
            candidate = planner.build(effort, self._device_faults())
            if (
                tried
                and fp16_flop_share(candidate.half, self.observations) < _LEAST_FP16_SHARE
                and effort == Effort.GUILTY_MATMULS
            ):
                break
            strain = self._strain(candidate)
            # A costlier candidate must earn its fp32 nodes.
            if not tried or strain < 0.8 * tried[-1][0] or strain <= 1 < tried[-1][0]:
                tried.append((strain, effort, candidate))
            if tried[-1][0] <= (_COMFORTABLE_STRAIN if effort < Effort.ALL_STREAMS else 1):
                break
        strain, effort, candidate = tried[-1]
        return self._satisfy_devices(planner, effort, candidate) if strain <= 1 else (candidate, False)

    def _strain(self, candidate: Candidate) -> float:
        simulator = self.subject.simulator_of(candidate.half)
        compare = self.subject.standard.compare
        return max(
            metrics.strain(compare(o.reference, simulator.attempt(o.sample.feeds))) for o in self.observations
        )

    def _satisfy_devices(
        self, planner: Planner, effort: Effort, candidate: Candidate
    ) -> tuple[Candidate, bool]:
        samples = [observation.sample for observation in self.observations]
        judge = judge_of(self.subject, self.observations)
        for _ in range(_MOST_DEVICE_ROUNDS if self.targets else 0):
            found = self.targets.faults(candidate.half, samples, judge)
            if not found:
                return candidate, True
            known = self._device_faults()
            new = [finding for finding in found if any(node not in known for node in finding.nodes)]
            if not new:
                return candidate, False
            self.device_findings += new
            candidate = planner.build(effort, self._device_faults())
        return candidate, not self.targets

    def _device_faults(self) -> dict[str, str]:
        return {
            node: f"{finding.device} computes these wrongly in fp16."
            for finding in self.device_findings
            for node in finding.nodes
        }
