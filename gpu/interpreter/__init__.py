"""Runs a graph node by node, on ONNX Runtime's fp32 kernels."""
