"""Every error as one typed body: a code for programs, a sentence for people."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from halfcheck.service.audit.errors import HalfcheckError, UnusableInputError
from halfcheck.service.audit.report.base import Record
from halfcheck.service.storage import errors

log = logging.getLogger(__name__)

UNAVAILABLE = "The server cannot reach its database or its file store."

Code = Literal[
    "bad_request",
    "unauthorized",
    "forbidden",
    "not_found",
    "method_not_allowed",
    "wrong_state",
    "device_missing",
    "too_large",
    "unusable_input",
    "queue_full",
    "internal",
    "unavailable",
    "disk_full",
]

# The HTTP status and the exit status of each code.
_STATUSES: dict[Code, tuple[int, int]] = {
    "bad_request": (400, 2),
    "unauthorized": (401, 2),
    "forbidden": (403, 2),
    "not_found": (404, 2),
    "method_not_allowed": (405, 2),
    "wrong_state": (409, 2),
    "device_missing": (409, 3),
    "too_large": (413, 3),
    "unusable_input": (422, 2),
    "queue_full": (429, 3),
    "internal": (500, 3),
    "unavailable": (503, 3),
    "disk_full": (507, 3),
}
_CODES: dict[type[Exception], Code] = {
    errors.NotFoundError: "not_found",
    errors.WrongStateError: "wrong_state",
    errors.DeviceMissingError: "device_missing",
    errors.TooLargeError: "too_large",
    errors.QueueFullError: "queue_full",
    UnusableInputError: "unusable_input",
}


class Problem(Record):
    code: Code
    detail: str
    """One sentence that names the cause."""
    exit_status: int
    """What `halfcheck audit` exits with for this cause."""


def problem(code: Code, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    status, exit_status = _STATUSES[code]
    if code in ("queue_full", "unavailable"):
        headers = {"Retry-After": "10"}
    return JSONResponse(
        Problem(code=code, detail=detail, exit_status=exit_status).model_dump(), status, headers
    )


def declared(*codes: Code) -> dict[int | str, dict[str, Any]]:
    """A route's errors, for OpenAPI."""
    statuses = {_STATUSES[code][0] for code in codes}
    return {
        status: {
            "model": Problem,
            "description": " or ".join(f"`{code}`" for code in codes if _STATUSES[code][0] == status),
        }
        for status in sorted(statuses)
    }


def refusal(error: HalfcheckError) -> JSONResponse:
    return problem(_CODES.get(type(error), "unavailable"), str(error))


def handle_errors(app: FastAPI) -> None:
    kinds = (HalfcheckError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*kinds, *errors.OUTAGES, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HalfcheckError):
        return refusal(error)
    if isinstance(error, RequestValidationError):
        return problem("unusable_input", describe_invalid(error.errors()[0], skip=1))
    if isinstance(error, ClientDisconnect):
        return problem("bad_request", "The upload broke off.")
    if isinstance(error, HTTPException):
        if error.status_code == 413:
            return refusal(errors.too_large(request.app.state.backend.settings.max_upload_size))
        codes = (code for code, (status, _) in _STATUSES.items() if status == error.status_code)
        return problem(next(codes, "bad_request"), f"{error.detail.rstrip('.')}.", error.headers)
    if isinstance(error, errors.OUTAGES):
        log.warning("%s %r: %s", request.method, request.url.path, errors.first_line(error))
        if errors.is_disk_full(error):
            return problem("disk_full", "The server's disk is full.")
        return problem("unavailable", UNAVAILABLE)
    return problem("internal", "The server failed unexpectedly; its log has the cause.")


def describe_invalid(error: Mapping[str, Any], skip: int = 0) -> str:
    """One of pydantic's errors as a sentence. `skip` drops the start of its location."""
    where = ".".join(part for part in error["loc"][skip:] if isinstance(part, str))
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    given = f" (got {error['input'][:80]!r})" if isinstance(error["input"], str) else ""
    return f"Bad value for {where}: {message[0].lower()}{message[1:]}{given}."
