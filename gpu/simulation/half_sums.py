"""Sums and matrix products whose running totals are rounded to fp16 after every term."""

import numpy as np

from halfcheck.gpu.formats import FP16, Array

# Multiply-adds of one matrix product that are carried out term by term.
EXACT_TERMS = 2**20
_FEWEST_SAMPLES = 256


def workgroup_sum(terms: Array, threads: int) -> Array:
    """Over the last axis: each thread adds every `threads`-th term, then the totals are added in pairs."""
    threads = min(threads, terms.shape[-1])
    totals = terms[..., :threads].astype(np.float16)
    for start in range(threads, terms.shape[-1], threads):
        chunk = terms[..., start : start + threads].astype(np.float16)
        totals[..., : chunk.shape[-1]] += chunk
    while threads > 1:
        pairs, threads = threads // 2, threads - threads // 2
        totals[..., :pairs] += totals[..., threads : threads + pairs]
    return totals[..., 0]


def half_matmul(left: Array, right: Array) -> Array:
    """`left @ right` for float32 arrays of rank 2 and up.

    A small product is exact. In a large one, a sample of the entries and those that may overflow on the
    way are exact, and the rest get noise of the size that the sample shows.
    """
    result: Array = left @ right
    depth = left.shape[-1]
    if not result.size or not depth:
        return result
    budget = max(_FEWEST_SAMPLES, EXACT_TERMS // depth)
    if result.size <= budget:
        return _exact_entries(left, right, np.arange(result.size)).reshape(result.shape)
    rng = np.random.default_rng(0)
    sampled = rng.choice(result.size, budget, replace=False)
    exact = _exact_entries(left, right, sampled)
    # Each rounding is in proportion to the running total, which wanders from zero to the result.
    scale = np.sqrt(result * result / 3 + (left * left) @ (right * right) / 6)
    gain, spread = _fit(result.flat[sampled], exact, scale.flat[sampled])
    noise = spread * scale * rng.standard_normal(result.shape, np.float32)
    result = np.where(np.isfinite(noise), gain * result + noise, result)
    result.flat[sampled] = exact
    risky = _may_overflow(left, right, budget)
    result.flat[risky] = _exact_entries(left, right, risky)
    return result


@np.errstate(over="ignore", invalid="ignore")
def _exact_entries(left: Array, right: Array, flat_indices: Array) -> Array:
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    *batch_index, row, column = np.unravel_index(flat_indices, (*batch, left.shape[-2], right.shape[-1]))
    rows = np.broadcast_to(left, (*batch, *left.shape[-2:]))[(*batch_index, row)]
    columns = np.broadcast_to(right, (*batch, *right.shape[-2:])).mT[(*batch_index, column)]
    # `sum` would add in pairs and in fp32.
    return np.cumsum((rows * columns).astype(np.float16), axis=-1)[:, -1].astype(np.float32)


def _fit(ideal: Array, exact: Array, scale: Array) -> tuple[float, float]:
    """A gain, which falls below 1 when totals stop growing, and the noise left over in units of `scale`."""
    usable = np.isfinite(exact) & np.isfinite(scale) & (scale > 0)
    ideal, exact = (each[usable].astype(np.float64) / scale[usable] for each in (ideal, exact))
    if not ideal.any():
        return 1.0, 0.0
    gain = float(ideal @ exact / (ideal @ ideal))
    spread = float(np.sqrt(np.mean((exact - gain * ideal) ** 2)))
    # A gain that is mere sampling error would shift every entry alike, which no later mean cancels.
    is_real = abs(gain - 1) > 3 * spread / np.linalg.norm(ideal)
    return gain if is_real else 1.0, spread


def _may_overflow(left: Array, right: Array, limit: int) -> Array:
    """The flat indices of at most `limit` entries whose terms could add up beyond fp16's range."""
    if np.linalg.norm(left, axis=-1).max() * np.linalg.norm(right, axis=-2).max() <= FP16.largest:
        return np.zeros(0, int)
    bounds = (np.abs(left) @ np.abs(right)).ravel()
    highest = np.argpartition(bounds, -limit)[-limit:]
    return highest[bounds[highest] > FP16.largest]
