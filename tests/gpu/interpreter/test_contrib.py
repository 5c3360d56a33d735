"""Each op that has no CPU kernel, against a graph of ops that have one."""

import numpy as np
import pytest

from halfcheck.gpu.interpreter.attention import score_peaks
from halfcheck.gpu.simulation.devices import ARITHMETICS
from halfcheck.gpu.simulation.program import run_reference, simulate
from tests.device_graphs import converted, typed
from tests.rewrites.rules.graphs import noise
from tests.support import parse

MS = "com.microsoft."
CONSTANTS = {
    "image": noise(2, 3, 5, 8),
    "x": noise(2, 4, 8),
    "k": noise(2, 4, 8, seed=1),
    "v": noise(2, 4, 8, seed=2),
    "g": noise(8),
    "b": noise(8, seed=1),
    "skip": noise(2, 8),
    "w": noise(8, 24),
    "b3": noise(24),
    "kernels": noise(6, 2, 3, 8),
    "b6": noise(6),
    "added": noise(2, 2, 4, 4),
    "counts": np.int32([3, 4]),
    "kept": np.float32([[1, 1, 1, 0], [1, 1, 1, 1]])[..., None],
    "inner": np.array([1, 2]),
    "fourth": np.array([3]),
    "heads": np.array([0, 0, 2, 1, 4]),
}
FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
GROUPS = f"f = {FIRST}(%s) n = GroupNormalization<num_groups=2>(f, g, b) l = {LAST}(n)"
PACK = "p%s, at%s, starts%s, longest%s = " + MS + "RemovePadding(%s, counts) "
STACK = "q5 = Reshape(x, heads) k5 = Reshape(k, heads) v5 = Reshape(v, heads) "
WINDOW = "<strides=[1,2], pads=[1,0,0,1]>"
HEADS = f"{MS}MultiHeadAttention<num_heads=2>"

SAME = {
    f"y = {MS}GroupNorm<groups=2, activation=1>(image, g, b)": (
        f"{GROUPS % 'image'} s = Sigmoid(l) y = Mul(l, s)"
    ),
    f"f = {FIRST}(image) n = {MS}GroupNorm<groups=2, activation=0, channels_last=0>(f, g, b) y = {LAST}(n)": (
        f"{GROUPS % 'image'} y = Identity(l)"
    ),
    f"n, s = {MS}SkipGroupNorm<groups=2, activation=0>(image, g, b, skip, g) y = Sub(n, s)": (
        f"u = Unsqueeze(skip, inner) s = Sum(image, u, g) {GROUPS % 's'} y = Sub(l, s)"
    ),
    f"y = {MS}BiasAdd(x, b, k)": "y = Sum(x, b, k)",
    f"y = {MS}BiasSplitGelu(x, b)": (
        "s = Add(x, b) l, r = Split<axis=2, num_outputs=2>(s) e = Gelu(r) y = Mul(l, e)"
    ),
    f"y = {MS}GemmFastGelu(x, w, b3)": f"m = MatMul(x, w) y = {MS}FastGelu(m, b3)",
    f"y = {MS}SwiGLU(x, k)": f"s = {MS}QuickGelu<alpha=1.0>(x) y = Mul(s, k)",
    f"y = {MS}BiasSoftmax<axis=2, is_inner_broadcast=0>(x, b)": "s = Add(x, b) y = Softmax(s)",
    f"y = {MS}NhwcConv{WINDOW}(image, kernels, b6)": (
        f"f = {FIRST}(image) t = {FIRST}(kernels) c = Conv{WINDOW}(f, t, b6) y = {LAST}(c)"
    ),
    f'{STACK} all = Concat<axis=3>(q5, k5, v5) y = {HEADS}(all, "", "", b3)': f"y = {HEADS}(x, k, v, b3)",
    f"{STACK} both = Concat<axis=3>(k5, v5) y = {HEADS}(x, both)": f"y = {HEADS}(x, k, v)",
    PACK % (*"xxxx", "x")
    + f"a = {MS}PackedAttention<num_heads=2>(px, w, b3, atx, startsx, added)"
    + f"y = {MS}RestorePadding(a, atx)": (
        f'a = {MS}Attention<num_heads=2>(x, w, b3, counts, "", added) y = Mul(a, kept)'
    ),
    "".join(PACK % ((name,) * 5) for name in "xkv")
    + f"a = {MS}PackedMultiHeadAttention<num_heads=2>(px, pk, pv, b3, atx, startsx)"
    + f"y = {MS}RestorePadding(a, atx)": f"a = {HEADS}(x, k, v, b3, counts) y = Mul(a, kept)",
}


def result_of(body, **constants):
    return run_reference(parse(f"g () => (float[] y) {{ {body} }}", 23, **CONSTANTS | constants), {})["y"]


@pytest.mark.parametrize("body", SAME, ids=[str(index) for index in range(len(SAME))])
def test_it_equals_its_unfused_form(body):
    np.testing.assert_allclose(result_of(body), result_of(SAME[body]), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("both_ways", "buckets"), [(1, [3, 3, 2, 2, 1, 0, 5, 6, 6, 7]), (0, [4, 4, 3, 2, 1, 0, 0, 0, 0, 0])]
)
def test_position_buckets_are_those_of_t5(both_ways, buckets):
    reach = 8 if both_ways else 20
    body = f"y = {MS}RelativePositionBias<max_distance={reach}, is_bidirectional={both_ways}>(t, n, n)"
    y = result_of(body, t=np.arange(16, dtype=np.float32).reshape(8, 2), n=np.array([10]))
    assert y[0, :, 5].tolist() == [buckets, [8 + each for each in buckets]]


def test_a_model_with_such_an_op_is_audited(run_audit):
    body = f"y = {MS}GroupNorm<groups=2, activation=1>(x, g, b)"
    graph = f"g (float[2, 3, 5, 8] x) => (float[2, 3, 5, 8] y) {{ {body} }}"
    report = run_audit(parse(graph, g=noise(8), b=noise(8)), {"x": noise(2, 3, 5, 8)})
    assert report.verdict == "safe"


# Each gives its scaled scores as its last output.
SCORED = [
    f'y, pk, pv, scores = {HEADS}(x, k, v, b3, "", "", past, past)',
    'y, pk, pv, scores = Attention<q_num_heads=2, kv_num_heads=2, scale=0.3>(x, k, v, "", past, past)',
    *(
        f"y, pk, pv, scores = {MS}GroupQueryAttention<num_heads=2, kv_num_heads=1, qk_output=1, do_rotary=1, "
        f"rotary_interleaved={interleaved}>(wide, narrow, narrow, old, old, last, total, cos, sin)"
        for interleaved in (0, 1)
    ),
]


@pytest.mark.parametrize("body", SCORED, ids=["heads", "standard", "grouped", "interleaved"])
def test_the_peak_of_the_scores_is_the_one_that_the_kernel_reports(body):
    angles = noise(8, 8) * 3
    constants = CONSTANTS | {
        "past": noise(2, 2, 3, 4) * 2,
        "wide": noise(1, 1, 32),
        "narrow": noise(1, 1, 16),
        "old": noise(1, 1, 5, 16),
        "last": np.int32([5]),
        "total": np.int32([6]),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
    model = parse(f"g () => (float[] scores) {{ {body} }}", 23, **constants)
    inputs = [constants[value.name] if value else None for value in model.graph[0].inputs]
    peak = np.abs(run_reference(model, {})["scores"]).max()
    assert score_peaks(model.graph[0], inputs).scaled == pytest.approx(peak, rel=1e-5)


@pytest.mark.parametrize(
    ("size", "mask", "holds"), [(50, "", True), (50, ', "", mask', False), (200, "", False)]
)
def test_cuda_stores_scores_unscaled_when_there_is_a_raw_mask(size, mask, holds):
    body = f"y = {MS}MultiHeadAttention<num_heads=1>(x, x, x{mask})"
    model = typed(
        f"g (float[1, 2, 64] x) => (float[1, 2, 64] y) {{ {body} }}", mask=np.ones((1, 2), np.int32)
    )
    half, feeds = converted(model).model, {"x": np.full((1, 2, 64), size, np.float32)}
    assert np.isfinite(simulate(half, feeds)["y"]).all()
    assert np.isfinite(simulate(half, feeds, ARITHMETICS["cuda"])["y"]).all() == holds
