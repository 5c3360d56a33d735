"""Half-precision formats, and rounding float32 arrays to them."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from halfcheck.gpu.runtime import cpu_session

Array = NDArray[Any]

# ONNX Runtime converts with vector instructions; numpy is slower per value but quicker to call.
_VECTOR_CAST_FROM = 1024
_CAST_BLOCK_VALUES = 2**18
_FLOAT32_FRACTION_BITS = 23


@dataclass(frozen=True)
class Format:
    name: str
    dtype: ir.DataType
    largest: float
    smallest_normal: float
    fraction_bits: int

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a value in the normal range."""
        return 2.0 ** -(self.fraction_bits + 1)

    @property
    def overflows_from(self) -> float:
        return self.largest / (1 - self.roundoff) * (1 - self.roundoff / 2)

    @property
    def vanishes_up_to(self) -> float:
        return self.smallest_normal * self.roundoff

    @property
    def exact_up_to(self) -> int:
        """It holds every whole number up to this."""
        return 2 << self.fraction_bits

    @property
    def overflows_in_practice(self) -> bool:
        """False for a format with float32's range."""
        return self.smallest_normal > float(np.finfo(np.float32).smallest_normal)

    @cached_property
    def _numpy_type(self) -> np.dtype[Any]:
        return self.dtype.numpy()

    @np.errstate(all="ignore")
    def round(self, values: Array) -> Array:
        """The float32 array that results from storing `values` in this format."""
        if self.name == "fp16" and values.size >= _VECTOR_CAST_FROM:
            return _cast(values, (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT))
        return values.astype(self._numpy_type).astype(np.float32)

    def narrow(self, values: Array) -> Array:
        """`values` in this format's own type: the same bits as numpy's cast, but several times faster."""
        if self.name == "fp16" and values.dtype == np.float32 and values.size >= _VECTOR_CAST_FROM:
            return _cast(values, (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16))
        with np.errstate(over="ignore"):
            return values.astype(self.dtype.numpy())

    def round_digits(self, values: Array) -> Array:
        """Round as if the exponent had no limits, which tells lost digits apart from lost range."""
        dropped = _FLOAT32_FRACTION_BITS - self.fraction_bits
        half_step = np.uint32(1 << (dropped - 1))
        kept = np.uint32((0xFFFFFFFF << dropped) & 0xFFFFFFFF)
        bits = np.asarray(values.view(np.uint32) + half_step)
        bits &= kept
        rounded = bits.view(np.float32)
        if rounded.size and not np.isfinite(np.vdot(rounded, rounded)):
            # float32's lowest value, the usual attention mask, has rounded to -inf.
            np.copyto(rounded, values, where=~np.isfinite(rounded) | ~np.isfinite(values))
        return rounded


FP16 = Format("fp16", ir.DataType.FLOAT16, largest=65504.0, smallest_normal=2.0**-14, fraction_bits=10)
BF16 = Format(
    "bf16", ir.DataType.BFLOAT16, largest=(2 - 2.0**-7) * 2.0**127, smallest_normal=2.0**-126, fraction_bits=7
)
FORMATS = {"fp16": FP16, "bf16": BF16}
FORMAT_OF_TYPE = {each.dtype: each for each in FORMATS.values()}

HALF_TYPES = frozenset(FORMAT_OF_TYPE)
HELD_AS_FLOAT32 = HALF_TYPES | {ir.DataType.FLOAT}
# Types that numpy or the CPU kernels lack. Their values travel as float32, which holds them exactly.
CARRIED_TYPES = HALF_TYPES | {
    dtype
    for dtype in ir.DataType
    if dtype.name.startswith(("FLOAT8", "FLOAT6", "FLOAT4"))
    or dtype.name in {"INT4", "UINT4", "INT2", "UINT2"}
}
_CARRIED_DTYPES = frozenset(dtype.numpy() for dtype in CARRIED_TYPES)


def carried(value: Any) -> Any:
    """A tensor or sequence as the simulator holds it."""
    if isinstance(value, list):
        return [carried(element) for element in value]
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if array.dtype == np.float16 and array.size >= _VECTOR_CAST_FROM:
        return _cast(array, (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT))
    if array.dtype.kind == "S":
        return np.char.decode(array.astype(np.bytes_)).astype(object)
    return array.astype(np.float32) if array.dtype in _CARRIED_DTYPES else array


def _cast(values: Array, types: tuple[int, ...]) -> Array:
    session = _cast_session(types)
    if values.size <= _CAST_BLOCK_VALUES:
        whole: Array = session.run(None, {"v0": values})[0]
        return whole
    result = np.empty(values.shape, onnx.helper.tensor_dtype_to_np_dtype(types[-1]))
    source, target = values.reshape(-1), result.reshape(-1)
    # In blocks, the runtime reuses its buffers. Fresh memory costs five times as much as the casts.
    for start in range(0, source.size, _CAST_BLOCK_VALUES):
        block = slice(start, start + _CAST_BLOCK_VALUES)
        target[block] = session.run(None, {"v0": source[block]})[0]
    return result


@cache
def _cast_session(types: tuple[int, ...]) -> Any:
    helper = onnx.helper
    nodes = [helper.make_node("Cast", [f"v{i}"], [f"v{i + 1}"], to=to) for i, to in enumerate(types[1:])]
    first = helper.make_tensor_value_info("v0", types[0], None)
    last = helper.make_tensor_value_info(f"v{len(nodes)}", types[-1], None)
    graph = helper.make_graph(nodes, "cast", [first], [last])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    return cpu_session(model.SerializeToString(), optimize=False, threads=1)
