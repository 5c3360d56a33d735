"""Helpers that tests of every layer share."""

import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest


def parse(graph, opset=18, **constants):
    """A model from ONNX's text syntax, such as `g (float[N] x) => (float[N] y) { [neg] y = Neg(x) }`.

    Keyword arguments become initializers; Python floats become float32.
    """
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(header + graph)
    for name, value in constants.items():
        array = np.float32(value) if type(value) is float else value
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return ir.from_proto(proto)


def require(available, what):
    """Skip on a machine that lacks `what`. CI must have everything."""
    if available:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")
