"""`halfcheck gate`."""

from pathlib import Path
from typing import Any

import click

from halfcheck.service.cli.options import INPUT_FILE, gate_options


@click.command(short_help="Judge a saved report again, without a new run.")
@click.argument("report", type=INPUT_FILE)
@gate_options
def gate(report: Path, **gate_settings: Any) -> int:
    """Judge REPORT, which `halfcheck audit --json` saved, and write it in other formats."""
    from halfcheck.service.cli.files import check_outputs, read_report
    from halfcheck.service.cli.gating import Gating

    gating = Gating(**gate_settings)
    check_outputs(gating.outputs, [report, *gating.inputs])
    return int(not gating.conclude(read_report(report)).passed)
