"""The plan as a JSON list of node names, for another converter or quantiser to leave alone."""

import json

from halfcheck.service.audit.report import Report
from halfcheck.service.gate import GateResult


def render(report: Report, result: GateResult) -> str:
    """Another tool cannot apply a rule or a scale, so the nodes that got one are listed too."""
    if report.reference and report.model.quantised:
        return _as_json(report.reference.nodes_to_exclude)
    kept = report.fixed.fp32_nodes if report.fixed else []
    changed = [node for rewrite in report.rewrites if rewrite.status == "kept" for node in rewrite.nodes]
    causes = [
        node for each in report.findings if each.severity == "error" for node in (each.node, *each.nodes)
    ]
    return _as_json([*kept, *changed, *causes])


def _as_json(names: list[str]) -> str:
    return json.dumps(list(dict.fromkeys(names)), indent=1) + "\n"
