"""Takes audits from the queues that this machine's devices can serve, one at a time."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dbos import DBOS, DBOSPortableJSONSerializer

from halfcheck.service.audit.errors import CannotRunError, HalfcheckError
from halfcheck.service.jobs.backend import Backend
from halfcheck.service.jobs.housekeeping import repeating
from halfcheck.service.jobs.queue import APPLICATION, APPLICATION_VERSION, WORKFLOW, Attempt
from halfcheck.service.jobs.runner import Runner
from halfcheck.service.jobs.supervisor import InterruptedAttemptError, run_for_worker
from halfcheck.service.settings import Settings
from halfcheck.service.storage.errors import OUTAGES
from halfcheck.service.storage.workers import CPU_QUEUE, WorkerRow, gpu_queues

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


@contextmanager
def working(backend: Backend) -> Iterator[WorkerRow]:
    """Run audits in the background. DBOS allows one worker per process."""
    worker = _describe(backend)
    stopping = threading.Event()
    # DBOS limits a worker per queue, and a worker with a GPU serves several.
    turn = threading.Lock()

    @DBOS.step(name="attempt")
    def run_attempt(audit_id: str, number: int) -> None:
        runner = Runner(backend, Attempt(audit_id, number), stopping)
        if not turn.acquire(timeout=backend.settings.heartbeat):
            runner.hand_back()  # Another worker may be idle.
            return
        try:
            runner.run()
        finally:
            turn.release()

    @DBOS.workflow(name=WORKFLOW)
    def audit(audit_id: str, number: int) -> None:
        run_attempt(audit_id, number)

    DBOS(
        config={
            "name": APPLICATION,
            "application_version": APPLICATION_VERSION,
            "executor_id": worker.id,
            "system_database_url": backend.queue.database_url,
            "sys_db_pool_size": 5,
            "serializer": DBOSPortableJSONSerializer(),
            "run_migrations": False,
            # Its warnings repeat ours about a database outage, with a traceback each second.
            "log_level": "ERROR",
        }
    )
    DBOS.listen_queues(worker.queues)
    backend.workers.beat(worker)
    try:
        with repeating(lambda: backend.workers.beat(worker), backend.settings.heartbeat):
            DBOS.launch()
            for queue in worker.queues:
                DBOS.register_queue(queue, worker_concurrency=1, polling_interval_sec=_POLL_SECONDS)
            log.info("Worker %s serves the queues %s", worker.id, ", ".join(worker.queues))
            try:
                yield worker
            finally:
                stopping.set()
                DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=20)
    finally:
        with suppress(*OUTAGES):
            backend.workers.remove(worker.id)


def _describe(backend: Backend) -> WorkerRow:
    wanted = backend.settings.queues
    devices = _probe_devices(backend)
    queues = [CPU_QUEUE] if "cpu" in wanted else []
    queues += gpu_queues(devices) if "gpu" in wanted else []
    if not queues:
        raise CannotRunError("This worker serves only the GPU queue but has no GPU; see `halfcheck devices`.")
    return WorkerRow(id=backend.scratch.id, host=socket.gethostname(), queues=queues, devices=devices)


def _probe_devices(backend: Backend) -> list[dict[str, Any]]:
    limits = Settings(time_limit=300)
    try:
        return list(run_for_worker("devices", {}, backend.scratch.path, limits, lambda *step: None))
    except (HalfcheckError, InterruptedAttemptError, OSError) as error:
        log.warning("Listing the devices failed, so this worker offers no GPU: %s", error)
        return []
