"""Hands freed memory back to the system while a long call runs."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_EVERY_SECONDS = 1.0


@contextmanager
def trimming_heap() -> Iterator[None]:
    """ONNX Runtime repacks each weight as it loads, and glibc keeps the holes that the old ones leave."""
    ended = threading.Event()

    def trim() -> None:
        while not ended.wait(_EVERY_SECONDS):
            ctypes.CDLL(None).malloc_trim(0)

    if platform.libc_ver()[0] == "glibc":
        threading.Thread(target=trim, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
