"""Chooses the powers of two that keep each MatMul and Conv within fp16's range."""

import math
from collections.abc import Collection

import onnx_ir as ir

from halfcheck.gpu.formats import Format
from halfcheck.gpu.measure.ranges import Ranges, Size
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.rescale import can_rescale
from halfcheck.rewrites.structure.streams import Stream
from halfcheck.service.audit.repair.plan import Rescale
from halfcheck.service.audit.repair.regions import out_of_range, stream_peak
from halfcheck.service.audit.thresholds import (
    LEAST_HEADROOM,
    RESCALED_HEADROOM,
    STREAM_HEADROOM,
    SUBNORMAL_MARGIN,
)


def choose_rescales(
    model: ir.Model, ranges: Ranges, half: Format, streams: list[Stream], in_fp32: Collection[ir.Node]
) -> dict[ir.Node, Rescale]:
    """A node whose values are unknown is left as it is: no scale is right for it."""
    shared = {node: _stream_exponent(stream, ranges, half) for stream in streams for node in stream.writers}
    rescales = {}
    for node in model.graph.all_nodes():
        if node in in_fp32 or not can_rescale(node):
            continue
        left, right, *bias = (value for value in node.inputs if value is not None)
        values = (left, right, node.outputs[0], *bias)
        if math.isinf(max(map(ranges.peak, values))):
            continue
        too_small = any(0 < ranges.size(value).typical < half.smallest_normal for value in values[:3])
        if shared.get(node) or too_small or any(out_of_range(value, ranges, half) for value in values):
            result = Size(max(map(ranges.peak, values[2:])), ranges.size(node.outputs[0]).typical)
            exponents = _split(ranges.size(left), ranges.size(right), result, shared.get(node), half)
            if any(exponents):
                rescales[node] = Rescale(node.name or "", origin(node), exponents, node in shared)
    return rescales


def _highest(peak: float, half: Format, headroom: float = RESCALED_HEADROOM) -> float:
    return math.floor(math.log2(half.largest / headroom / peak)) if 0 < peak < math.inf else math.inf


def _lowest(size: Size, half: Format) -> float:
    return (
        math.ceil(math.log2(SUBNORMAL_MARGIN * half.smallest_normal / size.typical))
        if size.typical
        else -math.inf
    )


def _nearest(wanted: float, size: Size, half: Format) -> int:
    """The exponent nearest to `wanted` that keeps a tensor in range, or at least from overflowing."""
    return int(min(max(wanted, _lowest(size, half)), _highest(size.peak, half)))


def _stream_exponent(stream: Stream, ranges: Ranges, half: Format) -> int:
    """One scale for all writers: any of them may be the one that another input drives hardest."""
    peak = stream_peak(stream, ranges)
    quietest = max(
        (_lowest(ranges.size(node.outputs[0]), half) for node in stream.writers), default=-math.inf
    )
    return int(
        min(0, max(_highest(peak, half, STREAM_HEADROOM), quietest), _highest(peak, half, LEAST_HEADROOM))
    )


def _split(left: Size, right: Size, result: Size, wanted: int | None, half: Format) -> tuple[int, int]:
    sizes = (left, right)
    exponents = [_nearest(0, size, half) for size in sizes]
    total = _nearest(sum(exponents) if wanted is None else wanted, result, half)
    # Of a weight and an activation, the right operand is usually the weight, where scaling is free.
    while sum(exponents) > total:
        room = [exponent - _lowest(size, half) for exponent, size in zip(exponents, sizes, strict=True)]
        exponents[1 if room[1] > 0 or room[1] >= room[0] else 0] -= 1
    while sum(exponents) < total:
        room = [_highest(size.peak, half) - e for e, size in zip(exponents, sizes, strict=True)]
        exponents[1 if room[1] > 0 or room[1] >= room[0] else 0] += 1
    return exponents[0], exponents[1]
