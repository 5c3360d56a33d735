"""Why the service refuses a request. The API gives each kind its HTTP status."""

import os

from obstore.exceptions import BaseError as BlobError
from sqlalchemy.exc import InterfaceError, InternalError, OperationalError, TimeoutError

from halfcheck.service.audit.errors import DISK_FULL_ERRNOS, CannotRunError, UnusableInputError
from halfcheck.service.settings import format_size

OUTAGES = (OperationalError, InterfaceError, InternalError, TimeoutError, BlobError, OSError)
"""The database, the file store or a disk failed. The same call may work later."""


class NotFoundError(UnusableInputError):
    pass


class WrongStateError(UnusableInputError):
    """The audit has not reached, or has passed, the state that the request needs."""


class TooLargeError(CannotRunError):
    pass


class QueueFullError(CannotRunError):
    pass


class DeviceMissingError(CannotRunError):
    pass


def too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"The upload is larger than this server's limit of {format_size(limit)}.")


def is_disk_full(error: BaseException) -> bool:
    # obstore and the database drivers pass the cause on as text only. The last phrase is SQLite's.
    phrases = (*map(os.strerror, DISK_FULL_ERRNOS), "disk is full")
    return getattr(error, "errno", None) in DISK_FULL_ERRNOS or any(
        phrase in str(error) for phrase in phrases
    )


def first_line(error: BaseException) -> str:
    """The cause without the SQL or the request that the libraries append."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
