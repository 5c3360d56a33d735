"""One audit from start to end: load, study, run on the devices, repair, verify, report."""

import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import FORMATS
from halfcheck.gpu.runtime import RunError
from halfcheck.service.audit import findings, runs, tensors, verdict
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.devices import Targets
from halfcheck.service.audit.diagnose.diagrams import add_diagrams
from halfcheck.service.audit.diagnose.reproducers import write_reproducers
from halfcheck.service.audit.errors import CannotRunError, UnusableInputError
from halfcheck.service.audit.inputs.generate import generate_samples
from halfcheck.service.audit.inputs.samples import load_samples
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.models.load import load_model
from halfcheck.service.audit.option_checks import check_settings, named_rules
from halfcheck.service.audit.options import AuditOptions, Progress
from halfcheck.service.audit.repair.fix import Fix, Fixer
from halfcheck.service.audit.report import Report, SampleInfo, Verdict
from halfcheck.service.audit.report.runs import Run
from halfcheck.service.audit.study import Study, judge_of
from halfcheck.service.audit.subject import Subject

# Each stage with the share of a typical audit that is over when it starts.
_STAGES = {
    "Loading the model": 0.0,
    "Measuring every tensor": 0.08,
    "Stressing with variants": 0.35,
    "Running on devices": 0.5,
    "Planning the repair": 0.55,
    "Verifying the fixed model": 0.72,
    "Writing the report": 0.92,
}


def run_audit(path: Path, options: AuditOptions, progress: Progress) -> Report:
    check_settings(options, wants_fixed_model=options.fixed is not None)
    try:
        with Targets.select(options) as targets:
            return _Audit(options, targets, progress).run(path)
    except MemoryError:
        raise CannotRunError("The audit ran out of memory.") from None
    except RunError as failure:
        raise CannotRunError(str(failure)) from failure


class _Audit:
    def __init__(self, options: AuditOptions, targets: Targets, progress: Progress) -> None:
        self._options = options
        self._targets = targets if options.precision == "fp16" else Targets([])
        self._progress = progress
        self._started = time.monotonic()

    def _stage(self, name: str) -> None:
        self._progress(name, _STAGES[name])

    def run(self, path: Path) -> Report:
        options = self._options
        self._stage("Loading the model")
        loaded = load_model(path)
        samples, sample_notes = self._samples(loaded.model)
        study = Study(Subject(loaded, self._standard(loaded.model), options.seed))
        subject = study.subject

        self._stage("Measuring every tensor")
        # A third of the samples stay hidden from the plan, to show that the repair holds beyond what it saw.
        plans = options.rewrites == "auto" and options.precision == "fp16" and len(samples) > 1
        seen = len(samples) - (max(1, len(samples) // 3) if plans else 0)
        for sample in samples[:seen]:
            study.observe(sample, held_out=False)
        faults_seen = study.investigation.faults
        for sample in samples[seen:]:
            study.observe(sample, held_out=True)
        self._stage("Stressing with variants")
        study.stress()
        found, errors = findings.simulated_findings(study)

        self._stage("Running on devices")
        all_runs = self._original_runs(study)
        deciding = self._deciding(all_runs, subject)
        holds = all(run.passed for run in deciding)
        fixer = Fixer(study, self._targets, options.fixed, self._stage)
        if deciding[0].passed:
            fixer.device_findings += self._targets.faults(
                subject.plain, samples, judge_of(subject, study.observations)
            )

        self._stage("Planning the repair")
        fix: Fix | None = None
        if options.precision == "fp16" and options.rewrites == "auto":
            fix = fixer.planned(faults_seen, original_holds=holds)
        elif options.precision == "fp16":
            fix = fixer.with_rules([] if options.rewrites == "none" else named_rules(options.rewrites))
        all_runs += fix.runs if fix else []
        self._require_named_devices(all_runs)

        self._stage("Writing the report")
        fixed_graph = fix.candidate.half if fix else None
        fixed = fix.summary if fix else None
        verified = fixed is not None and fixed.verified
        stress = list(runs.stress_results(study, fix.candidate if fix else None))
        if holds:
            # These were found in a candidate; the original is not at fault.
            fixer.device_findings.clear()
        found += fixer.device_findings + self._targets.integer_findings(subject.plain)
        found = findings.in_order(
            [*found, *findings.output_findings(study, deciding, stress, verified=verified)], study
        )
        add_diagrams(found, subject, fixed_graph)
        if options.reproducers:
            errors += [(finding, samples[0]) for finding in fixer.device_findings]
            write_reproducers(options.reproducers, errors, subject)
        table = list(tensors.tensor_table("original", subject.plain, study.measurement, subject))
        if fix:
            table += tensors.tensor_table("rewritten", fix.candidate.half, fix.measurement, subject)
        outcome: Verdict = "safe" if holds else "repaired" if verified else "unsafe"
        sample_infos = [_sample_info(o.sample, held_out=o.held_out) for o in study.observations]
        return Report(
            halfcheck_version=version("halfcheck"),
            created_at=datetime.now(UTC),
            duration_s=time.monotonic() - self._started,
            verdict=outcome,
            summary=verdict.summarise(
                outcome, deciding, all_runs, found, None if options.rewrites == "none" else fixed
            ),
            basis=verdict.basis(sample_infos, deciding, stress),
            precision=options.precision,
            tolerance=options.tolerance,
            worst_row_factor=metrics.WORST_ROW_FACTOR,
            error=max(run.error or 0.0 for run in deciding),
            model=loaded.info,
            samples=sample_infos,
            findings=found,
            rewrites=tensors.with_effects(fix.candidate.changes.records(), table, subject) if fix else [],
            runs=all_runs,
            stress=stress,
            fixed=fixed,
            tensors=table,
            notes=loaded.notes + sample_notes + fixer.notes,
        )

    def _samples(self, model: ir.Model) -> tuple[list[Sample], list[str]]:
        options = self._options
        if not options.inputs:
            return generate_samples(model, options.dims, options.seed)
        samples, notes = load_samples(options.inputs, model)
        unused = ["The given sizes of dimensions were not used: they apply to generated inputs."]
        return samples, notes + (unused if options.dims else [])

    def _standard(self, model: ir.Model) -> metrics.Standard:
        options = self._options
        outputs = [value.name for value in model.graph.outputs]
        for name in options.output_tolerances:
            if name not in outputs:
                raise UnusableInputError(
                    f"A tolerance is set for {name!r}, but the model's outputs are {outputs}."
                )
        return metrics.Standard(FORMATS[options.precision], options.tolerance, options.output_tolerances)

    def _original_runs(self, study: Study) -> list[Run]:
        subject, observations = study.subject, study.observations
        samples, judge = [o.sample for o in observations], judge_of(subject, observations)
        return [
            runs.cpu_run("original", subject.wide, subject, judge([o.reference for o in observations])),
            runs.simulated_run("original", subject, metrics.worst([o.outputs for o in observations])),
            *self._targets.runs("original", "fp32", subject.wide, list(map(subject.widened, samples)), judge),
            *self._targets.runs("original", "fp16", subject.plain, samples, judge),
        ]

    def _deciding(self, original_runs: list[Run], subject: Subject) -> list[Run]:
        """A device that did not run the original speaks against it, unless fp32 cannot run either."""
        refused = bool(subject.simulator.refused_nodes())
        return [run for run in original_runs if runs.decides(run) and not (refused and run.passed is None)]

    def _require_named_devices(self, all_runs: list[Run]) -> None:
        for device in set(self._options.devices) - {"auto", "none"}:
            attempts = [run for run in all_runs if run.device == device]
            if attempts and all(run.evidence == "not_run" for run in attempts):
                raise CannotRunError(attempts[0].note or f"Device {device} did not run.")


def _sample_info(sample: Sample, *, held_out: bool) -> SampleInfo:
    shapes = {name: list(v.shape) for name, v in sample.feeds.items() if isinstance(v, np.ndarray)}
    return SampleInfo(name=sample.name, generated=sample.generated, held_out=held_out, shapes=shapes)
