"""`halfcheck audit`."""

from typing import Any

import click

from halfcheck.service.cli.isolation import isolated, unwinding_on_sigterm
from halfcheck.service.cli.options import (
    INPUT_PATH,
    OUTPUT_FILE,
    OUTPUT_FOLDER,
    gate_options,
    setting_options,
    timeout_option,
)


@click.command(short_help="Audit a model in half precision, and repair it.")
@click.argument("model", type=INPUT_PATH)
@click.option(
    "--inputs",
    multiple=True,
    type=INPUT_PATH,
    help="A sample file, such as an .npz, or a folder of them. Repeatable. Default: generated inputs.",
)
@setting_options
@click.option("--fixed", type=OUTPUT_FILE, metavar="OUT.onnx", help="Write the fixed model.")
@click.option("--reproducers", type=OUTPUT_FOLDER, help="Write a small failing model for each root cause.")
@gate_options
@click.option("--server", metavar="URL", help="Audit on this server, with the token in HALFCHECK_TOKEN.")
@timeout_option
def audit(server: str | None, **flags: Any) -> int:
    """Say whether MODEL survives half precision, which node breaks, and what mends it.

    MODEL is an .onnx file, or a folder or zip archive that holds one.
    """
    with isolated("audit") if server is None else unwinding_on_sigterm() as process:
        from halfcheck.service.cli.auditing import run

        return run(process, server or "", **flags)
