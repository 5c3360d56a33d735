"""Runs `child` within limits of time and memory, and says how it ended."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from halfcheck.service.audit.errors import CannotRunError, UnusableInputError
from halfcheck.service.large_pages import with_large_pages
from halfcheck.service.settings import Settings, format_size

_POLL_SECONDS = 0.1
_SECRETS = ("AWS_", "PG", "HALFCHECK_TOKEN", "HALFCHECK_DATABASE_URL")
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")

Watch = Callable[[str, float], None]
"""Called ten times a second with the stage and the progress. What it raises kills the child."""


class InterruptedAttemptError(Exception):
    """Something other than the model ended the attempt. The message is a clause."""


def default_memory_limit() -> int:
    """80% of what the machine or the container has."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(_CGROUP_LIMIT.read_text()))
    return int(total * 0.8)


def run_child(request: dict[str, Any], folder: Path, settings: Settings, watch: Watch) -> Any:
    """The child's result. `folder` takes its temporary files."""
    memory_limit = settings.memory_limit or default_memory_limit()
    deadline = time.monotonic() + settings.time_limit
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_SECRETS)}
    latest: dict[str, Any] = {"progress": ("Starting", 0.0)}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "halfcheck.service.jobs.child"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=with_large_pages(environment) | {"TMPDIR": str(folder)},
        # Ctrl-C is for the worker, which then hands the audit back.
        start_new_session=True,
    ) as child:
        process = psutil.Process(child.pid)
        reader = threading.Thread(target=_converse, args=(child.stdin, child.stdout, request, latest))
        reader.start()
        try:
            while reader.is_alive():
                stage = latest["progress"][0]
                if time.monotonic() > deadline:
                    raise CannotRunError(
                        f"The audit hit the time limit of {settings.time_limit:g} s at {stage!r}."
                    )
                if _resident_size(process) > memory_limit:
                    raise CannotRunError(
                        f"The audit hit the memory limit of {format_size(memory_limit)} at {stage!r}."
                    )
                watch(*latest["progress"])
                reader.join(_POLL_SECONDS)
        finally:
            for member in _family(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            reader.join()
    return _outcome(latest, child.returncode)


def _converse(stdin: IO[bytes], stdout: IO[bytes], request: dict[str, Any], latest: dict[str, Any]) -> None:
    # A child that is killed may not read its request, or may stop within a line.
    with suppress(BrokenPipeError, json.JSONDecodeError):
        with stdin:
            stdin.write(json.dumps(request).encode())
        for line in stdout:
            kind, content = json.loads(line)
            latest[kind] = content


def _family(process: psutil.Process) -> list[psutil.Process]:
    """The child and the processes in which it runs GPU providers."""
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _resident_size(process: psutil.Process) -> int:
    # Watched and not capped with RLIMIT_AS, which refuses the large reservations that CUDA makes.
    total = 0
    for member in _family(process):
        with suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total


def _outcome(latest: dict[str, Any], status: int) -> Any:
    if "result" in latest:
        return latest["result"]
    if "failure" in latest:
        sentence, exit_status = latest["failure"]
        raise (UnusableInputError if exit_status == UnusableInputError.exit_status else CannotRunError)(
            sentence
        )
    if "outage" in latest:
        raise OSError(latest["outage"])
    how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    if how in ("SIGKILL", "SIGTERM"):
        raise InterruptedAttemptError(f"its process was killed ({how}), perhaps for lack of memory")
    raise CannotRunError(f"The model crashed the audit's process ({how}) at {latest['progress'][0]!r}.")
