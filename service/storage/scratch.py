"""A folder for one process's temporary files, which the next process clears if this one is killed."""

import secrets
import shutil
from pathlib import Path

from filelock import FileLock, Timeout


class Scratch:
    def __init__(self, data_dir: Path) -> None:
        self.id = secrets.token_hex(8)
        self.path = data_dir.absolute() / "scratch" / self.id
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)  # It will hold people's models.
        self.path.parent.mkdir(exist_ok=True)
        # Locked before the folder exists, so that nobody takes the folder for abandoned.
        self._lock = _lock_of(self.path)
        self._lock.acquire()
        self.path.mkdir(mode=0o700)

    def clear_abandoned(self) -> list[str]:
        """Remove the folders of processes that have died, and return their ids."""
        cleared = []
        for folder in self.path.parent.iterdir():
            if folder.is_dir() and folder != self.path:
                try:
                    with _lock_of(folder).acquire(blocking=False):
                        _remove(folder)
                except Timeout:
                    continue
                cleared.append(folder.name)
        return cleared

    def close(self) -> None:
        self._lock.release()
        _remove(self.path)


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), thread_local=False)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
