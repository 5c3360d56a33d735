"""The report's per-tensor table, and each change's effect on the tensors that it touches."""

from collections.abc import Iterator

import onnx_ir as ir

from halfcheck.gpu.measure.paired import Measurement
from halfcheck.gpu.measure.statistics import LOWEST_BIN
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.retype import FLOAT16
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit.report.base import GraphName
from halfcheck.service.audit.report.findings import TensorStats
from halfcheck.service.audit.report.repair import Rewrite
from halfcheck.service.audit.subject import Subject


def tensor_table(
    graph: GraphName, model: ir.Model, measurement: Measurement, subject: Subject
) -> Iterator[TensorStats]:
    half = subject.standard.half
    for node in model.graph.all_nodes():
        if subject.is_added_cast(node) and not any(value and value.is_graph_input() for value in node.inputs):
            continue
        for value in node.outputs:
            if (measure := measurement.tensors.get(value)) is None:
                continue
            stored_as = subject.simulator.format_of(value)
            bounds, sizes = measure.range, measure.magnitudes
            yield TensorStats(
                graph=graph,
                name=subject.tensor_name(value),
                node=origin(node),
                op_type=node.op_type,
                dtype="bfloat16"
                if value.dtype == FLOAT16 and half.name == "bf16"
                else dtype_name(value) or "",
                shape=list(measure.shape),
                minimum=bounds.minimum,
                maximum=bounds.maximum,
                peak=bounds.peak,
                smallest=sizes.smallest,
                headroom=stored_as.largest / bounds.peak if stored_as and bounds.peak else None,
                overflowed=sizes.overflowed if stored_as else 0,
                flushed=sizes.flushed if stored_as else 0,
                own_error=measure.own.total if measure.own else None,
                error=measure.error,
                histogram={LOWEST_BIN + i: n for i, n in enumerate(sizes.histogram.tolist()) if n},
            )


def dtype_name(value: ir.Value) -> str | None:
    return None if value.dtype is None else value.dtype.numpy().name


def with_effects(rewrites: list[Rewrite], tensors: list[TensorStats], subject: Subject) -> list[Rewrite]:
    """A kept change that was not measured by itself gets the error where its nodes hand values on."""
    errors: dict[tuple[GraphName, str], float] = {(t.graph, t.node): t.error for t in tensors}
    nodes = {node.name: node for node in subject.wide.graph.all_nodes()}
    for rewrite in rewrites:
        if rewrite.status == "kept" and rewrite.error_before is None:
            members = set(rewrite.nodes)
            exits = [n for n in rewrite.nodes if not members >= (walk.names(walk.readers(nodes[n])) or {""})]
            before, after = (
                [errors[g, n] for n in exits if (g, n) in errors] for g in ("original", "rewritten")
            )
            if before and after:
                rewrite.error_before, rewrite.error_after = max(before), max(after)
    return rewrites
