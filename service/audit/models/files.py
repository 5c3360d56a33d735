"""Folders and zip archives as people hand them over, and errors that show no path of this machine."""

import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from halfcheck.service.audit.errors import DISK_FULL_ERRNOS, CannotRunError, UnusableInputError
from halfcheck.service.audit.models import limits

ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError)


def shown(path: Path) -> str:
    """A file's name as messages quote it."""
    return f"'{printable(path.name or path.resolve().name)}'"


def printable(name: str) -> str:
    """A name that JSON can hold, even if the file system's bytes are not UTF-8."""
    return name.encode(errors="replace").decode()


def listing(names: list[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{printable(name)}'" for name in names[:most]) + more


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Check that `path` is a file or a folder, and turn the system's errors into one sentence."""
    try:
        if not path.exists():
            raise UnusableInputError(f"There is no file or folder {shown(path)}.")
        if not path.is_file() and not path.is_dir():
            raise UnusableInputError(
                f"{shown(path)} is a pipe or a device: save its content to a file first."
            )
        yield
    except OSError as error:
        file = Path(error.filename) if isinstance(error.filename, str) else path
        raise UnusableInputError(f"Cannot read {shown(file)}: {error.strerror or error}.") from error


def relative_parts(name: str) -> tuple[str, ...] | None:
    """The parts of a path with either kind of slash, or None if it could lead out of its folder."""
    path = PureWindowsPath(name)
    if path.anchor or "\0" in name or any(p == ".." or PureWindowsPath(p).drive for p in path.parts):
        return None
    return path.parts


def files_in(folder: Path) -> list[Path]:
    """At any depth, without hidden ones, in the order that people count: 2 before 10."""
    files = (file for file in folder.rglob("*") if not _is_litter(file.relative_to(folder).parts))
    return sorted((file for file in files if file.is_file()), key=_counting_order)


def _counting_order(file: Path) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))]


def _is_litter(parts: tuple[str, ...]) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def check_archive_size(archive: zipfile.ZipFile, path: Path) -> None:
    """`zipfile` never gives more of a member than its declared size, so the declared sizes decide."""
    members = archive.infolist()
    if len(members) > limits.MAX_ARCHIVE_MEMBERS:
        raise CannotRunError(
            f"{shown(path)} holds {len(members):,} files, and the limit is {limits.MAX_ARCHIVE_MEMBERS:,}."
        )
    size = sum(member.file_size for member in members)
    if size > limits.MAX_UNPACKED_BYTES:
        raise CannotRunError(
            f"{shown(path)} unpacks to {size:,} bytes, and the limit is {limits.MAX_UNPACKED_BYTES:,}."
        )


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A temporary folder with an archive's content. Files mapped from it outlive it."""
    with tempfile.TemporaryDirectory(prefix="halfcheck-", ignore_cleanup_errors=True) as folder:
        try:
            with zipfile.ZipFile(path) as archive:
                check_archive_size(archive, path)
                for parts, member in _members(archive, path).items():
                    _extract(archive, member, Path(folder, *parts), path)
        except ARCHIVE_ERRORS as error:
            raise UnusableInputError(
                f"{shown(path)} is a truncated or damaged zip archive: {str(error).rstrip('.')}."
            ) from None
        yield Path(folder)


def _members(archive: zipfile.ZipFile, path: Path) -> dict[tuple[str, ...], zipfile.ZipInfo]:
    members = {}
    for member in archive.infolist():
        name = _member_name(member)
        parts = relative_parts(name)
        if parts is None:
            raise UnusableInputError(f"{shown(path)} holds '{name}', a path that leads out of the archive.")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise UnusableInputError(f"{shown(path)} holds the link '{name}': zip the file itself.")
        if member.flag_bits & 0x1:
            raise UnusableInputError(f"{shown(path)} is encrypted: zip it without a password.")
        if parts in members:
            raise UnusableInputError(f"{shown(path)} holds '{name}' twice.")
        if parts and not name.endswith(("/", "\\")):
            members[parts] = member
    return members


def _member_name(member: zipfile.ZipInfo) -> str:
    """`zip` on macOS and Linux writes UTF-8 names without the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path, path: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, target.open("wb") as stream:
            shutil.copyfileobj(source, stream, 1 << 20)
    except OSError as error:
        kind = CannotRunError if error.errno in DISK_FULL_ERRNOS else UnusableInputError
        raise kind(f"Cannot unpack {shown(target)} from {shown(path)}: {error.strerror or error}.") from error


def data_file(model: Path) -> Path:
    """Where a saved model's weights go when they do not fit inside it."""
    return Path(f"{model}.data")
