"""onnx-ir loads without SymPy, and still works where it needs it."""

import subprocess
import sys

_PROGRAM = """
import sys
from halfcheck.service.late_sympy import import_onnx_ir
import_onnx_ir()
import onnx_ir as ir
import halfcheck.service.audit.engine
shape = ir.Shape(["batch", 3])
assert shape == ir.Shape(["batch", 3]) and shape.copy()[0].value == "batch"
assert "sympy" not in sys.modules
assert (shape[0] * 2 + 1).evaluate({"batch": 4}) == 9
import sympy
assert ir.SymbolicDim(sympy.Symbol("n") + 1).evaluate({"n": 2}) == 3
"""


def test_sympy_loads_only_for_arithmetic_on_sizes():
    result = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
