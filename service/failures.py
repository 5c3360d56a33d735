"""Gives every failure one sentence and an exit status. Status 1 is kept for the gate."""

import os
import traceback

from halfcheck.service.audit.errors import CannotRunError, HalfcheckError


def explain(error: Exception) -> HalfcheckError:
    if isinstance(error, HalfcheckError):
        return error
    debugging = os.environ.get("HALFCHECK_DEBUG")
    if debugging:
        traceback.print_exception(error)
    if isinstance(error, MemoryError):
        return CannotRunError("The machine ran out of memory; try smaller samples.")
    if isinstance(error, OSError) and error.strerror:
        return CannotRunError(
            f"{error.strerror.rstrip('.')}{f': {error.filename}' if error.filename else ''}."
        )
    detail = " ".join(str(error).split())
    hint = "the log" if debugging else "HALFCHECK_DEBUG=1"
    return CannotRunError(
        f"Halfcheck failed unexpectedly ({type(error).__name__}: {detail}); {hint} shows where."
    )
