"""The graph that a session really ran, after ONNX Runtime's optimiser and partitioner."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx


@dataclass(frozen=True)
class Kernel:
    name: str
    op_type: str
    provider: str
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    """Inputs and outputs are empty when ONNX Runtime could not save the graph."""


@dataclass(frozen=True)
class Trace:
    kernels: list[Kernel]
    sole_provider: str | None
    """Set when one provider took every node. `kernels` may then be empty."""
    prefers_cpu: frozenset[str]
    """Nodes that the provider could run, but left to the CPU on purpose."""
    copied_bytes: Mapping[str, int]
    """By the name of the copying kernel, for the first sample."""


def read_trace(
    optimized: Path,
    placed: Mapping[str, Sequence[str]],
    sole_provider: str | None,
    prefers_cpu: Sequence[str],
    copied_bytes: Mapping[str, int],
) -> Trace | None:
    """Joins the saved graph with the session's log. None when the session failed before partitioning."""
    if not placed and not sole_provider:
        return None
    kernels = [Kernel(name, *op_and_provider) for name, op_and_provider in placed.items()]
    if optimized.exists() and (graph := onnx.load(optimized, load_external_data=False).graph).node:
        kernels = [
            Kernel(node.name, node.op_type, sole_provider or placed[node.name][1], node.input, node.output)
            for node in _nodes(graph)
        ]
    return Trace(kernels, sole_provider, frozenset(prefers_cpu), copied_bytes)


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
