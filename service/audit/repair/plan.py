"""What a repair changes, as typed remedies, and how the report lists them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

from halfcheck.rewrites.rule import Rule
from halfcheck.service.audit.report.repair import Rewrite
from halfcheck.service.audit.thresholds import LEAST_HEADROOM


class Risk(Enum):
    """Why nodes stay in fp32."""

    NORM = "A norm squares its input, so ordinary activations overflow it, and its epsilon can vanish."
    EXPONENTIAL = "An unbounded exponential overflows from an input of 11."
    INDEX = "This arithmetic ends in an index or a size, where one rounding gives another result."
    LENGTH = "This computes a length, where one rounding changes the shape of the output."
    ANGLE = (
        "This arithmetic ends in a sine or cosine, which needs more digits than fp16 has for large angles."
    )
    STREAM = "Nothing bounds a residual stream, and other inputs can make it far larger than the samples did."
    RANGE = f"These values come within {LEAST_HEADROOM:g}x of overflow, or pass it."
    GUARD = "An epsilon here vanishes in fp16."
    UNDERFLOW = "These values are too small for fp16."
    NAN = "Rounding here leads to NaN or infinity."
    CANCELLATION = "These feed a subtraction of nearly equal values."
    DIGITS = "These need more digits than fp16 has."
    ROUNDING = "Smaller fp32 regions did not hold the tolerance."
    DEVICE = "A target device computes these wrongly in fp16."
    AS_UPLOADED = "The uploaded model has these in fp32."
    CONTROL_FLOW = "Its body has nodes in fp32, and their values pass through it."
    BRIDGE = "These only carry values between fp32 nodes; in fp16 they would round them on the way."


@dataclass(frozen=True)
class Gain:
    """The error at a remedy's nodes, without it and with it."""

    before: float
    after: float


@dataclass(frozen=True)
class RuleSite:
    """A rule at one site, and why it is applied or refused there."""

    rule: Rule
    root: str | None
    """None where the rule matches nothing."""
    reason: str
    replaces: frozenset[str] = frozenset()
    gain: Gain | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rescale:
    """A MatMul or Conv whose two operands are scaled by powers of two."""

    node: str
    origin: str
    exponents: tuple[int, int]
    writes_to_stream: bool

    @property
    def reason(self) -> str:
        left, right = self.exponents
        why = "writes to a residual stream" if self.writes_to_stream else "has values outside fp16's range"
        if left + right:
            return f"It {why}, so it runs in fp16 scaled by 2^{left + right}, and is scaled back in fp32."
        return f"It {why}, so it runs in fp16 with its operands scaled by 2^{left} and 2^{right}."


@dataclass(frozen=True)
class KeepFp32:
    node: str
    origin: str
    risk: Risk


@dataclass(frozen=True)
class Plan:
    """Rules change the fp32 graph. The other remedies name nodes of the graph that results."""

    rules: tuple[RuleSite, ...] = ()
    rescales: tuple[Rescale, ...] = ()
    kept_fp32: tuple[KeepFp32, ...] = ()
    refused: tuple[RuleSite, ...] = ()

    @property
    def replaced(self) -> dict[str, Rule]:
        """The rule that took the place of each original node."""
        return {name: site.rule for site in self.rules for name in site.replaces}

    def records(self) -> list[Rewrite]:
        """One for all the nodes that share an outcome, the kept ones first."""
        alike: dict[tuple[str, str, str], list[Rewrite]] = {}
        for record in self._record_per_node():
            alike.setdefault((record.rule, record.status, record.reason), []).append(record)
        return [_joined(records) for records in alike.values()]

    def _record_per_node(self) -> Iterator[Rewrite]:
        yield from (_rule_record(site, kept=True) for site in self.rules)
        for rescale in self.rescales:
            yield Rewrite(rule="rescale", nodes=[rescale.origin], status="kept", reason=rescale.reason)
        for kept in self.kept_fp32:
            yield Rewrite(rule="keep_fp32", nodes=[kept.origin], status="kept", reason=kept.risk.value)
        yield from (_rule_record(site, kept=False) for site in self.refused)


def _rule_record(site: RuleSite, *, kept: bool) -> Rewrite:
    return Rewrite(
        rule=site.rule.name,
        nodes=[site.root] if site.root else [],
        status="kept" if kept else "refused",
        reason=site.reason,
        exact=site.rule.exact,
        error_before=site.gain.before if site.gain else None,
        error_after=site.gain.after if site.gain else None,
        warnings=list(site.warnings),
    )


def _joined(records: list[Rewrite]) -> Rewrite:
    def worst(errors: Iterable[float | None]) -> float | None:
        return max((error for error in errors if error is not None), default=None)

    return records[0].model_copy(
        update={
            "nodes": list(dict.fromkeys(node for record in records for node in record.nodes)),
            "warnings": list(dict.fromkeys(text for record in records for text in record.warnings)),
            "error_before": worst(record.error_before for record in records),
            "error_after": worst(record.error_after for record in records),
        }
    )
