"""`halfcheck rewrite`."""

from pathlib import Path

import click

from halfcheck.service.cli.options import INPUT_PATH, OUTPUT_FILE, timeout_option
from halfcheck.service.spellings import split_names


def _list_rules(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        from halfcheck.rewrites.registry import RULES

        width = max(map(len, RULES))
        for name, rule in RULES.items():
            click.echo(f"{name:<{width}}  {rule.summary}")
        context.exit()


@click.command(short_help="Apply rewrite rules to a model, without running it.")
@click.argument("model", type=INPUT_PATH)
@click.option("--rewrites", required=True, metavar="A,B", help="The rules to apply, in this order.")
@click.option("-o", "--output", required=True, type=OUTPUT_FILE, metavar="OUT.onnx", help="Where to write.")
@click.option(
    "--list", is_flag=True, is_eager=True, expose_value=False, callback=_list_rules, help="List the rules."
)
@click.option(
    "--opset", type=click.IntRange(min=1), metavar="N", help="First raise the model's opset to this."
)
@timeout_option
def rewrite(model: Path, rewrites: str, output: Path, opset: int | None, timeout: int) -> None:
    """Apply exactly these rules to MODEL. Types stay as they are, and nothing is measured."""
    from halfcheck.service.audit.report.repair import Rewrite
    from halfcheck.service.cli.files import check_outputs, model_outputs
    from halfcheck.service.cli.isolation import isolated
    from halfcheck.service.formats.wording import first_of, printable
    from halfcheck.service.outputs import staging

    rules = split_names(rewrites)
    if not rules:
        raise click.UsageError("--rewrites needs the name of a rule; --list shows them.")
    check_outputs(model_outputs("--output", output), models=[model])
    with isolated("rewrite") as process, staging(output.parent) as folder:
        request = {"model": model, "rules": rules, "opset": opset, "output": folder / output.name}
        results = [Rewrite.model_validate(each) for each in process.run(request, timeout)]
    for result in results:
        outcome = "applied" if result.status == "kept" else "refused"
        where = f" at {first_of(result.nodes)}" if result.nodes else ""
        click.echo(printable(f"{result.rule}: {outcome}{where}. {result.reason}"))
        for warning in result.warnings:
            click.echo(printable(f"  Warning: {warning}"))
    changed = any(result.status == "kept" for result in results)
    click.echo(printable(f"Saved as {output}" + ("" if changed else ", with no rule applied")))
