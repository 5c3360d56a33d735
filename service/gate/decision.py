"""Decides which failures a waiver or the baseline excuses."""

from collections import Counter

from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.report import Report
from halfcheck.service.gate.baseline import Baseline
from halfcheck.service.gate.demands import judged_model, outcomes
from halfcheck.service.gate.outcome import Outcome
from halfcheck.service.gate.policy import Policy, Waiver
from halfcheck.service.gate.result import GateCheck, GateResult, Status

_CONFIDENCE: dict[str | None, str] = {
    "weak": " The evidence is weak.",
    "proved": " It cannot overflow for any input in the stated domain.",
}


def evaluate(report: Report, policy: Policy, baseline: Report | None = None) -> GateResult:
    """Judge `report`. With a baseline, only failures that are new or worse fail the gate.

    Raises `UnusableInputError` when the policy or the baseline does not fit the report.
    """
    outputs = [port.name for port in report.model.outputs]
    if unknown := [name for name in (*policy.output_tolerances, *policy.outputs) if name not in outputs]:
        raise UnusableInputError(
            f"The policy names the output {unknown[0]!r}, but the model's outputs are {', '.join(outputs)}."
        )
    if baseline:
        require_comparable(baseline, report.precision)

    found = outcomes(report, policy)
    earlier = Baseline(baseline, report, policy) if baseline else None
    checks = [_judge(outcome, policy.waivers, earlier) for outcome in found]
    judged = judged_model(report, policy)
    confidence = judged.confidence if judged else None
    counts = Counter(check.status for check in checks)
    return GateResult(
        passed=not counts["failed"],
        gate=policy.gate,
        confidence=confidence,
        summary=_summary(policy, counts) + (_CONFIDENCE.get(confidence, "") if not counts["failed"] else ""),
        checks=checks,
        notes=(earlier.notes(found) if earlier else [])
        + [
            f"The waiver for {waiver.node} matched nothing."
            for waiver in policy.waivers
            if not any(waiver.covers(each.kind, node) for each in found if each.kind for node in each.nodes)
        ],
    )


def require_comparable(baseline: Report, precision: str) -> None:
    if baseline.precision != precision:
        raise UnusableInputError(f"The baseline is an audit in {baseline.precision}, not in {precision}.")


def _waivers_of(outcome: Outcome, waivers: list[Waiver], node: str) -> list[Waiver]:
    return [waiver for waiver in waivers if outcome.kind and waiver.covers(outcome.kind, node)]


def _waived_because(outcome: Outcome, waivers: list[Waiver]) -> str | None:
    """The reasons, if waivers cover every node of a failure, or of all its causes."""
    covering = [
        _waivers_of(each, waivers, node) for each in outcome.causes or [outcome] for node in each.nodes
    ]
    if not covering or not all(covering):
        return None
    return " ".join(dict.fromkeys(found[0].reason for found in covering))


def _judge(outcome: Outcome, waivers: list[Waiver], baseline: Baseline | None) -> GateCheck:
    status: Status = "failed"
    message, excuse = outcome.message, None
    if outcome.held:
        status = "passed"
    elif excuse := _waived_because(outcome, waivers):
        status = "waived"
    elif baseline and outcome.badness is not None:
        regression = baseline.regression(outcome, lambda node: bool(_waivers_of(outcome, waivers, node)))
        if regression:
            message += f" {regression}"
        else:
            status, excuse = "known", "The baseline has the same failure."
    return GateCheck(
        subject=outcome.subject,
        name=outcome.name,
        status=status,
        message=message,
        nodes=list(outcome.nodes),
        kind=outcome.kind,
        excuse=excuse,
    )


def _summary(policy: Policy, counts: Counter[Status]) -> str:
    labels: dict[Status, str] = {
        "failed": "failed",
        "waived": "waived",
        "known": "known from the baseline",
        "passed": "passed",
    }
    tally = ", ".join(f"{counts[status]} {label}" for status, label in labels.items() if counts[status])
    return f"The {policy.gate} model {'fails' if counts['failed'] else 'passes'} the gate (checks: {tally})."
