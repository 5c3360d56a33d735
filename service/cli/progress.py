"""A progress bar on a terminal, and silence in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from halfcheck.service.audit.options import Progress
from halfcheck.service.formats.wording import printable


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda stage, fraction: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.BarColumn(bar_width=30),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda stage, fraction: bar.update(task, description=printable(stage), completed=fraction)
