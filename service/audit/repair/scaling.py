"""Chooses the powers of two that keep each MatMul and Conv within fp16's range."""

import math
from collections.abc import Collection, Iterator

import onnx_ir as ir

from halfcheck.gpu.formats import FP16
from halfcheck.gpu.measure.ranges import Size, Survey
from halfcheck.rewrites.rescale import can_rescale
from halfcheck.rewrites.structure.streams import Stream
from halfcheck.service.audit.diagnose.risks import LEAST_HEADROOM
from halfcheck.service.audit.repair.regions import STREAM_HEADROOM, out_of_range, stream_peak

_HEADROOM = 16.0
# Typical values this far above the subnormals lose nothing that rounding would not lose anyway.
_LOWEST_TYPICAL = 16 * FP16.smallest_normal


def choose_exponents(
    model: ir.Model, survey: Survey, streams: list[Stream], in_fp32: Collection[ir.Node]
) -> Iterator[tuple[ir.Node, tuple[int, int]]]:
    """The nodes that need rescaling, with the exponent for each of their two operands."""
    shared: dict[ir.Node, int] = {}
    for stream in streams:
        exponent = _stream_exponent(stream, survey)
        shared |= dict.fromkeys(stream.writers, exponent)
    for node in model.graph.all_nodes():
        if node in in_fp32 or not can_rescale(node):
            continue
        left, right, *bias = (value for value in node.inputs if value is not None)
        values = (left, right, node.outputs[0], *bias)
        too_small = any(0 < survey.size(value).typical < FP16.smallest_normal for value in values[:3])
        if shared.get(node) or too_small or any(out_of_range(value, survey) for value in values):
            result = Size(max(map(survey.peak, values[2:])), survey.size(node.outputs[0]).typical)
            exponents = _split(survey.size(left), survey.size(right), result, shared.get(node))
            if any(exponents):
                yield node, exponents


def _highest(peak: float, headroom: float) -> float:
    return math.floor(math.log2(FP16.largest / headroom / peak)) if peak else math.inf


def _lowest(size: Size) -> float:
    return math.ceil(math.log2(_LOWEST_TYPICAL / size.typical)) if size.typical else -math.inf


def _nearest(wanted: float, size: Size) -> int:
    """The exponent nearest to `wanted` that keeps a tensor in range, or at least from overflowing."""
    return int(min(max(wanted, _lowest(size)), _highest(size.peak, _HEADROOM)))


def _stream_exponent(stream: Stream, survey: Survey) -> int:
    """One scale for all writers: any of them may be the one that another input drives hardest."""
    peak = stream_peak(stream, survey)
    quietest = max((_lowest(survey.size(node.outputs[0])) for node in stream.writers), default=-math.inf)
    return int(min(0, max(_highest(peak, STREAM_HEADROOM), quietest), _highest(peak, LEAST_HEADROOM)))


def _split(left: Size, right: Size, result: Size, wanted: int | None) -> tuple[int, int]:
    sizes = (left, right)
    exponents = [_nearest(0, size) for size in sizes]
    total = _nearest(sum(exponents) if wanted is None else wanted, result)
    # Of a weight and an activation, the right operand is usually the weight, where scaling is free.
    while sum(exponents) > total:
        room = [exponent - _lowest(size) for exponent, size in zip(exponents, sizes, strict=True)]
        exponents[1 if room[1] > 0 or room[1] >= room[0] else 0] -= 1
    while sum(exponents) < total:
        room = [_highest(size.peak, _HEADROOM) - e for e, size in zip(exponents, sizes, strict=True)]
        exponents[1 if room[1] > 0 or room[1] >= room[0] else 0] += 1
    return exponents[0], exponents[1]
