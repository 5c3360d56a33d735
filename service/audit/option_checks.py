"""Refuses options that make no sense for any model. Light enough for a server to call."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.options import AuditSettings

if TYPE_CHECKING:
    from halfcheck.rewrites.rule import Rule


def check_settings(settings: AuditSettings, *, wants_fixed_model: bool) -> None:
    if isinstance(settings.rewrites, list):
        named_rules(settings.rewrites)
    if settings.precision == "bf16":
        devices = set(settings.devices) - {"auto", "none"} or settings.predict
        if wants_fixed_model or devices or isinstance(settings.rewrites, list):
            raise UnusableInputError("bf16 is only simulated: it takes no fixed model, rules or devices.")


def named_rules(names: Iterable[str]) -> list["Rule"]:
    # Imported late: it loads onnx, which a server otherwise never needs.
    from halfcheck.rewrites.registry import RULES

    rules = []
    for name in names:
        if name not in RULES:
            close = get_close_matches(name.lower(), RULES, n=1)
            hint = f"did you mean '{close[0]}'?" if close else f"the rules are {', '.join(RULES)}."
            raise UnusableInputError(f"There is no rule named {name!r}; {hint}")
        rules.append(RULES[name])
    return rules
