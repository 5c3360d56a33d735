"""Finds the kernels that make a graph fail on a device, although it holds in the plain simulation."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from halfcheck.gpu.formats import FP16
from halfcheck.gpu.interpreter.flops import MATMUL_OPS
from halfcheck.gpu.measure.device_kernels import compare_kernels
from halfcheck.gpu.simulation.devices import cause_of_departure
from halfcheck.gpu.simulation.program import Simulator
from halfcheck.rewrites.names import Names
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.retype import FLOAT, FLOAT16, retype_attributes
from halfcheck.service.audit.compare.metrics import Judge, Standard, passed, strain
from halfcheck.service.audit.devices.target import Feeds, Outcome, Target
from halfcheck.service.audit.report.findings import Finding

# Kernels are blamed from the worst down, a step at a time, until keeping them in fp32 is enough.
_BLAME_STEPS = (0.1, 1e-2, 3e-3, 1e-3, 0.0)
_AGAINST_SIMULATION = Standard(FP16, 1.0, {})


@dataclass(frozen=True)
class _Departure:
    """How far one kernel's result on the device is from the simulation's, given the same inputs."""

    nodes: Sequence[ir.Node]
    tensor: ir.Value
    error: float
    symptom: str

    @property
    def lead(self) -> ir.Node:
        """The node that a fused kernel is named after."""
        return max(
            self.nodes, key=lambda node: (node.op_type in MATMUL_OPS, node.op_type.startswith("Reduce"))
        )


def find_faults(
    target: Target, model: ir.Model, feeds: Sequence[Feeds], outcome: Outcome, judge: Judge
) -> list[Finding]:
    """`outcome` is the failed run of `model` on `target`."""
    departures = _departures(target, model, feeds, outcome)
    blamed: list[_Departure] = []
    least, tried = strain(judge(outcome.outputs)), 0
    for step in _BLAME_STEPS:
        suspects = [each for each in departures if each.error > step]
        if len(suspects) == tried:
            continue
        tried = len(suspects)
        trial = _with_fp32_nodes(model, {node.name for each in suspects for node in each.nodes})
        outputs = target.run(trial, feeds, "fp16", placed=False).outputs
        if outputs and passed(metrics := judge(outputs)):
            return _findings(target, suspects)
        remaining = strain(metrics) if outputs else math.inf
        if not blamed or remaining < least / 2:
            blamed, least = suspects, min(least, remaining)
    return _findings(target, blamed) or [_unexplained(target, model, outcome, judge)]


def _departures(
    target: Target, model: ir.Model, feeds: Sequence[Feeds], outcome: Outcome
) -> list[_Departure]:
    """In the order of execution, on the sample where the device is furthest from the simulation."""
    simulator = Simulator(model, seed=target.seed)
    found: dict[ir.Node, _Departure] = {}

    def compare(nodes: Sequence[ir.Node], tensor: ir.Value, expected: Any, given: Any) -> None:
        error = _distance({"": expected}, {"": given})
        if error > (found[nodes[0]].error if nodes[0] in found else 0):
            found[nodes[0]] = _Departure(nodes, tensor, error, _symptom(expected, given, error))

    if outcome.layout:
        distances = [
            _distance(simulator.run(f), given) for f, given in zip(feeds, outcome.outputs, strict=True)
        ]
        compare_kernels(simulator, feeds[int(np.argmax(distances))], outcome.layout, target.compute, compare)
    return list(found.values())


def _distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    return strain(_AGAINST_SIMULATION.compare(expected, given))


def _symptom(expected: Any, given: Any, error: float) -> str:
    if expected.shape != given.shape:
        return f"gives shape {list(given.shape)} instead of {list(expected.shape)}"
    expected, given = expected.astype(np.float64).ravel(), given.astype(np.float64).ravel()
    with np.errstate(invalid="ignore"):
        gaps = np.where(np.isnan(expected) | (expected == given), 0, np.abs(given - expected))
    worst = int(np.argmax(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf)))
    example = f"gives {given[worst]:.5g} where its inputs call for {expected[worst]:.5g}"
    return example if math.isinf(error) else f"is off by {error:.1e} (it {example})"


def _with_fp32_nodes(model: ir.Model, kept: Collection[str | None]) -> ir.Model:
    """A copy in which the `kept` nodes compute in fp32 between Casts, as the plain simulation has them."""
    model = model.clone()
    names = Names(model)

    def cast(source: ir.Value, result: ir.Value) -> ir.Node:
        assert result.dtype is not None
        return ir.node(
            "Cast", [source], {"to": int(result.dtype)}, outputs=[result], name=names.fresh("cast")
        )

    def wide(like: ir.Value) -> ir.Value:
        return ir.Value(name=names.fresh(f"{like.name}_fp32"), type=ir.TensorType(FLOAT), shape=like.shape)

    for node in [node for node in model.graph.all_nodes() if node.name in kept]:
        graph = node.graph
        assert graph is not None
        retype_attributes(node, (FLOAT16,), FLOAT)
        for position, value in enumerate(node.inputs):
            if value is not None and value.dtype == FLOAT16:
                copy = wide(value)
                graph.insert_before(node, cast(value, copy))
                node.replace_input_with(position, copy)
        for value in [value for value in node.outputs if value.dtype == FLOAT16]:
            narrow = ir.Value(name=value.name, type=value.type, shape=value.shape)
            value.replace_all_uses_with(narrow, replace_graph_outputs=True)
            value.name, value.type = wide(value).name, ir.TensorType(FLOAT)
            graph.insert_after(node, cast(value, narrow))
    return model


def _findings(target: Target, blamed: Sequence[_Departure]) -> list[Finding]:
    groups: dict[tuple[object, ...], list[_Departure]] = defaultdict(list)
    for each in blamed:
        groups[each.lead.op_type, math.isinf(each.error)].append(each)
    return [_finding(target, group) for group in groups.values()]


def _finding(target: Target, group: Sequence[_Departure]) -> Finding:
    first, title = group[0], target.provider.title
    node = first.lead
    subject = f"this {node.op_type}" if len(first.nodes) == 1 else f"the fused kernel of this {node.op_type}"
    cause = cause_of_departure(target.provider.name, node.op_type)
    return Finding(
        kind="device_fault",
        severity="error",
        node=origin(node),
        op_type=node.op_type,
        message=f"On {title}, {subject} {first.symptom}{f': {cause}' if cause else ''}.",
        remedy=f"Keep it in fp32 on {title}.",
        nodes=list(dict.fromkeys(origin(member) for each in group for member in each.nodes)),
        tensor=first.tensor.name,
        device=target.provider.name,
        evidence=target.evidence,
    )


def _unexplained(target: Target, model: ir.Model, outcome: Outcome, judge: Judge) -> Finding:
    failed = next(output for output in judge(outcome.outputs) if not output.passed)
    node = next(value for value in model.graph.outputs if value.name == failed.name).producer()
    name = origin(node) if node is not None else failed.name
    return Finding(
        kind="device_fault",
        severity="error",
        node=name,
        op_type=node.op_type if node is not None else "Output",
        message=f"On {target.provider.title}, output '{failed.name}' is off by {failed.relative_l2:.1e}, "
        "although no kernel departs from the simulation when it runs alone.",
        remedy="Suspect the provider's graph optimiser, or a node that it ran on the CPU.",
        nodes=[name],
        tensor=failed.name,
        device=target.provider.name,
        evidence=target.evidence,
    )
