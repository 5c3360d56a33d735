"""Deletes finished audits that are too old, or that take the store past its size."""

from contextlib import suppress
from datetime import timedelta

import sqlalchemy as sa

from halfcheck.service.settings import Settings
from halfcheck.service.storage.audits import AuditStore
from halfcheck.service.storage.errors import NotFoundError
from halfcheck.service.storage.records import UNFINISHED
from halfcheck.service.storage.tables import audit_files, audits, now, uploads

# A client needs a moment to fetch its results, however full the store is.
GRACE = timedelta(minutes=10)


def stored_size(engine: sa.Engine) -> int:
    """Bytes of results, and of the uploads that audits use."""
    used = sa.select(sa.func.sum(uploads.c.size)).where(uploads.c.sha256.in_(sa.select(audit_files.c.sha256)))
    results = sa.select(sa.func.sum(audits.c.result_size))
    with engine.connect() as connection:
        return int(connection.scalar(used) or 0) + int(connection.scalar(results) or 0)


def apply_retention(engine: sa.Engine, store: AuditStore, settings: Settings) -> None:
    if settings.retention_days is None and settings.retention_size is None:
        return
    query = sa.select(audits.c.id, audits.c.finished_at).where(audits.c.status.not_in(UNFINISHED))
    with engine.connect() as connection:
        oldest_first = connection.execute(query.order_by(audits.c.finished_at).limit(1000)).all()
    for audit_id, finished_at in oldest_first:
        age = now() - finished_at
        too_old = settings.retention_days is not None and age / timedelta(days=1) > settings.retention_days
        too_full = settings.retention_size is not None and stored_size(engine) > settings.retention_size
        if not (too_old or (too_full and age > GRACE)):
            return
        with suppress(NotFoundError):
            store.delete(audit_id)
