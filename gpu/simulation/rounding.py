"""Rounds tensors and constants to the types that a graph gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import FORMAT_OF_TYPE, Format, carried

_ROUND_AFTER_LOOKUP_FROM = 2**16
# Rounding a large weight again in each run is as quick as finding the memory to keep it.
_CACHE_ROUNDED_UP_TO = 2**14


class Weakness(Enum):
    """With all three, a node would be blamed for an overflow that it inherits, or for ordinary rounding."""

    OVERFLOW = auto()
    UNDERFLOW = auto()
    DIGITS = auto()

    def apply(self, value: ir.Value, values: Any) -> Any:
        stored_as = format_of(value)
        if stored_as is None or values is None:
            return values
        if self is Weakness.DIGITS:
            return stored_as.round_digits(values)
        rounded = stored_as.round(values)
        lost = np.isinf(rounded) if self is Weakness.OVERFLOW else np.abs(values) < stored_as.smallest_normal
        return np.where(lost, rounded, values)


@dataclass(frozen=True)
class PartialRounding:
    """Only these nodes are rounded, in a graph that is otherwise fp32."""

    nodes: frozenset[str]
    weakness: Weakness | None = None
    """None for all that half precision and the device do to them."""


def format_of(value: ir.Value | None) -> Format | None:
    """The half-precision format that a tensor is stored in, if any."""
    if value is None or not isinstance(value.type, ir.TensorType):
        return None
    return FORMAT_OF_TYPE.get(value.type.dtype)


def stored_results(node: ir.Node, results: Sequence[Any]) -> list[Any]:
    return [
        stored_as.round(result) if (stored_as := format_of(value)) and result is not None else result
        for value, result in zip(node.outputs, results, strict=True)
    ]


def stored_constant(constant: ir.Value, source: ir.TensorProtocol, reader: ir.Node | None) -> Any:
    """`source` holds the constant's values before rounding."""
    stored_as = format_of(constant)
    # Rounding the few rows that are looked up gives the same result as rounding the table.
    is_table = reader is not None and reader.op_type == "Gather" and source.size >= _ROUND_AFTER_LOOKUP_FROM
    if stored_as is None or source.dtype == stored_as.dtype or is_table:
        return carried(source.numpy())
    if source.size > _CACHE_ROUNDED_UP_TO:
        return stored_as.round(carried(source.numpy()))
    if stored_as.name not in source.meta:
        source.meta[stored_as.name] = stored_as.round(carried(source.numpy()))
    return source.meta[stored_as.name]


def shortened(value: ir.Value | None, given: Any) -> Any:
    """A sound fp32 activation as a half-precision node receives it: fewer digits, but in range."""
    stored_as = format_of(value)
    if stored_as is None or value is None or value.is_initializer() or not isinstance(given, np.ndarray):
        return given
    return stored_as.round_digits(given)
