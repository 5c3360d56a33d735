"""Holds one report against each demand of a policy, before waivers and the baseline have their say."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import get_args

from halfcheck.service.audit.report import Report
from halfcheck.service.audit.report.base import GraphName
from halfcheck.service.audit.report.confidence import Confidence
from halfcheck.service.audit.report.figures import number
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.repair import FixedModel
from halfcheck.service.audit.report.runs import OutputMetrics, Run
from halfcheck.service.gate.policy import Policy, matches
from halfcheck.service.gate.result import Subject
from halfcheck.service.gate.tasks import FIGURES

Badness = Mapping[str, float]
"""Figures that grow as a failure gets worse."""

_ANY_FINITE_ERROR = sys.float_info.max
_OUTPUT_BADNESS = (
    "relative_l2",
    "finite_l2",
    "worst_row",
    "worst_column",
    "least_tolerance",
    "new_non_finite",
)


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
    measured: bool = False
    causes: tuple["Outcome", ...] = ()
    """The findings that explain a failed output."""


def outcomes(report: Report, policy: Policy) -> list[Outcome]:
    graph: GraphName = "original" if policy.gate == "original" else "rewritten"
    runs = [run for run in report.runs if run.graph == graph and run.precision == report.precision]
    if graph == "original":
        findings = _error_findings(report, policy, runs)
        found = [*findings, *_outputs(report, policy, runs, findings), *_verdict(report, runs, findings)]
    else:
        found = [_verification(report)]
        if report.fixed is None:
            return found
        found += _outputs(report, policy, runs, [])
    return [
        *found,
        *_task_figures(policy, runs),
        *_confidence(report, policy),
        *_devices(policy, runs),
        *_headroom(report, policy, graph),
        *_fallbacks(policy, runs),
    ]


def judged_model(report: Report, policy: Policy) -> Report | FixedModel | None:
    """What holds the confidence, the doubts and the proof of the model that the gate judges."""
    return report if policy.gate == "original" else report.fixed


def finding_name(finding: Finding) -> str:
    return f"{finding.kind} at {finding.node}" + (f" on {finding.device}" if finding.device else "")


def _tolerance(report: Report, policy: Policy, output: OutputMetrics) -> float:
    if by_figures := [name for name, demands in policy.outputs.items() if not demands.judge_l2]:
        read = [
            name
            for run in report.runs
            for task in run.tasks
            if task.output in by_figures
            for name in task.also_reads
        ]
        if output.name in (*by_figures, *read):
            return _ANY_FINITE_ERROR
    if output.name in policy.output_tolerances:
        return policy.output_tolerances[output.name]
    if policy.tolerance is None:
        return output.tolerance
    # A general tolerance does not loosen one that the audit set for this output alone.
    return (
        policy.tolerance if output.tolerance == report.tolerance else min(policy.tolerance, output.tolerance)
    )


def _within(report: Report, output: OutputMetrics, tolerance: float) -> bool:
    return output.relative_l2 <= tolerance and (output.worst_row or 0) <= tolerance * report.worst_row_factor


def _holds(report: Report, output: OutputMetrics, tolerance: float) -> bool:
    if output.least_tolerance is not None:
        return output.passed if tolerance == output.tolerance else tolerance >= output.least_tolerance
    # A looser tolerance overturns only a failure that the tolerance caused.
    failed_otherwise = not output.passed and _within(report, output, output.tolerance)
    return _within(report, output, tolerance) and not failed_otherwise


def _describe(report: Report, output: OutputMetrics, tolerance: float) -> str:
    if output.shape != output.reference_shape:
        return f"Its shape is {output.shape}, and {output.reference_shape} in fp32."
    if output.new_non_finite:
        return f"It has {output.new_non_finite:,} infinite or NaN values that fp32 does not."
    if tolerance == _ANY_FINITE_ERROR and _holds(report, output, tolerance):
        return f"Its error is {output.relative_l2:.3g}, which the policy does not judge."
    row_bound = tolerance * report.worst_row_factor
    if output.relative_l2 <= tolerance and (output.worst_row or 0) > row_bound:
        return f"Its worst row has an error of {output.worst_row:.3g}; the bound is {row_bound:g}."
    error = f"Its error is {output.relative_l2:.3g}; the tolerance is {tolerance:g}."
    if not _within(report, output, tolerance) or _holds(report, output, tolerance):
        return error
    if output.failure:
        return f"{error} It fails because {output.failure.rstrip('.')}."
    return (
        f"{error} It needs a tolerance of {output.least_tolerance:.3g}." if output.least_tolerance else error
    )


def _badness(output: OutputMetrics, tolerance: float) -> Badness:
    figures = output.model_dump(include=set(_OUTPUT_BADNESS), exclude_none=True)
    if "finite_l2" in figures:  # Beside an infinity, the other values may vary within the tolerance.
        figures["finite_l2"] = max(figures["finite_l2"], tolerance)
    return figures | {"shape": output.shape != output.reference_shape}


def _outputs(report: Report, policy: Policy, runs: list[Run], findings: list[Outcome]) -> Iterator[Outcome]:
    if not any(run.outputs for run in runs):
        yield Outcome(
            "model", "outputs were measured", False, f"The report has no {report.precision} outputs."
        )
    failed_in_simulation = {
        output.name
        for run in runs
        if run.device == "simulated"
        for output in run.outputs
        if not output.passed
    }
    for run in runs:
        # A device that refused the original leaves it safe only where the audit says so.
        refused = run.evidence == "not_run" and (run.graph == "rewritten" or report.verdict != "safe")
        if refused or (run.passed is False and all(output.passed for output in run.outputs)):
            yield Outcome("device", f"run on {run.device}", False, run.note or "The run failed.")
        for output in run.outputs:
            tolerance = _tolerance(report, policy, output)
            # The audit looked for causes only where it saw a failure, and only down to its own tolerance.
            diagnosed = not output.passed and tolerance >= output.tolerance
            devices = {run.device, None} if output.name in failed_in_simulation else {run.device}
            failing = {
                result.sample: _badness(each, tolerance)
                for result in run.samples
                for each in result.outputs
                if each.name == output.name and not _holds(report, each, tolerance)
            }
            extent = (
                f" It fails on {len(failing)} of {len(run.samples)} samples."
                if failing and run.samples[1:]
                else ""
            )
            yield Outcome(
                "output",
                f"output {output.name} on {run.device}",
                _holds(report, output, tolerance),
                f"{_describe(report, output, tolerance)}{extent} ({run.evidence})",
                badness=_badness(output, tolerance),
                samples=failing,
                output=output.name,
                device=run.device,
                measured=run.evidence == "measured",
                causes=tuple(finding for finding in findings if diagnosed and finding.device in devices),
            )


def _task_figures(policy: Policy, runs: list[Run]) -> Iterator[Outcome]:
    limits = [
        (output, key, limit) for output, each in policy.outputs.items() for key, limit in each.limits.items()
    ]
    for run, (output, key, limit) in product([run for run in runs if run.outputs], limits):
        figure = FIGURES[key]
        name = f"{figure.title} of {output} on {run.device}"
        value = next((getattr(task, figure.field) for task in run.tasks if task.output == output), None)
        if value is None:
            yield Outcome(
                "output",
                name,
                False,
                f"It was not measured; audit with this policy, on samples that give {figure.kind}.",
            )
            continue
        yield Outcome(
            "output",
            name,
            value >= limit if key.startswith("min_") else value <= limit,
            f"It is {value:.6g}; the limit is {limit:g}. ({run.evidence})",
            device=run.device,
            badness={key: figure.badness(value)},
            output=f"{key} of {output}",
            measured=run.evidence == "measured",
        )


def _error_findings(report: Report, policy: Policy, runs: list[Run]) -> list[Outcome]:
    failed = [output for run in runs for output in run.outputs if not output.passed]
    tolerances = [_tolerance(report, policy, output) for output in failed]
    now_tolerated = bool(failed) and all(
        _holds(report, *pair) for pair in zip(failed, tolerances, strict=True)
    )
    return [
        Outcome(
            "finding",
            finding_name(finding),
            False,
            f"{finding.message} {finding.remedy or ''}".strip(),
            nodes=tuple(dict.fromkeys([finding.node, *finding.nodes])),
            kind=finding.kind,
            device=finding.device,
            badness={},
        )
        for finding in report.findings
        if finding.severity == "error" and not (now_tolerated and (finding.effect or 0) <= max(tolerances))
    ]


def _verdict(report: Report, runs: list[Run], findings: list[Outcome]) -> Iterator[Outcome]:
    """A verdict that neither a run nor a finding accounts for still fails the gate."""
    failed_output = any(not output.passed for run in runs for output in run.outputs)
    if report.verdict != "safe" and not findings and not failed_output:
        yield Outcome("model", "the original is safe", False, report.summary)


def _verification(report: Report) -> Outcome:
    name = "the fixed model is verified"
    if report.fixed is None:
        return Outcome("model", name, False, "The audit made no fixed model.")
    failed = " ".join(f"{check.name}: {check.detail}" for check in report.fixed.checks if not check.passed)
    if report.fixed.verified and not failed:
        return Outcome("model", name, True, f"It passed all {len(report.fixed.checks)} checks.")
    return Outcome("model", name, False, f"It is not verified. {failed}".strip())


def _confidence(report: Report, policy: Policy) -> Iterator[Outcome]:
    least, model = policy.min_confidence, judged_model(report, policy)
    if least == "weak" or model is None:
        return
    if model.confidence is None:
        yield Outcome("model", "confidence", False, "The report states none; audit the model again.")
        return
    levels = get_args(Confidence)
    held = levels.index(model.confidence) >= levels.index(least)
    sentences = [f"It is {model.confidence}, and {least} is required."]
    sentences += [f"{doubt.reason} {doubt.remedy}" for doubt in model.doubts]
    if model.proof and "proved" in (least, model.confidence):
        sentences.append(model.proof.statement)
    yield Outcome("model", "confidence", held, " ".join(sentences))


def _devices(policy: Policy, runs: list[Run]) -> Iterator[Outcome]:
    measured = {run.device: run for run in runs if run.evidence == "measured" and run.outputs}
    for device in dict.fromkeys(policy.required_devices):
        if run := measured.get(device):
            adapter = "GPU hardware" if run.hardware else "a software adapter, not GPU hardware"
            yield Outcome("device", f"required device {device}", True, f"It ran on {adapter}.")
        else:
            yield Outcome(
                "device", f"required device {device}", False, "The report has no measured run on it."
            )


def _headroom(report: Report, policy: Policy, graph: GraphName) -> Iterator[Outcome]:
    least = policy.min_headroom
    if least is None:
        return
    tensors = [tensor for tensor in report.tensors if tensor.graph == graph]
    if not tensors and any("float" in port.dtype for port in report.model.outputs):
        yield Outcome("headroom", "headroom", False, "The report has no tensor ranges to judge.")
        return
    harmless = {
        node
        for finding in report.findings
        if finding.severity == "info"
        for node in (finding.node, *finding.nodes)
    }
    tight = [
        (tensor, tensor.headroom)
        for tensor in tensors
        if tensor.headroom is not None and tensor.headroom < least
        if not (tensor.overflowed and tensor.node in harmless)
    ]
    if not tight:
        yield Outcome("headroom", "headroom", True, f"No tensor is within {least:g}x of a harmful overflow.")
    for tensor, headroom in tight:
        yield Outcome(
            "headroom",
            f"headroom of {tensor.name}",
            False,
            f"It reaches {number(tensor.peak)} at {tensor.node}: "
            f"{number(headroom)}x headroom, and {least:g}x is required.",
            nodes=(tensor.node,),
            kind="headroom",
            badness={"peak": 1 / headroom if headroom else math.inf},
        )


def _fallbacks(policy: Policy, runs: list[Run]) -> Iterator[Outcome]:
    allowed = policy.allowed_fallbacks
    if allowed is None:
        return
    placed = [
        run for run in runs if run.device not in ("cpu", "simulated") and (run.placement or run.outputs)
    ]
    if not placed:
        problem = (
            "No GPU placement was measured or predicted, so fallbacks are unknown; add --device or --predict."
        )
        yield Outcome("fallback", "CPU fallbacks", False, problem)
    for run in placed:
        if not run.placement:
            yield Outcome("fallback", f"CPU fallbacks on {run.device}", False, "Its placement is unknown.")
            continue
        groups: dict[tuple[str, str], list[str]] = {}
        for entry in run.placement:
            if entry.fallback == "unintended" and not any(
                matches(pattern, name) for pattern in allowed for name in (entry.op_type, entry.node)
            ):
                groups.setdefault((entry.op_type, entry.reason or ""), []).append(entry.node)
        if not groups:
            yield Outcome(
                "fallback",
                f"CPU fallbacks on {run.device}",
                True,
                f"None that the policy forbids. ({run.evidence})",
            )
        for (op_type, reason), nodes in groups.items():
            yield Outcome(
                "fallback",
                f"CPU fallback of {nodes[0]} on {run.device}",
                False,
                f"{op_type} runs on the CPU ({run.evidence}). {reason}".strip(),
                nodes=tuple(nodes),
                device=run.device,
                badness={},
            )
