"""The simulated device: fp32 kernels, with every half-precision tensor rounded as it is stored."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import FP16, Format, carried
from halfcheck.gpu.interpreter import walk
from halfcheck.gpu.interpreter.checkpoints import Checkpoints
from halfcheck.gpu.interpreter.kernels import Kernel
from halfcheck.gpu.interpreter.schedule import Schedule
from halfcheck.gpu.interpreter.steps import stepping_of
from halfcheck.gpu.interpreter.walk import Sides
from halfcheck.gpu.runtime import RunError
from halfcheck.gpu.simulation.arithmetic import IDEAL, Arithmetic, Departures
from halfcheck.gpu.simulation.rounding import (
    PartialRounding,
    Weakness,
    format_of,
    shortened,
    stored_constant,
    stored_results,
)

Feeds = Mapping[str, Any]
Outputs = dict[str, Any]
Observer = Callable[[ir.Node, Sequence[Any], Sequence[Any]], None]
"""Called after each node, with its inputs and outputs."""


@dataclass(frozen=True)
class Program:
    """A scheduled graph, with its number format and its device's arithmetic."""

    schedule: Schedule
    half: Format = FP16
    arithmetic: Arithmetic = IDEAL
    only: PartialRounding | None = None
    departures: Departures = field(default=Departures(), compare=False)

    @property
    def model(self) -> ir.Model:
        return self.schedule.model

    def on(self, arithmetic: Arithmetic) -> Self:
        """A device that computes this graph as the ideal one does gives the ideal program."""
        if arithmetic not in self.schedule.derived:
            self.schedule.derived[arithmetic] = arithmetic.departures(self.model)
        departures = self.schedule.derived[arithmetic]
        departs = departures.kernels or departures.fused
        return replace(self, arithmetic=arithmetic if departs else IDEAL, departures=departures)

    def rounding_only(self, nodes: Iterable[str], weakness: Weakness | None = None) -> Self:
        return replace(self, only=PartialRounding(frozenset(nodes), weakness))

    def unrounded(self) -> Self:
        return self.on(IDEAL).rounding_only(())

    def run(self, feeds: Feeds, observer: Observer | None = None) -> Outputs:
        """Half-precision outputs come as float32."""
        return walk.run(self.schedule, _Machine(self, observer), self._stored(feeds))[0]

    def attempt(self, feeds: Feeds, checkpoints: Checkpoints | None = None) -> Outputs | RunError:
        """A run whose failure is a result: rounding can push an index out of range or break a shape.

        With `checkpoints`, a partly rounded program starts near its first rounded node.
        """
        try:
            if checkpoints and self.only and not stepping_of(feeds):
                return walk.resume(self.schedule, _Machine(self, None), feeds, checkpoints, self.only.nodes)
            return self.run(feeds)
        except RunError as error:
            return error

    def exact_constant(self, constant: ir.Value) -> Any:
        return carried(self._source(constant).numpy())

    def constant(self, constant: ir.Value, reader: ir.Node | None) -> Any:
        only = self.only
        if only and (reader is None or reader.name not in only.nodes):
            return self.exact_constant(constant)
        if only and only.weakness and only.weakness is not Weakness.DIGITS:
            return only.weakness.apply(constant, self.exact_constant(constant))
        return stored_constant(constant, self._source(constant), reader)

    def compute(self, kernel: Kernel, inputs: Sequence[Any]) -> list[Any]:
        """A node's results as the device works them out, before they are stored."""
        device_kernel = self.departures.kernels.get(kernel.node)
        return (device_kernel and device_kernel(kernel.node, inputs)) or kernel(inputs)

    def store(self, kernel: Kernel, results: list[Any]) -> list[Any]:
        fused = self.departures.fused
        # Rearranged values are rounded already, unless a fusion left them in fp32.
        if kernel.node in fused or (kernel.rearranges and not fused):
            return results
        return stored_results(kernel.node, results)

    def execute(self, kernel: Kernel, inputs: Sequence[Any]) -> list[Any]:
        node, only = kernel.node, self.only
        if only and node.name not in only.nodes:
            return kernel(inputs)
        if only is None or only.weakness is None:
            return self.store(kernel, self.compute(kernel, inputs))
        if only.weakness is Weakness.DIGITS:
            inputs = list(map(shortened, node.inputs, inputs))
        return list(map(only.weakness.apply, node.outputs, kernel(inputs)))

    def _stored(self, feeds: Feeds) -> Feeds:
        """A half-precision input rounds what it is fed."""
        formats = {} if self.only else {value.name: format_of(value) for value in self.model.graph.inputs}
        rounded = {
            k: half.round(v) for k, v in feeds.items() if (half := formats.get(k)) and v.dtype == np.float32
        }
        stored: Any = copy(feeds)
        stored.update(rounded)
        return stored  # type: ignore[no-any-return]

    def _source(self, constant: ir.Value) -> ir.TensorProtocol:
        assert constant.const_value is not None, f"{constant.name} has no value"
        return self.schedule.source_of(constant.const_value)


@dataclass(frozen=True)
class _Machine:
    program: Program
    observer: Observer | None

    def load(self, constant: ir.Value, reader: ir.Node | None) -> Sides:
        return (self.program.constant(constant, reader),)

    def execute(self, kernel: Kernel, inputs: Sequence[Sides | None]) -> Sequence[Sides]:
        arrays = [sides and sides[0] for sides in inputs]
        results = self.program.execute(kernel, arrays)
        if self.observer:
            self.observer(kernel.node, arrays, results)
        return [(result,) for result in results]


def simulate(model: ir.Model, feeds: Feeds, arithmetic: Arithmetic = IDEAL) -> Outputs:
    """The outputs of a typed graph in true half precision."""
    return Program(Schedule(model)).on(arithmetic).run(feeds)


def run_reference(model: ir.Model, feeds: Feeds) -> Outputs:
    """The outputs of the same graph with no result rounded."""
    return Program(Schedule(model)).unrounded().run(feeds)
