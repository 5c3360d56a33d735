"""Prometheus metrics. Those of audits are read from the database, so every server reports the same."""

import time
from collections.abc import Iterator
from typing import get_args

import sqlalchemy as sa
from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halfcheck.service.api.problems import declared
from halfcheck.service.jobs.backend import Backend
from halfcheck.service.storage.errors import OUTAGES
from halfcheck.service.storage.records import Status
from halfcheck.service.storage.retention import stored_size
from halfcheck.service.storage.tables import audits, now


def add_metrics(app: FastAPI, backend: Backend) -> None:
    registry = CollectorRegistry()
    registry.register(_AuditCollector(backend))
    ProcessCollector(registry=registry)
    seconds = Histogram(
        "halfcheck_request_seconds", "Time until a response starts.", ["route", "status"], registry=registry
    )
    app.add_middleware(_Timer, seconds=seconds)

    @app.get(
        "/metrics",
        tags=["operations"],
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}, **declared("unauthorized")},
    )
    def get_metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Timer:
    def __init__(self, app: ASGIApp, seconds: Histogram) -> None:
        self._app = app
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def timed_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's name and not the path, which a caller could vary without end.
                route = getattr(scope.get("route"), "name", "none")
                self._seconds.labels(route, message["status"]).observe(time.perf_counter() - start)
            await send(message)

        await self._app(scope, receive, timed_send)


class _AuditCollector(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            gauges = list(self._read())
        except OUTAGES:
            gauges = []
        yield GaugeMetricFamily("halfcheck_database_up", "1 if the database answered.", value=bool(gauges))
        yield from gauges

    def _read(self) -> Iterator[GaugeMetricFamily]:
        count = sa.func.count()
        waiting = sa.select(audits.c.queue, count, sa.func.min(audits.c.created_at))
        with self._backend.engine.connect() as connection:
            statuses = connection.execute(sa.select(audits.c.status, count).group_by(audits.c.status)).all()
            queues = connection.execute(
                waiting.where(audits.c.status == "queued").group_by(audits.c.queue)
            ).all()
        workers = self._backend.workers.running()
        served = {
            queue: sum(queue in each.queues for each in workers) for one in workers for queue in one.queues
        }
        idle = dict.fromkeys(["cpu", *served, *(queue for queue, _, _ in queues)], 0)
        by_status = dict.fromkeys(get_args(Status), 0) | {status: number for status, number in statuses}  # noqa: C416
        lengths = {queue: length for queue, length, _ in queues}
        ages = {queue: (now() - oldest).total_seconds() for queue, _, oldest in queues}
        yield _gauge("halfcheck_audits", "Stored audits.", "status", by_status)
        yield _gauge("halfcheck_queue_length", "Waiting audits.", "queue", idle | lengths)
        yield _gauge("halfcheck_queue_age_seconds", "Age of the oldest waiting audit.", "queue", idle | ages)
        yield _gauge("halfcheck_workers", "Running workers.", "queue", idle | served)
        size = stored_size(self._backend.engine)
        yield GaugeMetricFamily("halfcheck_stored_bytes", "Size of audits' uploads and results.", value=size)


def _gauge(
    name: str, meaning: str, label: str, values: dict[str, float] | dict[str, int]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
