"""`halfcheck example`."""

import shlex
from pathlib import Path

import click

from halfcheck.service.cli.options import OUTPUT_FOLDER


@click.command(short_help="Write a small model that overflows in fp16, to try.")
@click.argument("folder", type=OUTPUT_FOLDER)
def example(folder: Path) -> None:
    """Write model.onnx and inputs.npz into FOLDER: a transformer block that overflows in fp16."""
    from halfcheck.service.cli.files import check_outputs
    from halfcheck.service.example import write_example
    from halfcheck.service.formats.wording import printable

    for name in ("model.onnx", "inputs.npz"):
        if (folder / name).exists():
            raise click.UsageError(f"{folder / name} exists already; choose another folder.")
    check_outputs({"The folder": folder})
    model, inputs = write_example(folder)
    command = ["halfcheck", "audit", model, "--inputs", inputs, "--fixed", folder / "fixed.onnx"]
    click.echo(f"Wrote the example. Audit it with:\n  {printable(shlex.join(map(str, command)))}")
