"""Converts a prepared protobuf to `onnx_ir`, with the type and shape of every value that has one."""

import onnx
import onnx_ir as ir

from halfcheck.service.audit.loading.protos import all_graphs


def typed_model(proto: onnx.ModelProto, tensors: dict[str, ir.TensorProtocol]) -> tuple[ir.Model, list[str]]:
    for graph in all_graphs(proto.graph):
        del graph.value_info[:]
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto, data_prop=True))
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            value.const_value = tensors[name]
    if any(
        value.type is None or value.shape is None
        for node in model.graph.all_nodes()
        for value in node.outputs
    ):
        from onnx_shape_inference import infer_symbolic_shapes

        infer_symbolic_shapes(model, warn_on_missing=False)
    return model, []
