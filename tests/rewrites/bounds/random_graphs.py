"""Seeded graphs made of the pieces that models are made of, and the inputs that strain them most."""

import re

import numpy as np
import onnx
import onnx_ir as ir

from halfcheck.rewrites.bounds import Domain, InputKind, InputRange
from halfcheck.service.audit.models.load import load_model
from tests.support import parse

WIDTH, LONGEST = 8, 24
UNARY = """Abs Neg Relu Tanh Sigmoid Erf Exp Log Sqrt Reciprocal Softplus Softsign Sin Cos Floor Ceil Round
Sign Gelu HardSwish HardSigmoid Mish Elu Selu Celu LeakyRelu Atan Sinh Cosh Asinh Softmax LogSoftmax"""
REDUCTIONS = "Sum Mean Max Min L1 L2 SumSquare LogSum LogSumExp Prod"
ATTENTION = """q = MatMul(A, MATRIX); k0 = MatMul(A, MATRIX); k = Add(k0, VECTOR); v = MatMul(B, MATRIX)
q1 = Reshape(q, heads); k1 = Reshape(k, heads); v1 = Reshape(v, heads)
q2 = Transpose<perm=[0,2,1,3]>(q1); v2 = Transpose<perm=[0,2,1,3]>(v1); {keys}
k2 = Transpose<perm=[0,2,3,1]>(k3); s = MatMul(q2, k2); {mask}; p = Softmax(m); o = MatMul(p, v2)
o1 = Transpose<perm=[0,2,1,3]>(o); o2 = Reshape(o1, merged); Y = MatMul(o2, MATRIX)"""
KEYS = [
    "k3 = Identity(k1)",
    *(
        f"""a = Slice(k1, at0, at2, last); b = Slice(k1, at2, at8, last); n = Neg(b)
        r = Concat<axis=-1>(n, a)
        {angle}; c = Cos(angle); z = Sin(angle); l = Mul(k1, c); h = Mul(r, z); k3 = Add(l, h)"""
        for angle in ("angle = Identity(v1)", "f = Slice(v1, at0, at2, last); angle = Concat<axis=-1>(f, f)")
    ),
]
MASKS = [
    "m = Mul(s, NUMBER)",
    "t = Sub(one, padding); u = Mul(t, HUGE); m = Add(s, u)",
    "m = Where(causal, s, HUGE)",
    "m = Where(causal, HUGE, s)",
    "e = Shape(s); t = Expand(HUGE, e); u = Trilu(t, axis1); m = Add(s, u)",
    "e = Shape(s); t = Expand(HUGE, e); u = Trilu(t, axis0); m = Add(s, u)",
    "t = Where(causal, zero, HUGE); m = Add(s, t)",
    "t = Cast<to=9>(padding); w = And(t, causal); u = Where(w, zero, HUGE); m = Add(s, u)",
]
SQUARES = ["s = Pow(c, two)", "s = Mul(c, c)"]
CENTRES = ["c = Identity(A)", "u = ReduceMean(A, last); c = Sub(A, u)"]
DIVISIONS = [
    "e = Add(m, EPSILON); r = Sqrt(e); Y = Div(c, r)",
    "e = Add(m, EPSILON); r = Sqrt(e); i = Div(one, r); Y = Mul(c, i)",
    "e = Add(m, EPSILON); r = Sqrt(e); i = Reciprocal(r); Y = Mul(i, c)",
    "e = Add(m, EPSILON); h = Neg(half); i = Pow(e, h); Y = Mul(c, i)",
    "r = Sqrt(m); e = Max(r, EPSILON); Y = Div(c, e)",
    "r = Sqrt(m); Y = Div(c, r)",
]
# Each family is as likely as any other. A and B are earlier results, and Y has their shape.
FAMILIES = [
    [f"Y = {op}(A)" for op in UNARY.split()],
    [
        f"Y = {op}(A, {b})"
        for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")
        for b in ("B", "VECTOR", "NUMBER")
    ],
    [f"r = Reduce{op}(A, {axis}); Y = Add(r, B)" for op in REDUCTIONS.split() for axis in ("last", "at1")],
    ["Y = MatMul(A, MATRIX)", "p = MatMul(A, MATRIX); Y = Add(p, VECTOR)"],
    [ATTENTION.format(keys=keys, mask=mask) for keys in KEYS for mask in MASKS],
    [
        f"{centre}; {square}; m = Reduce{op}(s, last); {division}"
        for centre in CENTRES
        for square in SQUARES
        for op in ("Mean", "Sum")
        for division in DIVISIONS
    ],
    [
        "Y = LayerNormalization(A, VECTOR, VECTOR)",
        "Y = LayerNormalization<epsilon=1e-12>(A, VECTOR, VECTOR)",
        "Y = SimplifiedLayerNormalization(A, VECTOR)",
        "Y = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(A, B, VECTOR, VECTOR, VECTOR)",
        "n = ReduceL2(A, last); d = Clip(n, EPSILON); Y = Div(A, d)",
        "Y = LpNormalization(A)",
    ],
    [
        "c = Pow(A, three); m = Mul(c, NUMBER); s = Add(A, m); t = Tanh(s); Y = Mul(A, t)",
        "c = Mul(A, A); m = Mul(c, NUMBER); s = Add(one, m); p = Mul(s, A); Y = Tanh(p)",
        "c = Greater(A, NUMBER); l = Log(A); Y = Where(c, l, B)",
        "c = Less(NUMBER, A); e = Exp(A); Y = Where(c, A, e)",
        "a = Abs(A); c = Equal(a, zero); d = Where(c, one, a); Y = Div(B, d)",
        "c = IsNaN(A); Y = Where(c, zero, A)",
        "m = Mul(A, HUGE); Y = Clip(m, NUMBER, NUMBER)",
        "m = ReduceMax(A, last); d = Sub(A, m); e = Exp(d); s = ReduceSum(e, last); Y = Div(e, s)",
        "i = Cast<to=6>(A); j = Mul(i, i); Y = Cast<to=1>(j)",
        "Y = Pow(A, NUMBER)",
        "h = Neg(HUGE); Y = Clip(A, NUMBER, h)",
        "w = Unsqueeze(mask, last); h = Shape(A); e = Expand(w, h); p = Mul(A, e); t = ReduceSum(p, at1)\n"
        "n = ReduceSum(e, at1); d = Clip(n, EPSILON); m = Div(t, d); Y = Add(m, B)",
    ],
    # Nearly the units that the bounds know, and other ways to write them.
    [
        "s = Mul(B, B); m = ReduceMean(s, last); e = Add(m, EPSILON); r = Sqrt(e); Y = Div(A, r)",
        "s = Mul(A, A); m = ReduceMean(s, at1); e = Add(m, EPSILON); r = Sqrt(e); Y = Div(A, r)",
        "s = Mul(A, A); m = ReduceMean(s, last); e = Sub(m, EPSILON); r = Sqrt(e); Y = Div(A, r)",
        "s = Mul(A, A); m = ReduceMin(s, last); e = Add(m, EPSILON); r = Sqrt(e); Y = Div(A, r)",
        "s = Mul(A, A); m = ReduceSum(s, last); e = Add(m, EPSILON); Y = Div(A, e)",
        "n = ReduceL2<keepdims=0>(A, last); c = Clip(n, EPSILON); u = Unsqueeze(c, last); Y = Div(A, u)",
        "n = ReduceL2(A, last); c = Clip(n, EPSILON, NUMBER); h = Shape(A); e = Expand(c, h); Y = Div(A, e)",
        "n = ReduceL1(A, last); c = Add(n, EPSILON); Y = Div(A, c)",
        "g = Gather<axis=2>(A, at2); s = Mul(g, g); m = ReduceMean(s, last); e = Add(m, EPSILON)\n"
        "r = Sqrt(e); d = Div(g, r); Y = Mul(d, VECTOR)",
        "w = Unsqueeze(mask, last); p = Mul(A, w); t = ReduceSum(p, last); n = ReduceSum(w, last)\n"
        "d = Max(n, EPSILON); m = Div(t, d); Y = Add(m, B)",
        "m = ReduceMax(A, at1); d = Sub(A, m); e = Exp(d); s = ReduceSum(e, last); Y = Div(e, s)",
        "c = Greater(B, one); l = Log(A); Y = Where(c, l, A)",
        "a = Slice(A, at0, at2, last); Y = Concat<axis=-1>(a, a, a, a)",
        "a = Slice(A, at0, at2, last); r = Concat<axis=0>(at1, at1, at2); t = Tile(a, r); Y = Tile(t, r)",
        "n = Neg(length); c = Concat<axis=1>(B, A); e = Mul(length, at8); Y = Slice(c, n, e, at1)",
        "v, i = TopK(A, at8); f = Cast<to=1>(i); Y = Mul(v, f)",
        "d = Sub(places, row); f = Cast<to=1>(d); Y = MatMul(f, A)",
    ],
    [
        "a, b = Split<axis=-1, num_outputs=2>(A); Y = Concat<axis=-1>(b, a)",
        "h = Reshape(A, heads); t = Transpose<perm=[0,1,3,2]>(h); Y = Reshape(t, merged)",
        "c = Concat<axis=1>(A, B); Y = Slice(c, at0, length, at1)",
        "g = Gather<axis=2>(A, at2); Y = Mul(g, B)",
        "p = Pad(A, pads, NUMBER); Y = Slice(p, at0, at8, last)",
        "Y = CumSum(A, axis1)",
        "t = Transpose<perm=[0,2,1]>(A); g = MatMul(t, B); Y = MatMul(A, g)",
        'g = Einsum<equation="bid,bjd->bij">(A, B); Y = Einsum<equation="bij,bjd->bid">(g, B)',
        "f = Flatten<axis=2>(A); g = Gemm<transB=1, alpha=0.3>(f, MATRIX, VECTOR)\n"
        "h = Shape(A); Y = Reshape(g, h)",
    ],
    [
        f"t = Transpose<perm=[0,2,1]>(A); {middle}; Y = Transpose<perm=[0,2,1]>(c)"
        for middle in (
            "c = Conv<pads=[1,1]>(t, FILTERS, VECTOR)",
            "f = Slice(FILTERS, at0, at2, at1); c = Conv<pads=[1,1], group=4>(t, f)",
            "c = Conv<pads=[2,2], dilations=[2]>(t, FILTERS)",
            "c = ConvTranspose<pads=[1,1]>(t, FILTERS, VECTOR)",
            "c = MaxPool<kernel_shape=[3], pads=[1,1]>(t)",
            "c = AveragePool<kernel_shape=[3], pads=[1,1]>(t)",
            "c = InstanceNormalization(t, VECTOR, VECTOR)",
            "v = Abs(VECTOR); c = BatchNormalization(t, VECTOR, VECTOR, VECTOR, v)",
        )
    ],
    [
        "Y = com.microsoft.MultiHeadAttention<num_heads=2>(A, B, A)",
        "Y = com.microsoft.BiasGelu(A, VECTOR)",
        "Y = com.microsoft.QuickGelu(A)",
        "m = ReduceMax<keepdims=0>(A); c = Greater(m, NUMBER)\n"
        "Y = If<then_branch = g () => (float[b,s,8] t) { t = Mul(A, NUMBER) },"
        "else_branch = g () => (float[b,s,8] e) { e = MatMul(B, MATRIX) }>(c)",
        *(
            f"Y = Loop<body = g (int64 i, bool c, float[b,s,8] h) => (bool d, float[b,s,8] n) "
            f"{{ d = Identity(c); {body} }}>({steps}, yes, A)"
            for body in ("p = Mul(h, NUMBER); n = Add(p, B)", "p = MatMul(h, MATRIX); n = Tanh(p)")
            for steps in ("steps3", "steps40")
        ),
    ],
]
PRELUDE = """length = Shape<start=1, end=2>(x); count = Squeeze(length); places = Range(axis0, count, axis1)
row = Unsqueeze(places, at1); causal = LessOrEqual(places, row); padding = Unsqueeze(mask, middle)"""
CONSTANTS = {
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "yes": np.array(True)},
    **{f"at{n}": np.array([n]) for n in (0, 1, 2, 8)},
    **{"axis0": np.array(0), "axis1": np.array(1), "steps3": np.array(3), "steps40": np.array(40)},
    **{"last": np.array([-1]), "middle": np.array([1, 2]), "pads": np.array([0, 0, 2, 0, 0, 0])},
    **{"heads": np.array([0, 0, 2, 4]), "merged": np.array([0, 0, -1])},
}


def prepared(graph, folder, opset=20, **constants):
    """The model as an audit would hold it."""
    proto = ir.to_proto(parse(graph.replace(";", "\n"), opset, **constants))
    onnx.save(proto, folder / "model.onnx")
    return load_model(folder / "model.onnx").model


def _constant(kind, draw):
    if kind in ("EPSILON", "HUGE", "NUMBER"):
        choices = {
            "EPSILON": [1e-12, 1e-7, 1e-6, 1e-5, 1e-2],
            "HUGE": [-1e4, -1e9, -3.4028234e38, -np.inf],
            "NUMBER": [0, 1e-6, 0.044715, 0.5, 0.9, -0.5, 1, -1, 2, 3, 20, -300],
        }
        return np.float32(draw.choice(choices[kind]))
    shape = {"VECTOR": [WIDTH], "MATRIX": [WIDTH, WIDTH], "FILTERS": [WIDTH, WIDTH, 3]}[kind]
    values = draw.standard_normal(shape) * draw.choice([1e-6, 0.05, 0.3, 1, 1, 20])
    return (np.abs(values) if draw.random() < 0.3 else values).astype(np.float32)


def random_model(draw, folder):
    constants, results, lines = dict(CONSTANTS), ["x"], [PRELUDE]
    for number in range(draw.integers(1, 6)):
        family = FAMILIES[draw.integers(len(FAMILIES))]
        piece = family[draw.integers(len(family))]
        own = re.findall(r"\b([a-z]\d?|angle)(?:, ([a-z]))? = (?!g \()", piece) + [("i", "c"), ("h", "")] * (
            "Loop" in piece
        )
        names = {name: f"{name}_{number}" for pair in own for name in pair if name}
        names |= {"A": results[-1], "B": results[draw.integers(len(results))], "Y": f"y{number}"}

        def fill(match, names=names):
            word = match[0]
            if word in ("EPSILON", "HUGE", "NUMBER", "VECTOR", "MATRIX", "FILTERS"):
                constants[name := f"w{len(constants)}"] = _constant(word, draw)
                return name
            return names.get(word, word)

        lines.append(re.sub(r'"[^"]*"|\[b,s,8\]|\w+', fill, piece))
        results.append(f"y{number}")
    header = f"g (float[b,s,{WIDTH}] x, float[b,s] mask) => (float[b,s,{WIDTH}] {results[-1]})"
    return prepared(f"{header} {{ {'; '.join(lines)} }}", folder, **constants)


def random_domain(draw):
    high = float(draw.choice([1e-3, 1, 4, 4, 50, 300, 6e4, 1e6]))
    low = float(draw.choice([-high, -high, 0, high / 2]))
    inputs = {"x": InputRange(InputKind.FLOATS, low, high), "mask": InputRange(InputKind.MASK, 0, 1)}
    return Domain(inputs, {"b": 6, "s": LONGEST})


def extreme_feeds(draw, domain):
    """Each sequence of the batch is extreme in its own way."""
    low, high = domain.inputs["x"].low, domain.inputs["x"].high
    shape = (int(draw.choice([1, 5, LONGEST, LONGEST])), WIDTH)
    spikes = np.eye(WIDTH)[draw.integers(WIDTH, size=shape[0])]
    scales = high * 10.0 ** -draw.integers(0, 26, (shape[0], 1))
    x = [
        draw.choice([low, high], shape),
        np.full(shape, draw.choice([low, high, 0])),
        draw.uniform(low, high, shape),
        spikes * draw.choice([-1, 1]) * scales,
        draw.standard_normal(shape) * scales,
        high * (1 - spikes * 2.0 ** -draw.integers(8, 24, (shape[0], 1))),
    ]
    mask = draw.random((6, shape[0])) < draw.choice([0, 0.5, 1], (6, 1))
    x = np.clip(
        np.float32(x),
        np.nextafter(np.float32(low), np.float32(high)) if low else 0,
        np.nextafter(np.float32(high), 0),
    )
    return {"x": x.astype(np.float32), "mask": mask.astype(np.float32)}
