"""Warnings about what these samples did not break but others may, and notes on harmless infinities."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from halfcheck.gpu.simulation.program import Program
from halfcheck.gpu.simulation.rounding import format_of
from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.structure import walk
from halfcheck.rewrites.structure.chains import learned_lengths, only_saturates
from halfcheck.service.audit.diagnose.suspects import Readings, surroundings
from halfcheck.service.audit.diagnose.wording import overflow_remedy
from halfcheck.service.audit.models.naming import UserNames
from halfcheck.service.audit.report.figures import count, number
from halfcheck.service.audit.report.findings import Finding, Severity
from halfcheck.service.audit.thresholds import LEAST_HEADROOM


def find_risks(readings: Readings, names: UserNames, reported: set[str]) -> list[Finding]:
    """`reported` names the nodes that already have a finding."""
    model = readings.program.model
    nodes = [node for node in model.graph.all_nodes() if origin(node) not in reported]

    def finding(
        kind: str, severity: Severity, group: list[ir.Node], message: str, remedy: str | None
    ) -> Finding:
        name = origin(group[0])
        more = f" The same holds for {count(len(group) - 1, 'more node')}." if len(group) > 1 else ""
        return Finding(
            kind=kind,
            severity=severity,
            node=name,
            op_type=names.op_type(group[0]),
            message=message + more,
            remedy=remedy,
            nodes=list(dict.fromkeys(map(origin, group))),
        )

    half = readings.program.half
    findings = []
    for group in _grouped(nodes, lambda node: _starts_low_headroom(node, readings)):
        group.sort(key=lambda node: -_peak(node, readings))
        peak = _peak(group[0], readings)
        headroom = half.largest / peak
        message = f"Its result reaches {number(peak)}, only {headroom:.2f}x below overflow in {half.name}."
        severity: Severity = "info" if only_saturates(group[0]) else "warning"
        found = finding("low_headroom", severity, group, message, overflow_remedy(group[0]))
        findings.append(found.model_copy(update={"peak": peak, "headroom": headroom}))
    for group in _grouped(nodes, lambda node: loses_epsilon(node, readings.program)):
        message = (
            f"Its epsilon of {number(group[0].attributes.get_float('epsilon', 0.0))} is 0 in {half.name}. "
            f"A kernel that computes in {half.name}, as WebGPU's does, gives NaN for a constant channel."
        )
        findings.append(finding("constant_underflow", "warning", group, message, "Keep this node in fp32."))
    for node in learned_lengths(model):
        if origin(node) not in reported and format_of(node.inputs[0]):
            message = "It rounds a computed value into a length, so on other inputs a length may change."
            remedy = "Keep everything that computes this length in fp32."
            findings.append(finding("length_change", "warning", [node], message, remedy))
    if untested := list(_untested_branches(model, readings)):
        message = "No sample ran one of its branches, so the verdict says nothing about that branch."
        findings.append(
            finding("untested_branch", "warning", untested, message, "Add a sample that takes it.")
        )
    for group in _grouped(nodes, lambda node: _starts_infinity(node, readings)):
        message = "Its result holds infinities or NaN in fp32 too, so half precision is not the cause."
        findings.append(finding("harmless_infinity", "info", group, message, None))
    return findings


def _grouped(nodes: Iterable[ir.Node], selected: Callable[[ir.Node], bool]) -> list[list[ir.Node]]:
    groups = defaultdict(list)
    for node in filter(selected, nodes):
        groups[surroundings(node)].append(node)
    return list(groups.values())


def _peak(node: ir.Node, readings: Readings) -> float:
    return max((readings.peak(v) for v in node.outputs if format_of(v)), default=0.0)


def _starts_low_headroom(node: ir.Node, readings: Readings) -> bool:
    half = readings.program.half
    limit = half.largest / LEAST_HEADROOM
    inherited = (readings.peak(v) > limit for v in walk.float_inputs(node) if format_of(v))
    return limit < _peak(node, readings) < half.overflows_from and not any(inherited)


def _starts_infinity(node: ir.Node, readings: Readings) -> bool:
    def infinite(value: ir.Value) -> bool:
        return value in readings.tensors and readings.tensors[value].range.infinite

    return any(map(infinite, node.outputs)) and not any(map(infinite, walk.float_inputs(node)))


def loses_epsilon(node: ir.Node, program: Program) -> bool:
    """Norms without a stash type may add their epsilon in the tensor's own precision."""
    if node.op_type not in {"BatchNormalization", "InstanceNormalization"}:
        return False
    half = format_of(node.outputs[0])
    if half is None or not 0 < node.attributes.get_float("epsilon", 1e-5) <= half.vanishes_up_to:
        return False
    variance = node.inputs[4] if node.op_type == "BatchNormalization" else None
    if variance is None or variance.const_value is None:
        return True
    return bool(program.exact_constant(variance).min() < half.smallest_normal)


def _untested_branches(model: ir.Model, readings: Readings) -> Iterator[ir.Node]:
    ran = readings.measurement.flops
    for node in model.graph.all_nodes():
        skipped = [body for body in walk.bodies(node) if not any(inner in ran for inner in body.all_nodes())]
        computing = (n for body in skipped for n in body.all_nodes() if n.op_type not in walk.MOVING_OPS)
        if any(format_of(value) for inner in computing for value in inner.outputs):
            yield node
