"""What the gate decided, and why."""

from typing import Literal

from halfcheck.service.audit.report.base import Record
from halfcheck.service.audit.report.confidence import Confidence

Subject = Literal["output", "finding", "headroom", "fallback", "device", "model"]
Status = Literal["passed", "failed", "waived", "known"]


class GateCheck(Record):
    subject: Subject
    name: str
    """The same from one audit of a model to the next: it holds no measured figure."""
    status: Status
    """`waived`: it failed, and a waiver covers it. `known`: it failed as badly in the baseline."""
    message: str
    nodes: list[str]
    kind: str | None = None
    """The kind of finding, for a check of one."""
    excuse: str | None = None
    """Why a waived or known check does not fail the gate."""


class GateResult(Record):
    passed: bool
    gate: Literal["original", "fixed"]
    """The model that was judged."""
    confidence: Confidence | None = None
    """Of that model."""
    summary: str
    checks: list[GateCheck]
    notes: list[str]
    """What deserves a look but fails nothing, such as a waiver that matched nothing."""
