"""Small models that misbehave in one way each."""

import numpy as np
import onnx_ir as ir

from tests.support import parse


def save(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    ir.save(model, path, **options)
    return path


def harmless():
    weight = np.random.default_rng(0).normal(0, 0.2, (32, 32)).astype(np.float32)
    return parse("g (float[N, 32] x) => (float[N, 32] y) { [project] y = MatMul(x, w) }", w=weight)


def endless():
    graph = """g (float[2] x) => (float[2] y) {
        y = Loop(rounds, always, x) <body = body (int64 i, bool go, float[2] a) => (bool again, float[2] b) {
            again = Identity(go)
            b = Neg(a)
        }>
    }"""
    return parse(graph, rounds=np.int64(2**62), always=np.bool_(True))


def greedy():
    """It fills 4 GB."""
    graph = """g (float[1] x) => (float y) {
        wide = Expand(x, shape)
        y = ReduceMax<keepdims = 0>(wide)
    }"""
    return parse(graph, shape=np.array([1000, 1000, 1000]))
