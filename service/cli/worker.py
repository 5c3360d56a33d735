"""`halfcheck worker`."""

import threading
from contextlib import closing, suppress
from typing import Any

import click

from halfcheck.service.cli.service_options import shared_settings, start_service


@click.command(short_help="Run the audits that a server has queued.")
@shared_settings
def worker(**flags: Any) -> None:
    """Run queued audits, one at a time. Give it the server's database and storage, or its data folder."""
    settings = start_service(flags)

    from halfcheck.service.jobs.backend import Backend
    from halfcheck.service.jobs.housekeeping import Recovery, repeating
    from halfcheck.service.jobs.worker import working

    with (
        suppress(KeyboardInterrupt),
        closing(Backend(settings)) as backend,
        repeating(Recovery(backend), settings.heartbeat),
        working(backend),
    ):
        threading.Event().wait()
