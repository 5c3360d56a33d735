"""What was changed, and how the result was verified."""

from typing import Literal

from halfcheck.service.audit.report.base import Record


class Rewrite(Record):
    """One rule or remedy, at all the nodes where it met the same outcome."""

    rule: str
    nodes: list[str]
    status: Literal["kept", "refused"]
    reason: str
    exact: bool = True
    """Whether the change is an identity in exact arithmetic."""
    error_before: float | None = None
    error_after: float | None = None
    """Simulated relative L2 error at the changed nodes, the worst among them."""
    warnings: list[str] = []


class Check(Record):
    name: str
    passed: bool
    detail: str


class FixedModel(Record):
    verified: bool
    """Every check passed."""
    written: bool
    """It was asked for and saved. An unverified model is saved only when its rules were named."""
    checks: list[Check]
    error: float
    """The simulated output error of the file itself."""
    fp16_flop_share: float
    """Of the MatMul, Gemm, Einsum and Conv FLOPs."""
    fp16_weight_share: float
    """Of the float weights, by their fp32 size."""
    matmul_count: int
    fp16_matmul_count: int
    fp32_nodes: list[str]
    """Original names."""
    size_bytes: int
