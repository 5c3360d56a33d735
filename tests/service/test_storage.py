"""Migrations, retention and temporary files."""

import io
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from multiprocessing import get_context

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from halfcheck.service.audit import CannotRunError
from halfcheck.service.jobs.backend import Backend
from halfcheck.service.storage import tables
from halfcheck.service.storage.database import migrate, open_database
from halfcheck.service.storage.retention import apply_retention, stored_size
from halfcheck.service.storage.scratch import Scratch
from halfcheck.service.storage.uploads import upload_key
from tests.gate import reports
from tests.service.harness import on_both_stores, store_done, store_queued


def age(backend, audit_id, days):
    with backend.engine.begin() as connection:
        update = tables.audits.update().where(tables.audits.c.id == audit_id)
        then = tables.now() - timedelta(days=days)
        connection.execute(update.values(created_at=then, finished_at=then))
    return audit_id


def kept_under(backend, **limits):
    apply_retention(backend.engine, backend.audits, replace(backend.settings, **limits))
    return {audit.id for audit in backend.audits.page().items}


@on_both_stores
def test_the_migrations_build_exactly_the_current_schema(backend):
    def ours(name, kind, parents):
        return kind != "table" or name in tables.metadata.tables

    with backend.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": ours})
        assert compare_metadata(context, tables.metadata) == []


@on_both_stores
def test_processes_that_start_together_all_find_the_schema(settings):
    script = "from halfcheck.service.jobs.backend import Backend; barrier.wait(); Backend(settings).close()"
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(3, context) as pool:
        names = {"settings": settings, "barrier": manager.Barrier(3)}
        assert list(pool.map(exec, [script] * 3, [names] * 3)) == [None] * 3


def test_a_database_of_a_newer_release_is_left_alone(backend):
    with backend.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(CannotRunError, match="newer release"):
        Backend(backend.settings)


def test_an_old_sqlite_is_refused_at_the_start(settings, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 31, 1))
    with pytest.raises(CannotRunError, match=r"needs SQLite 3\.35"):
        Backend(settings)


@on_both_stores
def test_the_first_releases_rows_are_migrated(settings):
    settings.data_dir.mkdir()
    engine = open_database(settings)
    migrate(engine, "0001")
    first = sa.Table("audits", sa.MetaData(), autoload_with=engine)
    row = {"id": "1a", "status": "failed", "model_name": "m.onnx", "search_name": "m.onnx", "queue": "cpu"}
    row |= {"settings": {"seed": 3}, "policy": {}, "files": [], "created_at": datetime(2026, 1, 1)}
    with engine.begin() as connection:
        connection.execute(
            first.insert().values(**row, attempt=1, interruptions=0, progress=0, result_size=0)
        )
    engine.dispose()
    with closing(Backend(settings)) as backend:
        (audit,) = backend.audits.page(history="m.onnx").items
    assert (audit.settings.seed, audit.labels, audit.confidence, audit.self_compared) == (3, {}, None, False)


def test_retention_by_age_spares_what_is_young_or_unfinished(backend):
    _, young = (age(backend, store_done(backend, reports.repaired()), days) for days in (8, 6))
    waiting = age(backend, store_queued(backend), 30)
    assert len(kept_under(backend)) == 3
    assert kept_under(backend, retention_days=7) == {young, waiting}


@on_both_stores
def test_retention_by_size_deletes_the_oldest_first_and_never_a_fresh_result(backend):
    _, middle, fresh = (
        age(backend, store_done(backend, reports.repaired(), content=bytes([days]) * 100_000), days)
        for days in (2, 1, 0)
    )
    assert kept_under(backend, retention_size=250_000) == {middle, fresh}
    assert 200_000 < stored_size(backend.engine) < 250_000
    assert kept_under(backend, retention_size=1) == {fresh}


def test_an_upload_that_no_audit_uses_goes_after_its_reservation(backend):
    key = upload_key(backend.uploads.add(io.BytesIO(b"graph")).sha256)
    backend.uploads.delete_unused()
    assert backend.blobs.exists(key)
    with backend.engine.begin() as connection:
        connection.execute(tables.uploads.update().values(reserved_until=tables.now()))
    backend.uploads.delete_unused()
    assert not backend.blobs.exists(key)


def test_an_upload_whose_file_is_missing_is_stored_again(backend):
    sha256 = backend.uploads.add(io.BytesIO(b"graph")).sha256
    backend.blobs.delete(upload_key(sha256))
    assert backend.uploads.reserve(sha256) is None
    backend.uploads.add(io.BytesIO(b"graph"))
    assert b"".join(backend.blobs.stream(upload_key(sha256))) == b"graph"


def test_only_the_temporary_files_of_dead_processes_are_cleared(tmp_path):
    own, other = Scratch(tmp_path), Scratch(tmp_path)
    (tmp_path / "scratch/dead/job").mkdir(parents=True)
    assert own.clear_abandoned() == ["dead"]
    assert {path.stem for path in (tmp_path / "scratch").iterdir()} == {own.id, other.id}
