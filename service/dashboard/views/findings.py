"""Findings grouped by their cause."""

from dataclasses import dataclass

from halfcheck.service.audit.report.findings import Finding, Severity


@dataclass
class Cause:
    severity: Severity
    kind: str
    findings: dict[int, Finding]
    """By their number in the report, which is their anchor in the page."""


def group_by_cause(findings: list[Finding]) -> list[Cause]:
    causes: dict[tuple[Severity, str], Cause] = {}
    for number, finding in enumerate(findings, start=1):
        key = (finding.severity, finding.kind)
        causes.setdefault(key, Cause(*key, findings={})).findings[number] = finding
    return list(causes.values())
