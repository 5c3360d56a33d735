"""What a repair changes, as typed remedies, and how the report lists them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

from halfcheck.rewrites.rule import Purpose, Rule
from halfcheck.rewrites.rules import chunk_sum
from halfcheck.service.audit.report.repair import Rewrite


class Risk(Enum):
    """Why nodes stay in fp32: what that protects against, and the reason."""

    NORM = (
        "overflow in a norm",
        "A norm squares its input, so ordinary activations overflow it, and its epsilon can vanish.",
    )
    EXPONENTIAL = "overflow in an exponential", "An unbounded exponential overflows from an input of 11."
    INDEX = (
        "a changed index",
        "This arithmetic ends in an index or a size, where one rounding gives another result.",
    )
    LENGTH = "a changed length", "This computes a length, where one rounding changes the shape of the output."
    ANGLE = "a wrong angle", "This arithmetic ends in a sine or cosine, and a large angle needs more digits."
    INTEGER = (
        "a rounded count or id",
        "This works on a count or an index that may be too large to hold exactly.",
    )
    LOOP_STATE = (
        "error that builds up in a loop",
        "This updates a loop's state, where each step's rounding adds to the last.",
    )
    FED_BACK = (
        "error that builds up over steps",
        "This updates state that is fed back, where each step's rounding adds to the last.",
    )
    STREAM = (
        "overflow of a residual stream",
        "Nothing bounds a residual stream, and other inputs can make it far larger than the samples did.",
    )
    RANGE = "overflow of large values", "These values can overflow, or come too near it."
    UNPROVED = "an infinity or NaN on other inputs", "The proof does not hold with these in {half}."
    GUARD = "a division by zero", "An epsilon here vanishes in {half}."
    UNDERFLOW = "underflow", "These values are too small for {half}."
    NAN = "NaN", "Rounding here leads to NaN or infinity."
    CANCELLATION = "cancellation", "These feed a subtraction of nearly equal values."
    DIGITS = "lost digits", "These need more digits than {half} has."
    ROUNDING = (
        "rounding error",
        "Their rounding was measured to add most to the outputs' error, for their cost.",
    )
    POSITIONS = (
        "wrong positions in a long output",
        "WebGPU counts this op's positions in {half}, which is too few digits.",
    )
    DEVICE = "a device's arithmetic", "A target device computes these wrongly in {half}."
    ORDERED = None, "They were asked to stay in fp32."
    NO_TYPE = None, "Their ops do not take {half} in this opset. `--opset 22` converts most of them."
    AS_UPLOADED = None, "The uploaded model has these in fp32."
    CONTROL_FLOW = (
        "rounding between fp32 nodes",
        "Its body has nodes in fp32, and their values pass through it.",
    )
    BRIDGE = "rounding between fp32 nodes", "These only carry values between fp32 nodes."


_TF32 = "CUDA rounds the operands of an fp32 product to 11 bits, so two more products add what that loses."
_PROTECTS = {
    Purpose.ACCURACY: "overflow or lost digits at these nodes",
    Purpose.NORM_RANGE: "overflow in a norm",
    Purpose.FUSION: "overflow in a norm",
    Purpose.HALF_SUMS: "error that builds up in a long sum",
    Purpose.MASK: "NaN from an infinite mask",
    Purpose.ANGLE: "a wrong angle",
    Purpose.PLACEMENT: "a fallback to the CPU",
}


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
        why = (
            "writes to a residual stream" if self.writes_to_stream else "can have values outside fp16's range"
        )
        if left + right:
            return f"It {why}, so it runs in fp16 scaled by 2^{left + right}, and is scaled back in fp32."
        return f"It {why}, so it runs in fp16 with its operands scaled by 2^{left} and 2^{right}."


@dataclass(frozen=True)
class Chunk:
    """A MatMul or Conv whose sum is split into parts of `length` terms, which are added in fp32."""

    node: str
    origin: str
    length: int


@dataclass(frozen=True)
class KeepFp32:
    node: str
    origin: str
    risk: Risk


@dataclass(frozen=True)
class Restore:
    """A region of the upload that is taken from its reference."""

    node: str
    precision: str
    replaces: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """Rules change the fp32 graph. The other remedies name nodes of the graph that results."""

    rules: tuple[RuleSite, ...] = ()
    rescales: tuple[Rescale, ...] = ()
    kept_fp32: tuple[KeepFp32, ...] = ()
    refused: tuple[RuleSite, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    compensated: tuple[KeepFp32, ...] = ()
    """The fp32 MatMuls and Convs that are made proof against TF32."""
    restores: tuple[Restore, ...] = ()
    """These come before the rules."""

    @property
    def replaced(self) -> dict[str, Rule]:
        """The rule that took the place of each original node."""
        return {name: site.rule for site in self.rules for name in site.replaces}

    def changed_nodes(self) -> dict[str, set[str]]:
        """The user's nodes, by the name that `records` gives their rule or remedy."""
        changed = {
            "restore": {name for each in self.restores for name in each.replaces},
            "rescale": {each.origin for each in self.rescales},
            "keep_fp32": {each.origin for each in self.kept_fp32},
        }
        changed[chunk_sum.RULE.name] = {each.origin for each in self.chunks}
        changed["compensate_tf32"] = {each.origin for each in self.compensated}
        for site in self.rules:
            changed.setdefault(site.rule.name, set()).update(site.replaces)
        return changed

    def records(self, half: str) -> list[Rewrite]:
        """One for all the nodes that share an outcome, the kept ones first."""
        alike: dict[tuple[str, str, str], list[Rewrite]] = {}
        for record in self._record_per_node(half):
            alike.setdefault((record.rule, record.status, record.reason), []).append(record)
        return [_joined(records) for records in alike.values()]

    def _record_per_node(self, half: str) -> Iterator[Rewrite]:
        for restore in self.restores:
            yield Rewrite(
                rule="restore",
                nodes=[restore.node],
                status="kept",
                reason=f"The reference's nodes take their place, in {restore.precision}.",
                protects="a departure from the reference",
            )
        yield from (_rule_record(site, kept=True) for site in self.rules)
        for rescale in self.rescales:
            yield Rewrite(
                rule="rescale",
                nodes=[rescale.origin],
                status="kept",
                reason=rescale.reason,
                protects="overflow of a product" if sum(rescale.exponents) < 0 else "underflow of a product",
            )
        for chunk in self.chunks:
            reason = (
                f"A target sums in {half}, so this sum is split into parts of {chunk.length}, added in fp32."
            )
            yield _rule_record(RuleSite(chunk_sum.RULE, chunk.origin, reason), kept=True)
        for kept in self.compensated:
            yield Rewrite(
                rule="compensate_tf32",
                nodes=[kept.origin],
                status="kept",
                reason=_TF32,
                protects="digits lost to TF32",
            )
        for kept in self.kept_fp32:
            protects, reason = kept.risk.value
            yield Rewrite(
                rule="keep_fp32",
                nodes=[kept.origin],
                status="kept",
                reason=reason.format(half=half),
                protects=protects,
            )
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
        protects=_PROTECTS[site.rule.purpose] if kept else None,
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
