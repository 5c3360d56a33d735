"""The simulated device: fp32 kernels, with every half-precision tensor rounded as it is stored."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import BF16, FP16, Array, Format, carried
from halfcheck.gpu.interpreter.kernels import Kernel, exact_source
from halfcheck.gpu.interpreter.walk import Lanes, Machine, Program
from halfcheck.gpu.runtime import RunError

Feeds = Mapping[str, Any]
Outputs = dict[str, Any]
Observer = Callable[[ir.Node, Sequence[Any], Sequence[Any]], None]
"""Called after each node, with its inputs and outputs."""
DeviceKernel = Callable[[ir.Node, Sequence[Any]], list[Array] | None]

_ROUND_AFTER_LOOKUP_FROM = 2**16
# Rounding a large weight again in each run is as quick as finding the memory to keep it.
_CACHE_ROUNDED_UP_TO = 2**14


@dataclass(frozen=True)
class Profile:
    """How a device departs from computing each node in fp32 and rounding its result."""

    name: str = "simulated"
    kernels: Mapping[str, DeviceKernel] = field(default_factory=dict)
    """By op type, for nodes with an fp16 output. Gets and returns float32 arrays, or None to decline."""
    fused_nodes: Callable[[ir.Model], Collection[str]] = lambda model: ()
    """Names the nodes whose outputs never leave a fused kernel, and so are not rounded."""


IDEAL = Profile()


@dataclass(frozen=True)
class Isolation:
    """Gives some nodes one weakness of half precision, in a graph that is otherwise fp32.

    With all three, a node would be blamed for an overflow that it only inherits, or for ordinary rounding.
    """

    nodes: Collection[str]
    weakness: Literal["overflow", "underflow", "digits"]

    def apply(self, stored_as: Format | None, values: Any) -> Any:
        if stored_as is None or values is None:
            return values
        if self.weakness == "digits":
            return stored_as.round_digits(values)
        rounded = stored_as.round(values)
        lost = (
            np.isinf(rounded) if self.weakness == "overflow" else np.abs(values) < stored_as.smallest_normal
        )
        return np.where(lost, rounded, values)


class Simulator:
    """Runs one typed graph, with its half-precision tensors rounded or left in fp32.

    With `half=BF16`, the graph's fp16 tensors are taken to be bf16.
    """

    def __init__(self, model: ir.Model, half: Format = FP16, seed: int = 0) -> None:
        self.model = model
        self.half = half
        self.program = Program(model, seed)
        self._formats = {ir.DataType.FLOAT16: half, ir.DataType.BFLOAT16: BF16}

    def reference(self, feeds: Feeds, observer: Observer | None = None) -> Outputs:
        """Run with nothing rounded."""
        return self._run(_WideMachine(self, None, observer), feeds)

    def run(self, feeds: Feeds, profile: Profile = IDEAL, observer: Observer | None = None) -> Outputs:
        return self._run(_HalfMachine(self, profile, observer), feeds)

    def attempt(self, feeds: Feeds, only: Isolation | None = None) -> Outputs | RunError:
        """A run whose failure is a result: rounding can push an index out of range or break a shape."""
        try:
            return self._run(_WideMachine(self, only, None), feeds) if only else self.run(feeds)
        except RunError as error:
            return error

    def refused_nodes(self) -> list[ir.Node]:
        """The nodes, among those run so far, that ONNX Runtime's CPU provider cannot run."""
        return [kernel.node for kernel in self.program.kernels if kernel.refused_by_runtime]

    def _run(self, machine: Machine, feeds: Feeds) -> Outputs:
        return {name: lanes[0] for name, lanes in self.program.run(machine, feeds).items()}

    def format_of(self, value: ir.Value | None) -> Format | None:
        """The half-precision format that a tensor is stored in, if any."""
        if value is None or not isinstance(value.type, ir.TensorType):
            return None
        return self._formats.get(value.type.dtype)

    def exact_constant(self, constant: ir.Value) -> Any:
        assert constant.const_value is not None, f"{constant.name} has no value"
        return carried(exact_source(constant.const_value).numpy())

    def stored_constant(self, constant: ir.Value, reader: ir.Node | None) -> Any:
        stored_as = self.format_of(constant)
        assert constant.const_value is not None, f"{constant.name} has no value"
        source = exact_source(constant.const_value)
        if stored_as is None or (stored_as is FP16 and source.dtype == ir.DataType.FLOAT16):
            return self.exact_constant(constant)
        if reader is not None and reader.op_type == "Gather" and source.size >= _ROUND_AFTER_LOOKUP_FROM:
            # Rounding the few rows that are looked up gives the same result as rounding the table.
            return self.exact_constant(constant)
        if source.size > _CACHE_ROUNDED_UP_TO:
            return stored_as.round(self.exact_constant(constant))
        if stored_as.name not in source.meta:
            source.meta[stored_as.name] = stored_as.round(self.exact_constant(constant))
        return source.meta[stored_as.name]

    def store(self, node: ir.Node, results: Sequence[Any]) -> list[Any]:
        """A node's results, rounded to their types."""
        return [
            stored_as.round(result) if (stored_as := self.format_of(value)) and result is not None else result
            for value, result in zip(node.outputs, results, strict=True)
        ]

    def shorten(self, value: ir.Value | None, given: Any) -> Any:
        """A sound fp32 activation as a half-precision node receives it: fewer digits, but in range."""
        stored_as = self.format_of(value)
        if stored_as is None or value is None or value.is_initializer() or not isinstance(given, np.ndarray):
            return given
        return stored_as.round_digits(given)


class _HalfMachine:
    def __init__(self, simulator: Simulator, profile: Profile, observer: Observer | None) -> None:
        self._simulator = simulator
        self._device_kernels = profile.kernels
        self._fused = frozenset(profile.fused_nodes(simulator.model))
        self._observer = observer

    def load(self, constant: ir.Value, reader: ir.Node | None) -> Lanes:
        return (self._simulator.stored_constant(constant, reader),)

    def execute(self, kernel: Kernel, inputs: Sequence[Lanes | None]) -> Sequence[Lanes]:
        node, simulator = kernel.node, self._simulator
        arrays = [lanes and lanes[0] for lanes in inputs]
        device_kernel = self._device_kernels.get(node.op_type)
        on_device = device_kernel and simulator.format_of(node.outputs[0]) and device_kernel(node, arrays)
        results = on_device or kernel(arrays)
        # Rearranged values are rounded already, unless a fusion left them wide.
        if node.name not in self._fused and (self._fused or not kernel.rearranges):
            results = simulator.store(node, results)
        if self._observer:
            self._observer(node, arrays, results)
        return [(result,) for result in results]


class _WideMachine:
    def __init__(self, simulator: Simulator, only: Isolation | None, observer: Observer | None) -> None:
        self._simulator = simulator
        self._only = only
        self._observer = observer

    def load(self, constant: ir.Value, reader: ir.Node | None) -> Lanes:
        simulator, only = self._simulator, self._only
        if only is None or reader is None or reader.name not in only.nodes:
            return (simulator.exact_constant(constant),)
        if only.weakness == "digits":
            return (simulator.stored_constant(constant, reader),)
        return (only.apply(simulator.format_of(constant), simulator.exact_constant(constant)),)

    def execute(self, kernel: Kernel, inputs: Sequence[Lanes | None]) -> Sequence[Lanes]:
        node, simulator, only = kernel.node, self._simulator, self._only
        arrays = [lanes and lanes[0] for lanes in inputs]
        if only is None or node.name not in only.nodes:
            results = kernel(arrays)
        else:
            exact = kernel(
                list(map(simulator.shorten, node.inputs, arrays)) if only.weakness == "digits" else arrays
            )
            results = list(map(only.apply, map(simulator.format_of, node.outputs), exact))
        if self._observer:
            self._observer(node, arrays, results)
        return [(result,) for result in results]


def simulate(model: ir.Model, feeds: Feeds, profile: Profile = IDEAL) -> Outputs:
    """The outputs of a typed graph in true half precision. Half-precision outputs come as float32."""
    return Simulator(model).run(feeds, profile)


def run_reference(model: ir.Model, feeds: Feeds) -> Outputs:
    """The outputs of the same graph widened to fp32."""
    return Simulator(model).reference(feeds)
