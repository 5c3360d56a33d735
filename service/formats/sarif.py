"""Findings and failed checks as SARIF 2.1.0. A result is an `error` only if it fails the gate."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from halfcheck.service.audit.report import Report
from halfcheck.service.formats.wording import first_of, printable
from halfcheck.service.gate import GateCheck, GateResult
from halfcheck.service.gate.demands import finding_name

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


@dataclass(frozen=True)
class _Problem:
    rule: str
    name: str
    level: str
    message: str
    nodes: list[str]
    check: GateCheck | None
    evidence: str | None = None


def render(report: Report, result: GateResult, model_path: str | None = None) -> str:
    """`model_path` is the model's path in its repository, with forward slashes; a report lacks it."""
    uri = quote(model_path or report.model.name)
    problems = list(_problems(report, result))
    driver = {
        "name": "Halfcheck",
        "version": report.halfcheck_version,
        "rules": [
            {
                "id": rule,
                "shortDescription": {"text": f"{rule.replace('_', ' ').capitalize()} in half precision"},
            }
            for rule in dict.fromkeys(problem.rule for problem in problems)
        ],
    }
    results = []
    seen: Counter[str] = Counter()
    for problem in problems:
        seen[problem.name] += 1
        results.append(_result(problem, uri, seen[problem.name]))
    run = {
        "tool": {"driver": driver},
        "results": results,
        "properties": {"verdict": report.verdict, "basis": report.basis, "gatePassed": result.passed},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _problems(report: Report, result: GateResult) -> Iterator[_Problem]:
    checks = {(check.name, *check.nodes): check for check in result.checks if check.subject == "finding"}
    for finding in report.findings:
        name = finding_name(finding)
        nodes = list(dict.fromkeys([finding.node, *finding.nodes]))
        yield _Problem(
            finding.kind,
            name,
            "note" if finding.severity == "info" else "warning",
            f"{first_of(nodes)} ({finding.op_type}): {finding.message} {finding.remedy or ''}".strip(),
            nodes,
            checks.get((name, *nodes)) if finding.severity == "error" else None,
            finding.evidence,
        )
    for check in result.checks:
        if check.subject != "finding" and check.status != "passed":
            message = f"{check.name}: {check.message}"
            yield _Problem(f"{check.subject}_check", check.name, "warning", message, check.nodes, check)


def _result(problem: _Problem, uri: str, occurrence: int) -> dict[str, Any]:
    status = problem.check.status if problem.check else None
    # Code scanning drops a result that has no line, and a model has none.
    location = {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}},
        "logicalLocations": [{"name": node, "kind": "element"} for node in problem.nodes],
    }
    fingerprint = hashlib.sha256(ascii((uri, problem.name)).encode()).hexdigest()
    result = {
        "ruleId": problem.rule,
        "level": "error" if status == "failed" else problem.level,
        "message": {"text": _literal(problem.message)},
        "locations": [location],
        # GitHub tracks an alert by this key, and would otherwise derive it from the line that all share.
        "partialFingerprints": {"primaryLocationLineHash": f"{fingerprint}:{occurrence}"},
    }
    if problem.evidence:
        result["properties"] = {"evidence": problem.evidence}
    if problem.check and problem.check.excuse:
        result["suppressions"] = [{"kind": "external", "justification": problem.check.excuse}]
    return result


def _literal(text: str) -> str:
    """In a SARIF message, braces mark a placeholder and `[text](target)` a link."""
    return printable(text).replace("{", "{{").replace("}", "}}").replace("](", r"\](")
