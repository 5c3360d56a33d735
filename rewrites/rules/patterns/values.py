"""Constants, producers and readers, seen through the no-ops that exporters leave."""

from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]

FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14
FP16_SMALLEST = 2.0**-24

_FOLDED = frozenset({"Identity", "Cast", "CastLike", "Unsqueeze", "Reshape"})
_DEEPEST_FOLD = 8


def is_float(value: ir.Value) -> bool:
    return value.dtype in FLOATS


def not_float(value: ir.Value) -> str:
    """The reason to give when a rule meets a type that it does not handle."""
    found = "unknown" if value.dtype is None else value.dtype.name.lower()
    return f"Its type is {found}, and the rule handles float16, float32 and float64."


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def either_order(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """Both orders of a commutative node's two operands."""
    if node is None or len(node.inputs) != 2:
        return []
    first, second = operands(node)
    return [(first, second), (second, first)]


def is_noop(node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("Identity", "Cast", "CastLike"):
        return False
    dtype = node.outputs[0].dtype
    return node.op_type == "Identity" or (dtype is not None and dtype == operands(node)[0].dtype)


def source(value: ir.Value) -> ir.Value:
    """`value` as it was before any no-ops."""
    while (node := value.producer()) is not None and is_noop(node):
        value = operands(node)[0]
    return value


def made_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of these standard ops."""
    node = source(value).producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def same(a: ir.Value, b: ir.Value) -> bool:
    return source(a) is source(b)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node, past any no-ops, that reads `value`, if nothing else needs it."""
    while not value.is_graph_output() and len(readers := value.consumers()) == 1:
        node = readers[0]
        if node.domain or node.graph is not value.graph:
            break
        if not is_noop(node) or node.inputs[0] is not value:
            return node
        value = node.outputs[0]
    return None


def is_foldable(value: ir.Value, depth: int = _DEEPEST_FOLD) -> bool:
    """Whether `constant` knows the value. An initializer that a caller can override is no constant."""
    node = value.producer()
    if node is None:
        return value.const_value is not None and not value.is_graph_input()
    if node.domain or not depth:
        return False
    if node.op_type == "Constant":
        return "sparse_value" not in node.attributes
    if node.op_type in ("Cast", "CastLike"):
        # NumPy agrees with ONNX on casts to these types only.
        return value.dtype in (*FLOATS, ir.DataType.INT64) and is_foldable(operands(node)[0], depth - 1)
    return node.op_type in _FOLDED and all(is_foldable(operand, depth - 1) for operand in operands(node))


def constant(value: ir.Value | None) -> Array | None:
    return array(value) if value is not None and is_foldable(value) else None


def array(value: ir.Value) -> Array:
    """The contents of a value that `is_foldable`."""
    node = value.producer()
    if node is None or node.op_type == "Constant":
        tensor = ir.convenience.get_const_tensor(value)
        assert tensor is not None
        return tensor.numpy()
    data = array(operands(node)[0])
    if node.op_type == "Unsqueeze":
        return np.expand_dims(data, axes_of(node) or ())
    if node.op_type == "Reshape":
        copies_zero = not node.attributes.get_int("allowzero", 0)
        dims = array(operands(node)[1]).tolist()
        return data.reshape([data.shape[i] if d == 0 and copies_zero else d for i, d in enumerate(dims)])
    if node.op_type == "Identity" or value.dtype is None:
        return data
    with np.errstate(all="ignore"):
        return data.astype(value.dtype.numpy(), copy=False)


def is_single(value: ir.Value, beside: ir.Value) -> bool:
    """Whether `value` is one number that leaves the shape of `beside` alone when broadcast with it."""
    dims = array(value).shape if is_foldable(value) else value.shape
    return dims is not None and all(d == 1 for d in dims) and len(dims) <= (rank(beside) or 0)


def scalar(value: ir.Value | None, beside: ir.Value) -> float | None:
    """The number in a constant that `is_single`."""
    if value is None or not is_foldable(value) or not is_single(value, beside):
        return None
    return float(array(value).item())


def with_scalar(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The tensor and the number of a commutative node that has one of each."""
    for tensor, other in either_order(node):
        if (number := scalar(other, tensor)) is not None:
            return tensor, number
    return None


def floor_of(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The tensor and the constant lower bound of a Max or Clip."""
    if node.op_type == "Max":
        return with_scalar(node)
    x = operands(node)[0]
    floor = node.attributes.get_float("min")
    if floor is None:
        floor = scalar(optional_input(node, 1), x)
    return None if floor is None else (x, floor)


def axes_of(node: ir.Node) -> tuple[int, ...] | None:
    """The axes that a node lists, as attribute or input: empty for none, None if not constant."""
    listed = optional_input(node, 1)
    if listed is None:
        return tuple(node.attributes.get_ints("axes", ()))
    axes = constant(listed)
    return None if axes is None else tuple(axes.reshape(-1).tolist())


def is_noop_reduction(node: ir.Node) -> bool:
    return axes_of(node) == () and node.attributes.get_int("noop_with_empty_axes") == 1


def squared(value: ir.Value) -> ir.Value | None:
    """x, if `value` is x * x or x ^ 2."""
    node = made_by(value, "Mul", "Pow")
    if node is None:
        return None
    x, other = operands(node)
    is_square = same(x, other) if node.op_type == "Mul" else scalar(other, x) == 2
    return source(x) if is_square else None
