"""Gathers an audit's findings from the faults, the risks and the stress runs."""

from collections.abc import Iterator, Sequence

from halfcheck.service.audit.diagnose.examine import Diagnosis, Examination
from halfcheck.service.audit.diagnose.risks import find_risks
from halfcheck.service.audit.diagnose.suspects import Readings
from halfcheck.service.audit.diagnose.wording import describe
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.models.original import Original
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.runs import Run, StressResult
from halfcheck.service.audit.report.wording import describe_outputs

Shown = tuple[Finding, Scenario]
"""A finding, with inputs that show it."""


def simulated_findings(diagnosis: Diagnosis) -> list[Shown]:
    original, samples, variants = diagnosis.original, diagnosis.samples, diagnosis.variants
    half, first = original.converted.program.half, samples.scenarios[0]
    described = [
        (f, fault.scenario) for fault in samples.faults if (f := describe(fault, half, original.names))
    ]
    reported = {node for finding, _ in described if finding.severity != "info" for node in finding.nodes}
    risks = find_risks(Readings(original.converted.program, samples.measurement), original.names, reported)
    # One finding for a node is enough: low headroom explains a failed variant, which in turn says
    # more than "harmless on these samples".
    warned = {node for risk in risks if risk.severity == "warning" for node in risk.nodes}
    stressed = [each for each in _stress_findings(original, variants) if not warned.issuperset(each[0].nodes)]
    at_risk = {node for finding, _ in stressed for node in finding.nodes}
    others = [each for each in described if not at_risk.issuperset(each[0].nodes)]
    return [*others, *stressed, *((finding, first) for finding in (*risks, *_unsupported(original)))]


def _stress_findings(original: Original, variants: Examination) -> Iterator[Shown]:
    for fault in variants.faults:
        if fault.harmful and (finding := describe(fault, original.converted.program.half, original.names)):
            message = (
                f"The samples hold, but a variant does not ({fault.scenario.description}). {finding.message}"
            )
            yield finding.model_copy(update={"severity": "warning", "message": message}), fault.scenario


def _unsupported(original: Original) -> Iterator[Finding]:
    refused = original.refused_nodes()
    for op_type in dict.fromkeys(node.op_type for node in refused):
        nodes = [node.name or "" for node in refused if node.op_type == op_type]
        yield Finding(
            kind="unsupported_op",
            severity="warning",
            node=nodes[0],
            op_type=op_type,
            nodes=nodes,
            evidence="measured",
            message="ONNX Runtime's CPU provider cannot run it, so it was computed from its definition.",
            remedy="Lower it to other ops, as the fixed model does where it can, or use another provider.",
        )


def output_findings(
    original: Original, deciding: Sequence[Run], fixed_stress: Sequence[StressResult]
) -> Iterator[Finding]:
    """Risks that show at an output and belong to no one node. They go by the node that gives the output."""
    outputs = {value.name: value for value in original.upload.graph.outputs}

    def at_output(name: str | None, kind: str, message: str, remedy: str) -> Finding:
        value = outputs[name] if name else next(iter(outputs.values()))
        node = value.producer()
        label, op_type = (node.name or "", node.op_type) if node else (value.name or "", "output")
        return Finding(
            kind=kind,
            severity="warning",
            node=label,
            op_type=op_type,
            nodes=[label],
            message=message,
            remedy=remedy,
        )

    for output in deciding[0].outputs:
        if output.passed and output.mismatches:
            message = f"Within the tolerance, {describe_outputs([output])}."
            yield at_output(
                output.name, "rounding_flip", message, "Lower the tolerance if every value must agree."
            )
    for run in deciding:
        if run.evidence == "not_run":
            remedy = "Use the fixed model if it runs there, or check the provider's installation."
            refusal = at_output(None, "device_refusal", run.note or "The device did not run.", remedy)
            yield refusal.model_copy(update={"device": run.device, "evidence": "not_run"})
    if failed := next((result for result in fixed_stress if result.passed is False), None):
        message = f"The fixed model misses the tolerance on a variant ({failed.description}). {failed.note}"
        yield at_output(
            None, "stress_failure", message, "If such inputs can occur, audit with one as a sample."
        )
