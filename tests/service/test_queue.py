"""Routing, and what becomes of an attempt that is lost, without any process to kill."""

import pytest
from dbos import DBOSClient, DBOSPortableJSONSerializer
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from halfcheck.service.audit import CannotRunError
from halfcheck.service.audit.options import AuditSettings
from halfcheck.service.jobs.files import place_inputs
from halfcheck.service.jobs.housekeeping import Recovery
from halfcheck.service.jobs.queue import Attempt
from halfcheck.service.settings import MISSED_BEATS
from halfcheck.service.storage.errors import DeviceMissingError
from tests.service.harness import add_worker, on_both_stores, store_queued

RESULTS = {
    "verdict": "safe",
    "error": 0.0,
    "summary": "Safe.",
    "exit_status": 0,
    "files": [],
    "result_size": 0,
}


def enqueued(backend):
    """The queue of each waiting workflow, by its id."""
    client = DBOSClient(system_database_engine=backend.engine, serializer=DBOSPortableJSONSerializer())
    return {flow.workflow_id: flow.queue_name for flow in client.list_workflows(status="ENQUEUED")}


def take(backend, attempt, worker):
    """What DBOS and a worker do to start an attempt."""
    table = "workflow_status" if backend.engine.dialect.name == "sqlite" else "dbos.workflow_status"
    with backend.engine.begin() as connection:
        update = text(
            f"UPDATE {table} SET status = 'PENDING', executor_id = :worker WHERE workflow_uuid = :id"
        )
        connection.execute(update, {"worker": worker.id, "id": attempt.workflow_id})
    assert backend.queue.claim(attempt)


@pytest.mark.parametrize(
    ("asked", "usable", "hardware", "queue"),
    [
        (["auto"], [], True, "cpu"),
        (["auto"], ["cuda"], True, "gpu"),
        (["auto"], ["webgpu"], False, "cpu"),
        (["none"], ["cuda"], True, "cpu"),
        (["webgpu"], ["webgpu"], False, "gpu:webgpu"),
        (["tensorrt", "auto", "cuda"], ["cuda", "tensorrt", "webgpu"], True, "gpu:cuda+tensorrt"),
    ],
)
def test_an_audit_goes_to_the_queue_of_the_devices_it_needs(backend, asked, usable, hardware, queue):
    add_worker(backend, *usable, hardware=hardware)
    audit = store_queued(backend, settings=AuditSettings(devices=asked))
    assert enqueued(backend) == {f"{audit}-1": queue}
    assert backend.audits.get(audit).waiting is None


@on_both_stores
def test_cancelled_and_deleted_audits_leave_the_queue(backend):
    cancelled, deleted, wanted = (store_queued(backend) for _ in range(3))
    backend.audits.cancel(cancelled)
    backend.audits.delete(deleted)
    assert list(enqueued(backend)) == [f"{wanted}-1"]
    Recovery(backend)()
    assert not backend.queue.taken()
    assert backend.audits.get(cancelled).status == "cancelled"


def test_two_devices_must_be_on_one_worker(backend):
    add_worker(backend, "cuda", id="a")
    add_worker(backend, "webgpu", id="b")
    with pytest.raises(DeviceMissingError, match="cuda and webgpu"):
        store_queued(backend, settings=AuditSettings(devices=["cuda", "webgpu"]))


def test_auto_moves_to_the_cpu_when_the_last_gpu_leaves(backend):
    gpu = add_worker(backend, "cuda", id="gpu")
    add_worker(backend, id="cpu")
    audit = store_queued(backend)
    backend.workers.remove(gpu.id)
    Recovery(backend)()
    assert enqueued(backend) == {f"{audit}-2": "cpu"}
    assert backend.queue.claim(Attempt(audit, 1)) is None
    assert backend.audits.get(audit).interruptions == 0


@on_both_stores
def test_a_silent_worker_loses_its_audit_and_cannot_write_to_it(backend):
    worker = add_worker(backend)
    first = Attempt(store_queued(backend), 1)
    take(backend, first, worker)
    watchers = [Recovery(backend), Recovery(backend)]
    for _ in range(2 * MISSED_BEATS):
        backend.workers.beat(worker)
        watchers[0]()
    assert backend.audits.get(first.audit_id).status == "running"

    for watch in watchers * (MISSED_BEATS + 1):
        watch()
    audit = backend.audits.get(first.audit_id)
    assert (audit.status, audit.interruptions, backend.workers.running()) == ("queued", 1, [])
    second = Attempt(audit.id, 2)
    assert list(enqueued(backend)) == [second.workflow_id]

    assert not backend.queue.report_progress(first, "Late", 0.9)
    assert not backend.queue.finish(first, RESULTS | {"verdict": "unsafe"})
    assert backend.queue.finish(second, RESULTS) and backend.queue.finish(second, RESULTS)
    backend.queue.fail(first, CannotRunError("Late."))
    assert backend.audits.get(audit.id).verdict == "safe"


def test_after_an_outage_a_worker_gets_its_whole_timeout_again(backend, monkeypatch):
    add_worker(backend)
    watch = Recovery(backend)

    def unreachable():
        raise OperationalError("", {}, ConnectionError())

    for _ in range(3):
        for _ in range(MISSED_BEATS):
            watch()
        with monkeypatch.context() as outage, pytest.raises(OperationalError):
            outage.setattr(backend.workers, "running", unreachable)
            watch()
    assert backend.workers.running()


def test_an_audit_that_keeps_being_interrupted_fails_with_the_cause(backend):
    audit = store_queued(backend)
    backend.queue.requeue(Attempt(audit, 1))  # A worker that stops in good order is not counted.
    for number in range(backend.settings.max_attempts):
        assert backend.audits.get(audit).status == "queued"
        backend.queue.retry(Attempt(audit, 2 + number), "the lights went out")
    failed = backend.audits.get(audit)
    assert (failed.status, failed.exit_status) == ("failed", 3)
    assert failed.failure == "The audit was given up after attempt 5, because the lights went out."


def test_samples_that_share_a_name_get_their_own_folders(tmp_path):
    files, given = place_inputs(["a.npz", "a.npz", "set/input_0.pb", "set/input_1.pb"], tmp_path)
    assert len(set(files)) == 4
    assert given == [tmp_path / "0/a.npz", tmp_path / "1/a.npz", tmp_path / "0/set"]


def test_files_that_lay_apart_stay_apart_under_their_own_names(tmp_path):
    files, given = place_inputs(["x.npy", "1/./y.npy", "y.npy", "1/./set/x.npy"], tmp_path)
    assert files == [tmp_path / name for name in ("0/x.npy", "1/y.npy", "0/y.npy", "1/set/x.npy")]
    assert given == [*files[:3], tmp_path / "1/set"]
