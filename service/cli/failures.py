"""Gives every failure one sentence and an exit status. Status 1 is kept for the gate."""

import os
import traceback

import click

from halfcheck.service.audit.errors import CannotRunError, HalfcheckError, UnusableInputError


def explain(error: Exception) -> HalfcheckError:
    if isinstance(error, HalfcheckError):
        return error
    if isinstance(error, click.ClickException):
        kind = UnusableInputError if isinstance(error, click.UsageError) else CannotRunError
        return kind(error.format_message())
    if os.environ.get("HALFCHECK_DEBUG"):
        traceback.print_exception(error)
    if isinstance(error, MemoryError):
        return CannotRunError("The machine ran out of memory; try smaller samples.")
    if isinstance(error, OSError) and error.strerror:
        return CannotRunError(f"{error.strerror}{f': {error.filename}' if error.filename else ''}.")
    detail = " ".join(str(error).split())
    return CannotRunError(
        f"Halfcheck failed unexpectedly ({type(error).__name__}: {detail}); HALFCHECK_DEBUG=1 shows where."
    )
