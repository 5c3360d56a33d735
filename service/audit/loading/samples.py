"""Reads the user's samples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from halfcheck.service.audit.sample import Sample


def load_samples(paths: Sequence[Path], model: ir.Model) -> tuple[list[Sample], list[str]]:
    samples = []
    for path in map(Path, paths):
        with np.load(path) as data:
            feeds = {
                v.name: data[v.name].astype(v.dtype.numpy()) for v in model.graph.inputs if v.name in data
            }
        samples.append(Sample(path.name, feeds))
    return samples, []
