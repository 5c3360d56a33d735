"""Builds candidate fixed models: rules first, then powers of two, then the smallest fp32 regions."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from enum import IntEnum

import onnx_ir as ir

from halfcheck.gpu.formats import FP16
from halfcheck.gpu.measure.ranges import Survey
from halfcheck.rewrites.names import Names
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.rescale import can_rescale, rescale
from halfcheck.rewrites.retype import FLOAT
from halfcheck.rewrites.structure import walk
from halfcheck.rewrites.structure.streams import Stream
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.diagnose.suspects import OVERFLOW_KINDS
from halfcheck.service.audit.diagnose.trials import Fault
from halfcheck.service.audit.repair import regions
from halfcheck.service.audit.repair.changes import Changes
from halfcheck.service.audit.repair.regions import Region
from halfcheck.service.audit.repair.rules import Needs, Rewritten, apply_helpful
from halfcheck.service.audit.repair.scaling import choose_exponents
from halfcheck.service.audit.report.runs import OutputMetrics
from halfcheck.service.audit.study import Observation
from halfcheck.service.audit.subject import Subject

KEEP_FP32, RESCALE = "keep_fp32", "rescale"

_FAULT_REASONS = {
    "constant_underflow": regions.GUARD,
    "underflow": "These values are too small for fp16.",
    "nan": "Rounding here leads to NaN or infinity.",
    "cancellation": "These feed a subtraction of nearly equal values.",
    "precision_loss": "These need more digits than fp16 has.",
    "rounding_flip": regions.INDEX,
    "length_change": regions.LENGTH,
}
_NOT_ENOUGH = "Smaller fp32 regions did not hold the tolerance."


class Effort(IntEnum):
    """Each step is tried only when the one before misses the tolerance."""

    TARGETED = 0
    ALL_STREAMS = 1
    ALL_BUT_MATMULS = 2
    GUILTY_MATMULS = 3


@dataclass(frozen=True)
class Candidate:
    wide: ir.Model
    """The rewritten graph in fp32."""
    half: ir.Model
    changes: Changes
    replaced: dict[str, str]
    """The rule that took the place of each original node."""
    results: dict[Observation, list[OutputMetrics]] = field(default_factory=dict)
    """Its simulated runs so far."""


@dataclass(frozen=True)
class Brief:
    """What a plan may look at."""

    observations: Sequence[Observation]
    """The samples that are not held out, and their variants."""
    survey: Survey
    """Of the original graph, over those."""
    faults: Sequence[Fault]
    guards: Sequence[str]
    """Nodes whose epsilon attribute vanishes."""


class Planner:
    def __init__(self, subject: Subject, brief: Brief, lower: dict[str, str], banned: dict[str, str]) -> None:
        self._subject = subject
        self._brief = brief
        streams = regions.large_streams(subject.wide, brief.survey)
        at_risk = list(self._regions(Rewritten(subject.wide), brief.survey, streams, Effort.TARGETED))
        heavy = (n for n in subject.wide.graph.all_nodes() if n.op_type in walk.BILINEAR_OPS)
        at_risk.append(
            Region(regions.RANGE, [n for n in heavy if regions.out_of_range(n.outputs[0], brief.survey)])
        )
        samples = [observation.sample for observation in brief.observations]
        self._rewritten = apply_helpful(subject, Needs(at_risk, brief.survey, lower, banned), samples)
        self._survey = brief.survey
        self.fp32_strain = 0.0
        """How much of the tolerance the rules use up before anything is rounded."""
        if self._rewritten.replaced:
            self._survey_again()

    def _survey_again(self) -> None:
        self._survey, simulator = Survey(), self._subject.simulator_of(self._rewritten.model)
        for observation in self._brief.observations:
            outputs = simulator.reference(observation.sample.feeds, self._survey)
            strain = metrics.strain(self._subject.standard.compare(observation.reference, outputs))
            self.fp32_strain = max(self.fp32_strain, strain)

    def build(self, effort: Effort, device_faults: dict[str, str]) -> Candidate:
        """`device_faults` names original nodes that a device gets wrong in fp16, with the reason."""
        subject, survey = self._subject, self._survey
        rewritten = Rewritten(
            self._rewritten.model.clone(), deepcopy(self._rewritten.changes), self._rewritten.replaced
        )
        model, changes = rewritten.model, rewritten.changes
        streams = regions.large_streams(model, survey, every=effort >= Effort.ALL_STREAMS)
        kept: dict[ir.Node, str] = {}
        for region in self._regions(rewritten, survey, streams, effort):
            for node in region.nodes:
                kept.setdefault(node, region.reason)
        for node in model.graph.all_nodes():
            if origin(node) in device_faults:
                kept.setdefault(node, device_faults[origin(node)])
        scalers = self._rescale(model, streams, kept, changes)
        ports = {name for name, dtype in subject.port_types.items() if dtype == FLOAT}
        for node in regions.bridges(model, kept.keys() | scalers, ports).nodes:
            kept.setdefault(node, regions.CONTROL_FLOW if walk.bodies(node) else regions.BRIDGE)
        for node in model.graph.all_nodes():
            if node in kept and any(map(walk.is_float, (*node.inputs, *node.outputs))):
                changes.add(KEEP_FP32, [origin(node)], "kept", kept[node])
        half = subject.convert(model, walk.names([*kept, *scalers]))
        return Candidate(model, half, changes, rewritten.replaced)

    def _rescale(
        self, model: ir.Model, streams: list[Stream], kept: dict[ir.Node, str], changes: Changes
    ) -> list[ir.Node]:
        """Returns the added multiplications, which work in fp32."""
        names, scalers = Names(model), []
        writers = {node for stream in streams for node in stream.writers}
        for node, exponents in list(choose_exponents(model, self._survey, streams, kept)):
            added = rescale(node, exponents, names)
            scalers += added.before + ([added.after] if added.after else [])
            why = "writes to a residual stream" if node in writers else "has values outside fp16's range"
            how = f"runs in fp16 scaled by 2^{sum(exponents)}, and is scaled back in fp32"
            if not sum(exponents):
                how = f"runs in fp16 with its operands scaled by 2^{exponents[0]} and 2^{exponents[1]}"
            changes.add(RESCALE, [origin(node)], "kept", f"It {why}, so it {how}.")
        return scalers

    def _regions(
        self, rewritten: Rewritten, survey: Survey, streams: list[Stream], effort: Effort
    ) -> Iterator[Region]:
        model = rewritten.model
        nodes = {node.name or "": node for node in model.graph.all_nodes()}
        light = [node for node in nodes.values() if node.op_type not in walk.HEAVY_OPS]
        yield from regions.structural_regions(model, survey, streams)
        yield regions.range_region(model, survey)
        yield from self._fault_regions(nodes, rewritten.replaced, effort)
        yield Region(regions.GUARD, [nodes[name] for name in self._brief.guards if name in nodes])
        chosen = [node for node in light if node.name in self._subject.stored_in_fp32]
        yield Region("The uploaded model has these in fp32.", chosen)
        if effort >= Effort.ALL_BUT_MATMULS:
            yield Region(_NOT_ENOUGH, light)

    def _fault_regions(
        self, nodes: dict[str, ir.Node], replaced: dict[str, str], effort: Effort
    ) -> Iterator[Region]:
        """Overflow is left to the survey of the rewritten graph, unless its node cannot be rescaled."""
        for fault in self._brief.faults:
            kind = fault.first.kind
            vanishing = kind == "constant_underflow" and fault.first.size <= FP16.vanishes_up_to
            if kind in OVERFLOW_KINDS and fault.guilty and effort == Effort.GUILTY_MATMULS:
                reached = (
                    nodes[name] for s in fault.suspects for name in walk.names(s.cure) if name in nodes
                )
                yield Region(regions.RANGE, [node for node in reached if not can_rescale(node)])
            if kind in OVERFLOW_KINDS or not (fault.guilty or vanishing):
                continue
            for suspect in fault.suspects:
                if suspect.name in replaced and effort == Effort.TARGETED:
                    continue
                cure = [nodes[name] for name in walk.names(suspect.cure) if name in nodes]
                light = [node for node in cure if node.op_type not in walk.HEAVY_OPS]
                # The full cure for a flipped result is all that precedes it; try the nearest part first.
                flipped = kind == "rounding_flip" and suspect.name in nodes
                if effort == Effort.GUILTY_MATMULS and fault.guilty:
                    near = walk.reach(
                        cure, lambda node: () if node.op_type in walk.HEAVY_OPS else walk.feeders(node)
                    )
                    yield Region(_FAULT_REASONS[kind], near)
                else:
                    yield Region(
                        _FAULT_REASONS[kind], walk.light_cone([nodes[suspect.name]]) if flipped else light
                    )
