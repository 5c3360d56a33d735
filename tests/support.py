"""Helpers that tests of every layer share."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from huggingface_hub import hf_hub_download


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


def minilm_file():
    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except OSError:
        require(False, "Xenova/all-MiniLM-L6-v2 from huggingface.co")
