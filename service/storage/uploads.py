"""Uploaded files, each stored once under the SHA-256 of its content."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from halfcheck.service.storage.blobs import CHUNK, Blobs
from halfcheck.service.storage.errors import OUTAGES
from halfcheck.service.storage.records import Upload
from halfcheck.service.storage.tables import audit_files, now, uploads

RESERVATION = timedelta(days=1)
"""How long an upload waits for an audit to use it."""


def upload_key(sha256: str) -> str:
    return f"uploads/{sha256}"


class UploadStore:
    def __init__(self, engine: sa.Engine, blobs: Blobs) -> None:
        self._engine = engine
        self._blobs = blobs

    def add(self, file: IO[bytes]) -> Upload:
        with self.batch() as add:
            return add(file)

    @contextmanager
    def batch(self) -> Iterator[Callable[[IO[bytes]], Upload]]:
        """Gives a function that stores a file. If the block fails, what was new in the store goes again."""
        new: list[str] = []
        try:
            yield lambda file: self._add(file, new)
        except Exception:
            with suppress(*OUTAGES):  # Then it goes when its reservation ends.
                for sha256 in new:
                    with self._engine.begin() as connection:
                        connection.execute(
                            uploads.update().where(uploads.c.sha256 == sha256).values(reserved_until=now())
                        )
                self.delete_unused()
            raise

    def _add(self, file: IO[bytes], new: list[str]) -> Upload:
        file.seek(0)
        digest = hashlib.sha256()
        while chunk := file.read(CHUNK):
            digest.update(chunk)
        upload = Upload(sha256=digest.hexdigest(), size=file.tell())
        if self.reserve(upload.sha256):
            return upload
        # The row comes first, so that a crash never leaves a file that nothing will delete.
        try:
            with self._engine.begin() as connection:
                row = upload.model_dump() | {"reserved_until": now() + RESERVATION}
                connection.execute(uploads.insert().values(row))
            new.append(upload.sha256)
        except IntegrityError:
            pass  # Another request is storing the same content, or failed to.
        file.seek(0)
        self._blobs.put(upload_key(upload.sha256), file)
        return upload

    def reserve(self, sha256: str) -> Upload | None:
        """The upload, if it is stored. It is then kept for the audit that the caller is about to create."""
        with self._engine.begin() as connection:
            size = connection.scalar(
                uploads.update()
                .where(uploads.c.sha256 == sha256)
                .values(reserved_until=now() + RESERVATION)
                .returning(uploads.c.size)
            )
        if size is None or not self._blobs.exists(upload_key(sha256)):
            return None
        return Upload(sha256=sha256, size=size)

    def delete_unused(self) -> None:
        unused = ~sa.exists().where(audit_files.c.sha256 == uploads.c.sha256) & (
            uploads.c.reserved_until <= now()
        )
        with self._engine.connect() as connection:
            hashes = connection.scalars(sa.select(uploads.c.sha256).where(unused)).all()
        for sha256 in hashes:
            # The file goes while the row is locked, so a new upload of it waits and then stores it afresh.
            with self._engine.begin() as connection:
                if connection.execute(uploads.delete().where(uploads.c.sha256 == sha256, unused)).rowcount:
                    self._blobs.delete(upload_key(sha256))
