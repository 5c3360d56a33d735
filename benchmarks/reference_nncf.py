"""NNCF's accuracy control, with the relative error of the first output as its metric.

python reference_nncf.py SOURCE SAMPLE ERROR OUTPUT      # in NNCF's own environment
"""

import os
import sys
from collections.abc import Iterable
from typing import Any

# Turns its telemetry off.
os.environ["NNCF_CI"] = "1"

import nncf  # type: ignore[import-not-found]
import numpy as np
import onnx
import onnxruntime


def main(source: str, sample: str, error: str, output: str) -> None:
    feeds, model = dict(np.load(sample)), onnx.load(source)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)

    def run(model: onnx.ModelProto) -> Any:
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]

    expected = run(model)

    def validate(candidate: onnx.ModelProto, _: Iterable[Any]) -> tuple[float, list[float]]:
        score = 1 - float(np.linalg.norm(run(candidate) - expected) / np.linalg.norm(expected))
        return score, [score]

    data, kind = nncf.Dataset([feeds]), nncf.ModelType.TRANSFORMER if "input_ids" in feeds else None
    made = nncf.quantize_with_accuracy_control(
        model, data, data, validate, max_drop=float(error), subset_size=1, model_type=kind
    )
    onnx.save(made, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
