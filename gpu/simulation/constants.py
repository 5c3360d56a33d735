"""A graph's constants as arrays: exact, or as their type stores them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import Array, carried, format_of
from halfcheck.gpu.interpreter.one_node import standard_op
from halfcheck.gpu.interpreter.schedule import Schedule

_ROUND_AFTER_LOOKUP_FROM = 2**16
# Rounding a large weight again in each run is as quick as finding the memory to keep it.
_KEEP_UP_TO_VALUES = 2**14
_KEEP_TRANSPOSED_UP_TO_BYTES = 2**28
_TRANSPOSED_KEY = "halfcheck.transposed"


class Constants:
    def __init__(self, schedule: Schedule) -> None:
        self._source_of = schedule.source_of
        self._exact: dict[ir.Value, Any] = {}
        self._stored: dict[ir.Value, Any] = {}
        self._transposers = _weight_transposers(schedule)

    def exact(self, constant: ir.Value, reader: ir.Node | None = None) -> Any:
        if (known := self._exact.get(constant)) is not None:
            return known
        source = self._source(constant)
        if reader in self._transposers and source.dtype == ir.DataType.FLOAT:
            return _by_columns(source)
        array = carried(source.numpy())
        if source.size <= _KEEP_UP_TO_VALUES:
            self._exact[constant] = array
        return array

    def stored(self, constant: ir.Value, reader: ir.Node | None) -> Any:
        if (known := self._stored.get(constant)) is not None:
            return known
        source, stored_as, array = self._source(constant), format_of(constant), self.exact(constant, reader)
        # Rounding the few rows that are looked up gives the same result as rounding the table.
        is_table = (
            reader is not None and reader.op_type == "Gather" and source.size >= _ROUND_AFTER_LOOKUP_FROM
        )
        if stored_as and source.dtype != stored_as.dtype and not is_table:
            array = stored_as.round(array)
        if source.size <= _KEEP_UP_TO_VALUES:
            self._stored[constant] = array
        return array

    def _source(self, constant: ir.Value) -> ir.TensorProtocol:
        assert constant.const_value is not None, f"{constant.name} has no value"
        return self._source_of(constant.const_value)


def _weight_transposers(schedule: Schedule) -> set[ir.Node]:
    """A tied embedding is transposed in every run, which can take longer than all the rest of it."""
    nodes, room = set(), _KEEP_TRANSPOSED_UP_TO_BYTES
    for step in schedule.steps[schedule.model.graph]:
        if step.loads and step.node.op_type == "Transpose" and (weight := step.loads[0][1].const_value):
            swaps = len(weight.shape) == 2 and list(step.node.attributes.get_ints("perm") or [1, 0]) == [1, 0]
            if swaps and weight.size > _KEEP_UP_TO_VALUES and (room := room - 4 * weight.size) >= 0:
                nodes.add(step.node)
    return nodes


def _by_columns(source: ir.TensorProtocol) -> Array:
    """The same matrix, laid out so that transposing it copies nothing."""
    if _TRANSPOSED_KEY not in source.meta:
        transposed = standard_op("Transpose", source.numpy())
        transposed.flags.writeable = False
        source.meta[_TRANSPOSED_KEY] = transposed.T
    return np.asarray(source.meta[_TRANSPOSED_KEY])
