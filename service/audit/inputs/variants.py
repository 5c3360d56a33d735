"""Harder versions of a sample: padded, longer, scaled, and with rows of zeros."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from halfcheck.service.audit.inputs.scenario import Scenario

Array = NDArray[Any]

_SCALE = 2
_LONGER_AT_LEAST = 64
# Smaller float inputs are settings, such as a temperature, and not data.
_DATA_FROM_SIZE = 8


def variants_of(sample: Scenario, model: ir.Model, seed: int) -> Iterator[Scenario]:
    """Those that apply to these inputs. The model may still reject one."""
    arrays = {
        name: value for name, value in sample.feeds.items() if isinstance(value, np.ndarray) and value.size
    }
    changes = {
        "padded": _padded(arrays),
        "longer": _longer(arrays, model, np.random.default_rng(seed)),
        "scaled": _scaled(arrays),
        "zero_rows": _zero_rows(arrays),
    }
    for kind, (description, changed) in changes.items():
        if changed:
            yield Scenario(kind, sample.feeds | changed, "variant", description)


def _is_mask(array: Array) -> bool:
    return (
        array.dtype.kind in "biuf"
        and array.ndim > 1
        and array.max() == 1
        and np.isin(array, (0, 1)).all().item()
    )


def _is_positions(array: Array, axis: int = -1) -> bool:
    return array.dtype.kind in "iu" and array.ndim > 1 and bool((np.diff(array, axis=axis) == 1).all())


def _data(arrays: dict[str, Array]) -> dict[str, Array]:
    floats = {name: a for name, a in arrays.items() if a.dtype.kind == "f" and a.size >= _DATA_FROM_SIZE}
    return {name: array for name, array in floats.items() if not _is_mask(array)}


def _padded(arrays: dict[str, Array]) -> tuple[str, dict[str, Array]]:
    masks = {name: a for name, a in arrays.items() if _is_mask(a) and a.shape[-1] > 2 and a[..., 0].all()}
    shapes = {mask.shape for mask in masks.values()}
    tokens = {
        n: a for n, a in arrays.items() if a.dtype.kind in "iu" and a.shape in shapes and not _is_positions(a)
    }
    changed = {name: array.copy() for name, array in (masks | tokens).items()}
    for array in changed.values():
        array[..., -(array.shape[-1] // 3) :] = 0
    return "the last third of each sequence is padding", changed


def _longer(
    arrays: dict[str, Array], model: ir.Model, generator: np.random.Generator
) -> tuple[str, dict[str, Array]]:
    dynamic = [
        (value.name, axis)
        for value in model.graph.inputs
        if value.name in arrays
        for axis, size in enumerate(value.shape or ())
        if axis > 0 and not isinstance(size, int)
    ]
    if not dynamic:
        return "", {}
    length = max(arrays[name].shape[axis] for name, axis in dynamic)
    longer = max(_LONGER_AT_LEAST, length + length // 4)
    order = np.concatenate([np.arange(length), generator.integers(length, size=longer - length)])
    changed: dict[str, Array] = {}
    for name, axis in dynamic:
        array = changed.get(name, arrays[name])
        if array.shape[axis] == length and length > 1 and _is_positions(array, axis):
            steps = np.arange(longer, dtype=array.dtype).reshape(-1, *[1] * (array.ndim - axis - 1))
            changed[name] = array.take([0], axis) + steps
        elif array.shape[axis] == length:
            changed[name] = array.take(order, axis)
    for name, array in arrays.items():
        if array.dtype.kind in "iu" and array.ndim <= 1 and array.max() == length:
            changed[name] = np.where(array == length, longer, array).astype(array.dtype)
    return f"sequences of {longer} instead of {length}", changed


def _scaled(arrays: dict[str, Array]) -> tuple[str, dict[str, Array]]:
    fitting = {n: a for n, a in _data(arrays).items() if np.abs(a).max() < np.finfo(a.dtype).max / _SCALE}
    return f"float inputs times {_SCALE}", {name: array * _SCALE for name, array in fitting.items()}


def _zero_rows(arrays: dict[str, Array]) -> tuple[str, dict[str, Array]]:
    changed = {n: a.copy() for n, a in _data(arrays).items() if a.size > a.shape[-1]}
    for array in changed.values():
        # The first slice along the first axis that has more than one.
        axis = next(axis for axis, size in enumerate(array.shape) if size > 1)
        array[(0,) * (axis + 1)] = 0
    return "the first row of each float input is zero", changed
