"""Arithmetic on small tensors in numpy, where calling a session would take ten times as long as the work.

Only ops whose result IEEE 754 fixes to the last bit are here, so the CPU kernel would give the same.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import HELD_AS_FLOAT32, Array

_FUNCTIONS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Abs": np.absolute,
    "Neg": np.negative,
}
_SMALL_UP_TO = 2**14


def function_for(node: ir.Node) -> np.ufunc | None:
    is_float = not node.domain and all(value.dtype in HELD_AS_FLOAT32 for value in node.outputs)
    return _FUNCTIONS.get(node.op_type) if is_float else None


@np.errstate(all="ignore")
def if_small(function: np.ufunc, inputs: Sequence[Any]) -> Array | None:
    for array in inputs:
        if array.size > _SMALL_UP_TO or array.dtype != np.float32:
            return None
    return np.asarray(function(*inputs), order="C")
