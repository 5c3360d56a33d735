"""How a device departs from computing each node in fp32 and rounding its result once."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from halfcheck.gpu.formats import Array

DeviceKernel = Callable[[ir.Node, Sequence[Any]], list[Array] | None]
"""Gets and returns float32 arrays. None leaves the node to the ideal kernel."""


@dataclass(frozen=True)
class Departures:
    """Of one device, on one graph."""

    kernels: Mapping[ir.Node, DeviceKernel] = field(default_factory=dict)
    fused: Set[ir.Node] = frozenset()
    """Their outputs never leave a fused kernel, and so are not rounded."""


@dataclass(frozen=True)
class Arithmetic:
    name: str
    departures: Callable[[ir.Model], Departures]


IDEAL = Arithmetic("simulated", lambda model: Departures())
