"""Completes a plan whose rules are chosen: first powers of two, then the smallest fp32 regions."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import onnx_ir as ir

from halfcheck.gpu.measure.ranges import Ranges
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.rescale import can_rescale
from halfcheck.rewrites.structure import walk
from halfcheck.rewrites.structure.streams import Stream
from halfcheck.service.audit.compare.comparison import Expectation
from halfcheck.service.audit.diagnose.risks import loses_epsilon
from halfcheck.service.audit.diagnose.suspects import OVERFLOW_KINDS
from halfcheck.service.audit.diagnose.trials import Fault
from halfcheck.service.audit.models.conversion import Converted
from halfcheck.service.audit.repair import regions
from halfcheck.service.audit.repair.plan import KeepFp32, Plan, Risk
from halfcheck.service.audit.repair.regions import Region
from halfcheck.service.audit.repair.scaling import choose_rescales

_RISK_OF_FAULT = {
    "constant_underflow": Risk.GUARD,
    "underflow": Risk.UNDERFLOW,
    "nan": Risk.NAN,
    "cancellation": Risk.CANCELLATION,
    "precision_loss": Risk.DIGITS,
    "rounding_flip": Risk.INDEX,
    "length_change": Risk.LENGTH,
}


class Effort(IntEnum):
    """Each step is tried only when the one before misses the tolerance."""

    TARGETED = 0
    ALL_STREAMS = 1
    ALL_BUT_MATMULS = 2
    HARMFUL_MATMULS = 3


@dataclass(frozen=True)
class Problem:
    """All that a plan may look at."""

    original: Converted
    samples: Sequence[Expectation]
    """Those that are not held out."""
    variants: Sequence[Expectation]
    faults: Sequence[Fault]
    ranges: Ranges
    flops: Mapping[str, int]

    @property
    def expectations(self) -> list[Expectation]:
        return [*self.samples, *self.variants]


@dataclass(frozen=True)
class Draft:
    """A plan that has only its rules, with the fp32 graph that they give."""

    plan: Plan
    model: ir.Model
    ranges: Ranges


def complete(problem: Problem, draft: Draft, effort: Effort, device_faults: Collection[str]) -> Plan:
    """`device_faults` names original nodes that a device gets wrong in half precision."""
    model, converter = draft.model, problem.original.converter
    streams = regions.large_streams(model, draft.ranges, converter.half, every=effort >= Effort.ALL_STREAMS)
    kept: dict[ir.Node, Risk] = {}
    wrong = Region(Risk.DEVICE, [node for node in model.graph.all_nodes() if origin(node) in device_faults])
    for region in (*regions_at_risk(problem, draft, streams, effort), wrong):
        for node in region.nodes:
            kept.setdefault(node, region.risk)
    rescales = choose_rescales(model, draft.ranges, converter.half, streams, kept)
    for node in regions.bridges(model, kept, rescales, converter.port_types):
        kept.setdefault(node, Risk.CONTROL_FLOW if walk.bodies(node) else Risk.BRIDGE)
    remedies = (
        KeepFp32(node.name or "", origin(node), kept[node])
        for node in model.graph.all_nodes()
        if node in kept and any(map(walk.is_float, (*node.inputs, *node.outputs)))
    )
    return replace(draft.plan, rescales=tuple(rescales.values()), kept_fp32=tuple(remedies))


def regions_at_risk(
    problem: Problem, draft: Draft, streams: list[Stream], effort: Effort
) -> Iterator[Region]:
    original, half = problem.original, problem.original.program.half
    nodes = {node.name or "": node for node in draft.model.graph.all_nodes()}
    light = [node for node in nodes.values() if node.op_type not in walk.HEAVY_OPS]
    yield from regions.structural_regions(draft.model, draft.ranges, streams)
    yield regions.range_region(draft.model, draft.ranges, half)
    for fault in problem.faults:
        vanishing = fault.first.kind == "constant_underflow" and fault.first.size <= half.vanishes_up_to
        if fault.harmful or vanishing:
            yield from _fault_regions(fault, nodes, draft.plan.replaced, effort)
    guards = (
        origin(node) for node in original.model.graph.all_nodes() if loses_epsilon(node, original.program)
    )
    yield Region(Risk.GUARD, [nodes[name] for name in guards if name in nodes])
    yield Region(Risk.AS_UPLOADED, [node for node in light if node.name in original.kept_fp32])
    if effort >= Effort.ALL_BUT_MATMULS:
        yield Region(Risk.ROUNDING, light)


def _fault_regions(
    fault: Fault, nodes: dict[str, ir.Node], replaced: Collection[str], effort: Effort
) -> Iterator[Region]:
    """Overflow is left to the ranges of the rewritten graph, unless its node cannot be rescaled."""
    kind, last_resort = fault.first.kind, fault.harmful and effort == Effort.HARMFUL_MATMULS
    for suspect in fault.suspects:
        cure = [nodes[name] for name in walk.names(suspect.cure) if name in nodes]
        if kind in OVERFLOW_KINDS:
            yield Region(Risk.RANGE, [node for node in cure if last_resort and not can_rescale(node)])
        elif last_resort:
            near = walk.reach(cure, lambda node: () if node.op_type in walk.HEAVY_OPS else walk.feeders(node))
            yield Region(_RISK_OF_FAULT[kind], near)
        elif suspect.name in replaced and effort == Effort.TARGETED:
            continue
        elif kind == "rounding_flip" and suspect.name in nodes:
            # The full cure for a flipped result is all that precedes it; try the nearest part first.
            yield Region(Risk.INDEX, walk.feeding_arithmetic([nodes[suspect.name]]))
        else:
            yield Region(_RISK_OF_FAULT[kind], [node for node in cure if node.op_type not in walk.HEAVY_OPS])
