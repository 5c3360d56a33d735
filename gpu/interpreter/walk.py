"""Walks a graph node by node, through its control flow, and frees each value after its last use.

A value is a tuple with one entry per lane, so that an fp32 and a half run can advance side by side.
The first lane steers the control flow.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import carried
from halfcheck.gpu.interpreter.kernels import Kernel
from halfcheck.gpu.runtime import RunError

Lanes = tuple[Any, ...]


class Machine(Protocol):
    """Says what running a node means."""

    def load(self, constant: ir.Value, reader: ir.Node | None) -> Lanes: ...

    def execute(self, kernel: Kernel, inputs: Sequence[Lanes | None]) -> Sequence[Lanes]: ...


@dataclass(frozen=True)
class _Step:
    node: ir.Node
    kernel: Kernel | None
    last_uses: list[ir.Value]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


class Program:
    """A model, scheduled once and run many times. The model must not change afterwards."""

    def __init__(self, model: ir.Model, seed: int = 0) -> None:
        self.model = model
        self.kernels: list[Kernel] = []
        self.steps: dict[ir.Graph, list[_Step]] = {}
        self._seed = seed
        self._schedule(model.graph)

    def _schedule(self, graph: ir.Graph) -> list[ir.Value]:
        """Plan `graph`, and return the values that it reads from the graphs around it."""
        steps = self.steps[graph] = []
        last_step: dict[ir.Value, _Step] = {}
        for node in graph:
            bodies = subgraphs(node)
            step = _Step(node, None if bodies else Kernel(node, self.model.opset_imports, self._seed), [])
            steps.append(step)
            if step.kernel:
                self.kernels.append(step.kernel)
            captured = [value for body in bodies for value in self._schedule(body)]
            for value in (*node.inputs, *captured, *node.outputs):
                if value is not None:
                    last_step[value] = step
        for value, step in last_step.items():
            if value.graph is graph and value.producer() is not None and not value.is_graph_output():
                step.last_uses.append(value)
        return [value for value in (*last_step, *graph.outputs) if value.graph is not graph]

    def run(self, machine: Machine, feeds: Mapping[str, Any], lanes: int = 1) -> dict[str, Lanes]:
        graph = self.model.graph
        walk = _Walk(self, machine, lanes)
        for value in graph.inputs:
            if value.name in feeds or value.const_value is None:
                walk.values[value] = (carried(feeds.get(value.name or "")),) * lanes
        with np.errstate(all="ignore"):
            results = walk.graph(graph, ())
        return {value.name or "": result for value, result in zip(graph.outputs, results, strict=True)}


def _each_lane(function: Callable[..., Any], *values: Lanes) -> Lanes:
    return tuple(function(*lane) for lane in zip(*values, strict=True))


class _Walk:
    def __init__(self, program: Program, machine: Machine, lanes: int) -> None:
        self.values: dict[ir.Value, Lanes] = {}
        self._program = program
        self._machine = machine
        self._lanes = lanes

    def graph(self, graph: ir.Graph, arguments: Sequence[Any]) -> list[Lanes]:
        values = self.values
        values.update(zip(graph.inputs, arguments, strict=False))
        for step in self._program.steps[graph]:
            node = step.node
            inputs = [None if value is None else self._read(value, node) for value in node.inputs]
            outputs = (
                self._machine.execute(step.kernel, inputs) if step.kernel else self._control(node, inputs)
            )
            values.update(zip(node.outputs, outputs, strict=False))
            for value in step.last_uses:
                values.pop(value, None)
        return [self._read(value, None) for value in graph.outputs]

    def _read(self, value: ir.Value, reader: ir.Node | None) -> Lanes:
        return self.values.get(value) or self._machine.load(value, reader)

    def _control(self, node: ir.Node, inputs: list[Any]) -> list[Lanes]:
        if node.op_type == "If":
            branch = "then_branch" if inputs[0][0].item() else "else_branch"
            return self.graph(node.attributes[branch].as_graph(), ())
        run = {"Loop": self._loop, "Scan": self._scan, "SequenceMap": self._sequence_map}.get(node.op_type)
        if run is None or (node.op_type == "Scan" and self._program.model.opset_imports[""] < 9):
            raise RunError(f"Node '{node.name}' is a kind of {node.op_type} that cannot be simulated.")
        return run(node, node.attributes["body"].as_graph(), inputs)

    def _loop(self, node: ir.Node, body: ir.Graph, inputs: list[Any]) -> list[Lanes]:
        limit, condition, *state = inputs
        going = condition or (np.array(True),) * self._lanes
        trips: list[list[Lanes]] = []
        while (limit is None or len(trips) < limit[0].item()) and going[0].item():
            counter = (np.array(len(trips), np.int64),) * self._lanes
            going, *results = self.graph(body, [counter, going, *state])
            state, scanned = results[: len(state)], results[len(state) :]
            trips.append(scanned)
        scan_outputs = body.outputs[1 + len(state) :]
        return state + [self._stack([trip[i] for trip in trips], 0, v) for i, v in enumerate(scan_outputs)]

    def _scan(self, node: ir.Node, body: ir.Graph, inputs: list[Any]) -> list[Lanes]:
        def setting(name: str, position: int) -> int:
            values = node.attributes.get_ints(name)
            return values[position] if values else 0

        state_count = len(inputs) - node.attributes["num_scan_inputs"].as_int()
        state, sources = inputs[:state_count], []
        for i, source in enumerate(inputs[state_count:]):
            step = -1 if setting("scan_input_directions", i) else 1
            sources.append([np.moveaxis(lane, setting("scan_input_axes", i), 0)[::step] for lane in source])
        trips = []
        for trip in range(len(sources[0][0])):
            slices = [tuple(np.array(lane[trip], order="C") for lane in source) for source in sources]
            results = self.graph(body, state + slices)
            state = results[:state_count]
            trips.append(results[state_count:])
        stacked = []
        for i, value in enumerate(body.outputs[state_count:]):
            step = -1 if setting("scan_output_directions", i) else 1
            stacked.append(self._stack([t[i] for t in trips][::step], setting("scan_output_axes", i), value))
        return state + stacked

    def _sequence_map(self, node: ir.Node, body: ir.Graph, inputs: list[Any]) -> list[Lanes]:
        def element(position: int, value: Any) -> Any:
            return value[position] if isinstance(value, list) else value

        trips = [
            self.graph(body, [_each_lane(partial(element, position), value) for value in inputs])
            for position in range(len(inputs[0][0]))
        ]
        return [
            tuple([trip[i][lane] for trip in trips] for lane in range(self._lanes))
            for i in range(len(body.outputs))
        ]

    def _stack(self, parts: list[Lanes], axis: int, value: ir.Value) -> Lanes:
        if parts:
            return _each_lane(lambda *arrays: np.stack(arrays, axis), *parts)
        shape = [0, *(size if isinstance(size, int) else 0 for size in value.shape or ())]
        return (carried(np.zeros(shape, (value.dtype or ir.DataType.FLOAT).numpy())),) * self._lanes
