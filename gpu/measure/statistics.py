"""Reduces a tensor to the few numbers that an audit keeps of it."""

import math
from dataclasses import dataclass

import numpy as np

from halfcheck.gpu.formats import Array, Format

LOWEST_BIN, HIGHEST_BIN = -30, 21

_HISTOGRAM_SAMPLE = 4096
_BLOCK_VALUES = 2**16
_FLOAT32_BIAS = 127
# Sums of squares stay within float32 for magnitudes between these.
_SAFE_TO_SQUARE = (1e-12, 1e14)


@dataclass(frozen=True)
class Range:
    """Over a tensor's finite values."""

    minimum: float
    maximum: float
    infinite: bool
    """It also holds infinities or NaN."""

    @property
    def peak(self) -> float:
        return max(abs(self.minimum), abs(self.maximum))

    def join(self, other: "Range") -> "Range":
        return Range(
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.infinite or other.infinite,
        )


@dataclass(frozen=True)
class Magnitudes:
    smallest: float
    overflowed: int
    flushed: int
    histogram: Array
    """Counts by floor(log2 |x|), from `LOWEST_BIN` to `HIGHEST_BIN`."""

    def join(self, other: "Magnitudes") -> "Magnitudes":
        smallest = least_above_zero(self.smallest, other.smallest)
        counts = (self.overflowed + other.overflowed, self.flushed + other.flushed)
        return Magnitudes(smallest, *counts, self.histogram + other.histogram)


def least_above_zero(first: float, second: float) -> float:
    return min(first, second) or max(first, second)


def is_float_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


def value_range(values: Array) -> Range:
    low, high = float(values.min()), float(values.max())
    if math.isfinite(low) and math.isfinite(high):
        return Range(low, high, infinite=False)
    finite = values[np.isfinite(values)]
    return Range(float(finite.min()), float(finite.max()), True) if finite.size else Range(0.0, 0.0, True)


def root_mean_square(values: Array, bounds: Range) -> float:
    flat = _squarable(values, bounds).reshape(-1)
    if bounds.infinite:
        flat = flat[np.isfinite(flat)]
    return math.sqrt(float(flat @ flat) / values.size)


def magnitudes(values: Array, bounds: Range, half: Format) -> Magnitudes:
    sizes = np.abs(values, dtype=np.float32).reshape(-1)
    if bounds.infinite:
        sizes = sizes[np.isfinite(sizes)]
    overflowed = np.count_nonzero(sizes >= half.overflows_from) if bounds.peak >= half.overflows_from else 0
    bits = sizes.view(np.uint32)
    # An odd stride does not fall in step with a power-of-two row length.
    sample = bits[:: (bits.size // _HISTOGRAM_SAMPLE) | 1]
    histogram = _histogram(sample)
    if bounds.peak == 0:
        return Magnitudes(0.0, 0, 0, histogram)
    # Positive floats sort like their bits, and subtracting 1 wraps the zeros round to the far end.
    bits -= np.uint32(1)
    smallest = float((bits.min() + np.uint32(1)).view(np.float32))
    limit = np.float32(half.vanishes_up_to).view(np.uint32)
    flushed = np.count_nonzero(bits < limit) if smallest <= half.vanishes_up_to else 0
    # A sample could miss the very values that matter.
    if overflowed and (beyond := math.ceil(math.log2(half.largest)) - LOWEST_BIN) < len(histogram):
        large = np.abs(values[np.abs(values) >= half.overflows_from], dtype=np.float32)
        histogram[beyond:] = _histogram(large[np.isfinite(large)].view(np.uint32))[beyond:]
    for extreme in (smallest, bounds.peak):
        index = min(max(math.frexp(extreme)[1] - 1, LOWEST_BIN), HIGHEST_BIN) - LOWEST_BIN
        histogram[index] = max(histogram[index], 1)
    return Magnitudes(smallest, int(overflowed), int(flushed), histogram)


def _histogram(bits: Array) -> Array:
    """Of the magnitudes whose float32 bits these are."""
    exponents = (bits[bits != 0] >> 23).astype(np.intp) - (_FLOAT32_BIAS + LOWEST_BIN)
    last = HIGHEST_BIN - LOWEST_BIN
    return np.bincount(np.minimum(np.maximum(exponents, 0), last), minlength=last + 1)


@dataclass(frozen=True)
class Deviation:
    relative_l2: float = 0.0
    worst_row: float = 0.0
    """The largest relative L2 error along the last axis."""

    def join(self, other: "Deviation") -> "Deviation":
        return Deviation(max(self.relative_l2, other.relative_l2), max(self.worst_row, other.worst_row))


class Baseline:
    """An fp32 tensor, ready to have others compared with it."""

    def __init__(self, values: Array, bounds: Range) -> None:
        self._finite = np.isfinite(values) if bounds.infinite else None
        self._bounds = bounds
        self.rows = self._as_rows(values)
        self._energy = np.einsum("ij,ij->i", self.rows, self.rows)
        self._total = float(self._energy.sum(dtype=np.float64))
        self.root_mean_square = math.sqrt(self._total / values.size)

    def _as_rows(self, values: Array) -> Array:
        if self._finite is not None:
            values = np.where(self._finite, values, 0)
        return _squarable(values, self._bounds).reshape(-1, values.shape[-1] if values.ndim else 1)

    def deviation(self, values: Array, row_floor: float = 0.0) -> Deviation:
        """Infinite if `values` is non-finite where the baseline is finite.

        A row counts as at least `row_floor` times as long as the typical one.
        """
        rows, energy = self._as_rows(values), np.empty_like(self._energy)
        # In blocks, the difference never leaves the processor's cache.
        step = max(1, _BLOCK_VALUES // rows.shape[1])
        for start in range(0, len(rows), step):
            difference = rows[start : start + step] - self.rows[start : start + step]
            energy[start : start + step] = np.einsum("ij,ij->i", difference, difference)
        total = float(energy.sum(dtype=np.float64))
        if total == 0:
            return Deviation(0.0, 0.0)
        if not math.isfinite(total):
            return Deviation(math.inf, math.inf)
        if self._total == 0:
            return Deviation(1.0, 1.0)
        floored = np.maximum(self._energy, row_floor**2 * self._total / len(rows))
        worst = np.max(energy / floored, where=floored > 0, initial=0.0)
        return Deviation(math.sqrt(total / self._total), math.sqrt(float(worst)))


def _squarable(values: Array, bounds: Range) -> Array:
    low, high = _SAFE_TO_SQUARE
    return values if low < bounds.peak < high or bounds.peak == 0 else values.astype(np.float64)
