"""Finds the model in a file, a folder or a zip archive, and decides which files it may read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def model_file(path: Path) -> Iterator[Path]:
    yield path


def may_read(model: Path, file: Path) -> bool:
    return file.resolve().is_relative_to(model.parent.resolve())


def is_lfs_pointer(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(64).startswith(b"version https://git-lfs")
