"""Puts what the stages found into one report."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np

from halfcheck.rewrites.structure import walk
from halfcheck.service.audit import thresholds, verdict
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.compare.comparison import Comparison, compare_all, worst_outputs
from halfcheck.service.audit.devices.runs import run_records
from halfcheck.service.audit.devices.target import DeviceRun
from halfcheck.service.audit.diagnose.diagrams import with_diagrams
from halfcheck.service.audit.diagnose.examine import Diagnosis
from halfcheck.service.audit.diagnose.findings import output_findings
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.models.conversion import Converted
from halfcheck.service.audit.options import AuditOptions
from halfcheck.service.audit.repair import shares
from halfcheck.service.audit.repair.fix import Fix
from halfcheck.service.audit.report import ModelInfo, Report, SampleInfo, tables, wording
from halfcheck.service.audit.report.base import GraphName
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.report.repair import FixedModel
from halfcheck.service.audit.report.runs import Run
from halfcheck.service.audit.report.tensors import tensor_table, with_effects

_SEVERITIES = ("error", "warning", "info")


def original_runs(diagnosis: Diagnosis, on_devices: Sequence[DeviceRun]) -> list[Run]:
    original, expectations = diagnosis.original, diagnosis.samples.expectations
    in_fp32, simulated = (
        compare_all(p, expectations) for p in (original.reference, original.converted.program)
    )
    return _runs("original", diagnosis, original.converted, in_fp32, simulated, on_devices)


def assemble(
    info: ModelInfo,
    options: AuditOptions,
    diagnosis: Diagnosis,
    runs: list[Run],
    findings: Sequence[Finding],
    fix: Fix | None,
    notes: Sequence[str],
    duration_s: float,
) -> Report:
    """`runs` are the original's."""
    original, variants = diagnosis.original, diagnosis.variants
    names, program = original.names, original.converted.program
    deciding = verdict.deciding_runs(runs, runs_in_fp32=not original.refused_nodes())
    stress = list(
        tables.stress_results("original", compare_all(program, variants.expectations), variants.rejected)
    )
    tensors = list(tensor_table("original", original.converted.model, diagnosis.samples.measurement, names))
    fixed, fixed_stress, rewrites = None, [], []
    if fix:
        converted, checked = fix.candidate.converted, fix.verification
        fixed = _fixed_model(fix, diagnosis)
        runs = runs + _runs(
            "rewritten", diagnosis, converted, checked.in_fp32, checked.simulated, checked.on_devices
        )
        fixed_stress = list(
            tables.stress_results("rewritten", compare_all(converted.program, variants.expectations))
        )
        tensors += tensor_table("rewritten", converted.model, checked.measurement, names)
        rewrites = with_effects(fix.candidate.plan.records(), tensors, original.reference.model)
    found = [
        *findings,
        *output_findings(original, deciding, fixed_stress if fixed and fixed.verified else []),
    ]
    found.sort(key=lambda finding: (_SEVERITIES.index(finding.severity), names.position(finding.node)))
    outcome = verdict.decide(deciding, fixed)
    samples = [_sample_info(sample, fix.held_out if fix else ()) for sample in diagnosis.samples.scenarios]
    return Report(
        halfcheck_version=version("halfcheck"),
        created_at=datetime.now(UTC),
        duration_s=duration_s,
        name=options.name,
        labels=options.labels,
        verdict=outcome,
        summary=wording.summarise(
            outcome, deciding, runs, found, None if options.rewrites == "none" else fixed
        ),
        basis=wording.basis(samples, deciding, stress + fixed_stress),
        precision=options.precision,
        tolerance=options.tolerance,
        worst_row_factor=thresholds.WORST_ROW_FACTOR,
        error=max(run.error or 0.0 for run in deciding),
        model=info,
        samples=samples,
        findings=with_diagrams(found, original, fix.candidate.converted.model if fix else None),
        rewrites=rewrites,
        rules=options.rewrites,
        runs=runs,
        stress=stress + fixed_stress,
        fixed=fixed,
        tensors=tensors,
        notes=[*notes, *(fix.notes if fix else ())],
    )


def _runs(
    graph: GraphName,
    diagnosis: Diagnosis,
    converted: Converted,
    in_fp32: Sequence[Comparison],
    simulated: Sequence[Comparison],
    on_devices: Sequence[DeviceRun],
) -> list[Run]:
    original = diagnosis.original
    return [
        tables.cpu_run(
            graph, converted.source, in_fp32, original.names, walk.names(original.refused_nodes())
        ),
        tables.simulated_run(graph, converted.program.half.name, simulated),
        *run_records(graph, on_devices, original.names, diagnosis.samples.scenarios[0].feeds),
    ]


def _fixed_model(fix: Fix, diagnosis: Diagnosis) -> FixedModel:
    model, verification = fix.candidate.converted.model, fix.verification
    matmuls = shares.matmuls(model)
    return FixedModel(
        verified=verification.passed,
        written=fix.written,
        checks=verification.checks,
        error=metrics.largest_error(worst_outputs(verification.simulated)),
        fp16_flop_share=shares.half_flop_share(model, diagnosis.samples.flops),
        fp16_weight_share=shares.half_weight_share(model),
        matmul_count=len(matmuls),
        fp16_matmul_count=sum(map(shares.in_half, matmuls)),
        fp32_nodes=shares.fp32_nodes(model),
        size_bytes=verification.size_bytes,
    )


def _sample_info(sample: Scenario, held_out: Sequence[Scenario]) -> SampleInfo:
    return SampleInfo(
        name=sample.name,
        generated=sample.source == "generated",
        held_out=sample in held_out,
        shapes={
            name: list(value.shape) for name, value in sample.feeds.items() if isinstance(value, np.ndarray)
        },
        digest=sample.digest,
    )
