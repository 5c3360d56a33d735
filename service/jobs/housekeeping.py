"""What every server and worker does in the background, so that no single process has to stay alive."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from halfcheck.service.jobs.backend import Backend
from halfcheck.service.settings import MISSED_BEATS
from halfcheck.service.storage.errors import OUTAGES, first_line
from halfcheck.service.storage.workers import ANY_GPU_QUEUE, CPU_QUEUE, why_unserved

log = logging.getLogger(__name__)


@contextmanager
def repeating(task: Callable[[], None], seconds: float) -> Iterator[None]:
    """Run `task` at once and then periodically in a thread, whatever it raises."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            try:
                task()
            except OUTAGES as error:
                log.warning("Waiting for the database or the file store: %s", first_line(error))
            except Exception:
                log.exception("A background task failed")
            stop.wait(seconds)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(timeout=10)


class Recovery:
    """Finds dead workers and queues their audits again. Call it once per heartbeat.

    Silence is counted in rounds that reached the database. So no clocks are compared between machines,
    and after an outage every worker has its whole timeout to report back.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sightings: Counter[tuple[str, int]] = Counter()

    def __call__(self) -> None:
        earlier, self._sightings = self._sightings, Counter()
        self._sightings = self._remove_dead_workers(earlier)
        self._retry_lost_attempts()

    def _remove_dead_workers(self, earlier: Counter[tuple[str, int]]) -> Counter[tuple[str, int]]:
        workers = self._backend.workers
        # A process that shared this data folder is known to be dead without waiting.
        for worker_id in self._backend.scratch.clear_abandoned():
            workers.remove(worker_id)
        beats = [(worker.id, worker.beat) for worker in workers.running()]
        sightings = Counter({beat: earlier[beat] + 1 for beat in beats})
        for (worker_id, _), rounds in sightings.items():
            if rounds > MISSED_BEATS:
                log.warning("Worker %s has stopped answering", worker_id)
                workers.remove(worker_id)
        return sightings

    def _retry_lost_attempts(self) -> None:
        queue = self._backend.queue
        # Read in this order, a worker that holds an attempt has already registered.
        taken = queue.taken()
        running = self._backend.workers.running()
        alive = {worker.id for worker in running}
        for attempt, holder in taken.items():
            if holder not in alive:
                queue.retry(attempt, "its worker stopped answering")  # No effect on an audit that has ended.
                queue.forget(attempt)
        # `auto` asks for a GPU only if there is one.
        if why_unserved(ANY_GPU_QUEUE, running) and not why_unserved(CPU_QUEUE, running):
            for attempt in queue.waiting_in(ANY_GPU_QUEUE):
                queue.requeue(attempt, queue=CPU_QUEUE)
                queue.withdraw(attempt.audit_id, attempt.number)
