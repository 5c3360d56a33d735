"""The public Python API: `audit(path, options) -> Report`."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

from halfcheck.service.audit.errors import CannotRunError, HalfcheckError, UnusableInputError
from halfcheck.service.audit.options import AuditOptions, Progress
from halfcheck.service.audit.report import Report
from halfcheck.service.audit.report.findings import EarlyDiagnosis

__all__ = ["AuditOptions", "CannotRunError", "HalfcheckError", "Report", "UnusableInputError", "audit"]


def audit(
    path: str | PathLike[str],
    options: AuditOptions | None = None,
    *,
    progress: Progress | None = None,
    diagnosed: Callable[[EarlyDiagnosis], None] | None = None,
) -> Report:
    """Audit the ONNX model at `path`, in this process. `diagnosed` is called before the repair starts.

    Raises `UnusableInputError` for a bad model, sample or option, and `CannotRunError` when a named
    device is missing or a limit is hit.
    """
    # Imported late so that reading a report does not load ONNX Runtime.
    from halfcheck.service.audit.engine import run_audit

    return run_audit(
        Path(path), options or AuditOptions(), progress or (lambda stage, fraction: None), diagnosed
    )
