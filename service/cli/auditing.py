"""The work of `halfcheck audit`, once its flags are parsed."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from halfcheck.service.audit import AuditOptions, Report
from halfcheck.service.cli.files import check_outputs, model_outputs
from halfcheck.service.cli.gating import Gating
from halfcheck.service.cli.isolation import Isolated
from halfcheck.service.cli.options import pop_settings
from halfcheck.service.cli.progress import progress_bar
from halfcheck.service.gate.decision import require_comparable
from halfcheck.service.outputs import staging


def run(
    process: Isolated | None,
    server: str,
    *,
    model: Path,
    inputs: tuple[Path, ...],
    fixed: Path | None,
    reproducers: Path | None,
    timeout: int,
    **flags: Any,
) -> int:
    """The exit status. The audit runs in `process`, or without one on `server`."""
    settings = pop_settings(flags)
    if "none" in settings.devices and len(set(settings.devices)) > 1:
        raise click.UsageError("--device none cannot be combined with another device.")
    gating = Gating(**flags)
    options = AuditOptions(**dict(settings), inputs=list(inputs), fixed=fixed, reproducers=reproducers)
    options = gating.policy.apply_to(options)
    if options.precision == "bf16" and gating.policy.gate == "fixed":
        raise click.UsageError("bf16 is not repaired, so there is no fixed model to judge.")
    if gating.baseline:
        require_comparable(gating.baseline, options.precision)
    outputs = model_outputs("--fixed", fixed) | ({"--reproducers": reproducers} if reproducers else {})
    check_outputs(outputs | gating.outputs, gating.inputs, model, inputs)

    if process:
        report = _audit_here(process, model, options, timeout)
    else:
        report = _audit_there(server, model, options, timeout, gating)
    return gating.conclude(report, model, fixed)


def _audit_here(process: Isolated, model: Path, options: AuditOptions, timeout: int) -> Report:
    saved = process.folder / "report.json"
    # The child writes only into folders of ours, so it leaves nothing behind however it ends.
    with ExitStack() as outputs:
        fields = dict(options)
        if options.fixed:
            fields["fixed"] = outputs.enter_context(staging(options.fixed.parent)) / options.fixed.name
        if options.reproducers:
            fields["reproducers"] = outputs.enter_context(staging(options.reproducers))
        process.run({"model": model, "options": fields, "report": saved}, timeout)
    return Report.model_validate_json(saved.read_bytes())


def _audit_there(server: str, model: Path, options: AuditOptions, timeout: int, gating: Gating) -> Report:
    from halfcheck.service.client import audit_on_server

    token, policy = os.environ.get("HALFCHECK_TOKEN"), gating.policy.to_toml()
    with progress_bar() as progress:
        return audit_on_server(
            server, model, options, token=token, policy=policy, progress=progress, timeout=timeout
        )
