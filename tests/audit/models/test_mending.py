"""ONNX Runtime is the judge: it refuses each file, and runs what was loaded from it."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.parser import parse_model

from halfcheck.gpu.runtime import cpu_session

X = np.float16([1.5, -2])
ADDED, CORRECTED = "was added", "was corrected"


def model(text, ir_version=10):
    return parse_model(f'<ir_version: {ir_version}, opset_import: ["": 18, "com.microsoft": 1]> g {text}')


def refused(proto):
    try:
        cpu_session(proto.SerializeToString(), optimize=False)
    except Exception:
        return True
    return False


def loop(port, constant, returned="next"):
    return f"""(float16[2] x) => (float16[2] y) <int64 n = {{2}}, float[1] k = {{2}}> {{
        half = Cast<to=10>(k)
        [loop] y = Loop(n, , x) <body = b (int64 i, bool go, {port}[2] s) => (bool more, {returned}) {{
            more = Identity(go) [step] next = Mul(s, {constant}) wide = Cast<to=1>(next) }}> }}"""


# The graph; the node, tensor, types and mend that are reported; and the result for X.
CASES = {
    "a Cast that the converter left": (
        "(float16[2] x) => (float16[2] y) <float16[2] m> { [c] m = Cast<to=1>(x) n = Abs(m) y = Mul(x, n) }",
        ("c", "m", "float32", "float16", "the Cast 'c' now gives float16"),
        [2.25, -4],
    ),
    "the same, undeclared": (
        "(float16[2] x) => (float16[2] y) { [c] m = Cast<to=1>(x) [mul] y = Mul(m, x) }",
        ("mul", "m", "float32", "float16", "the Cast 'c' now gives float16"),
        [2.25, 4],
    ),
    "a Cast that rounds stays": (
        "(float16[2] x) => (float16[2] y) { m = Cast<to=7>(x) [mul] y = Mul(m, x) }",
        ("mul", "m", "int64", "float16", ADDED),
        [1.5, 4],
    ),
    "a stale declaration, handed on": (
        """(float16[2] x) => (float16[2] y) <float16[2] a, float16[2] b, float k = {1e5}> {
            [up] a = Cast<to=1>(x) b = Mul(a, k) c = Div(b, k) y = Cast<to=10>(c) }""",
        ("up", "a", "float32", "float16", CORRECTED),
        [1.5, -2],
    ),
    "an output": (
        "(float16[2] x) => (float[2] y) { [neg] y = Neg(x) }",
        ("neg", "y", "float16", "float32", ADDED),
        [-1.5, 2],
    ),
    "a constant": (
        "(float16[2] x) => (float16[2] y) { k = Constant<value_float=2.0>() [mul] y = Mul(k, x) }",
        ("mul", "k", "float32", "float16", ADDED),
        [3, -4],
    ),
    "a third operand": (
        "(float16[2] x) => (float16[2] y) <float[1] k = {0}> { [max] y = Max(x, x, k) }",
        ("max", "k", "float32", "float16", ADDED),
        [1.5, 0],
    ),
    "an operand that must be fp32": (
        "(float16[2] x) => (float16[4] y) <float16[1] s = {16384}> { [grow] y = Resize(x, , s) }",
        ("grow", "s", "float16", "float32", ADDED),
        [1.5, 1.5, -2, -2],
    ),
    "an op without fp16": (
        """(float16[2] x) => (float16[2] y) <float16 one = {15360}, float three = {3}, float step = {1}> {
            [range] r = Range(one, three, step) h = Cast<to=10>(r) y = Mul(h, x) }""",
        ("range", "one", "float16", "float32", ADDED),
        [1.5, -4],
    ),
    "a weight's input": (
        "(float16[2] x, float[1] w) => (float16[2] y) <float16[1] w = {16384}> { [mul] y = Mul(x, w) }",
        ("mul", "w", "float16", "float32", CORRECTED),
        [3, -4],
    ),
    "a branch": (
        """(float16[2] x) => (float16[2] y) <bool c = {0}> { [if] y = If(c) <
            then_branch = t () => (float16[2] a) { a = Neg(x) },
            else_branch = e () => (float[2] b) { b = Constant<value_floats=[1.0, 2.0]>() }> }""",
        ("if", "b", "float32", "float16", ADDED),
        [1, 2],
    ),
    "branches that return the model's output": (
        """(float16[2] x) => (float[2] y) <bool c = {0}> { y = Cast<to=1>(h) [if] h = If(c) <
            then_branch = t () => (float16[2] y) { h = Abs(x) },
            else_branch = e () => (float16[2] y) { h = Neg(x) }> }""",
        ("if", "y", "the Cast of its own result", "a value of its branch", "returns its own value"),
        [-1.5, 2],
    ),
    "a body that was not converted": (
        loop("float", "k"),
        ("loop", "x", "float16", "float32", ADDED),
        [6, -8],
    ),
    "a body's stale port": (loop("float", "half"), ("loop", "s", "float16", "float32", CORRECTED), [6, -8]),
    "a body's result": (
        loop("float16", "half", "wide"),
        ("loop", "wide", "float32", "float16", "now gives"),
        [6, -8],
    ),
    "after an op of ONNX Runtime's": (
        """(float16[2] x) => (float16[2] y) <float k = {0}> {
            g = com.microsoft.QuickGelu(x) [mul] y = Mul(g, k) }""",
        ("mul", "k", "float32", "float16", ADDED),
        [0, 0],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_mistyped_file_loads_mended(load, run, case):
    text, (*place, mend), expected = CASES[case]
    proto = model(text)
    assert refused(proto)
    loaded = load(proto)
    (found,) = loaded.mistyped
    assert [found.node, found.tensor, found.gets, found.wants] == place and mend in found.mend
    assert [value.name for value in loaded.model.graph.outputs] == ["y"]
    (y,) = run(loaded.model, {"x": X})
    assert y.tolist() == expected
    assert onnx.helper.np_dtype_to_tensor_dtype(y.dtype) == proto.graph.output[0].type.tensor_type.elem_type


def test_an_op_without_fp16_computes_in_fp32_and_hands_on_fp16(load, run):
    text = """(float16[2] x) => (float16[2] y) <float16 one = {15360}, float16 three = {16896}> {
        r = Range(one, three, one) y = Mul(r, x) }"""
    loaded = load(model(text))
    assert {found.node for found in loaded.mistyped} == {"Range(r)"}
    assert run(loaded.model, {"x": X})[0].tolist() == [1.5, -4]


def random_graph(random):
    """A chain in which each Cast, constant, declaration and the output has either float type."""

    def either():
        return random.choice(["float16", "float"], p=[0.85, 0.15])

    lines, declarations = [], []
    for step in range(6):
        to, other = 10 if either() == "float16" else 1, f"v{random.integers(step + 1)}"
        op = random.choice(
            [f"Cast<to={to}>(v{step})", f"Neg(v{step})", f"Max(v{step}, {other})", f"Add(k{step}, v{step})"]
        )
        lines.append(f"v{step + 1} = {op}")
        declarations.append(f"{either()}[1] k{step} = {{0}}")
        if random.random() < 0.4:
            declarations.append(f"{either()}[2] v{step + 1}")
    body = " ".join([*lines, "y = Abs(v6)"])
    return f"(float16[2] v0) => ({either()}[2] y) <{', '.join(declarations)}> {{ {body} }}"


def test_a_file_is_called_mistyped_exactly_if_onnx_runtime_refuses_it(load, run):
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(120):
        text = random_graph(random)
        loaded = load(proto := model(text))
        assert bool(loaded.mistyped) == refused(proto), text
        outcomes.add(bool(loaded.mistyped))
        all_fp32 = model(text.replace("float16", "float").replace("to=10", "to=1")).SerializeToString()
        expected = cpu_session(all_fp32, optimize=False).run(None, {"v0": X.astype(np.float32)})[0]
        assert run(loaded.model, {"v0": X})[0].tolist() == expected.tolist(), text
        assert not load(ir.to_proto(loaded.model)).mistyped, text
    assert outcomes == {True, False}
