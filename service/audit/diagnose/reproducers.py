"""Cuts out, for an error finding, the fewest nodes and the real input values that still fail."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.measure import statistics
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.errors import CannotRunError
from halfcheck.service.audit.inputs.scenario import Sample
from halfcheck.service.audit.models.save import save_model
from halfcheck.service.audit.report.findings import Finding
from halfcheck.service.audit.subject import Subject

_SIZES = (1, 2, 3, 4, 6, 9, 14)
_IR_WITH_CONSTANTS = 4


def write_reproducers(folder: Path, cases: Sequence[tuple[Finding, Sample]], subject: Subject) -> None:
    """Sets each finding's `reproducer`."""
    for number, (finding, sample) in enumerate(cases, 1):
        model, feeds = _smallest_failing(finding, sample, subject)
        # Node names can hold anything, so the folder is named after the kind and the op.
        finding.reproducer = re.sub(r"\W", "_", f"{number}_{finding.kind}_{finding.op_type}", flags=re.ASCII)
        target = folder / finding.reproducer
        save_model(model, target / "model.onnx")
        _save_arrays(target / "inputs.npz", feeds)
        _save_arrays(target / "expected.npz", subject.simulator_of(model).reference(feeds))


def _save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """`numpy.savez` takes names as keywords, so it cannot store a tensor named `file`."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, value in arrays.items():
                array = metrics.as_array(value)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(str) if array.dtype == object else array)
    except OSError as failure:
        raise CannotRunError(f"Cannot write a reproducer: {failure.strerror}.") from failure


def _smallest_failing(finding: Finding, sample: Sample, subject: Subject) -> tuple[ir.Model, dict[str, Any]]:
    focus = next(node for node in subject.wide.graph.all_nodes() if node.name == finding.node)
    downstream, upstream = (_nearest(focus, step) for step in (walk.readers, walk.feeders))
    values = _capture(subject, sample, focus, set(downstream), set(upstream))
    cuts = (side[:size] for size in _SIZES for side in (downstream, upstream) if size <= len(side))
    for nodes in cuts if values else ():
        model, feeds = _cut(subject.wide, nodes, values)
        simulator = subject.simulator_of(subject.convert(model, ports=False))
        outputs = subject.standard.compare(simulator.reference(feeds), simulator.attempt(feeds))
        # A device's fault does not show in the simulation, and begins at the node itself.
        if finding.device or not metrics.passed(outputs):
            return model, feeds
    return subject.upload, sample.feeds


def _nearest(focus: ir.Node, step: Any) -> list[ir.Node]:
    def within(node: ir.Node) -> Iterator[ir.Node]:
        return (near for near in step(node) if near.graph is focus.graph and not walk.bodies(near))

    return walk.reach([focus], within)[: _SIZES[-1]]


def _capture(
    subject: Subject, sample: Sample, focus: ir.Node, downstream: set[ir.Node], upstream: set[ir.Node]
) -> dict[ir.Value, Any]:
    """The fp32 values around the node. In a loop, those of the trip where its result is largest."""
    latest: dict[ir.Value, Any] = {}
    chosen: dict[ir.Value, Any] = {}
    best, on_best_trip = -1.0, False

    def observe(node: ir.Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        nonlocal best, on_best_trip
        if node not in downstream and node not in upstream:
            return
        seen = zip((*node.inputs, *node.outputs), (*inputs, *outputs), strict=True)
        latest.update((value, array) for value, array in seen if value is not None)
        if node is focus:
            peak = statistics.value_range(outputs[0]).peak if statistics.is_float_array(outputs[0]) else 0.0
            on_best_trip, best = peak >= best, max(peak, best)
        if on_best_trip and node in downstream:
            chosen.update(latest)

    subject.simulator_of(subject.wide).reference(sample.feeds, observe)
    return chosen


def _cut(
    model: ir.Model, nodes: list[ir.Node], values: Mapping[ir.Value, Any]
) -> tuple[ir.Model, dict[str, Any]]:
    assert nodes[0].graph is not None
    ordered = [node for node in nodes[0].graph if node in nodes]
    read = dict.fromkeys(value for node in ordered for value in node.inputs if value is not None)
    outside = [value for value in read if value.producer() not in ordered]
    inputs = [value for value in outside if not walk.is_constant(value)]
    outputs = [value for node in ordered for value in node.outputs if value.name and value not in read]
    view = ir.GraphView(
        inputs,
        outputs,
        nodes=ordered,
        initializers=[value for value in outside if walk.is_constant(value)],
        opset_imports=dict(model.opset_imports),
        name="reproducer",
    )
    graph = view.clone()
    for copy, value in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        copy.const_value = None
        copy.shape = ir.Shape(np.shape(values[value])) if isinstance(values[value], np.ndarray) else None
    feeds = {value.name or "": values[value] for value in inputs}
    return ir.Model(graph, ir_version=max(model.ir_version, _IR_WITH_CONSTANTS)), feeds
