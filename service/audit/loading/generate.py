"""Generates inputs."""

import numpy as np
import onnx_ir as ir

from halfcheck.service.audit.loading.describe import declared_shape, required_inputs
from halfcheck.service.audit.sample import Sample


def generate_samples(model: ir.Model, dims: dict[str, int], seed: int) -> tuple[list[Sample], list[str]]:
    rng = np.random.default_rng(seed)
    samples = []
    for number in (1, 2):
        feeds = {}
        for value in required_inputs(model):
            shape = [
                d if isinstance(d, int) else dims.get(d, 16 if i else 2)
                for i, d in enumerate(declared_shape(value) or [])
            ]
            array = (
                rng.standard_normal(shape) if value.dtype.is_floating_point() else rng.integers(0, 2, shape)
            )
            feeds[value.name] = np.asarray(array).astype(value.dtype.numpy())
        samples.append(Sample(f"generated {number}", feeds, generated=True))
    return samples, []
