"""Collects the outcome at each site, and gives one record for all the sites that share an outcome."""

from collections.abc import Iterable
from typing import Literal

from halfcheck.rewrites.rule import Rule
from halfcheck.service.audit.repair.sites import SiteError
from halfcheck.service.audit.report.repair import Rewrite


class Changes:
    def __init__(self) -> None:
        self._records: dict[tuple[str, str, str], Rewrite] = {}

    def add(
        self,
        rule: Rule | str,
        nodes: Iterable[str],
        status: Literal["kept", "refused"],
        reason: str,
        error: SiteError | None = None,
        warnings: Iterable[str] = (),
    ) -> None:
        name, exact = (rule, True) if isinstance(rule, str) else (rule.name, rule.exact)
        blank = Rewrite(rule=name, nodes=[], status=status, reason=reason, exact=exact)
        record = self._records.setdefault((name, status, reason), blank)
        record.nodes += nodes
        record.warnings += warnings
        if error:
            record.error_before = max(error.before, record.error_before or 0)
            record.error_after = max(error.after, record.error_after or 0)

    def records(self) -> list[Rewrite]:
        """Fresh copies, the kept ones first."""
        ordered = sorted(self._records.values(), key=lambda record: record.status != "kept")
        return [
            r.model_copy(
                update={"nodes": list(dict.fromkeys(r.nodes)), "warnings": list(dict.fromkeys(r.warnings))}
            )
            for r in ordered
        ]
