"""One audit from start to end. Each stage takes values and returns values."""

import time
from pathlib import Path

from halfcheck.gpu.formats import FORMATS
from halfcheck.gpu.runtime import RunError
from halfcheck.service.audit import verdict
from halfcheck.service.audit.compare.metrics import Judge
from halfcheck.service.audit.devices.faults import device_faults
from halfcheck.service.audit.devices.integers import integer_findings
from halfcheck.service.audit.devices.runs import require_named_devices, run_on_devices
from halfcheck.service.audit.devices.selection import Targets, open_targets
from halfcheck.service.audit.diagnose.examine import examine_all
from halfcheck.service.audit.diagnose.findings import simulated_findings
from halfcheck.service.audit.diagnose.reproducers import with_reproducers
from halfcheck.service.audit.errors import CannotRunError
from halfcheck.service.audit.inputs.gather import gather_samples
from halfcheck.service.audit.models.load import load_model
from halfcheck.service.audit.models.locate import opened
from halfcheck.service.audit.models.original import original_of
from halfcheck.service.audit.options import AuditOptions, Progress, check_settings
from halfcheck.service.audit.repair.fix import Repair
from halfcheck.service.audit.report import Report
from halfcheck.service.audit.report.assemble import assemble, original_runs


def run_audit(path: Path, options: AuditOptions, progress: Progress) -> Report:
    check_settings(options, wants_fixed_model=options.fixed is not None)
    try:
        with open_targets(options) as targets, opened(path) as given:
            return _run_stages(given, options, targets, progress)
    except MemoryError:
        raise CannotRunError("The audit ran out of memory.") from None
    except RunError as failure:
        raise CannotRunError(str(failure)) from failure


def _run_stages(path: Path, options: AuditOptions, targets: Targets, progress: Progress) -> Report:
    started = time.monotonic()
    progress("Loading the model", 0.0)
    loaded = load_model(path, options.pick)
    samples = gather_samples(path, loaded, options)
    judge = Judge.of(options, loaded.info)
    original = original_of(loaded, FORMATS[options.precision], options.seed)

    diagnosis = examine_all(original, samples.scenarios, judge, options, progress)
    expectations = diagnosis.samples.expectations

    progress("Running on devices", 0.5)
    on_devices = run_on_devices(targets, original.converted, expectations)
    faults = device_faults(on_devices, original.converted, expectations)
    runs = original_runs(diagnosis, on_devices)
    holds = verdict.holds(verdict.deciding_runs(runs, runs_in_fp32=not original.refused_nodes()))

    progress("Planning the repair", 0.55)
    repair = Repair(diagnosis, targets, options, progress)
    fix = repair.run(faults, original_holds=holds) if options.precision == "fp16" else None
    require_named_devices(options.devices, [*on_devices, *(fix.verification.on_devices if fix else ())])

    progress("Writing the report", 0.92)
    # What a device gets wrong in a candidate is no fault of an original that holds.
    faults = fix.device_findings if fix and not holds else ()
    shown = simulated_findings(diagnosis) + [(fault, samples.scenarios[0]) for fault in faults]
    findings = with_reproducers(shown, original, judge, options) + integer_findings(
        targets, original.converted.model
    )
    notes = loaded.notes + samples.notes
    return assemble(loaded.info, options, diagnosis, runs, findings, fix, notes, time.monotonic() - started)
