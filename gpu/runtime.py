"""ONNX Runtime sessions on the CPU provider."""

from os import PathLike

import onnxruntime as ort

CPU_PROVIDER = "CPUExecutionProvider"

# Failures reach the caller as exceptions; the log would only repeat them on the user's terminal.
_FATAL_ONLY = 4
ort.set_default_logger_severity(_FATAL_ONLY)


class RunError(Exception):
    """ONNX Runtime refused or failed a graph. The message is one sentence."""


def cpu_session(model: bytes | str | PathLike[str], *, optimize: bool) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, providers=[CPU_PROVIDER])
