"""Accepts an audit, or refuses at once what can be refused without reading the model."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.option_checks import check_settings
from halfcheck.service.audit.options import AuditSettings
from halfcheck.service.gate import Policy
from halfcheck.service.jobs.backend import Backend
from halfcheck.service.jobs.files import NamedUpload, check_layout, main_file, safe_name
from halfcheck.service.jobs.queue import Job
from halfcheck.service.storage.errors import DeviceMissingError
from halfcheck.service.storage.records import Audit
from halfcheck.service.storage.workers import (
    ANY_GPU_QUEUE,
    CPU_QUEUE,
    GPU_DEVICES,
    WorkerRow,
    device_queue,
    why_unserved,
)


@dataclass(frozen=True)
class Part:
    """One file of an audit: its content, or the SHA-256 of an earlier upload."""

    name: str
    content: IO[bytes] | Path | str

    @classmethod
    def of(cls, path: Path) -> "Part":
        return cls(path.name, path)


def submit(
    backend: Backend,
    model: Sequence[Part],
    inputs: Sequence[Part] = (),
    settings: AuditSettings | None = None,
    *,
    policy: Policy | None = None,
    fixed_name: str | None = None,
) -> Audit:
    """Store the files and queue the audit. Once this returns, the audit survives any crash."""
    policy = policy or Policy()
    settings = policy.apply_to(settings or AuditSettings())
    model = [Part(safe_name(part.name), part.content) for part in model]
    inputs = [Part(safe_name(part.name), part.content) for part in inputs]
    check_layout([part.name for part in model], [part.name for part in inputs])
    graph = main_file([part.name for part in model])
    model = sorted(model, key=lambda part: part.name != graph)
    fixed_name = _name_fixed_model(graph, fixed_name, settings)
    check_settings(settings, wants_fixed_model=fixed_name is not None)
    queue = _choose_queue(settings, backend.workers.running())
    backend.queue.check_room()
    job = Job(
        # The external data of a tensor with no elements is rightly empty.
        model=[_store(backend, part, may_be_empty=part.name != graph) for part in model],
        inputs=[_store(backend, part) for part in inputs],
        settings=settings,
        policy=policy.model_dump(mode="json", exclude_defaults=True),
        fixed_name=fixed_name,
    )
    return backend.audits.get(backend.queue.add(job, queue))


def submit_example(backend: Backend) -> Audit:
    from halfcheck.service.example import write_example  # Imported late: it loads onnx.

    with tempfile.TemporaryDirectory(dir=backend.scratch.path) as folder:
        model, inputs = write_example(Path(folder))
        return submit(backend, [Part("example.onnx", model)], [Part.of(inputs)])


def _name_fixed_model(graph: str, asked: str | None, settings: AuditSettings) -> str | None:
    if asked:
        return PurePosixPath(safe_name(asked)).name
    return f"{PurePosixPath(graph).stem[:50]}.fp16.onnx" if settings.precision == "fp16" else None


def _choose_queue(settings: AuditSettings, running: list[WorkerRow]) -> str:
    if named := [device for device in settings.devices if device in GPU_DEVICES]:
        queue = device_queue(named)
        # With no worker at all, nothing is known about devices yet, and the audit waits.
        if running and (reason := why_unserved(queue, running)):
            raise DeviceMissingError(reason)
        return queue
    if "auto" in settings.devices and not why_unserved(ANY_GPU_QUEUE, running):
        return ANY_GPU_QUEUE
    return CPU_QUEUE


def _store(backend: Backend, part: Part, *, may_be_empty: bool = False) -> NamedUpload:
    if isinstance(part.content, Path):
        with part.content.open("rb") as file:
            return _store(backend, Part(part.name, file), may_be_empty=may_be_empty)
    if isinstance(part.content, str):
        upload = backend.uploads.reserve(part.content)
        if upload is None:
            raise UnusableInputError(f"No upload has the SHA-256 given for {part.name!r}; upload it again.")
    elif may_be_empty or part.content.seek(0, os.SEEK_END):
        upload = backend.uploads.add(part.content)
    else:
        upload = None
    if upload is None or not (upload.size or may_be_empty):
        raise UnusableInputError(f"{part.name} is empty.")
    return NamedUpload(part.name, upload.sha256)
