"""Runs a graph in fp32 and in half precision side by side, and measures every tensor on the way.

Each node can also run a third time, in half precision on the sound fp32 inputs. That is its own error,
apart from what it inherited, and it shows a fault that an earlier one would hide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import Array
from halfcheck.gpu.interpreter.flops import node_flops
from halfcheck.gpu.interpreter.kernels import Kernel
from halfcheck.gpu.interpreter.walk import Lanes
from halfcheck.gpu.measure import statistics
from halfcheck.gpu.measure.statistics import Baseline, Magnitudes, Range, is_float_array
from halfcheck.gpu.runtime import RunError
from halfcheck.gpu.simulation.program import Feeds, Outputs, Simulator

_STEP_OPS = frozenset({"Floor", "Ceil", "Round", "Sign"})
# One row may stray this much further than the whole tensor before it counts the same.
_ROW_ALLOWANCE = 10


@dataclass(frozen=True)
class OwnError:
    total: float = 0.0
    from_inputs: float = 0.0
    """What rounding the inputs and constants did to the result, before that was rounded itself."""
    from_underflow: float = 0.0
    """The worst row's loss to subnormals and zeros when the fp32 result is stored."""
    new_nan: bool = False

    def join(self, other: "OwnError") -> "OwnError":
        return OwnError(
            max(self.total, other.total),
            max(self.from_inputs, other.from_inputs),
            max(self.from_underflow, other.from_underflow),
            self.new_nan or other.new_nan,
        )


@dataclass(frozen=True)
class TensorMeasure:
    shape: tuple[int, ...]
    range: Range
    typical: float
    """The root mean square. Of several runs, the lowest that is not zero."""
    magnitudes: Magnitudes
    error: float
    own: OwnError | None

    def join(self, other: "TensorMeasure") -> "TensorMeasure":
        return TensorMeasure(
            self.shape,
            self.range.join(other.range),
            statistics.least_above_zero(self.typical, other.typical),
            self.magnitudes.join(other.magnitudes),
            max(self.error, other.error),
            self.own and other.own and self.own.join(other.own),
        )


@dataclass
class Measurement:
    tensors: dict[ir.Value, TensorMeasure] = field(default_factory=dict)
    flips: dict[ir.Node, tuple[int, int]] = field(default_factory=dict)
    """For nodes that turn floats into whole numbers or decisions: results that changed, and their total."""
    flops: dict[ir.Node, int] = field(default_factory=dict)

    def record(self, value: ir.Value, measure: TensorMeasure) -> None:
        earlier = self.tensors.get(value)
        self.tensors[value] = earlier.join(measure) if earlier else measure

    def absorb(self, other: "Measurement") -> None:
        for value, measure in other.tensors.items():
            self.record(value, measure)
        self.flips |= other.flips
        self.flops |= other.flops


@dataclass(frozen=True)
class TwinRun:
    reference: Outputs
    half: Outputs | RunError
    """The half-precision outputs, or why that run failed where the fp32 one did not."""
    measurement: Measurement


def run_twin(simulator: Simulator, feeds: Feeds, *, own_errors: bool) -> TwinRun:
    machine = _TwinMachine(simulator, own_errors)
    outputs = simulator.program.run(machine, feeds, lanes=2)
    reference = {name: lanes[0] for name, lanes in outputs.items()}
    half: Outputs | RunError = {name: lanes[1] for name, lanes in outputs.items()}
    # The half lane was made to follow the fp32 one. Where it may have gone its own way, let it.
    steered = len(simulator.program.steps) > 1 and machine.measurement.flips
    if machine.realigned or steered:
        half = simulator.attempt(feeds)
    return TwinRun(reference, half, machine.measurement)


class _TwinMachine:
    def __init__(self, simulator: Simulator, own_errors: bool) -> None:
        self.measurement = Measurement()
        self.realigned = False
        self._simulator = simulator
        self._own_errors = own_errors

    def load(self, constant: ir.Value, reader: ir.Node | None) -> Lanes:
        exact = self._simulator.exact_constant(constant)
        if self._simulator.format_of(constant) is None:
            return exact, exact
        return exact, self._simulator.stored_constant(constant, reader)

    def execute(self, kernel: Kernel, inputs: Sequence[Lanes | None]) -> Sequence[Lanes]:
        node = kernel.node
        sound, inherited = ([lanes and lanes[lane] for lanes in inputs] for lane in (0, 1))
        expected = kernel(sound)
        results = self._alongside(kernel, inherited, sound, expected)
        self._count_flops(node, sound, expected)
        if kernel.rearranges and self._carry_over(node, expected[0]):
            return list(zip(expected, results, strict=True))
        results = self._simulator.store(node, results)
        alone = None
        for position, value in enumerate(node.outputs):
            reference = expected[position]
            if is_float_array(reference):
                if self._own_errors and alone is None:
                    alone = self._alone(kernel, sound, inherited, expected)
                measure = self._measure(
                    value, reference, results[position], alone[position] if alone else None
                )
                self.measurement.record(value, measure)
            if results[position] is not reference and any(map(is_float_array, sound)):
                self._count_flips(node, reference, results[position])
        return list(zip(expected, results, strict=True))

    def _carry_over(self, node: ir.Node, reference: Any) -> bool:
        """Rearranged values measure the same. In a loop, though, the source's figures are of all trips."""
        source = self.measurement.tensors.get(node.inputs[0]) if node.inputs[0] else None
        if source is None or node.graph is not self._simulator.model.graph:
            return False
        own = source.own and OwnError(from_underflow=source.own.from_underflow)
        self.measurement.record(node.outputs[0], replace(source, shape=reference.shape, own=own))
        return True

    def _alongside(
        self, kernel: Kernel, inputs: list[Any], sound: list[Any], expected: list[Any]
    ) -> list[Any]:
        """The node's results on `inputs`. Where they cannot be compared, the fp32 ones stand in."""
        if all(given is fp32 for given, fp32 in zip(inputs, sound, strict=True)):
            return expected
        try:
            results = kernel(inputs)
        except RunError:
            results = []
        if list(map(_shape, results)) == list(map(_shape, expected)):
            return results
        self.realigned = True
        if any(map(is_float_array, sound)):
            self.measurement.flips.setdefault(kernel.node, (1, 1))
        return expected

    def _alone(
        self, kernel: Kernel, sound: list[Any], inherited: list[Any], expected: list[Any]
    ) -> list[Any]:
        node = kernel.node
        if kernel.rearranges:
            return expected
        inputs = [
            stored if value is not None and value.is_initializer() else self._simulator.shorten(value, fp32)
            for value, fp32, stored in zip(node.inputs, sound, inherited, strict=True)
        ]
        return self._alongside(kernel, inputs, sound, expected)

    def _measure(
        self, value: ir.Value, reference: Array, result: Array, alone: Array | None
    ) -> TensorMeasure:
        bounds = statistics.value_range(reference)
        baseline = Baseline(reference, bounds)
        sizes = statistics.magnitudes(
            reference, bounds, self._simulator.format_of(value) or self._simulator.half
        )
        error = 0.0 if result is reference else baseline.deviation(result).relative_l2
        own = None if alone is None else self._own_error(value, reference, baseline, alone)
        return TensorMeasure(reference.shape, bounds, baseline.root_mean_square, sizes, error, own)

    def _own_error(self, value: ir.Value, reference: Array, baseline: Baseline, alone: Array) -> OwnError:
        stored_as = self._simulator.format_of(value)
        stored = stored_as.round(alone) if stored_as else alone
        deviation = baseline.deviation(stored)
        if (
            max(deviation.relative_l2, deviation.worst_row)
            <= 2 * (stored_as or self._simulator.half).roundoff
        ):
            return OwnError(deviation.relative_l2)
        before_storing = baseline.deviation(alone)
        rounded = stored_as.round(reference) if stored_as else reference
        return OwnError(
            total=deviation.relative_l2,
            from_inputs=max(before_storing.relative_l2, before_storing.worst_row / _ROW_ALLOWANCE),
            from_underflow=baseline.deviation(np.where(np.isinf(rounded), reference, rounded)).worst_row,
            new_nan=bool(np.any(np.isnan(alone) & ~np.isnan(reference))),
        )

    def _count_flips(self, node: ir.Node, reference: Any, result: Any) -> None:
        if not isinstance(reference, np.ndarray) or (
            reference.dtype.kind == "f" and node.op_type not in _STEP_OPS
        ):
            return
        if changed := int(np.count_nonzero(reference != result)):
            self.measurement.flips[node] = max(
                self.measurement.flips.get(node, (0, 0)), (changed, reference.size)
            )

    def _count_flops(self, node: ir.Node, inputs: list[Any], outputs: list[Any]) -> None:
        shapes = ([getattr(array, "shape", None) for array in arrays] for arrays in (inputs, outputs))
        self.measurement.flops[node] = self.measurement.flops.get(node, 0) + node_flops(node, *shapes)


def _shape(value: Any) -> Any:
    return (
        [_shape(element) for element in value] if isinstance(value, list) else getattr(value, "shape", None)
    )
