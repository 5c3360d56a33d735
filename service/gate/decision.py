"""Decides which failures a waiver or the baseline excuses."""

from collections import Counter

from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.report import Report
from halfcheck.service.gate.demands import Outcome, outcomes
from halfcheck.service.gate.policy import Policy, Waiver
from halfcheck.service.gate.result import GateCheck, GateResult, Status

# Rounding differs a little between machines, so an old failure may grow this much and stay known.
BASELINE_SLACK = 1.1

_Key = tuple[str, str | None, str | None, str]


def evaluate(report: Report, policy: Policy, baseline: Report | None = None) -> GateResult:
    """Judge `report`. With a baseline, only failures that are new or worse fail the gate.

    Raises `UnusableInputError` when the policy or the baseline does not fit the report.
    """
    outputs = [port.name for port in report.model.outputs]
    if unknown := [name for name in policy.output_tolerances if name not in outputs]:
        raise UnusableInputError(
            f"The policy names the output {unknown[0]!r}, but the model's outputs are {', '.join(outputs)}."
        )
    if baseline:
        require_comparable(baseline, report.precision)

    found = outcomes(report, policy)
    earlier = {
        key: outcome.badness
        for outcome in (outcomes(baseline, policy) if baseline else [])
        if not outcome.held and outcome.badness is not None
        for key in _keys(outcome)
    }
    checks = [_judge(outcome, policy.waivers, earlier) for outcome in found]
    counts = Counter(check.status for check in checks)
    return GateResult(
        passed=not counts["failed"],
        gate=policy.gate,
        summary=_summary(policy, counts),
        checks=checks,
        notes=[
            f"The waiver for {waiver.node} matched nothing."
            for waiver in policy.waivers
            if not any(waiver.covers(each.kind, node) for each in found if each.kind for node in each.nodes)
        ],
    )


def require_comparable(baseline: Report, precision: str) -> None:
    if baseline.precision != precision:
        raise UnusableInputError(f"The baseline is an audit in {baseline.precision}, not in {precision}.")


def _keys(outcome: Outcome) -> list[_Key]:
    """One per node, so that a known fault that spreads to another node is new."""
    by_node = outcome.subject in ("finding", "fallback") and outcome.nodes
    return [(outcome.subject, outcome.kind, outcome.device, name) for name in by_node or [outcome.name]]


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


def _judge(outcome: Outcome, waivers: list[Waiver], earlier: dict[_Key, tuple[float, ...]]) -> GateCheck:
    status: Status = "failed"
    message, excuse = outcome.message, None
    if outcome.held:
        status = "passed"
    elif excuse := _waived_because(outcome, waivers):
        status = "waived"
    elif outcome.badness is not None:
        keys = _keys(outcome)
        new = [key[-1] for key in keys if key not in earlier and not _waivers_of(outcome, waivers, key[-1])]
        if new:
            if len(new) < len(keys):
                message += f" Not excused at {new[0]}" + (f" and {len(new) - 1} more." if new[1:] else ".")
        elif all(
            now <= before * BASELINE_SLACK
            for key in keys
            for now, before in zip(outcome.badness, earlier.get(key, ()), strict=True)
        ):
            status, excuse = "known", "The baseline has the same failure."
        else:
            message += " It is worse than in the baseline."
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
