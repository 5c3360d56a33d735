"""Compares a run's outputs with the fp32 reference."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfcheck.gpu.formats import Format
from halfcheck.service.audit.report.runs import OutputMetrics, Run

Array = NDArray[Any]
Judge = Callable[[list[dict[str, Any]]], list[OutputMetrics]]
"""Takes each sample's outputs by name, and gives each output's worst metrics."""

WORST_ROW_FACTOR = 10.0

# A row is measured against at least this share of the typical row's norm. A short row can be near
# zero by chance, so it gets the higher floor.
_ROW_FLOOR, _SHORT_ROW_FLOOR, _SHORT_ROW = 0.01, 0.1, 16
_BLOCK_VALUES = 2**16
_ERRORS = ("relative_l2", "worst_row", "max_absolute", "max_relative", "max_ulps")
_HIGHER_IS_WORSE = (*_ERRORS, "new_non_finite", "mismatches")
_LOWER_IS_WORSE = ("cosine", "snr_db", "top1_agreement")


@dataclass(frozen=True)
class Standard:
    """What outputs are held to."""

    half: Format
    tolerance: float
    output_tolerances: Mapping[str, float]

    def compare(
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

    def judge(self, references: Sequence[Mapping[str, Any]]) -> Judge:
        return lambda runs: worst([self.compare(*pair) for pair in zip(references, runs, strict=True)])


def passed(outputs: Sequence[OutputMetrics]) -> bool:
    return all(output.passed for output in outputs)


def largest_error(outputs: Sequence[OutputMetrics]) -> float:
    return max((output.relative_l2 for output in outputs), default=0.0)


def strain(outputs: Sequence[OutputMetrics]) -> float:
    """How much of its allowance the worst output uses: above 1 fails."""
    return max(
        (max(o.relative_l2, (o.worst_row or 0) / WORST_ROW_FACTOR) / o.tolerance for o in outputs),
        default=0.0,
    )


def make_run(*, outputs: list[OutputMetrics], **fields: Any) -> Run:
    return Run(outputs=outputs, passed=passed(outputs), error=largest_error(outputs), **fields)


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
        figures["relative_l2"] <= tolerance and figures.get("worst_row", 0) <= WORST_ROW_FACTOR * tolerance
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
        blocks = [
            _block(reference[i : i + step], result[i : i + step], half)
            for i in range(0, len(reference), step)
        ]
    energy, error, result_energy, product, agrees, absolute, relative, ulps, broken = (
        np.concatenate(column) for column in zip(*blocks, strict=True)
    )
    total, total_error, new_non_finite = float(energy.sum()), float(error.sum()), int(broken.sum())
    if new_non_finite:
        return dict.fromkeys(_ERRORS, math.inf) | {"new_non_finite": new_non_finite}
    relative_l2 = _ratio(total_error, total)
    floor = (_SHORT_ROW_FLOOR if width < _SHORT_ROW else _ROW_FLOOR) ** 2 * total / len(energy)
    lengths = math.sqrt(total) * math.sqrt(float(result_energy.sum()))
    return {
        "relative_l2": relative_l2,
        "worst_row": math.sqrt(float((error / np.maximum(energy, floor)).max())) if floor else relative_l2,
        "max_absolute": float(absolute.max()),
        "max_relative": float(relative.max()),
        "max_ulps": float(ulps.max()),
        "cosine": min(1.0, float(product.sum()) / lengths) if lengths else float(total_error == 0),
        "snr_db": -20 * math.log10(relative_l2) if relative_l2 else math.inf,
        "top1_agreement": float(agrees.mean()) if width > 1 else None,
    }


def _ratio(error_energy: float, energy: float) -> float:
    if error_energy == 0:
        return 0.0
    return math.sqrt(error_energy / energy) if energy else math.inf


def _block(reference: Array, result: Array, half: Format) -> tuple[Array, ...]:
    """Sums per row and extremes per block, so that a large output needs little extra memory."""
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
    pairs = ((expected, expected), (difference, difference), (given, given), (expected, given))
    extremes = (
        difference.max(),
        (difference / size).max(),
        (difference / binade).max() * 2**half.fraction_bits,
    )
    return (
        *(np.einsum("ij,ij->i", left, right) for left, right in pairs),
        agrees,
        *(np.array([figure]) for figure in (*extremes, broken)),
    )
