"""Spreads independent runs over the processor's cores. Kernels and numpy release the interpreter's lock."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each run holds its own activations, and its MatMuls use several cores already.
_MOST_AT_ONCE = 4


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(min(cores, _MOST_AT_ONCE)) as pool:
        return list(pool.map(function, items))
