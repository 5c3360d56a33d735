"""Settings for a process that runs one audit and then ends. A library call must not make them."""

import ctypes
import gc
import platform

# Graphs are millions of long-lived objects, and scanning them at Python's pace takes a fifth of an audit.
_COLLECT_AFTER_OBJECTS = 2_000_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSE_BLOCKS_UP_TO_BYTES = 2**25
_KEEP_FREE_BYTES = 2**28


def dedicate_process() -> None:
    gc.set_threshold(_COLLECT_AFTER_OBJECTS)
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each freed tensor back to the kernel, which must then clear its pages for the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _REUSE_BLOCKS_UP_TO_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEEP_FREE_BYTES)
