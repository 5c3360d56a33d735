"""Reads ONNX Runtime's log from the child's stderr, which is a file. GPU builds have no logging callback."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime as ort

VERBOSE, WARNING, FATAL = 0, 2, 4

Record = tuple[int, str]
"""A severity and a message."""

# Windows writes the log as UTF-16, whose zero bytes go with the colours.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|\x00")
_RECORD_START = re.compile(r"^\d{4}-\d\d-\d\d \S+ \[([VIWEF]):onnxruntime.*?\] ", re.MULTILINE)


@contextmanager
def recording(severity: int, records: list[Record]) -> Iterator[None]:
    """Append to `records` what is logged inside the block, also when it raises."""
    start = os.lseek(2, 0, os.SEEK_END)
    ort.set_default_logger_severity(severity)
    try:
        yield
    finally:
        ort.set_default_logger_severity(FATAL)
        with open(2, "rb", closefd=False) as stderr:
            stderr.seek(start)
            _, *parts = _RECORD_START.split(_DECORATION.sub("", stderr.read().decode(errors="replace")))
        for letter, message in zip(parts[::2], parts[1::2], strict=True):
            records.append(("VIWEF".index(letter), message.rstrip()))


def last_words(stderr: bytes) -> str | None:
    """The final line of a crashed child, unless it is routine."""
    lines = _DECORATION.sub("", stderr.decode(errors="replace")).strip().splitlines() or [""]
    record = _RECORD_START.match(lines[-1])
    if record:
        return lines[-1][record.end() :] if record[1] in "EF" else None
    # Dawn prints such warnings at every start.
    return None if lines[-1].startswith("Warning:") else lines[-1] or None
