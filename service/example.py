"""A small built-in model that is sound in fp32 and wrong in fp16."""

from pathlib import Path

import numpy as np
import onnx

HIDDEN, INNER, CLASSES = 64, 128, 16

# A transformer's feed-forward block and head, with RMSNorm spelled out as PyTorch exports it.
_GRAPH = f"""
<ir_version: 10, opset_import: ["": 18], producer_name: "halfcheck">
example (float[batch, tokens, {HIDDEN}] hidden_states) => (float[batch, tokens, {CLASSES}] logits) {{
    ["/mlp/up/MatMul"]     up = MatMul(hidden_states, up_weight)
    ["/mlp/Sigmoid"]       sigmoid = Sigmoid(up)
    ["/mlp/Mul"]           silu = Mul(up, sigmoid)
    ["/mlp/down/MatMul"]   down = MatMul(silu, down_weight)
    ["/residual/Add"]      residual = Add(hidden_states, down)
    ["/norm/Pow"]          square = Pow(residual, two)
    ["/norm/ReduceMean"]   mean_square = ReduceMean(square, last_axis)
    ["/norm/Add"]          guarded = Add(mean_square, epsilon)
    ["/norm/Sqrt"]         rms = Sqrt(guarded)
    ["/norm/Div"]          normalized = Div(residual, rms)
    ["/norm/Mul"]          scaled = Mul(normalized, norm_weight)
    ["/head/MatMul"]       logits = MatMul(scaled, head_weight)
}}
"""


def write_example(folder: Path | str) -> tuple[Path, Path]:
    """Write `model.onnx` and `inputs.npz` into `folder`, and return their paths."""
    random = np.random.default_rng(0)
    weights = {
        "up_weight": random.normal(0, HIDDEN**-0.5, (HIDDEN, INNER)),
        "down_weight": random.normal(0, INNER**-0.5, (INNER, HIDDEN)),
        "norm_weight": random.normal(1, 0.1, HIDDEN),
        "head_weight": random.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES)),
        "two": np.array(2),
        "epsilon": np.array(1e-5),
    }
    model = onnx.parser.parse_model(_GRAPH)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1], np.int64), "last_axis"))

    # Language models carry a huge value in one channel of the first token. It fits fp16; its square does not.
    hidden_states = random.normal(0, 1, (2, 12, HIDDEN)).astype(np.float32)
    hidden_states[:, 0, 7] = 900

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model_path, inputs_path = folder / "model.onnx", folder / "inputs.npz"
    onnx.save(model, model_path)
    np.savez(inputs_path, hidden_states=hidden_states)
    return model_path, inputs_path
