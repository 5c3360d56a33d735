"""Decides which nodes of an fp32 graph must stay in fp32, and why."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from halfcheck.gpu.formats import FP16
from halfcheck.gpu.measure.ranges import Survey
from halfcheck.rewrites.builder import RULE_KEY
from halfcheck.rewrites.structure import chains, walk
from halfcheck.rewrites.structure.norms import norm_statistics
from halfcheck.rewrites.structure.streams import Stream, residual_streams
from halfcheck.service.audit.diagnose.risks import LEAST_HEADROOM

STREAM_HEADROOM = 256.0
"""Real sentences have moved a stream's peak fifty-fold, so a stream is given far more than the usual room."""

NORM = "A norm squares its input, so ordinary activations overflow it, and its epsilon can vanish."
EXPONENTIAL = "An unbounded exponential overflows from an input of 11."
INDEX = "This arithmetic ends in an index or a size, where one rounding gives another result."
LENGTH = "This computes a length, where one rounding changes the shape of the output."
ANGLE = "This arithmetic ends in a sine or cosine, which needs more digits than fp16 has for large angles."
STREAM = "Nothing bounds a residual stream, and other inputs can make it far larger than the samples did."
RANGE = f"These values come within {LEAST_HEADROOM:g}x of overflow, or pass it."
GUARD = "An epsilon here vanishes in fp16."
CONTROL_FLOW = "Its body has nodes in fp32, and their values pass through it."
BRIDGE = "These only carry values between fp32 nodes; in fp16 they would round them on the way."


@dataclass(frozen=True)
class Region:
    reason: str
    nodes: list[ir.Node]
    replaceable: bool = True
    """Whether a rule could take its place."""
    whole: bool = False
    """Whether such a rule must cover all of it."""


def out_of_range(value: ir.Value, survey: Survey) -> bool:
    """A constant never changes, so it needs no headroom."""
    limit = FP16.largest if value.const_value is not None else FP16.largest / LEAST_HEADROOM
    return survey.peak(value) > limit


def large_streams(model: ir.Model, survey: Survey, *, every: bool = False) -> list[Stream]:
    norm_nodes = {node for norm in norm_statistics(model) for node in norm}
    return [
        stream
        for stream in residual_streams(model, norm_nodes)
        if every or stream_peak(stream, survey) * STREAM_HEADROOM > FP16.largest
    ]


def stream_peak(stream: Stream, survey: Survey) -> float:
    return max(survey.peak(node.outputs[0]) for node in stream.nodes + stream.writers)


def structural_regions(model: ir.Model, survey: Survey, streams: list[Stream]) -> Iterator[Region]:
    """What needs fp32 for its place in the graph, whether or not a sample broke it."""
    yield Region(LENGTH, chains.length_chains(model), replaceable=False)
    yield Region(INDEX, chains.index_chains(model), replaceable=False)
    yield Region(ANGLE, chains.angle_chains(model, survey.peak), replaceable=False)
    norms = norm_statistics(model)
    in_a_norm = {node for norm in norms for node in norm}
    for stream in streams:
        carriers = walk.reach(
            stream.nodes, lambda n: (r for r in walk.readers(n) if r.op_type in walk.MOVING_OPS)
        )
        users = _light(reader for node in carriers for reader in walk.readers(node))
        yield Region(STREAM, carriers + [user for user in users if user not in in_a_norm], replaceable=False)
    on_a_stream = {reader for s in streams for node in s.nodes for reader in walk.readers_past_casts(node)}
    for norm in norms:
        if not any(map(_already_guarded, norm)):
            yield Region(NORM, norm, replaceable=on_a_stream.isdisjoint(norm), whole=True)
    for chain in chains.exponential_chains(model, survey.peak):
        yield Region(EXPONENTIAL, chain)


def _already_guarded(node: ir.Node) -> bool:
    return node.metadata_props.get(RULE_KEY) == "max_scaled_norm"


def range_region(model: ir.Model, survey: Survey) -> Region:
    """Every node that reads or writes a value too large for fp16, other than on its way into a flat tail."""
    nodes = []
    for node in model.graph.all_nodes():
        values = [*walk.float_inputs(node), *filter(walk.is_float, node.outputs)]
        large = (value for value in values if out_of_range(value, survey))
        if node.op_type not in walk.SHAPE_OPS and any(not _saturates(value) for value in large):
            nodes.append(node)
    return Region(RANGE, _light(nodes))


def _saturates(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and producer.op_type not in walk.HEAVY_OPS and chains.only_saturates(producer)


def _light(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [node for node in nodes if node.op_type not in walk.HEAVY_OPS]


def bridges(model: ir.Model, kept: Collection[ir.Node], fp32_ports: Collection[str]) -> Region:
    """Nodes that only move values from fp32 to fp32, and control flow that has fp32 nodes inside."""
    nodes = list(model.graph.all_nodes())
    carrying: set[ir.Node] = set()
    for node in nodes:
        sources = walk.activations(node)
        if node.op_type in walk.MOVING_OPS and node not in kept and walk.is_float(node.outputs[0]):
            wide = (v.producer() in kept or v.producer() in carrying or v.name in fp32_ports for v in sources)
            if any(wide) or (not sources and node.op_type == "Cast"):
                carrying.add(node)
    found: set[ir.Node] = set()
    for node in reversed(nodes):
        leaves = any(value.name in fp32_ports for value in node.outputs)
        if (node in carrying and (leaves or any(r in kept or r in found for r in walk.readers(node)))) or any(
            inner in kept for body in walk.bodies(node) for inner in body.all_nodes()
        ):
            found.add(node)
    return Region(BRIDGE, [node for node in nodes if node in found])
