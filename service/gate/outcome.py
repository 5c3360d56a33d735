"""How a report fares under one demand."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.gate.result import Subject

Badness = Mapping[str, float]
"""Figures that grow as a failure gets worse."""


@dataclass(frozen=True)
class Outcome:
    subject: Subject
    name: str
    held: bool
    message: str
    nodes: tuple[str, ...] = ()
    kind: str | None = None
    device: str | None = None
    badness: Badness | None = None
    """None for a failure that no baseline excuses."""
    samples: Mapping[str, Badness] = field(default_factory=dict)
    """The samples on which an output fails, by name."""
    output: str | None = None
    on_gpu: bool = False
    """A GPU provider really ran it."""
    causes: tuple["Outcome", ...] = ()
    """The findings that explain a failed output."""


def finding_name(finding: Finding) -> str:
    return f"{finding.kind} at {finding.node}" + (f" on {finding.device}" if finding.device else "")
