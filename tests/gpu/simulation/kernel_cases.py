"""One small fp16 graph per WebGPU shader that the profile models, with inputs that make the shader matter."""

import numpy as np

from tests.faults import LAST
from tests.support import parse


def _normal(*shape, mean=0.0, scale=1.0):
    return (mean + scale * np.random.default_rng(len(shape)).standard_normal(shape)).astype(np.float16)


def _case(call, x, opset=18, **constants):
    graph = f"g (float16{list(x.shape)} x) => (float16[] y) {{ [op] y = {call} }}"
    return parse(graph, opset, **constants), {"x": x}


def _filled(shape, value):
    return np.full(shape, value, np.float16)


STATISTICS = {"s": _normal(4), "b": _normal(4), "m": _normal(4, mean=30), "v": _filled(4, 2e-7)}

KERNEL_CASES = {
    "matmul": _case("MatMul(x, w)", _normal(2, 8, 512), w=_normal(512, 24)),
    "matmul of ones": _case("MatMul(x, w)", _filled((2, 8192), 1), w=_filled((8192, 2), 1)),
    "matmul of vectors": _case("MatMul(x, w)", _normal(3000, mean=1), w=_normal(3000, mean=1)),
    "gemm": _case("Gemm<transB=1, alpha=0.5>(x, w, c)", _normal(8, 256), w=_normal(12, 256), c=_normal(12)),
    "conv": _case(
        "Conv<pads=[1,1,1,1], strides=[2,1]>(x, w, b)",
        _normal(1, 32, 9, 9),
        w=_normal(8, 32, 3, 3),
        b=_normal(8),
    ),
    "grouped conv": _case("Conv<group=2, dilations=[2]>(x, w)", _normal(2, 64, 20), w=_normal(4, 32, 5)),
    "mean that overflows": _case("ReduceMean(x, axes)", _filled((2, 16), 5000), axes=LAST),
    "mean": _case("ReduceMean<axes=[0,2], keepdims=0>(x)", _normal(50, 3, 70, mean=1), 17),
    "many short means": _case("ReduceMean(x, axes)", _filled((1100, 16), 5000), axes=LAST),
    "one long sum": _case("ReduceSum(x)", _normal(30000, mean=1)),
    "l2 that overflows": _case("ReduceL2(x, axes)", _normal(4, 40, scale=300), axes=LAST),
    "log-sum-exp": _case("ReduceLogSumExp(x, axes)", _normal(4, 40, mean=12), axes=LAST),
    "global pool": _case("GlobalAveragePool(x)", _normal(1, 4, 7, 7, mean=2000, scale=10)),
    "wide global pool": _case("GlobalAveragePool(x)", _normal(1, 16, 20, 20, mean=3)),
    "pool": _case("AveragePool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)", _normal(1, 4, 8, 8, mean=3)),
    "cumsum": _case("CumSum(x, axis)", _filled((3000, 2), 1), axis=np.array(0)),
    "softmax": _case("Softmax<axis=-1>(x)", _filled((1, 70000), 0)),
    "batchnorm": _case(
        "BatchNormalization<epsilon=1e-8>(x, s, b, m, v)", _normal(2, 4, 3, 3, mean=30), **STATISTICS
    ),
    "tanh": _case("Tanh(x)", _normal(256, scale=0.003)),
    "sigmoid": _case("Sigmoid(x)", _normal(256, mean=-12, scale=0.2)),
    "erf": _case("Erf(x)", _normal(256, scale=0.01)),
    "gelu": _case("Gelu(x)", _normal(256, mean=-3, scale=0.2), 20),
    "tanh gelu": _case('Gelu<approximate="tanh">(x)', _normal(256, mean=-3, scale=0.2), 20),
}
