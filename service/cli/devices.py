"""`halfcheck devices`."""

import json

import click


@click.command(short_help="List the GPU providers that an audit can use here.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def devices(as_json: bool) -> None:
    """List each GPU provider, and why it cannot be used if it cannot."""
    from halfcheck.service.audit.devices import list_devices
    from halfcheck.service.formats.wording import printable

    found = list_devices()
    if as_json:
        click.echo(json.dumps([device.model_dump(mode="json") for device in found], indent=1))
        return
    for device in found:
        if not device.usable:
            click.echo(printable(f"{device.name:<10}missing  {device.reason}"))
            continue
        kind = "GPU hardware" if device.hardware else f"software, so only with --device {device.name}"
        click.echo(printable(f"{device.name:<10}usable   {device.adapter}: {kind}"))
    click.echo("The CPU reference and the simulated half-precision device always run.")
