"""Phrases that several formats share."""

import math
from collections.abc import Sequence

from halfcheck.service.audit.report import figures
from halfcheck.service.audit.report.repair import FixedModel
from halfcheck.service.audit.report.runs import Run, StressResult


def printable(text: str) -> str:
    """`text` on one line, with control and invisible characters spelled out as Python escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if names[1:] else "") if names else ""


def figure(error: float | None) -> str:
    if error is None:
        return "-"
    return figures.error(error) if math.isfinite(error) else str(error)


def evidence_of(run: Run) -> str:
    label = run.evidence.replace("_", " ")
    if run.evidence == "measured" and run.hardware is False:
        return f"{label} on a software adapter"
    return f"{label} on {run.adapter}" if run.evidence == "measured" and run.adapter else label


def result_of(run: Run | StressResult) -> str:
    if run.passed is None:
        return "-"
    return f"{figure(run.error)} {'ok' if run.passed else 'FAIL'}"


def describe_fixed(fixed: FixedModel) -> str:
    parts = [f"error {figure(fixed.error)} (simulated)"]
    if fixed.matmul_count:
        parts.append(f"{fixed.fp16_matmul_count:,} of {fixed.matmul_count:,} MatMul/Conv in fp16")
    parts.append(f"{figures.count(len(fixed.fp32_nodes), 'node')} in fp32")
    return ", ".join(parts) + "."
