"""Judges suspects by effect: each runs in half precision by itself, in a model that is otherwise fp32."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from halfcheck.gpu.measure.paired import TwinRun, run_twin
from halfcheck.gpu.simulation.program import Isolation, Outputs
from halfcheck.rewrites.structure.chains import only_saturates
from halfcheck.rewrites.structure.walk import bodies, names, readers
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.diagnose.suspects import (
    OVERFLOW_KINDS,
    UNDERFLOW_KINDS,
    Evidence,
    Suspect,
    find_suspects,
    largest_step,
)
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.report.runs import OutputMetrics
from halfcheck.service.audit.subject import Subject

_MOST_ROUNDS = 4
# The repeats of a fault are tried one by one while all those runs together stay this small.
_ONE_BY_ONE_NODES, _ONE_BY_ONE_FLOPS = 3000, 10**9
_SYMPTOM_KINDS = ("nan", "rounding_flip", "length_change")


@dataclass(frozen=True)
class Fault:
    """One pattern, at every node where it repeats."""

    suspects: list[Suspect]
    sample: Sample
    guilty: bool = False
    effect: list[OutputMetrics] | None = None
    """The outputs with only this fault present. None if it was not tried."""

    @property
    def first(self) -> Suspect:
        return self.suspects[0]


class Investigation:
    """Gathers the faults of one model over its samples."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._faults: dict[tuple[bool, tuple[str, ...]], Fault] = {}

    @property
    def faults(self) -> list[Fault]:
        """A node that is guilty on one sample is not also listed as harmless on another."""
        guilty = {s.name for fault in self._faults.values() if fault.guilty for s in fault.suspects}
        return [
            replace(fault, suspects=suspects)
            for fault in self._faults.values()
            if (suspects := [s for s in fault.suspects if fault.guilty or s.name not in guilty])
        ]

    def examine(self, sample: Sample, twin: TwinRun) -> None:
        subject, reference = self._subject, twin.reference
        evidence = Evidence(subject.simulator, twin.measurement)
        outputs = subject.standard.compare(reference, twin.half)
        if metrics.passed(outputs):
            self._clear(evidence, sample, reference)
            return
        # Some faults only show once the earlier ones are cured, so cure what was found and look again.
        cured: set[str] = set()
        acquitted: set[tuple[str, str]] = set()
        for _ in range(_MOST_ROUNDS):
            convicted = self._convict(evidence, sample, reference, acquitted)
            cure = {name for suspect in convicted for name in names(suspect.cure)}
            if cure <= cured:
                self._blame_largest_step(evidence, sample, outputs)
                return
            cured |= cure | _control_flow_around(cure, subject.wide)
            healed = subject.simulator_of(
                subject.convert(subject.wide, cured | subject.stored_in_fp32, ports=False)
            )
            outputs = subject.standard.compare(reference, healed.attempt(sample.feeds))
            if metrics.passed(outputs):
                return
            evidence = Evidence(healed, run_twin(healed, sample.feeds, own_errors=True).measurement)

    def _clear(self, evidence: Evidence, sample: Sample, reference: Outputs) -> None:
        """The outputs hold, so no suspect is guilty. An overflow is weighed to tell risk from noise."""
        for group in _by_pattern(find_suspects(evidence)):
            fault = Fault(group, sample)
            if fault.first.kind == "activation_overflow" and not only_saturates(fault.first.node):
                fault = replace(self._try(group, evidence, sample, reference), guilty=False)
            self._record(fault)

    def _convict(
        self, evidence: Evidence, sample: Sample, reference: Outputs, acquitted: set[tuple[str, str]]
    ) -> list[Suspect]:
        """`acquitted` gathers kinds and nodes. They are not tried again: no cure changes their trial."""
        convicted: list[Suspect] = []
        groups = _by_pattern(find_suspects(evidence))
        for group in sorted(groups, key=lambda group: group[0].kind in _SYMPTOM_KINDS):
            # A NaN or a flipped result may be just the symptom of a cause that is already convicted.
            causes = {suspect.node for suspect in convicted}
            group = [suspect for suspect in group if causes.isdisjoint(suspect.culprits)]
            if acquitted.issuperset((suspect.kind, suspect.name) for suspect in group):
                continue
            for fault in self._weigh(group, evidence, sample, reference):
                self._record(fault)
                if fault.guilty:
                    convicted += fault.suspects
                else:
                    acquitted.update((suspect.kind, suspect.name) for suspect in fault.suspects)
        return convicted

    def _weigh(
        self, group: list[Suspect], evidence: Evidence, sample: Sample, reference: Outputs
    ) -> list[Fault]:
        flops = evidence.measurement.flops
        small = (
            len(group) * len(flops) <= _ONE_BY_ONE_NODES
            and len(group) * sum(flops.values()) <= _ONE_BY_ONE_FLOPS
        )
        known = self._faults.get((True, group[0].pattern))
        if known and not small:
            return [replace(known, suspects=group)]
        together = self._try(group, evidence, sample, reference)
        if together.guilty and small and len(group) > 1:
            singly = [self._try([suspect], evidence, sample, reference) for suspect in group]
            if any(fault.guilty for fault in singly):
                return singly
        return [together]

    def _try(self, group: list[Suspect], evidence: Evidence, sample: Sample, reference: Outputs) -> Fault:
        culprits = {name for suspect in group for name in names(suspect.culprits)}
        kind = group[0].kind
        only = Isolation(
            culprits,
            "overflow" if kind in OVERFLOW_KINDS else "underflow" if kind in UNDERFLOW_KINDS else "digits",
        )
        effect = self._subject.standard.compare(reference, evidence.simulator.attempt(sample.feeds, only))
        return Fault(group, sample, not metrics.passed(effect), effect)

    def _blame_largest_step(self, evidence: Evidence, sample: Sample, outputs: list[OutputMetrics]) -> None:
        failed = max(
            (output for output in outputs if not output.passed), key=lambda output: output.relative_l2
        )
        value = next(value for value in evidence.simulator.model.graph.outputs if value.name == failed.name)
        if suspect := largest_step(evidence, value):
            self._record(Fault([suspect], sample, guilty=True, effect=outputs))

    def _record(self, fault: Fault) -> None:
        key = (fault.guilty, fault.first.pattern)
        if earlier := self._faults.get(key):
            by_name: dict[str, Suspect] = {}
            for suspect in earlier.suspects + fault.suspects:
                if suspect.name not in by_name or suspect.size > by_name[suspect.name].size:
                    by_name[suspect.name] = suspect
            order = {name: position for position, name in enumerate(self._subject.op_types)}
            worse = max(earlier, fault, key=lambda fault: metrics.strain(fault.effect or []))
            fault = replace(worse, suspects=sorted(by_name.values(), key=lambda s: order.get(s.name, 0)))
        self._faults[key] = fault


def _control_flow_around(inner: set[str], model: ir.Model) -> set[str]:
    """A value that needs fp32 inside a loop or a branch needs it on the way round and out too."""
    around: set[str] = set()
    for node in model.graph.all_nodes():
        inside = names(step for body in bodies(node) for step in body.all_nodes())
        if not inside.isdisjoint(inner):
            around |= inside | names([node, *readers(node)])
    return around


def _by_pattern(suspects: Iterable[Suspect]) -> list[list[Suspect]]:
    groups = defaultdict(list)
    for suspect in suspects:
        groups[suspect.pattern].append(suspect)
    return list(groups.values())
