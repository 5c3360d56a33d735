"""Right answers and hard inputs, made without ONNX."""

import numpy as np


def exact_lrn(x, size, alpha, beta, bias):
    squares = np.asarray(x, np.float64) ** 2
    windows = [squares[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(x.shape[1])]
    return x / (bias + alpha / size * np.stack([window.sum(1) for window in windows], 1)) ** beta


def boundaries(dtype):
    bits = np.iinfo(dtype).bits
    near = {(2**power + step) % 2**bits for power in range(bits + 1) for step in (-2, -1, 0, 1)}
    return np.array(sorted(near | set(range(256))), dtype)
