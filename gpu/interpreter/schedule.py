"""Orders a model's nodes once, with a kernel for each and the point where each value can be freed."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from halfcheck.gpu.interpreter.kernels import Kernel, SourceOf, as_stored


@dataclass(frozen=True)
class Step:
    node: ir.Node
    kernel: Kernel | None
    """None for control flow."""
    last_uses: list[ir.Value]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


class Schedule:
    """The model must not change afterwards."""

    def __init__(self, model: ir.Model, seed: int = 0, source_of: SourceOf = as_stored) -> None:
        self.model = model
        self.seed = seed
        self.source_of = source_of
        self.steps: dict[ir.Graph, list[Step]] = {}
        self.derived: dict[object, Any] = {}
        """What others have worked out from the graph, kept for as long as it is."""
        self._plan(model.graph)

    @property
    def has_control_flow(self) -> bool:
        return len(self.steps) > 1

    def refused_nodes(self) -> list[ir.Node]:
        """The nodes, among those run so far, that ONNX Runtime's CPU provider cannot run."""
        steps = (step for steps in self.steps.values() for step in steps)
        return [step.node for step in steps if step.kernel and step.kernel.refused_by_runtime]

    def _plan(self, graph: ir.Graph) -> list[ir.Value]:
        """Returns the values that `graph` reads from the graphs around it."""
        steps = self.steps[graph] = []
        last_step: dict[ir.Value, Step] = {}
        for node in graph:
            bodies = subgraphs(node)
            kernel = None if bodies else Kernel(node, self.model.opset_imports, self.seed, self.source_of)
            steps.append(Step(node, kernel, []))
            captured = [value for body in bodies for value in self._plan(body)]
            for value in (*node.inputs, *captured, *node.outputs):
                if value is not None:
                    last_step[value] = steps[-1]
        for value, step in last_step.items():
            if value.graph is graph and value.producer() is not None and not value.is_graph_output():
                step.last_uses.append(value)
        return [value for value in (*last_step, *graph.outputs) if value.graph is not graph]
