"""numpy's arithmetic on small tensors is ONNX Runtime's, bit for bit."""

import numpy as np
import pytest

from halfcheck.gpu.interpreter.kernels import Kernel
from halfcheck.gpu.interpreter.one_node import standard_op
from tests.support import parse

SHAPES = [((64, 64), (64, 64)), ((64, 64), ()), ((), (64, 64)), ((64, 1), (64,)), ((), ()), ((0, 4), (4,))]


def any_floats(generator, shape):
    """Every bit pattern is as likely, so subnormals, NaN and huge values occur."""
    values = np.asarray(generator.integers(2**32, size=shape, dtype=np.uint32)).view(np.float32)
    if values.size > 8:
        values.reshape(-1)[:4] = [0, -0.0, np.inf, -np.inf]
    return values


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("call", ["Add(a, b)", "Sub(a, b)", "Mul(a, b)", "Div(a, b)", "Abs(a)", "Neg(a)"])
def test_it_gives_what_the_cpu_kernel_gives(call, shapes):
    model = parse(f"g (float[] a, float[] b) => (float[] y) {{ y = {call} }}")
    [node] = model.graph
    generator = np.random.default_rng(0)
    inputs = [any_floats(generator, shape) for shape in shapes[: len(node.inputs)]]
    [result] = Kernel(node, model.opset_imports, seed=0)(inputs)
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, standard_op(node.op_type, *inputs), strict=True)
