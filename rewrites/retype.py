"""Changes the float type of tensors and attributes, and widens a whole model to fp32."""

import numpy as np
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
FLOAT16 = ir.DataType.FLOAT16

# The simulator reads a converted tensor's source from this key of its `meta`.
_EXACT_KEY = "exact"
_HALF_TYPES = (FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def retyped(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """`tensor` rounded, never clamped, to `dtype`. Nothing is computed or held until it is read."""
    source: ir.TensorProtocol = tensor.meta.get(_EXACT_KEY, tensor)
    if source.dtype == dtype:
        return source

    def convert() -> ir.TensorProtocol:
        with np.errstate(over="ignore"):
            return ir.Tensor(source.numpy().astype(dtype.numpy()))

    converted = ir.LazyTensor(convert, dtype, ir.Shape(source.shape.numpy()), name=tensor.name)
    converted.meta[_EXACT_KEY] = source
    return converted


def retype_attributes(node: ir.Node, old: tuple[ir.DataType, ...], new: ir.DataType) -> None:
    """Rewrite the attributes that set the type of the node's output."""
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype in old:
            node.attributes[name] = ir.AttrTensor(name, retyped(attribute.as_tensor(), new))
        elif name in _TYPE_ATTRIBUTES and attribute.value in old:
            node.attributes[name] = ir.AttrInt64(name, int(new))


def all_values(model: ir.Model) -> list[ir.Value]:
    values: list[ir.Value] = []
    for graph in model.graphs():
        values += [*graph.inputs, *graph.initializers.values()]
        values += [output for node in graph for output in node.outputs]
    return values


def widen(model: ir.Model) -> ir.Model:
    """A copy with every fp16 and bf16 tensor in fp32, the inputs and outputs too."""
    wide = model.clone()
    for value in all_values(wide):
        if value.type is not None and value.dtype in _HALF_TYPES:
            value.type = _widened(value.type)
            if value.const_value is not None:
                value.const_value = retyped(value.const_value, FLOAT)
    for node in wide.graph.all_nodes():
        retype_attributes(node, _HALF_TYPES, FLOAT)
    return wide


def _widened(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_widened(kind.elem_type))
    return ir.TensorType(FLOAT)
