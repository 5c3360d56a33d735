"""The few nodes around a finding, before and after the rewrite."""

from collections.abc import Iterator

import onnx_ir as ir

from halfcheck.rewrites.provenance import origin
from halfcheck.rewrites.structure import walk
from halfcheck.service.audit.report.findings import DiagramNode, Finding
from halfcheck.service.audit.subject import Subject
from halfcheck.service.audit.tensors import dtype_name

_UPSTREAM, _DOWNSTREAM = 1, 3
_MOST_AFTER = 16


def add_diagrams(findings: list[Finding], subject: Subject, fixed: ir.Model | None) -> None:
    nodes = {node.name: node for node in subject.plain.graph.all_nodes()}
    for finding in findings:
        if (focus := nodes.get(finding.node)) is None:
            continue
        before = (
            walk.reach([focus], walk.feeders)[: 1 + _UPSTREAM]
            + walk.reach([focus], walk.readers)[: 1 + _DOWNSTREAM]
        )
        shown = [node for node in nodes.values() if node in before and not subject.is_added_cast(node)]
        finding.before = list(_diagram(shown, {finding.node}))
        if fixed is not None and finding.severity != "info":
            finding.after = _after(fixed, finding.node, walk.names(shown), subject)


def _after(fixed: ir.Model, focus: str, shown: set[str], subject: Subject) -> list[DiagramNode]:
    nodes = list(fixed.graph.all_nodes())
    remaining = {origin(node) for node in nodes}
    # A rule's new nodes all stand for the last node of its pattern, which may lie past those shown.
    start = next(node for node in subject.wide.graph.all_nodes() if node.name == focus)
    heir = next((n.name or "" for n in walk.reach([start], walk.readers) if n.name in remaining), focus)
    own = [node for node in nodes if origin(node) == heir][:_MOST_AFTER]
    around = [node for node in nodes if origin(node) in shown - {heir}][: _MOST_AFTER - len(own)]
    return list(_diagram([node for node in nodes if node in own or node in around], {heir}))


def _diagram(nodes: list[ir.Node], focus: set[str]) -> Iterator[DiagramNode]:
    for node in nodes:
        yield DiagramNode(
            name=node.name or "",
            op_type=node.op_type,
            dtype=dtype_name(node.outputs[0]),
            inputs=[source.name or "" for source in node.predecessors() if source in nodes],
            focus=origin(node) in focus,
        )
