"""The time that an audit's searches for a better repair share. No check is ever skipped for it."""

import time

from halfcheck.service.audit.options import Progress


class Budget:
    def __init__(self, seconds: float, progress: Progress) -> None:
        self._seconds = seconds
        self._progress = progress
        self._deadline: float | None = None
        self._search, self._span = "", (0.0, 0.0)
        self._cut_short = False

    def begin(self, search: str, span: tuple[float, float]) -> None:
        """The first search starts the clock. `span` is this one's part of the audit's progress."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        self._search, self._span = search, span

    def allows_more(self) -> bool:
        """Ask only with something left to try, since the report tells of a refusal."""
        if self._deadline is None:
            return True
        left, (start, end) = max(self._deadline - time.monotonic(), 0), self._span
        self._progress(
            f"{self._search}, for at most {left:.0f} s more", end - (end - start) * left / self._seconds
        )
        self._cut_short |= not left
        return left > 0

    @property
    def notes(self) -> tuple[str, ...]:
        note = f"The search used up its {self._seconds} s, so its best repair until then was kept."
        return (note,) if self._cut_short else ()
