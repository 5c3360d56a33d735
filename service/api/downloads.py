"""Responses that a browser saves as a file."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from fastapi.responses import StreamingResponse

from halfcheck.service.storage.audits import AuditStore
from halfcheck.service.storage.records import ResultFile

BINARY = "application/octet-stream"
ZIP = "application/zip"


def attachment(name: str) -> dict[str, str]:
    plain = "".join(c if c.isascii() and (c.isalnum() or c in "._-") else "_" for c in name)
    return {
        "Content-Disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
    }


def file_download(store: AuditStore, audit_id: str, file: ResultFile) -> StreamingResponse:
    headers = attachment(PurePosixPath(file.name).name) | {"Content-Length": str(file.size)}
    return StreamingResponse(store.open(audit_id, file.name), media_type=BINARY, headers=headers)


def zip_download(store: AuditStore, audit_id: str, files: list[ResultFile], name: str) -> StreamingResponse:
    """The files without their top folder, zipped as they are read."""
    members = ((file.name.partition("/")[2], store.open(audit_id, file.name)) for file in files)
    return StreamingResponse(_zipped(members), media_type=ZIP, headers=attachment(name))


class _Outlet(io.RawIOBase):
    """Holds what zipfile has written until it is sent."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: Any) -> int:
        self._written += data
        return len(data)

    def drain(self) -> bytes:
        written, self._written = self._written, bytearray()
        return bytes(written)


def _zipped(members: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[bytes]:
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:
        for name, chunks in members:
            with archive.open(name, "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(chunk)
                    yield outlet.drain()
    yield outlet.drain()
