"""How much of a converted model really is in fp16."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.retype import FLOAT, FLOAT16
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit.study import Observation


def matmuls(model: ir.Model) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if n.op_type in walk.HEAVY_OPS and walk.is_float(n.outputs[0])]


def in_fp16(node: ir.Node) -> bool:
    return node.outputs[0].dtype == FLOAT16


def fp16_flop_share(model: ir.Model, observations: Sequence[Observation]) -> float:
    flops: Counter[str] = Counter()
    for observation in observations:
        flops.update(observation.flops)
    total = sum(flops[origin(node)] for node in matmuls(model))
    return sum(flops[origin(node)] for node in matmuls(model) if in_fp16(node)) / total if total else 1.0


def fp16_weight_share(model: ir.Model) -> float:
    counts: Counter[ir.DataType | None] = Counter()
    for graph in model.graphs():
        for weight in graph.initializers.values():
            if walk.is_float(weight) and weight.const_value is not None:
                counts[weight.dtype] += weight.const_value.size
    return counts[FLOAT16] / counts.total() if counts.total() else 1.0


def fp32_nodes(model: ir.Model) -> list[str]:
    """Original nodes that compute in fp32. Casts and scale factors around an fp16 node do not count."""
    nodes = list(model.graph.all_nodes())
    rescaled = {origin(node) for node in matmuls(model) if in_fp16(node)}
    wide = (
        node
        for node in nodes
        if (node.op_type != "Cast" or origin(node) == node.name)
        and any(v.dtype == FLOAT for v in node.outputs)
    )
    return [name for name in dict.fromkeys(map(origin, wide)) if name not in rescaled]
