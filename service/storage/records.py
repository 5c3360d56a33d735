"""The records that the REST API serves. The client imports them, so they need only pydantic."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict

from halfcheck.service.audit.options import AuditSettings
from halfcheck.service.audit.report import Verdict
from halfcheck.service.audit.report.base import Record

Status = Literal["queued", "running", "done", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")


class Upload(Record):
    sha256: str
    size: int


class ResultFile(Record):
    name: str
    """A relative path: `report.json`, `fixed/NAME`, `fixed/NAME.data` or `reproducers/FOLDER/NAME`."""
    size: int


class AuditedSettings(AuditSettings):
    """What an audit ran with."""

    # A later release may add settings, and this release's client must still read its answers.
    model_config = ConfigDict(extra="ignore")


class Audit(Record):
    id: str
    status: Status
    model_name: str
    settings: AuditedSettings
    stage: str | None
    """What a running audit is doing."""
    progress: float
    """From 0 to 1."""
    waiting: str | None = None
    """Set while no running worker can take this queued audit; it says what is missing."""
    interruptions: int
    """How often the audit was started again because its worker or its process was lost."""
    verdict: Verdict | None
    error: float | None
    """The original's largest output error in half precision."""
    summary: str | None
    """The verdict in one sentence."""
    failure: str | None
    """Why the audit failed, in one sentence."""
    exit_status: int | None
    """What `halfcheck audit` would exit with: 0 or 1 by the gate when done, 2 or 3 when failed."""
    files: list[ResultFile]
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    def files_in(self, folder: str) -> list[ResultFile]:
        return [file for file in self.files if file.name.startswith(f"{folder}/")]


class WorkerDevice(Record):
    """A worker's `DeviceInfo`, which a server cannot import without loading ONNX Runtime."""

    worker: str
    host: str
    name: str
    usable: bool
    adapter: str | None
    hardware: bool | None
    """False for a software adapter, which `auto` leaves out."""
    versions: dict[str, str]
    reason: str | None
    """Why it is not usable."""


class AuditPage(Record):
    items: list[Audit]
    """Newest first."""
    total: int
    """How many audits match, over all pages."""
