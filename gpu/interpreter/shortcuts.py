"""Ops that only rearrange or describe a tensor, done in numpy.

Over half the nodes of an exported transformer are of these. A view costs nothing, where a session would
copy the tensor and take longer to call than to run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import HELD_AS_FLOAT32, Array

Shortcut = Callable[..., Any]

_REARRANGING_OPS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Transpose"})


def rearranges(node: ir.Node) -> bool:
    """Whether the node's result is its input, in the same type and at most in another shape."""
    if node.op_type == "Cast":
        source = node.inputs[0]
        return source is not None and source.dtype is not None and source.dtype == node.outputs[0].dtype
    return node.op_type in _REARRANGING_OPS and not node.domain


def shortcut_for(node: ir.Node) -> Shortcut | None:
    """A function from the node's inputs to its one output."""
    if node.domain:
        return None
    attributes = node.attributes
    match node.op_type:
        case "Identity":
            return lambda value: value
        case "Cast" if rearranges(node) or all(
            v and v.dtype in HELD_AS_FLOAT32 for v in (*node.inputs, *node.outputs)
        ):
            return lambda value: value
        case "Shape":
            span = slice(attributes.get_int("start"), attributes.get_int("end"))
            return lambda value: np.array(value.shape[span], np.int64)
        case "Reshape":
            return (
                _reshape
                if not attributes.get_int("allowzero")
                else lambda v, shape: v.reshape(shape.tolist())
            )
        case "Unsqueeze":
            fixed = attributes.get_ints("axes")
            return lambda value, axes=None: np.expand_dims(value, tuple(fixed or axes.reshape(-1).tolist()))
        case "Concat":
            axis = attributes.get_int("axis")
            return lambda *parts: np.concatenate(
                [part for part in parts if part.size] if _ragged(parts) else parts, axis
            )
        case "Gather":
            along = attributes.get_int("axis") or 0
            return lambda value, indices: np.asarray(value.take(indices, along), value.dtype)
    return None


def _ragged(parts: tuple[Array, ...]) -> bool:
    """ONNX Runtime skips an empty part whatever its shape, and exported caches rely on that."""
    return 0 < sum(not part.size for part in parts) < len(parts)


def _reshape(value: Array, shape: Array) -> Array:
    return value.reshape([size or value.shape[axis] for axis, size in enumerate(shape.tolist())])
