"""`halfcheck devices`."""

import json

import click


@click.command(short_help="List the devices that an audit can use here.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def devices(as_json: bool) -> None:
    """List each device, and why it cannot be used if it cannot."""
    from halfcheck.service.audit.devices import list_devices
    from halfcheck.service.formats.wording import printable

    found = list_devices()
    if as_json:
        click.echo(json.dumps([device.model_dump(mode="json") for device in found], indent=1))
        return
    for device in found:
        facts = [device.adapter, device.reason]
        state = "usable" if device.usable else "missing"
        click.echo(printable(f"{device.name:<11}{state:<9}{'; '.join(filter(None, facts))}".rstrip()))
