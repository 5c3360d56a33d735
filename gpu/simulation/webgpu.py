"""WebGPU's shaders do their arithmetic in the tensor's own type, intermediate results included.

Each function follows the order of operations of the shader for its op, or returns None to leave the
node to the plain simulation. Arithmetic on numpy's float16 rounds after every step, as the shader does.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from halfcheck.gpu.formats import FP16, Array
from halfcheck.gpu.placement.fusions import find_fusions
from halfcheck.gpu.placement.kernel_table import load_table
from halfcheck.gpu.simulation.arithmetic import Departures, unrounded_in
from halfcheck.gpu.simulation.folding import folded_kernels
from halfcheck.gpu.simulation.half_sums import half_matmul, workgroup_sum
from halfcheck.gpu.simulation.rounding import format_of

Inputs = Sequence[Any]

# Abramowitz and Stegun, formula 7.1.26.
_ERF_P, _ERF_COEFFICIENTS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_POOL_THREADS = 128


def departures(model: ir.Model) -> Departures:
    fusions, table = find_fusions(model, "webgpu"), load_table("webgpu", "WebGPU")
    assert table is not None
    in_norms = {node for match in fusions.norms for node in match}
    shaded = {
        node: _shade
        for node in model.graph.all_nodes()
        if node.op_type in _SHADERS and format_of(node.outputs[0]) and node not in in_norms
        if not table.why_missing(node, model.opset_imports)
    }
    kernels = shaded | folded_kernels(fusions.folds, model.opset_imports, shaded)
    formulas = {"BatchNormalization", "Tanh", "Sigmoid", "Erf", "Gelu"}
    return Departures(
        kernels,
        unrounded_in(fusions.matches),
        half_sums={node for node in shaded if node.op_type not in formulas},
        half_epsilons={node for node in kernels if node.op_type == "BatchNormalization"},
    )


def _shade(node: ir.Node, inputs: Inputs) -> list[Array] | None:
    result = _SHADERS[node.op_type](node, inputs) if inputs[0].size else None
    return None if result is None else [np.array(result, np.float32, order="C")]


def cause_of_departure(node: ir.Node) -> str | None:
    op_type = node.op_type
    if op_type == "BatchNormalization":
        return "its shader adds epsilon and takes the root in fp16"
    if op_type in {"Tanh", "Sigmoid", "Erf", "Gelu"}:
        return "its shader evaluates the formula in fp16"
    return "its shader accumulates in fp16" if op_type in _SHADERS or op_type in _UNMODELLED_SUMS else None


def _half(values: Any) -> Array:
    return np.asarray(values).astype(np.float16)


def _optional(inputs: Inputs, position: int) -> Any:
    return inputs[position] if position < len(inputs) else None


def _matmul(node: ir.Node, inputs: Inputs) -> Array:
    left, right = inputs
    product = half_matmul(np.atleast_2d(left), right[:, None] if right.ndim == 1 else right)
    return product.squeeze((-2,) * (left.ndim == 1) + (-1,) * (right.ndim == 1))


def _gemm(node: ir.Node, inputs: Inputs) -> Array:
    left, right = (
        each.T if node.attributes.get_int(flag) else each
        for each, flag in zip(inputs, ("transA", "transB"), strict=False)
    )
    alpha, beta = (_half(node.attributes.get_float(name, 1.0)) for name in ("alpha", "beta"))
    product, addend = FP16.round(alpha * FP16.round(half_matmul(left, right))), _optional(inputs, 2)
    return product if addend is None else product + FP16.round(np.asarray(beta * addend))


def _windows(node: ir.Node, image: Array, kernel: Sequence[int], padding: float = 0) -> Array | None:
    """A view with axes batch, channel, *position, *kernel."""
    rank, attributes = len(kernel), node.attributes
    if attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID") or attributes.get_int(
        "ceil_mode"
    ):
        return None
    pads = attributes.get_ints("pads") or [0] * 2 * rank
    strides, dilations = (attributes.get_ints(name) or [1] * rank for name in ("strides", "dilations"))
    padded = np.pad(
        image, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=padding
    )
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    view: Any = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
    windows: Array = view[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    return windows


def _conv(node: ir.Node, inputs: Inputs) -> Array | None:
    image, weights, bias = inputs[0], inputs[1], _optional(inputs, 2)
    windows = _windows(node, image, weights.shape[2:])
    if windows is None:
        return None
    batch, groups, positions = (
        len(image),
        node.attributes.get_int("group") or 1,
        windows.shape[2 : image.ndim],
    )
    # The shader works channels-last, so channels are the innermost part of each sum.
    grouped = windows.reshape(batch, groups, -1, *windows.shape[2:])
    rows = np.moveaxis(grouped, 2, -1).reshape(batch, groups, prod(positions), -1)
    columns = np.moveaxis(weights, 1, -1).reshape(groups, len(weights) // groups, -1).mT
    result = FP16.round(half_matmul(rows, columns)).mT.reshape(batch, len(weights), *positions)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(positions))


def _average_pool(node: ir.Node, inputs: Inputs) -> Array | None:
    image = inputs[0]
    kernel = node.attributes.get_ints("kernel_shape") or image.shape[2:]
    windows = _windows(node, _half(image), kernel)
    counted = _windows(
        node, np.ones_like(image[:1, :1]), kernel, node.attributes.get_int("count_include_pad") or 0
    )
    if windows is None or counted is None:
        return None
    terms, counts = (each.reshape(*each.shape[: image.ndim], -1) for each in (windows, counted))
    total = workgroup_sum(terms, _POOL_THREADS if terms.shape[-1] >= _POOL_THREADS else 1)
    return total / _half(counts.sum(axis=-1))


def _reduce(node: ir.Node, inputs: Inputs) -> Array | None:
    data, given = _half(inputs[0]), _optional(inputs, 1)
    axes = list(node.attributes.get_ints("axes") or (() if given is None else given))
    if not data.ndim or (not axes and node.attributes.get_int("noop_with_empty_axes")):
        return None
    axes = sorted(axis % data.ndim for axis in axes or range(data.ndim))
    count = prod(data.shape[axis] for axis in axes)
    terms = np.moveaxis(data, axes, range(-len(axes), 0)).reshape(-1, count)
    before, after = _REDUCTIONS[node.op_type]
    if count < 32 and len(terms) > 1024:
        # Many short sums get one thread each, and that shader accumulates in fp32.
        total = before(terms).sum(axis=-1, dtype=np.float32)
    else:
        total = workgroup_sum(before(terms), 256 if len(terms) == 1 else 64)
    result = total / total.dtype.type(count) if node.op_type == "ReduceMean" else after(total)
    kept = result.reshape([1 if axis in axes else size for axis, size in enumerate(data.shape)])
    return kept if node.attributes.get_int("keepdims", 1) else kept.squeeze(tuple(axes))


def _softmax(node: ir.Node, inputs: Inputs) -> Array | None:
    scores = inputs[0]
    # Before opset 13 the default axis is 1, so only a matrix is certain without the attribute.
    if node.attributes.get_int("axis", -1 if scores.ndim == 2 else 0) not in (-1, scores.ndim - 1):
        return None
    powers = FP16.round(np.exp(FP16.round(scores - scores.max(axis=-1, keepdims=True))))
    return powers / workgroup_sum(powers, 256)[..., None]


def _cumsum(node: ir.Node, inputs: Inputs) -> Array | None:
    if node.attributes.get_int("exclusive") or node.attributes.get_int("reverse"):
        return None
    return np.cumsum(_half(inputs[0]), inputs[1].item())


def _batch_norm(node: ir.Node, inputs: Inputs) -> Array | None:
    data = _half(inputs[0])
    scale, shift, mean, variance = (_half(each).reshape(-1, *[1] * (data.ndim - 2)) for each in inputs[1:])
    spread = variance + _half(node.attributes.get_float("epsilon", 1e-5))
    return (data - mean) * _half(spread.astype(np.float32) ** -0.5) * scale + shift  # type: ignore[no-any-return]


def _tanh(x: Array) -> Array:
    power = np.exp(-2 * np.abs(x))
    return np.sign(x) * (1 - power) / (1 + power)  # type: ignore[no-any-return]


def _erf(x: Array) -> Array:
    t, polynomial = 1 / (1 + _ERF_P * np.abs(x)), np.zeros_like(x)
    for coefficient in _ERF_COEFFICIENTS:
        polynomial = (polynomial + coefficient) * t
    return np.sign(x) * (1 - polynomial * np.exp(-x * x))  # type: ignore[no-any-return]


def _elementwise(formula: Callable[[Array], Array]) -> Callable[[ir.Node, Inputs], Array]:
    """fp16 has 65,536 values, so a formula is evaluated once for each and then looked up."""

    def shader(node: ir.Node, inputs: Inputs) -> Array:
        return formula(np.arange(2**16, dtype=np.uint16).view(np.float16))[_half(inputs[0]).view(np.uint16)]

    return shader


def _gelu(node: ir.Node, inputs: Inputs) -> Array:
    def formula(x: Array) -> Array:
        if node.attributes.get_string("approximate") == "tanh":
            return x * (0.5 + 0.5 * _tanh(x * (0.0356774 * x * x + 0.7978846)))
        return 0.5 * x * (1 + _erf(x * 0.5**0.5))  # type: ignore[no-any-return]

    return _elementwise(formula)(node, inputs)


_REDUCTIONS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "ReduceSum": (np.positive, np.positive),
    "ReduceMean": (np.positive, np.positive),
    "ReduceL1": (np.abs, np.positive),
    "ReduceL2": (np.square, np.sqrt),
    "ReduceSumSquare": (np.square, np.positive),
    "ReduceLogSum": (np.positive, np.log),
    "ReduceLogSumExp": (np.exp, np.log),
}
_SHADERS: dict[str, Callable[[ir.Node, Inputs], Array | None]] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "AveragePool": _average_pool,
    "GlobalAveragePool": _average_pool,
    "Softmax": _softmax,
    "CumSum": _cumsum,
    "BatchNormalization": _batch_norm,
    "Tanh": _elementwise(_tanh),
    "Sigmoid": _elementwise(lambda x: 1 / (1 + np.exp(-x))),
    "Erf": _elementwise(_erf),
    "Gelu": _gelu,
}
_UNMODELLED_SUMS = {"Einsum", "ConvTranspose"}
