"""The rank of a Reshape to a computed shape, which onnx infers only from opset 14 on.

Without it, every value after a transformer's first attention block would need the slower symbolic inference.
"""

import onnx

_FIRST_OPSET_THAT_INFERS = 14


def hint_reshapes(inferred: onnx.ModelProto, model: onnx.ModelProto) -> bool:
    """Declare in `model` the Reshape outputs that `inferred` has no shape for. Returns whether any were."""
    if all(entry.version >= _FIRST_OPSET_THAT_INFERS for entry in model.opset_import if not entry.domain):
        return False
    graph = inferred.graph
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info)}
    producers = {node.output[0]: node for node in graph.node if node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for value in graph.input:
        constants.pop(value.name, None)

    def sizes(name: str) -> list[int | None] | None:
        """The elements of a shape vector, with None for each that is not a fixed size."""
        node = producers.get(name)
        source = node.input[0] if node is not None and node.op_type == "Unsqueeze" else name
        if source in constants and constants[source].data_type == onnx.TensorProto.INT64:
            return [
                int(size) if size > 0 else None for size in onnx.numpy_helper.to_array(constants[source]).flat
            ]
        dims = types[name].shape.dim if name in types else []
        return [None] * dims[0].dim_value if len(dims) == 1 and dims[0].dim_value else None

    for name, node in producers.items():
        if node.op_type != "Reshape" or len(node.input) != 2 or name not in types:
            continue
        if types[name].HasField("shape") or not types[name].elem_type:
            continue
        concat = producers.get(node.input[1])
        pieces = concat.input if concat is not None and concat.op_type == "Concat" else node.input[1:]
        parts = [sizes(piece) for piece in pieces]
        if None not in parts:
            shape = [size for part in parts for size in part or []]
            model.graph.value_info.append(
                onnx.helper.make_tensor_value_info(name, types[name].elem_type, shape)
            )
    return bool(model.graph.value_info)
