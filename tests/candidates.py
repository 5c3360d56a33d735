"""Small fp32 models, and what other tools make of them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

from halfcheck.gpu.runtime import cpu_session
from halfcheck.service.audit import AuditOptions, audit
from tests.support import parse

WIDTH = 64


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def mlp(layers=4, opset=18, activation="Tanh", **weights):
    """Layers fc0, fc1... of MatMul, bias and activation."""
    lines, constants = [], {}
    for i in range(layers):
        source, result = "x" if i == 0 else f"h{i - 1}", "y" if i == layers - 1 else f"h{i}"
        lines += [f"[fc{i}] m{i} = MatMul({source}, w{i})", f"[bias{i}] a{i} = Add(m{i}, b{i})"]
        lines += [f"[act{i}] {result} = {activation}(a{i})"]
        constants[f"w{i}"] = normal(WIDTH, WIDTH, seed=i + 1, scale=WIDTH**-0.5)
        constants[f"b{i}"] = normal(WIDTH, seed=i + 100, scale=0.2)
    text = f"g (float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{ {' '.join(lines)} }}"
    return ir.to_proto(parse(text, opset, **constants | weights))


def convnet(**weights):
    text = """g (float[N,4,8,8] x) => (float[N,8,4,4] y) {
        [conv0] c0 = Conv<pads=[1,1,1,1]>(x, w0, b0)  [relu0] r0 = Relu(c0)
        [conv1] c1 = Conv<pads=[1,1,1,1]>(r0, w1, b1)  [relu1] r1 = Relu(c1)
        [pool] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1)
        [conv2] y = Conv<pads=[1,1,1,1]>(p, w2, b2) }"""
    constants = {f"w{i}": normal(8, 8 if i else 4, 3, 3, seed=i + 1, scale=0.15) for i in range(3)}
    constants |= {f"b{i}": normal(8, seed=i + 100, scale=0.1) for i in range(3)}
    return ir.to_proto(parse(text, **constants | weights))


def copy_of(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def anonymous(model):
    """With other names for all but its inputs and outputs."""
    model = copy_of(model)
    graph = model.graph
    names = {port.name: port.name for port in (*graph.input, *graph.output)} | {"": ""}
    del graph.value_info[:]
    for position, node in enumerate(graph.node):
        node.name = f"n{position}"
        for side in (node.input, node.output):
            side[:] = [names.setdefault(name, f"t{len(names)}") for name in side]
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    return model


def changed(model, name, change):
    model = copy_of(model)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(array.copy()), array.dtype), name))
    return model


def in_fp16(model, **options):
    return convert_float_to_float16(copy_of(model), **{"keep_io_types": True} | options)


def in_4_bits(model):
    quantiser = MatMulNBitsQuantizer(copy_of(model), block_size=32)
    quantiser.process()
    return quantiser.model.model


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._batches = iter([feeds])

    def get_next(self):
        return next(self._batches, None)


@dataclass
class Bench:
    """A folder in which candidates are made and audited."""

    folder: Path

    def save(self, model, name):
        onnx.save(model, self.folder / name)
        return self.folder / name

    def dynamic(self, model, **options):
        quantization.quantize_dynamic(self.save(model, "source.onnx"), self.folder / "made.onnx", **options)
        return onnx.load(self.folder / "made.onnx")

    def static(self, model, x, form="QDQ", **options):
        source, made = self.save(model, "source.onnx"), self.folder / "made.onnx"
        options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True} | options
        form = quantization.QuantFormat[form]
        quantization.quantize_static(source, made, _Calibration({"x": x}), form, **options)
        return onnx.load(made)

    def audit(self, candidate, reference, *samples, **options):
        inputs = [self.folder / f"sample_{i}.npz" for i in range(len(samples))]
        for path, sample in zip(inputs, samples, strict=True):
            np.savez(path, **sample if isinstance(sample, dict) else {"x": sample})
        options = {"devices": ["none"], "fixed": self.folder / "fixed.onnx", "inputs": inputs} | options
        reference = reference and self.save(reference, "reference.onnx")
        return audit(self.save(candidate, "candidate.onnx"), AuditOptions(reference=reference, **options))

    def fixed(self):
        return onnx.load(self.folder / "fixed.onnx")


def error_between(model, reference, x):
    """In plain ONNX Runtime, which shares nothing with the audit's interpreter but its kernels."""
    given, expected = (
        cpu_session(each.SerializeToString(), optimize=True).run(None, {"x": x})[0]
        for each in (model, reference)
    )
    return np.linalg.norm(given - expected) / np.linalg.norm(expected)


def causes(report):
    return [(finding.kind, finding.node) for finding in report.findings if finding.severity == "error"]
