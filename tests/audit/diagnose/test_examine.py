import gc

import numpy as np
import onnx_ir as ir

from halfcheck.service.audit import AuditOptions, audit
from tests.faults import CASES, normal


def test_a_sample_leaves_no_graphs_behind(tmp_path):
    model, _ = CASES["residual_stream"].write(tmp_path)
    samples = [tmp_path / f"sample{seed}.npz" for seed in range(8)]
    for seed, sample in enumerate(samples):
        np.savez(sample, h0=normal(6, 32, seed=seed))

    def nodes_once_diagnosed(inputs):
        counts = []
        gc.collect()
        gc.disable()
        try:
            audit(
                model,
                AuditOptions(inputs=inputs, devices=["none"], rewrites="none"),
                diagnosed=lambda _: counts.append(sum(type(each) is ir.Node for each in gc.get_objects())),
            )
        finally:
            gc.enable()
        return counts[0]

    assert nodes_once_diagnosed(samples) <= nodes_once_diagnosed(samples[:2])
