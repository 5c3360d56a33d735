"""What storing a number in a type does to it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Format:
    digits: int
    least_exponent: int
    """Of the smallest normal number, as `frexp` counts."""
    largest: float
    is_half: bool = False

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.digits

    @property
    def smallest(self) -> float:
        """The least positive value. One rounding of a subnormal errs by half of it."""
        return 2.0 ** (self.least_exponent - self.digits)

    def down(self, values: Array) -> Array:
        """The nearest storable numbers at or below, as if no exponent were too large."""
        shift = self.digits - np.maximum(np.frexp(values)[1], self.least_exponent)
        return np.asarray(np.ldexp(np.floor(np.ldexp(values, shift)), -shift))

    def up(self, values: Array) -> Array:
        return np.asarray(-self.down(-values))


FP16 = Format(11, -13, 65504.0, is_half=True)
BF16 = Format(8, -125, (2 - 2.0**-7) * 2.0**127, is_half=True)
FP32 = Format(24, -125, (2 - 2.0**-23) * 2.0**127)
# Coarser and narrower than the real one, because the bounds themselves are computed in it.
FP64 = Format(48, -960, 1e300)

FORMATS: dict[ir.DataType | None, Format] = {
    ir.DataType.FLOAT16: FP16,
    ir.DataType.BFLOAT16: BF16,
    ir.DataType.FLOAT: FP32,
    ir.DataType.DOUBLE: FP64,
}
EXACT_INTEGERS = 2.0**53


@cache
def integer_limits(dtype: ir.DataType | None) -> tuple[float, float] | None:
    """None for a type that is neither an integer nor a boolean."""
    if dtype == ir.DataType.BOOL:
        return 0.0, 1.0
    if dtype is None or not dtype.is_integer():
        return None
    return float(dtype.min), float(dtype.max)


def format_of(value: ir.Value | None) -> Format | None:
    return None if value is None else FORMATS.get(value.dtype)


def is_half(value: ir.Value | None) -> bool:
    stored = format_of(value)
    return stored is not None and stored.is_half
