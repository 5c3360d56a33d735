"""x / sqrt(mean(x ^ 2) + eps)  ->  u / sqrt(mean(u ^ 2) + (sqrt(eps) / s) ^ 2),  with u = x / s

This holds for any s > 0. With s the larger of the row's largest |x| and sqrt(eps), no term exceeds 1 and
one of them is 1, so nothing overflows and the sum cannot vanish. L2 norms and their guards scale alike.
"""

import math

import onnx_ir as ir

from halfcheck.rewrites.builder import Builder
from halfcheck.rewrites.rule import Context, Match, Purpose, Rule
from halfcheck.rewrites.rules.patterns.norms import NORM_ROOTS, Norm, find_norm
from halfcheck.rewrites.rules.patterns.values import FP16_SMALLEST_NORMAL


def match(node: ir.Node, context: Context) -> Match | None:
    norm = find_norm(node)
    return None if norm is None else Match(node, [norm.x, norm.squared], lambda b: _build(b, norm))


def _build(b: Builder, norm: Norm) -> ir.Value:
    inner = math.sqrt(norm.inner.epsilon) if norm.inner else 0.0
    outer = norm.outer.epsilon if norm.outer else 0.0
    floor = max(inner, outer)
    peak = b.over_axes("ReduceMax", b.op("Abs", norm.x), norm.axes)
    scale = b.op("Max", peak, floor) if floor else peak
    # Where fp16 may lose the floor, a row of zeros is divided by 1 instead.
    nonzero = b.op("Greater", peak, 0) if floor < FP16_SMALLEST_NORMAL else None
    if nonzero:
        scale = b.op("Where", nonzero, scale, 1)

    unit = b.op("Div", norm.x, scale)
    total = b.over_axes("ReduceMean" if norm.is_mean else "ReduceSum", b.square(unit), norm.axes)
    if norm.inner and inner:
        total = b.op(norm.inner.op_type, total, b.square(b.op("Div", inner, scale)))
    length = b.op("Sqrt", total)
    if norm.outer and outer:
        length = b.op(norm.outer.op_type, length, b.op("Div", outer, scale))
    return b.op("Div", unit, b.op("Where", nonzero, length, 1) if nonzero else length)


RULE = Rule(
    "max_scaled_norm",
    "Scales a decomposed RMS, layer or L2 norm by each row's largest value",
    NORM_ROOTS,
    match,
    purpose=Purpose.NORM_RANGE,
)
