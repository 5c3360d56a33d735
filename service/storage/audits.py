"""Reads, cancels and deletes stored audits."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from halfcheck.service.audit.report import Report, Verdict
from halfcheck.service.storage.blobs import Blobs
from halfcheck.service.storage.errors import NotFoundError, WrongStateError
from halfcheck.service.storage.records import UNFINISHED, Audit, AuditPage, Status
from halfcheck.service.storage.tables import audits, now
from halfcheck.service.storage.uploads import UploadStore
from halfcheck.service.storage.workers import WorkerStore, why_unserved

REPORT_FILE = "report.json"


def results_prefix(audit_id: str, attempt: int) -> str:
    """Each attempt writes its own folder, and the row names the one that counts."""
    return f"audits/{audit_id}/{attempt}"


class AuditStore:
    def __init__(self, engine: sa.Engine, blobs: Blobs, uploads: UploadStore, workers: WorkerStore) -> None:
        self._engine = engine
        self._blobs = blobs
        self._uploads = uploads
        self._workers = workers

    def get(self, audit_id: str) -> Audit:
        return self._records([self._row(audit_id)])[0]

    def page(
        self,
        *,
        status: Status | None = None,
        verdict: Verdict | None = None,
        model_name: str | None = None,
        search: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> AuditPage:
        """`model_name` must match exactly. `search` matches part of the name, or the start of the id."""
        if "\0" in f"{model_name}{search}":  # PostgreSQL refuses it, and no name holds it.
            return AuditPage(items=[], total=0)
        exact = {audits.c.status: status, audits.c.verdict: verdict, audits.c.model_name: model_name}
        conditions = [column == value for column, value in exact.items() if value]
        if search:
            conditions.append(
                audits.c.search_name.contains(search.casefold(), autoescape=True)
                | audits.c.id.startswith(search, autoescape=True)
            )
        if created_after:
            conditions.append(audits.c.created_at > created_after)
        if created_before:
            conditions.append(audits.c.created_at < created_before)
        query = audits.select().where(*conditions).order_by(audits.c.created_at.desc(), audits.c.id)
        with self._engine.connect() as connection:
            total = connection.scalar(sa.select(sa.func.count()).select_from(audits).where(*conditions)) or 0
            rows = connection.execute(query.limit(limit).offset(min(offset, total))).mappings().all()
        return AuditPage(items=self._records(rows), total=total)

    def finished(self, audit_id: str) -> Audit:
        """The audit, which must have results."""
        return self._records([self._done_row(audit_id)])[0]

    def report(self, audit_id: str) -> Report:
        return Report.model_validate_json(b"".join(self.open(audit_id, REPORT_FILE)))

    def policy(self, audit_id: str) -> dict[str, Any]:
        """The gate policy that came with the audit."""
        return dict(self._row(audit_id)["policy"])

    def open(self, audit_id: str, name: str) -> Iterator[bytes]:
        """The content of one of `Audit.files`."""
        row = self._done_row(audit_id)
        index = [file["name"] for file in row["files"]].index(name)
        try:
            return self._blobs.stream(f"{results_prefix(audit_id, row['attempt'])}/{index}")
        except FileNotFoundError as error:
            raise NotFoundError(f"The files of audit {audit_id} are no longer in storage.") from error

    def cancel(self, audit_id: str) -> Audit:
        """A worker sees the change within a second and kills the audit's process."""
        self._stop(audit_id)
        audit = self.get(audit_id)
        if audit.status != "cancelled":
            raise WrongStateError(f"Audit {audit_id} has already ended as {audit.status}.")
        return audit

    def delete(self, audit_id: str) -> None:
        self._stop(audit_id)
        # The row goes last, so that a delete that breaks off can be repeated.
        self._blobs.delete_folder(f"audits/{audit_id}")
        with self._engine.begin() as connection:
            connection.execute(audits.delete().where(audits.c.id == audit_id))
        self._uploads.delete_unused()

    def _stop(self, audit_id: str) -> None:
        self._row(audit_id)
        with self._engine.begin() as connection:
            connection.execute(
                audits.update()
                .where(audits.c.id == audit_id, audits.c.status.in_(UNFINISHED))
                .values(status="cancelled", stage=None, finished_at=now())
            )

    def _row(self, audit_id: str) -> sa.RowMapping:
        if re.fullmatch("[0-9a-f]+", audit_id):
            with self._engine.connect() as connection:
                if (
                    row := connection.execute(audits.select().where(audits.c.id == audit_id))
                    .mappings()
                    .first()
                ):
                    return row
        raise NotFoundError(f"There is no audit {audit_id!r}; it may have been deleted.")

    def _done_row(self, audit_id: str) -> sa.RowMapping:
        row = self._row(audit_id)
        if row["status"] == "failed":
            raise WrongStateError(f"Audit {audit_id} failed: {row['failure']}")
        if row["status"] != "done":
            raise WrongStateError(f"Audit {audit_id} is {row['status']}, so it has no results.")
        return row

    def _records(self, rows: Sequence[sa.RowMapping]) -> list[Audit]:
        workers = self._workers.running() if any(row["status"] == "queued" for row in rows) else []
        return [
            Audit(**row, waiting=why_unserved(row["queue"], workers) if row["status"] == "queued" else None)
            for row in rows
        ]
