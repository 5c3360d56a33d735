"""Runs graphs: the CPU reference, the simulated fp16 device and GPU providers."""

import os

# ONNX Runtime reads this when it is imported, and only this package imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
