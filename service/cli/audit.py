"""`halfcheck audit`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from halfcheck.service.cli.options import (
    INPUT_PATH,
    OUTPUT_FILE,
    OUTPUT_FOLDER,
    gate_options,
    split_names,
    timeout_option,
)


def _dims(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, int]:
    dims = {}
    for value in values:
        name, _, size = value.rpartition("=")
        if not name or not size.isdecimal() or int(size) < 1:
            raise click.BadParameter(f"{value!r} is not a name and a size above 0, such as batch=2.")
        dims[name] = int(size)
    return dims


def _rewrites(context: click.Context, option: click.Parameter, value: str) -> str | list[str]:
    if value in ("auto", "none"):
        return value
    if not split_names(value):
        raise click.BadParameter("give auto, none or the names of rules.")
    return split_names(value)


@click.command(short_help="Audit a model in half precision, and repair it.")
@click.argument("model", type=INPUT_PATH)
@click.option(
    "--inputs",
    multiple=True,
    type=INPUT_PATH,
    help="A sample file, such as an .npz, or a folder of them. Repeatable. Default: generated inputs.",
)
@click.option(
    "--dim",
    "dims",
    multiple=True,
    callback=_dims,
    metavar="NAME=N",
    help="Size of a dynamic dimension in generated inputs. Repeatable.",
)
@click.option(
    "--device",
    "devices",
    multiple=True,
    type=click.Choice(["auto", "none", "webgpu", "cuda", "tensorrt", "migraphx"]),
    default=["auto"],
    help="A GPU provider that must run. Repeatable.  [default: auto, every hardware GPU found]",
)
@click.option(
    "--predict",
    multiple=True,
    type=click.Choice(["webgpu", "cuda"]),
    help="A device to target without running it: numbers simulated, placement predicted. Repeatable.",
)
@click.option(
    "--rewrites",
    default="auto",
    callback=_rewrites,
    metavar="auto|none|A,B",
    help="Plan a repair, make none, or apply exactly these rules.  [default: auto]",
)
@click.option(
    "--precision",
    type=click.Choice(["fp16", "bf16"]),
    default="fp16",
    help="bf16 is simulated and not repaired.  [default: fp16]",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds generated inputs and random ops.")
@click.option("--fixed", type=OUTPUT_FILE, metavar="OUT.onnx", help="Write the fixed model.")
@click.option("--reproducers", type=OUTPUT_FOLDER, help="Write a small failing model for each root cause.")
@gate_options
@click.option("--server", metavar="URL", help="Audit on this server, with the token in HALFCHECK_TOKEN.")
@timeout_option
def audit(
    model: Path,
    inputs: tuple[Path, ...],
    dims: dict[str, int],
    devices: tuple[str, ...],
    predict: tuple[str, ...],
    rewrites: str | list[str],
    precision: str,
    seed: int,
    fixed: Path | None,
    reproducers: Path | None,
    server: str | None,
    timeout: int,
    **gate_settings: Any,
) -> int:
    """Say whether MODEL survives half precision, which node breaks, and what mends it.

    MODEL is an .onnx file, or a folder or zip archive that holds one.
    """
    from halfcheck.service import audit as engine
    from halfcheck.service.cli import isolation
    from halfcheck.service.cli.files import check_outputs, model_outputs
    from halfcheck.service.cli.gating import Gating
    from halfcheck.service.cli.progress import progress_bar
    from halfcheck.service.gate.decision import require_comparable

    if "none" in devices and len(set(devices)) > 1:
        raise click.UsageError("--device none cannot be combined with another device.")
    gating = Gating(**gate_settings)
    options = engine.AuditOptions.model_validate(
        {
            "inputs": inputs,
            "dims": dims,
            "devices": devices,
            "predict": predict,
            "rewrites": rewrites,
            "precision": precision,
            "seed": seed,
            "fixed": fixed,
            "reproducers": reproducers,
        }
    )
    options = gating.policy.apply_to(options)
    if precision == "bf16" and gating.policy.gate == "fixed":
        raise click.UsageError("bf16 is not repaired, so there is no fixed model to judge.")
    if gating.baseline:
        require_comparable(gating.baseline, precision)
    outputs = model_outputs("--fixed", fixed) | ({"--reproducers": reproducers} if reproducers else {})
    check_outputs(outputs | gating.outputs, gating.inputs, model, inputs)

    if server is None:
        report = isolation.run_isolated(partial(engine.audit, model, options), timeout)
    else:
        from halfcheck.service.client import audit_on_server

        token = os.environ.get("HALFCHECK_TOKEN")
        with isolation.unwinding_on_sigterm(), progress_bar() as progress:
            report = audit_on_server(server, model, options, token=token, progress=progress, timeout=timeout)
    return gating.conclude(report, model, fixed)
