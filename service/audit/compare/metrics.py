"""Compares a run's outputs with the fp32 reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halfcheck.gpu.formats import FORMATS, FP16, Format
from halfcheck.gpu.measure.statistics import Baseline, Deviation, value_range
from halfcheck.service.audit import thresholds
from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.options import AuditSettings
from halfcheck.service.audit.report import ModelInfo
from halfcheck.service.audit.report.runs import OutputMetrics

Array = NDArray[Any]

_BLOCK_VALUES = 2**16
_ERRORS = ("relative_l2", "worst_row", "max_absolute", "max_relative", "max_ulps")
_HIGHER_IS_WORSE = (*_ERRORS, "new_non_finite", "mismatches")
_LOWER_IS_WORSE = ("cosine", "snr_db", "top1_agreement")


@dataclass(frozen=True)
class Judge:
    """What outputs are held to."""

    half: Format = FP16
    tolerance: float = 0.01
    output_tolerances: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: AuditSettings, model: ModelInfo) -> Self:
        outputs = [port.name for port in model.outputs]
        for name in settings.output_tolerances:
            if name not in outputs:
                raise UnusableInputError(
                    f"A tolerance is set for {name!r}, but the model's outputs are {outputs}."
                )
        return cls(FORMATS[settings.precision], settings.tolerance, settings.output_tolerances)

    def assess(
        self, reference: Mapping[str, Any], outputs: Mapping[str, Any] | Exception
    ) -> list[OutputMetrics]:
        """A run that failed counts as having given nothing."""
        given = {} if isinstance(outputs, Exception) else outputs
        return [
            _compare(
                name, expected, given.get(name), self.output_tolerances.get(name, self.tolerance), self.half
            )
            for name, expected in reference.items()
        ]


def passed(outputs: Sequence[OutputMetrics]) -> bool:
    return all(output.passed for output in outputs)


def largest_error(outputs: Sequence[OutputMetrics]) -> float:
    return max((output.relative_l2 for output in outputs), default=0.0)


def tolerance_used(outputs: Sequence[OutputMetrics]) -> float:
    """How much of its allowance the worst output uses: above 1 fails."""
    return max((row_adjusted(o.relative_l2, o.worst_row) / o.tolerance for o in outputs), default=0.0)


def row_adjusted(relative_l2: float, worst_row: float | None) -> float:
    """One figure for both bounds: a row counts by its share of its wider allowance."""
    return max(relative_l2, (worst_row or 0) / thresholds.WORST_ROW_FACTOR)


def worst(per_sample: Sequence[list[OutputMetrics]]) -> list[OutputMetrics]:
    """Each output's worst value of each metric over the samples."""
    merged = []
    for results in zip(*per_sample, strict=True):
        extremes: dict[str, Any] = {"passed": passed(results)}
        for names, pick in ((_HIGHER_IS_WORSE, max), (_LOWER_IS_WORSE, min)):
            for name in names:
                values = [getattr(result, name) for result in results]
                extremes[name] = pick((value for value in values if value is not None), default=None)
        merged.append(max(results, key=lambda result: result.relative_l2).model_copy(update=extremes))
    return merged


def as_array(value: Any) -> Array:
    """A sequence, a map or an optional as one array."""
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)])
    if not isinstance(value, list):
        return np.zeros(0) if value is None else np.asarray(value)
    parts = [as_array(element) for element in value]
    if len({part.shape for part in parts}) == 1:
        return np.stack(parts)
    return np.concatenate([part.reshape(-1) for part in parts]) if parts else np.zeros(0)


def _compare(name: str, expected: Any, given: Any, tolerance: float, half: Format) -> OutputMetrics:
    reference, result = as_array(expected), as_array(given)
    figures: dict[str, Any]
    if result.shape != reference.shape or (given is None) != (expected is None):
        figures = {"relative_l2": math.inf}
    elif reference.dtype.kind == "f" and reference.size:
        figures = _float_figures(reference, result, half)
    else:
        mismatches = int(np.count_nonzero(reference != result))
        figures = {"relative_l2": mismatches / max(reference.size, 1), "mismatches": mismatches}
    holds = (
        figures["relative_l2"] <= tolerance
        and figures.get("worst_row", 0) <= thresholds.WORST_ROW_FACTOR * tolerance
    )
    return OutputMetrics(
        name=name,
        dtype=reference.dtype.name,
        passed=holds,
        tolerance=tolerance,
        shape=list(result.shape),
        reference_shape=list(reference.shape),
        **figures,
    )


def _float_figures(reference: Array, result: Array, half: Format) -> dict[str, Any]:
    width = reference.shape[-1] if reference.ndim else 1
    reference, result = reference.reshape(-1, width), result.reshape(-1, width)
    step = max(1, _BLOCK_VALUES // width)
    with np.errstate(all="ignore"):
        blocks = np.array(
            [
                _block(reference[i : i + step], result[i : i + step], half)
                for i in range(0, len(reference), step)
            ]
        )
        floor = thresholds.SHORT_ROW_FLOOR if width < thresholds.SHORT_ROW else thresholds.ROW_FLOOR
        deviation = Baseline(reference, value_range(reference)).deviation(result, floor)
    energy, result_energy, product, agreeing, new_non_finite = blocks[:, :5].sum(axis=0).tolist()
    if new_non_finite:
        return dict.fromkeys(_ERRORS, math.inf) | {"new_non_finite": int(new_non_finite)}
    if result_energy and not energy:
        deviation = Deviation(math.inf, math.inf)
    lengths = math.sqrt(energy) * math.sqrt(result_energy)
    return {
        **asdict(deviation),
        **dict(zip(_ERRORS[2:], blocks[:, 5:].max(axis=0).tolist(), strict=True)),
        "cosine": min(1.0, product / lengths) if lengths else float(not deviation.relative_l2),
        "snr_db": -20 * math.log10(deviation.relative_l2) if deviation.relative_l2 else math.inf,
        "top1_agreement": agreeing / len(reference) if width > 1 else None,
    }


def _block(reference: Array, result: Array, half: Format) -> list[Any]:
    """Five sums and three extremes of a few rows, so that a large output needs little extra memory."""
    expected, given = reference.astype(np.float64), result.astype(np.float64)
    agrees = expected.argmax(axis=1) == given.argmax(axis=1)
    broken = 0
    if not math.isfinite(expected.sum() + given.sum()):
        comparable = np.isfinite(expected) & np.isfinite(given)
        # An infinity that fp32 gives too is right; where fp32 gives NaN, nothing can be said.
        broken = int(np.count_nonzero(~comparable & (expected != given) & ~np.isnan(expected)))
        expected, given = np.where(comparable, expected, 0), np.where(comparable, given, 0)
    difference = np.abs(given - expected)
    size = np.maximum(np.abs(expected), half.smallest_normal)
    binade = (size.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
    products = [np.vdot(expected, expected), np.vdot(given, given), np.vdot(expected, given)]
    ulps = (difference / binade).max() * 2**half.fraction_bits
    return [*products, agrees.sum(), broken, difference.max(), (difference / size).max(), ulps]
