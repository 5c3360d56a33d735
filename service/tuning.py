"""Settings for a process that runs one audit and then ends. A library call must not make them."""

import gc

# Graphs are millions of long-lived objects, and scanning them at Python's pace takes a fifth of an audit.
_COLLECT_AFTER_OBJECTS = 2_000_000

_MALLOC = {
    # The kernel clears each page that it hands out, so freed tensors are kept, in one heap for all threads.
    "arena_max": 1,
    "mmap_max": 0,
    "trim_threshold": 2**30,
    "hugetlb": 1,
    # Aligning a tensor leaves small pieces beside it. If those are cached, its place never fits the next.
    "tcache_count": 0,
    "mxfast": 0,
}
ENVIRONMENT = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
    # numpy's threads would spin on the cores that ONNX Runtime's need.
    "OPENBLAS_THREAD_TIMEOUT": "4",
}
"""These are read only as a process starts."""


def dedicate_process() -> None:
    gc.set_threshold(_COLLECT_AFTER_OBJECTS)
