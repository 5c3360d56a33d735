"""A sample for a model with state: it may leave the state out, and give an input's value for each step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.interpreter.steps import SteppedFeeds, Stepping
from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.inputs.feedback import feedback_of
from halfcheck.service.audit.inputs.files.fitting import fit, is_positional
from halfcheck.service.audit.inputs.files.readers import Arrays
from halfcheck.service.audit.models.describe import declared_shape, element_type, is_sequence, required_inputs
from halfcheck.service.audit.options import MOST_STEPS


def stream_feeds(
    feeds_of: Callable[[Arrays], dict[str, Any]],
    arrays: Arrays,
    sample: str,
    model: ir.Model,
    feedback: Mapping[str, str],
    notes: list[str],
) -> dict[str, Any]:
    """`feeds_of` fits one step's arrays to the model. `feedback` has the pairs that the user named."""
    states = feedback_of(model, feedback).values()
    if not states:
        return feeds_of(arrays)
    series = {
        name: array
        for value in model.graph.inputs
        if (name := value.name or "") not in states and value.shape is not None and not is_sequence(value)
        if isinstance(array := arrays.get(name), np.ndarray)
        if array.ndim == len(value.shape) + 1 and array.size > 1
    }
    lengths = sorted({len(array) for array in series.values()})
    if len(lengths) > 1 or (lengths and lengths[0] > MOST_STEPS):
        raise UnusableInputError(
            f"'{sample}' has values for {' and '.join(f'{n:,}' for n in lengths)} steps: "
            f"give each input the same number, and at most {MOST_STEPS:,}."
        )
    first = {**arrays, **{name: array[0, ...] for name, array in series.items()}}
    feeds = feeds_of(first | _zero_states(first, model, feedback, notes))
    if not series:
        return feeds
    steps = [
        fit({name: series[name][step, ...] for name in series}, sample, model, [])
        for step in range(lengths[0])
    ]
    typed = {name: np.stack([step[name] for step in steps]) for name in series}
    return SteppedFeeds(feeds, Stepping(lengths[0], series=typed))


def _zero_states(arrays: Arrays, model: ir.Model, feedback: Mapping[str, str], notes: list[str]) -> Arrays:
    """Those whose sizes are fixed, or named as those of an input that was given."""
    sizes: dict[int | str | None, int] = {}
    for value in model.graph.inputs:
        if isinstance(array := arrays.get(value.name or ""), np.ndarray) and value.shape is not None:
            sizes |= zip(declared_shape(value) or [], array.shape, strict=False)
    zeros: Arrays = {}
    for value in () if is_positional(arrays) else required_inputs(model):
        name, shape = value.name or "", declared_shape(value)
        if name in arrays or name not in feedback.values() or shape is None or is_sequence(value):
            continue
        if all(isinstance(size, int) or (size and size in sizes) for size in shape):
            zeros[name] = np.zeros(
                [n if isinstance(n, int) else sizes[n] for n in shape], element_type(value).numpy()
            )
            notes.append(f"Started '{name}' at zero.")
    return zeros
