"""Gathers an audit's findings from the faults, the risks and the stress runs."""

from collections.abc import Iterator, Sequence

from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.diagnose.risks import find_risks
from halfcheck.service.audit.diagnose.suspects import Evidence
from halfcheck.service.audit.diagnose.wording import describe, describe_outputs
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.runs import Run, StressResult
from halfcheck.service.audit.study import Study

_SEVERITIES = ("error", "warning", "info")


def simulated_findings(study: Study) -> tuple[list[Finding], list[tuple[Finding, Sample]]]:
    """All of them, and each error with a sample that shows it."""
    subject = study.subject
    described = [(f, fault.sample) for fault in study.investigation.faults if (f := describe(fault, subject))]
    errors = [(finding, sample) for finding, sample in described if finding.severity == "error"]
    reported = {node for finding, _ in described if finding.severity != "info" for node in finding.nodes}
    risks = find_risks(subject, Evidence(subject.simulator, study.measurement), reported)
    # One finding for a node is enough: low headroom explains a failed variant, which in turn says
    # more than "harmless on these samples".
    warned = {node for risk in risks if risk.severity == "warning" for node in risk.nodes}
    stressed = [finding for finding in _stress_findings(study) if not warned.issuperset(finding.nodes)]
    at_risk = {node for finding in stressed for node in finding.nodes}
    others = [finding for finding, _ in described if not at_risk.issuperset(finding.nodes)]
    return [*others, *stressed, *risks, *_unsupported(study)], errors


def _stress_findings(study: Study) -> Iterator[Finding]:
    descriptions = {variant.sample.name: variant.description for variant, _ in study.variants}
    for fault in study.stress_investigation.faults:
        if fault.guilty and (finding := describe(fault, study.subject)):
            variant = descriptions[fault.sample.name]
            message = f"The samples hold, but a variant does not ({variant}). {finding.message}"
            yield finding.model_copy(update={"severity": "warning", "message": message})


def _unsupported(study: Study) -> Iterator[Finding]:
    refused = study.subject.simulator.refused_nodes()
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
    study: Study, deciding: Sequence[Run], stress: Sequence[StressResult], *, verified: bool
) -> Iterator[Finding]:
    """Risks that show at an output and belong to no one node. They go by the node that gives the output."""
    subject = study.subject
    producers = {v.name: (v.producer(), v) for v in subject.upload.graph.outputs}

    def at_output(name: str | None, kind: str, message: str, remedy: str) -> Finding:
        node, value = producers[name] if name else next(iter(producers.values()))
        label = (node.name if node else value.name) or ""
        op_type = node.op_type if node else "output"
        return Finding(
            kind=kind,
            severity="warning",
            node=label,
            op_type=op_type,
            nodes=[label],
            message=message,
            remedy=remedy,
        )

    original = metrics.worst([observation.outputs for observation in study.observations])
    for output in original:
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
    failed = [result for result in stress if result.graph == "rewritten" and result.passed is False]
    if failed and verified:
        message = (
            f"The fixed model misses the tolerance on a variant ({failed[0].description}). {failed[0].note}"
        )
        yield at_output(
            None, "stress_failure", message, "If such inputs can occur, audit with one as a sample."
        )


def in_order(findings: list[Finding], study: Study) -> list[Finding]:
    position = {name: index for index, name in enumerate(study.subject.op_types)}
    return sorted(
        findings, key=lambda f: (_SEVERITIES.index(f.severity), position.get(f.node, len(position)))
    )
