"""Runs a job in a child process, because a model can hang ONNX Runtime or crash it."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import TypeVar, cast

from halfcheck.service.audit.errors import CannotRunError
from halfcheck.service.cli.failures import explain
from halfcheck.service.cli.progress import progress_bar
from halfcheck.service.tuning import dedicate_process

Result = TypeVar("Result")

# Forking spares the child the imports made so far. No thread runs yet; only Linux's libraries allow it.
_Process = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn").Process  # type: ignore[attr-defined]


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """A CI runner or a container engine stops a job with SIGTERM; `finally` blocks must still run."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def run_isolated(job: Callable[..., Result], timeout_s: float) -> Result:
    """Return `job(progress=...)`, showing its progress on a terminal. `job` must be picklable."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    deadline = time.monotonic() + timeout_s
    # The child's temporary files live here, so they go even when it is killed.
    folder = tempfile.TemporaryDirectory(prefix="halfcheck-", ignore_cleanup_errors=True)
    with unwinding_on_sigterm(), folder as scratch, receiver:
        child = _Process(target=_work, args=(job, sender, scratch))
        child.start()
        sender.close()
        stage = "starting"
        try:
            with progress_bar() as show:
                while receiver.poll(max(0, deadline - time.monotonic())):
                    kind, value = receiver.recv()
                    if kind == "result":
                        return cast(Result, value)
                    if kind == "error":
                        raise value
                    stage = value[0][:1].lower() + value[0][1:]
                    show(*value)
            raise CannotRunError(
                f"Stopped at the time limit of {timeout_s:g} s ({stage}); --timeout raises it."
            )
        except EOFError:
            child.join()
            raise CannotRunError(_describe_death(child.exitcode, stage)) from None
        finally:
            child.kill()
            child.join()


def _describe_death(status: int, stage: str) -> str:
    if status >= 0:
        return f"The process that ran the model ended with status {status} ({stage})."
    name = signal.Signals(-status).name
    if name == "SIGKILL":
        return f"The process that ran the model was killed ({stage}), most likely for lack of memory."
    return f"The model crashed the process that ran it with {name} ({stage})."


def _work(job: Callable[..., object], sender: Connection, scratch: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    dedicate_process()
    try:
        sender.send(("result", job(progress=lambda *step: sender.send(("progress", step)))))
    except Exception as error:
        sender.send(("error", explain(error)))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
