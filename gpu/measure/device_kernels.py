"""Runs each kernel of a graph on a device, with the inputs that it has in the simulation.

No kernel then inherits another's error, so one pass finds every place where the device departs, also
those that an earlier one would hide behind a NaN.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.interpreter import stand_ins
from halfcheck.gpu.placement import roles
from halfcheck.gpu.placement.layout import Layout
from halfcheck.gpu.simulation.program import Simulator

Runner = Callable[[ir.Model, dict[str, Any]], Mapping[str, Any] | None]
"""Runs a graph on a device. None when it could not."""
Comparison = Callable[[Sequence[ir.Node], ir.Value, Any, Any], None]
"""Gets the nodes of one kernel, one of their outputs, and its simulated and its device's values."""

_BATCH_BYTES = 256 * 2**20


@dataclass
class _Call:
    """One execution of a kernel, with every tensor that it read or wrote."""

    nodes: list[ir.Node] = field(default_factory=list)
    values: dict[ir.Value, Any] = field(default_factory=dict)


def compare_kernels(
    simulator: Simulator, feeds: Mapping[str, Any], layout: Layout, run: Runner, compare: Comparison
) -> None:
    """Nodes that the device fuses stay together, so that it can fuse them again."""
    isolation = _Isolation(simulator.model, layout, run, compare)
    simulator.run(feeds, observer=isolation.observe)
    isolation.flush()


class _Isolation:
    def __init__(self, model: ir.Model, layout: Layout, run: Runner, compare: Comparison) -> None:
        self._model, self._run, self._compare = model, run, compare
        self._constants = roles.constant_nodes(model)
        self._kernel_of = {
            node: (node.graph, place.kernel)
            for node in model.graph.all_nodes()
            if (place := layout.places[node.name or ""]).kernel is not None and place.on_gpu
        }
        self._node_counts = Counter(self._kernel_of.values())
        self._call_counts: Counter[object] = Counter()
        self._open: dict[object, _Call] = defaultdict(_Call)
        self._batch: list[_Call] = []
        self._batch_bytes = 0

    def observe(self, node: ir.Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        kernel = self._kernel_of.get(node)
        if kernel is None or stand_ins.is_random(node, inputs):
            return
        call = self._open[kernel]
        call.nodes.append(node)
        pairs = zip((*node.inputs, *node.outputs), (*inputs, *outputs), strict=True)
        call.values.update((v, array) for v, array in pairs if v and v.name and not roles.is_constant(v))
        if len(call.nodes) < self._node_counts[kernel]:
            return
        del self._open[kernel]
        self._call_counts[kernel] += 1
        # Of a loop's trips, the 1st, 2nd, 4th, 8th and so on are tried.
        if self._call_counts[kernel].bit_count() == 1 and all(map(_is_tensor, call.values)):
            self._batch.append(call)
            self._batch_bytes += sum(array.nbytes for array in call.values.values())
        if self._batch_bytes > _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if not batch:
            return
        graph = ir.Graph([], [], nodes=[], opset_imports=dict(self._model.opset_imports), name="isolated")
        feeds: dict[str, Any] = {}
        results = [self._add(graph, feeds, f"{index}:", call) for index, call in enumerate(batch)]
        given = self._run(ir.Model(graph, ir_version=self._model.ir_version), feeds)
        for call, names in zip(batch, results, strict=True) if given else ():
            for value, name in names.items():
                self._compare(call.nodes, value, call.values[value], (given or {})[name])

    def _add(self, graph: ir.Graph, feeds: dict[str, Any], prefix: str, call: _Call) -> dict[ir.Value, str]:
        """Put a copy of the call's nodes into `graph`, and return the names that its results have there."""
        copies: dict[ir.Value | None, ir.Value | None] = {None: None}
        results = {}
        for node in call.nodes:
            for value in node.inputs:
                if value is not None and value not in copies:
                    copies[value] = self._source(graph, feeds, prefix, value, call)
            outputs = [
                _twin(value, prefix, call) if value.name else ir.Value(name="") for value in node.outputs
            ]
            inputs = [copies[value] for value in node.inputs]
            attributes, name = list(node.attributes.values()), f"{prefix}{node.name}"
            graph.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name))
            for value, copy in zip(node.outputs, outputs, strict=True):
                copies[value] = copy
                if value.is_graph_output() or any(use.node not in call.nodes for use in value.uses()):
                    graph.outputs.append(copy)
                    results[value] = copy.name or ""
        return results

    def _source(
        self, graph: ir.Graph, feeds: dict[str, Any], prefix: str, value: ir.Value, call: _Call
    ) -> ir.Value:
        if roles.is_constant(value):
            if value.name not in graph.initializers:
                # Under its own name, which the tensor shares with the graph that it came from.
                graph.initializers.add(
                    ir.Value(name=value.name, const_value=value.const_value, type=value.type)
                )
            return graph.initializers[value.name or ""]
        assert value.dtype is not None
        copy, array = _twin(value, prefix, call), call.values[value].astype(value.dtype.numpy())
        if value.producer() in self._constants:
            copy.const_value = ir.tensor(array, name=copy.name)
            graph.initializers.add(copy)
        else:
            graph.inputs.append(copy)
            feeds[copy.name or ""] = array
        return copy


def _twin(value: ir.Value, prefix: str, call: _Call) -> ir.Value:
    return ir.Value(name=f"{prefix}{value.name}", type=value.type, shape=ir.Shape(call.values[value].shape))


def _is_tensor(value: ir.Value) -> bool:
    """And of a type that numpy can hand to ONNX Runtime."""
    return isinstance(value.type, ir.TensorType) and np.dtype(value.type.dtype.numpy()).isbuiltin == 1
