"""Asks glibc for 2 MB pages, because page faults on fresh tensors take a fifth of a large audit."""

from collections.abc import Mapping


def with_large_pages(environment: Mapping[str, str]) -> dict[str, str]:
    """glibc reads this only as a process starts. The user's own setting wins."""
    return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **environment}
