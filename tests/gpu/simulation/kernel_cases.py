"""Small fp16 graphs for each op that WebGPU has a shader for, with inputs that make its arithmetic matter."""

import numpy as np

from tests.device_graphs import typed
from tests.faults import LAST


def _normal(*shape, mean=0.0, scale=1.0, seed=0):
    return (mean + scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float16)


def _filled(shape, value):
    return np.full(shape, value, np.float16)


def _case(body, x, opset=18, **constants):
    """`body` is one call, or several nodes that end in y."""
    nodes = body if " = " in body else f"[op] y = {body}"
    return f"g (float16{list(x.shape)} x) => (float16[] y) {{ {nodes} }}", x, opset, constants


def build(case):
    graph, x, opset, constants = case
    return typed(graph, opset, **constants), {"x": x}


MS = "com.microsoft."
IMAGE, ROWS = _normal(1, 4, 6, 6), _normal(4, 8)
STATISTICS = {"s": _normal(4), "b": _normal(4), "m": _normal(4, mean=30), "v": _filled(4, 2e-7)}
GAINS = {"g": _normal(512, mean=1, scale=0.1), "b": _normal(512, scale=0.1)}
WIDE = _normal(1, 4, 512, mean=50, scale=400)
ANGLES = {"c": _normal(4, 4), "s": _normal(4, 4, seed=1), "p": np.arange(4)[None]}

# One row for each size of argument, of each sign. Rows are judged apart.
SIZES = np.array([1e-3, 0.03, 0.7, 3, 6, 11, 14, 300])
SWEEP = np.float16(np.concatenate([SIZES, -SIZES])[:, None] * np.linspace(0.9, 1.1, 64))
_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
LeakyRelu Log Neg Reciprocal Relu Sigmoid Sin Sinh Softplus Sqrt Tan Tanh"""
ELEMENTWISE = [
    *(f"{op}(x)" for op in _UNARY.split()),
    *(f"{MS}{op}(x)" for op in ("Gelu", "FastGelu", "QuickGelu")),
    *(f"{MS}{op}(x, row)" for op in ("BiasGelu", "FastGelu")),
    *(f"{op}(x, number)" for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "PRelu", "Clip")),
    'Gelu<approximate="tanh">(x)',
    "Pow(x, half)",
    "s = Sigmoid(x) y = Mul(x, s)",
]
SWEEPS = {
    body: _case(body, SWEEP, 20, number=np.float16(3), half=np.float16(0.5), row=_filled(64, 2.0**-13))
    for body in ELEMENTWISE
}

_HEADS = {"k": _normal(1, 24, 128, seed=1), "v": _normal(1, 24, 128, seed=2)}
_LOUD = {"k": _normal(1, 24, 128, mean=150, seed=1), "v": _HEADS["v"]}
_LENGTHS = {"last": np.int32([23]), "total": np.int32([24])}
_GROUPED = f'y, pk, pv = {MS}GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, k, v, "", "", last, total)'

KERNEL_CASES = {
    "matmul": _case("MatMul(x, w)", _normal(2, 8, 512), w=_normal(512, 24)),
    "matmul of ones": _case("MatMul(x, w)", _filled((2, 8192), 1), w=_filled((8192, 2), 1)),
    "matmul of vectors": _case("MatMul(x, w)", _normal(3000, mean=1), w=_normal(3000, mean=1, seed=1)),
    "large matmul": _case("MatMul(x, w)", _normal(64, 1024), w=_normal(1024, 128)),
    "gemm": _case("Gemm(x, w, c)", _normal(8, 256), w=_normal(256, 12), c=_normal(12)),
    "gemm by rows": _case(
        "Gemm<transB=1, alpha=0.5>(x, w, c)", _normal(8, 1024), w=_normal(12, 1024), c=_normal(12)
    ),
    "einsum": _case('Einsum<equation="bik,bjk->bji">(x, w)', _normal(2, 8, 512), w=_normal(2, 6, 512)),
    "einsum with an ellipsis": _case(
        'Einsum<equation="...ik,...kj->...ij">(x, w)', _normal(2, 8, 512), w=_normal(2, 512, 6)
    ),
    "einsum of one operand": _case('Einsum<equation="ij->i">(x)', _normal(16, 4096, mean=1)),
    "conv": _case(
        "Conv<pads=[1,1,1,1], strides=[2,1]>(x, w, b)",
        _normal(1, 32, 9, 9),
        w=_normal(8, 32, 3, 3),
        b=_normal(8),
    ),
    "padded conv": _case(
        'Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)', _normal(1, 128, 6, 7), w=_normal(8, 128, 3, 2)
    ),
    "grouped conv": _case("Conv<group=2, dilations=[2]>(x, w)", _normal(2, 64, 20), w=_normal(4, 32, 5)),
    "large grouped conv": _case("Conv<group=2>(x, w)", _normal(2, 128, 12, 9), w=_normal(16, 64, 3, 3)),
    "grouped transposed conv": _case(
        'ConvTranspose<group=2, strides=[3], auto_pad="SAME_UPPER">(x, w)',
        _normal(1, 512, 5),
        w=_normal(512, 4, 6),
    ),
    "transposed conv": _case(
        "ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w, b)",
        _normal(1, 256, 4, 4),
        w=_normal(256, 8, 4, 4),
        b=_normal(8),
    ),
    "transposed conv of ones": _case(
        "ConvTranspose(x, w)", _filled((1, 20000, 2), 1), w=_filled((20000, 3, 1), 1)
    ),
    "long transposed conv": _case(
        "ConvTranspose<strides=[4], pads=[2,2]>(x, w, b)",
        _normal(1, 4, 20000),
        w=_normal(4, 2, 8),
        b=_normal(2),
    ),
    "wide transposed conv": _case(
        "ConvTranspose<group=2, strides=[1,2], dilations=[2,1]>(x, w)",
        _normal(1, 4, 3, 1500),
        w=_normal(4, 3, 2, 4),
    ),
    "mean that overflows": _case("ReduceMean(x, axes)", _filled((2, 16), 5000), axes=LAST),
    "mean": _case("ReduceMean<axes=[0,2], keepdims=0>(x)", _normal(50, 3, 70, mean=1), 17),
    "many short means": _case("ReduceMean(x, axes)", _filled((1100, 16), 5000), axes=LAST),
    "one long sum": _case("ReduceSum(x)", _normal(30000, mean=1)),
    "l1": _case("ReduceL1(x, axes)", _normal(4, 60000, scale=0.5), axes=LAST),
    "l2 that overflows": _case("ReduceL2(x, axes)", _normal(4, 40, scale=300), axes=LAST),
    "squares that vanish": _case("ReduceSumSquare(x, axes)", _normal(4, 4000, scale=1e-4), axes=LAST),
    "log-sum": _case("ReduceLogSum(x, axes)", _filled((4, 40), 3000), axes=LAST),
    "log-sum-exp": _case("ReduceLogSumExp(x, axes)", _normal(4, 40, mean=12), axes=LAST),
    "product": _case("ReduceProd(x, axes)", np.float16([[300, 1e-3, 300, 1e-3]] * 2), axes=LAST),
    "global pool": _case("GlobalAveragePool(x)", _normal(1, 4, 7, 7, mean=2000, scale=10)),
    "wide global pool": _case("GlobalAveragePool(x)", _normal(1, 16, 20, 20, mean=3)),
    "pool": _case("AveragePool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)", _normal(1, 4, 8, 8, mean=3)),
    "pool with a ceiling": _case(
        "AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", _normal(1, 4, 8, 8, mean=9000)
    ),
    "pool that counts its padding": _case(
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)",
        _normal(1, 4, 8, 8, mean=3),
    ),
    "padded pool": _case(
        'AveragePool<kernel_shape=[3,3], auto_pad="SAME_UPPER">(x)', _normal(1, 4, 8, 8, mean=9000)
    ),
    "cumsum": _case("CumSum(x, axis)", _filled((3000, 2), 1), axis=np.array(0)),
    "cumsum backwards": _case(
        "CumSum<reverse=1, exclusive=1>(x, axis)", _filled((3000, 2), 1), axis=np.array(0)
    ),
    "softmax": _case("Softmax<axis=-1>(x)", _filled((1, 70000), 0)),
    "softmax by default": _case("Softmax(x)", _filled((1, 2, 70000), 0)),
    "softmax down": _case("Softmax<axis=1>(x)", _filled((1, 70000, 2), 0)),
    "softmax of old": _case("Softmax(x)", _filled((1, 2, 35000), 0), 11),
    "ordinary softmax": _case("Softmax(x)", _normal(2, 8, 1000, scale=3)),
    "batchnorm": _case(
        "BatchNormalization<epsilon=1e-8>(x, s, b, m, v)", _normal(2, 4, 3, 3, mean=30), **STATISTICS
    ),
    "instance norm": _case("InstanceNormalization(x, s, b)", WIDE, s=_normal(4), b=_normal(4)),
    "instance norm off centre": _case(
        "InstanceNormalization(x, s, b)", _normal(2, 4, 64, mean=200), s=_normal(4), b=_normal(4)
    ),
    "layer norm": _case("LayerNormalization(x, g, b)", WIDE, **GAINS),
    "layer norm off centre": _case("LayerNormalization(x, g, b)", _normal(4, 512, mean=200), **GAINS),
    "layer norm of a constant": _case(
        "LayerNormalization<epsilon=1e-12>(x, g, b)", _filled((2, 512), 1), **GAINS
    ),
    "layer norm between casts": _case(
        """f = Cast<to=1>(x) u = ReduceMean(f, last) c = Sub(f, u) p = Pow(c, two) m = ReduceMean(p, last)
        e = Add(m, tiny) r = Sqrt(e) d = Div(c, r) h = Cast<to=10>(d) s = Mul(h, g) y = Add(s, b)""",
        _normal(4, 512, mean=200),
        last=LAST,
        two=2.0,
        tiny=1e-12,
        **GAINS,
    ),
    "rms norm": _case("RMSNormalization(x, g)", WIDE, 23, **GAINS),
    "simplified norm": _case("SimplifiedLayerNormalization(x, g)", WIDE, **GAINS),
    "skip norm": _case(f"{MS}SkipLayerNormalization(x, x, g, b)", WIDE, **GAINS),
    "simplified skip norm": _case(f"{MS}SkipSimplifiedLayerNormalization(x, x, g)", WIDE, **GAINS),
    "l2 norm": _case("LpNormalization(x)", WIDE),
    "l1 norm": _case("LpNormalization<p=1>(x)", WIDE),
    "dft": _case("DFT(x)", _normal(1, 400, 1, mean=1)),
    "grid sample": _case("GridSample(x, grid)", _normal(1, 2, 4, 300), grid=np.tanh(_normal(1, 4, 4, 2))),
    **{
        f"{mode} resize": _case(
            f'Resize<mode="{mode}">(x, "", scales)', _normal(1, 1, 4, 5000), scales=np.float32([1, 1, 1, 1.7])
        )
        for mode in ("nearest", "linear")
    },
    "rotary": _case("RotaryEmbedding(x, c, s, p)", _normal(1, 2, 4, 8), 23, **ANGLES),
    "contrib rotary": _case(f"{MS}RotaryEmbedding(x, p, c, s)", _normal(1, 2, 4, 8), **ANGLES),
    "dequantize": _case(
        "d = DequantizeLinear(q, x) y = Neg(d)", _normal(1), 19, q=np.arange(-100, 100, dtype=np.int8)
    ),
    "bias add": _case(f"{MS}BiasAdd(x, b, x)", _normal(1, 2, 320), b=_normal(320)),
    "heads": _case(f"{MS}MultiHeadAttention<num_heads=2>(x, k, v)", _normal(1, 24, 128), **_HEADS),
    "loud heads": _case(
        f"{MS}MultiHeadAttention<num_heads=2>(x, k, v)", _normal(1, 24, 128, mean=20), **_LOUD
    ),
    "louder heads": _case(
        f"{MS}MultiHeadAttention<num_heads=2>(x, k, v)", _normal(1, 24, 128, mean=99), **_LOUD
    ),
    "one louder query": _case(
        f"{MS}MultiHeadAttention<num_heads=2>(x, k, v)", _normal(1, 1, 128, mean=99), **_LOUD
    ),
    "louder heads with a bias": _case(
        f'{MS}MultiHeadAttention<num_heads=2>(x, k, v, "", "", b)',
        _normal(1, 24, 128, mean=99),
        **_LOUD,
        b=_normal(1, 2, 24, 24),
    ),
    "louder narrow heads": _case(
        f"{MS}MultiHeadAttention<num_heads=2>(x, k, v)",
        _normal(1, 24, 128, mean=99),
        k=_LOUD["k"],
        v=_normal(1, 24, 12),
    ),
    "grouped heads": _case(_GROUPED, _normal(1, 24, 128), **_HEADS, **_LENGTHS),
    "loud grouped heads": _case(_GROUPED, _normal(1, 24, 128, mean=20), **_LOUD, **_LENGTHS),
    "louder grouped heads": _case(_GROUPED, _normal(1, 24, 128, mean=99), **_LOUD, **_LENGTHS),
    **{
        f"{name}attention": _case(
            f"{MS}Attention<num_heads=2>(x, w, b)",
            _normal(1, 24, 512),
            w=_normal(512, 384, scale=0.04),
            b=_filled(384, bias),
        )
        for name, bias in (("", 0), ("loud ", 50), ("louder ", 120))
    },
    "4-bit matmul": _case(
        f"{MS}MatMulNBits<K=2048, N=16, bits=4, block_size=32>(x, q, s)",
        _normal(1, 8, 2048),
        q=np.random.default_rng(0).integers(256, size=(16, 64, 16), dtype=np.uint8),
        s=_filled(16 * 64, 0.01),
    ),
    "moves": _case(
        """a = Transpose(x) b = Concat<axis=0>(a, a) c, d = Split<num_outputs=2>(b) e = Flatten(c)
        f = Unsqueeze(e, first) g = Squeeze(f, first) h = Tile(g, ones) i = Trilu(h) j = Pad(i, pads)
        k = Slice(j, first, last) l = Gather(k, order) m = GatherElements(l, at) n = Shape(l) o = Expand(m, n)
        p = ScatterElements<reduction="add">(o, at, m) q = GatherND(p, at) r = ScatterND(p, at, q)
        s = Identity(r) y = Reshape(s, last)""",
        ROWS,
        first=np.array([0]),
        last=LAST,
        ones=np.array([2, 1]),
        pads=np.array([1, 0, 0, 1]),
        order=np.array([2, 1, 3]),
        at=np.array([[1]]),
    ),
    "selections": _case(
        """a = MaxPool<kernel_shape=[2,2]>(x) b = DepthToSpace<blocksize=2>(a) c = GlobalMaxPool(b)
        d = ReduceMax(b, last) e = ReduceMin(b, last) f, at = TopK(b, one) g = Less(b, c) h = Where(g, b, d)
        i = Greater(h, e) j = Where(i, h, f) k = LessOrEqual(j, d) l = Where(k, j, e) m = GreaterOrEqual(l, f)
        n = Where(m, b, l) o = Equal(n, c) p = Where(o, e, n) q = ArgMax<axis=-1>(p) r = ArgMin<axis=-1>(p)
        s = Cast<to=10>(q) t = Cast<to=10>(r) y = Concat<axis=-1>(p, s, t)""",
        IMAGE,
        last=LAST,
        one=np.array([1]),
    ),
}

# The provider takes these, and then cannot run them.
BROKEN_SHADERS = {
    "thresholded relu": _case("ThresholdedRelu(x)", ROWS),
    "cubic resize": _case('Resize<mode="cubic">(x, "", scales)', IMAGE, scales=np.float32([1, 1, 2, 2])),
    "split gelu": _case(f"{MS}BiasSplitGelu(x, b)", _normal(1, 2, 2560), b=_normal(2560)),
}
