"""Turns a fault into a finding: what happens, with the numbers, and what mends it."""

import onnx_ir as ir

from halfcheck.gpu.formats import Format
from halfcheck.rewrites.structure import walk
from halfcheck.rewrites.structure.norms import is_square
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.diagnose.suspects import OVERFLOW_KINDS, Suspect
from halfcheck.service.audit.diagnose.trials import Fault
from halfcheck.service.audit.models.naming import UserNames
from halfcheck.service.audit.report.figures import count, error, number
from halfcheck.service.audit.report.findings import Finding, Severity
from halfcheck.service.audit.report.wording import describe_outputs
from halfcheck.service.audit.thresholds import RISK_FROM_TOLERANCE_USED

_GUARD_OPS = frozenset({"Add", "Max", "Clip", "Div"})
_REMEDIES = {
    "constant_underflow": "Keep this node and the readers of its result in fp32, or use a larger constant.",
    "underflow": "Scale the values up by a power of two first, or keep these nodes in fp32.",
    "nan": "Keep this node and the arithmetic that feeds it in fp32.",
    "cancellation": "Subtract before the values grow, or keep this node and its inputs in fp32.",
    "precision_loss": "Keep this node and the arithmetic that feeds it in fp32.",
    "rounding_flip": "Keep the arithmetic that leads to this node in fp32.",
    "length_change": "Keep everything that computes this length in fp32.",
}


def describe(fault: Fault, half: Format, names: UserNames) -> Finding | None:
    """None for a harmless fault that leaves no infinity behind: reporting those would be noise."""
    first = fault.first
    severity = _severity(fault, half)
    if severity is None:
        return None
    overflow = first.kind in OVERFLOW_KINDS
    worst = max(fault.suspects, key=lambda suspect: suspect.size) if overflow else first
    sentences = [_what_happens(first, half), _repeats(fault, worst), _consequence(fault, severity)]
    return Finding(
        kind=first.kind,
        severity=severity,
        node=first.name,
        op_type=names.op_type(first.node),
        message=" ".join(filter(None, sentences)),
        remedy=None if severity == "info" else remedy(first),
        nodes=[suspect.name for suspect in fault.suspects],
        tensor=first.value.name if first.value.is_initializer() else names.tensor(first.value),
        peak=first.size if overflow else first.measure.range.peak if first.measure else None,
        headroom=half.largest / first.size if overflow else None,
        effect=metrics.largest_error(fault.effect) if fault.effect else None,
    )


def _severity(fault: Fault, half: Format) -> Severity | None:
    first = fault.first
    if fault.harmful:
        return "error"
    if (
        first.kind == "constant_underflow"
        and first.size <= half.vanishes_up_to
        and first.node.op_type in _GUARD_OPS
    ):
        return "warning"
    if fault.effect and metrics.tolerance_used(fault.effect) >= RISK_FROM_TOLERANCE_USED:
        return "warning"
    return "info" if first.kind in OVERFLOW_KINDS else None


def _what_happens(suspect: Suspect, half: Format) -> str:
    node, size, measure = suspect.node, suspect.size, suspect.measure
    limit = f"{half.name}'s largest value, {number(half.largest)}"
    source = node.inputs[0] if node.inputs else None
    reads_input = node.name != suspect.name and source is not None and source.is_graph_input()
    what = f"Its input '{source.name}'" if reads_input and source else "Its result"
    match suspect.kind:
        case "activation_overflow" if measure:
            lost = count(measure.magnitudes.overflowed, "value")
            return f"{what} reaches {number(size)}, past {limit}, which turns {lost} into infinity."
        case "constant_overflow":
            return f"Its constant of magnitude {number(size)} is past {limit}, and becomes infinite."
        case "constant_underflow":
            fate = "becomes 0" if size <= half.vanishes_up_to else "keeps at most two digits"
            role = "epsilon" if node.op_type in _GUARD_OPS - {"Div"} else "constant"
            return f"Its {role} of magnitude {number(size)} {fate} in {half.name}."
        case "underflow" if measure:
            flushed = measure.magnitudes.flushed
            fate = f"which turns {count(flushed, 'value')} into 0" if flushed else "where few digits are left"
            normal = f"{half.name}'s normal range from {number(half.smallest_normal)}"
            return f"{what} falls to {number(size)}, below {normal}, {fate}."
        case "nan":
            return (
                "Rounding pushes its input out of its domain: it gives NaN or infinity where fp32 does not."
            )
        case "cancellation":
            return (
                f"It subtracts nearly equal values, so rounding them gives a relative error of {error(size)}."
            )
        case "rounding_flip":
            return f"Rounding tips its input over a threshold, which changes {count(int(size), 'result')}."
        case "length_change":
            return f"Rounding changes {count(int(size), 'result')} here, and so the length of later tensors."
    if not suspect.causes:
        return f"Nothing overflows, but rounding errors add up. They grow most here, to {error(size)}."
    cause = f"Nothing overflows, but {half.name} has too few digits for its input"
    return f"{cause}, which gives a relative error of {error(size)}."


def _repeats(fault: Fault, worst: Suspect) -> str:
    if len(fault.suspects) == 1:
        return ""
    most = f", up to {number(worst.size)} at '{worst.name}'" if worst.size > fault.first.size else ""
    return f"The same happens at {count(len(fault.suspects) - 1, 'more node')}{most}."


def _consequence(fault: Fault, severity: Severity) -> str:
    if severity == "info":
        return "The outputs are not harmed on these samples."
    if not fault.effect or metrics.tolerance_used(fault.effect) < RISK_FROM_TOLERANCE_USED:
        return "These samples do not need it, but an input that does will give NaN or infinity."
    damage = describe_outputs(fault.effect)
    return f"With this fault alone, {damage}." if fault.first.causes else f"In all, {damage}."


def remedy(suspect: Suspect) -> str:
    if not suspect.causes:
        return "Keep the arithmetic that leads here in fp32, and if need be all but the MatMuls and Convs."
    if suspect.kind == "constant_overflow":
        if suspect.size > 1e8:
            return "Use a finite mask value that fits, such as -16,000, or keep this node in fp32."
        return "Fold the constant into its neighbours in high precision, or keep this node in fp32."
    return _REMEDIES.get(suspect.kind) or overflow_remedy(suspect.node)


def overflow_remedy(node: ir.Node) -> str:
    if is_square(node):
        return "Scale the values down before squaring, or keep the square and what reduces it in fp32."
    if node.op_type in walk.BILINEAR_OPS:
        return "Scale an operand down by a power of two, and scale the result back in fp32."
    if node.op_type == "Exp":
        return "Subtract the maximum before the exponential, or keep it and its readers in fp32."
    return "Keep this node and its readers in fp32, until the values are back in range."
