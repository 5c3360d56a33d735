"""The size of every float tensor over a few fp32 runs: all that planning a repair needs of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from halfcheck.gpu.formats import Array, carried
from halfcheck.gpu.interpreter.shortcuts import rearranges
from halfcheck.gpu.measure import statistics


@dataclass(frozen=True)
class Size:
    peak: float = 0.0
    """The largest finite magnitude in any run."""
    typical: float = 0.0
    """The root mean square, in the run where that is lowest but not zero."""

    def join(self, other: "Size") -> "Size":
        return Size(max(self.peak, other.peak), statistics.least_above_zero(self.typical, other.typical))


def size_of(values: Array) -> Size:
    bounds = statistics.value_range(values)
    return Size(bounds.peak, statistics.root_mean_square(values, bounds))


class Survey:
    """An observer for `Simulator.reference`. Values go by name, so it answers for copies of the graph."""

    def __init__(self) -> None:
        self._sizes: dict[str | None, Size] = {}

    def __call__(self, node: ir.Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        source = node.inputs[0] if rearranges(node) else None
        if source is not None and source.name in self._sizes and _has_kernel(source.producer()):
            self._sizes[node.outputs[0].name] = self._sizes[source.name]
            return
        seen = list(zip(node.outputs, outputs, strict=True))
        for value, array in zip(node.inputs, inputs, strict=True):
            # Inputs of a graph or a loop body, and results of control flow, have no kernel to report them.
            if value is not None and value.const_value is None and not _has_kernel(value.producer()):
                seen.append((value, array))
        for value, array in seen:
            if statistics.is_float_array(array):
                self.record(value.name, size_of(array))

    def record(self, name: str | None, size: Size) -> None:
        self._sizes[name] = self._sizes.get(name, Size()).join(size)

    def size(self, value: ir.Value) -> Size:
        """Zero for a value that no run computed."""
        if value.const_value is None:
            return self._sizes.get(value.name, Size())
        if "size" not in value.const_value.meta:
            array = carried(value.const_value.numpy())
            value.const_value.meta["size"] = size_of(array) if statistics.is_float_array(array) else Size()
        size: Size = value.const_value.meta["size"]
        return size

    def peak(self, value: ir.Value) -> float:
        return self.size(value).peak


def _has_kernel(node: ir.Node | None) -> bool:
    return node is not None and node.op_type not in {"If", "Loop", "Scan", "SequenceMap"}
