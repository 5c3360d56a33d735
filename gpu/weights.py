"""Readies a converted model's weights for saving."""

from functools import partial

import onnx_ir as ir

from halfcheck.gpu.formats import to_float16
from halfcheck.gpu.interpreter.kernels import EXACT_KEY, exact_source


def narrow_quickly(model: ir.Model) -> None:
    """Have ONNX Runtime do the pending roundings to fp16: the same bits as numpy's, several times faster."""

    def narrow(source: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(to_float16(source.numpy()))

    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if (tensor := value.const_value) is None:
            continue
        source = exact_source(tensor)
        if (source.dtype, tensor.dtype) == (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.LazyTensor(partial(narrow, source), tensor.dtype, shape, name=tensor.name)
            value.const_value.meta[EXACT_KEY] = source
