"""A graph's constants as arrays: exact, or as their type stores them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir

from halfcheck.gpu.formats import Array, carried, format_of
from halfcheck.gpu.interpreter.one_node import standard_op
from halfcheck.gpu.interpreter.schedule import Schedule

_CONVERT_AFTER_LOOKUP_FROM = 2**16
# Rounding a large weight again in each run is as quick as finding the memory to keep it.
_KEEP_UP_TO_VALUES = 2**14
_KEEP_TRANSPOSED_UP_TO_BYTES = 2**28
_KEPT_KEY = "halfcheck.transposed"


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
        if self._is_kept_transposed(source, reader):
            return _kept(source, "by columns", lambda: standard_op("Transpose", source.numpy()).T)
        if source.dtype == ir.DataType.FLOAT16 and _is_table(source, reader):
            return source.numpy()
        array = carried(source.numpy())
        if source.size <= _KEEP_UP_TO_VALUES:
            self._exact[constant] = array
        return array

    def stored(self, constant: ir.Value, reader: ir.Node | None) -> Any:
        if (known := self._stored.get(constant)) is not None:
            return known
        source, stored_as, array = self._source(constant), format_of(constant), self.exact(constant, reader)
        if stored_as and source.dtype != stored_as.dtype and not _is_table(source, reader):
            if self._is_kept_transposed(source, reader):
                return _kept(source, stored_as.name, partial(stored_as.round, array))
            array = stored_as.round(array)
        if source.size <= _KEEP_UP_TO_VALUES:
            self._stored[constant] = array
        return array

    def _is_kept_transposed(self, source: ir.TensorProtocol, reader: ir.Node | None) -> bool:
        """It is then laid out by columns, so that transposing it copies nothing."""
        return reader in self._transposers and source.dtype == ir.DataType.FLOAT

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


def _is_table(source: ir.TensorProtocol, reader: ir.Node | None) -> bool:
    """Converting the few rows that are looked up gives the same result as converting them all."""
    is_lookup = reader is not None and reader.op_type == "Gather" and not reader.domain
    return is_lookup and source.size >= _CONVERT_AFTER_LOOKUP_FROM


def _kept(source: ir.TensorProtocol, key: str, make: Callable[[], Array]) -> Array:
    """With the weight, which the copies of a graph share."""
    kept: dict[str, Array] = source.meta.setdefault(_KEPT_KEY, {})
    if key not in kept:
        kept[key] = make()
        kept[key].flags.writeable = False
    return kept[key]
