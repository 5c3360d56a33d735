"""Where the nodes of a run were placed."""

from typing import Literal

from halfcheck.service.audit.report.base import Record


class NodePlacement(Record):
    node: str
    """The name in the user's file."""
    op_type: str
    provider: str
    """ONNX Runtime's name, such as `CPUExecutionProvider`. A dropped node has that of its reader."""
    reason: str | None = None
    """Why the node is not on the run's device, or what it was fused or folded into."""
    fallback: Literal["intended", "unintended"] | None = None
    """Set where a GPU run left the node on the CPU. A shape computation is `intended`."""


class Copy(Record):
    tensor: str
    direction: Literal["to_device", "to_host"]
    bytes: int | None = None
    """For the first sample. Null where it is not known."""


class PlacementSummary(Record):
    gpu_node_share: float
    """Of the user's nodes that run. Folded and removed ones are not counted."""
    gpu_flop_share: float
    copies: list[Copy] = []
