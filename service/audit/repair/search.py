"""Raises the effort until a candidate holds in simulation, then answers what the target devices object to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from halfcheck.rewrites.registry import RULES
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.devices import Targets
from halfcheck.service.audit.repair.planner import Brief, Candidate, Effort, Planner
from halfcheck.service.audit.repair.shares import fp16_flop_share
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.study import Observation, judge_of
from halfcheck.service.audit.subject import Subject

_MOST_DEVICE_ROUNDS = 4
_MOST_FP32_STRAIN = 0.1
_LEAST_GAIN = 0.8
# With most of its arithmetic back in fp32, a model is no longer an fp16 model.
_LEAST_FP16_SHARE = 0.5
# Inputs that the plan never saw need some of the tolerance too.
_COMFORTABLE_STRAIN = 0.5


@dataclass(frozen=True)
class _Attempt:
    candidate: Candidate
    effort: Effort
    strain: Callable[[Observation], float]
    """The share of the tolerance that it uses."""
    samples: Sequence[Observation]
    with_variants: Sequence[Observation]

    @property
    def on_samples(self) -> float:
        return max(map(self.strain, self.samples))

    @property
    def overall(self) -> float:
        return max(map(self.strain, self.with_variants))

    def exceeds(self, strain: float) -> bool:
        """Stops at the first run that does, which spares the others."""
        return any(self.strain(seen) > strain for seen in self.with_variants)

    def unless_beaten_by(self, costlier: "_Attempt") -> "_Attempt":
        """More fp32 must earn its place."""
        if self.on_samples > 1:
            gains = costlier.on_samples <= 1 or costlier.on_samples < _LEAST_GAIN * self.on_samples
            return costlier if gains else self
        if costlier.on_samples > 1:
            return self
        gains = (self.exceeds(1) and not costlier.exceeds(1)) or self.exceeds(costlier.overall / _LEAST_GAIN)
        return costlier if gains else self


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
        best = self._try(planner, Effort.TARGETED)
        for effort in (Effort.ALL_STREAMS, Effort.ALL_BUT_MATMULS):
            if best.exceeds(_COMFORTABLE_STRAIN if effort == Effort.ALL_STREAMS else 1):
                best = best.unless_beaten_by(self._try(planner, effort))
        if best.on_samples > 1:
            last = self._try(planner, Effort.GUILTY_MATMULS)
            if fp16_flop_share(last.candidate.half, self.observations) >= _LEAST_FP16_SHARE:
                best = best.unless_beaten_by(last)
        if best.on_samples > 1:
            return best.candidate, False
        return self._satisfy_devices(planner, best.effort, best.candidate)

    def _try(self, planner: Planner, effort: Effort) -> _Attempt:
        candidate = planner.build(effort, self._device_faults())
        simulator = self.subject.simulator_of(candidate.half)

        def strain(seen: Observation) -> float:
            if seen not in candidate.results:
                outputs = simulator.attempt(seen.sample.feeds)
                candidate.results[seen] = self.subject.standard.compare(seen.reference, outputs)
            return metrics.strain(candidate.results[seen])

        return _Attempt(candidate, effort, strain, self.observations, self.brief.observations)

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
