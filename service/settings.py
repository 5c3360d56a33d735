"""What an operator can set. Each field is also a flag and a HALFCHECK_* environment variable."""

import re
from dataclasses import dataclass
from pathlib import Path

_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "KB": 10**3, "B": 1}

MISSED_BEATS = 6
"""A worker beats this many times within its timeout."""


@dataclass(frozen=True)
class Settings:
    data_dir: Path = Path(".halfcheck")
    database_url: str | None = None
    storage_url: str | None = None
    aws_role: bool = False
    worker_timeout: float = 30
    max_attempts: int = 5

    # The server's
    host: str = "127.0.0.1"
    port: int = 8000
    tokens: tuple[str, ...] = ()
    allow_anonymous: bool = False
    allowed_hosts: tuple[str, ...] = ()
    worker: bool | None = None
    max_upload_size: int = 10 * _UNITS["GB"]
    max_queue_length: int = 1000
    retention_days: float | None = None
    retention_size: int | None = None

    # A worker's
    queues: tuple[str, ...] = ("cpu", "gpu")
    time_limit: float = 3600
    memory_limit: int | None = None

    @property
    def runs_worker(self) -> bool:
        """Whether the server also runs audits. A shared database implies workers of their own."""
        return self.database_url is None if self.worker is None else self.worker

    @property
    def heartbeat(self) -> float:
        return self.worker_timeout / MISSED_BEATS


def parse_size(text: str) -> int:
    """Bytes in a size such as `500MB` or `1.5 GB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMGT]?)B?", text.strip().upper())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a size such as 500MB or 10GB.")
    return int(float(match[1]) * _UNITS[f"{match[2]}B"])


def format_size(size: int) -> str:
    unit = next((unit for unit, scale in _UNITS.items() if size >= scale), "B")
    return f"{size / _UNITS[unit]:.3g} {unit}"
