"""What the upload form calls each option. Sentences that name a flag name the form's field instead."""

import re

from halfcheck.service.dashboard.formatting import device

TITLES = {
    "budget": "Search budget",
    "devices": "Devices",
    "dims": "Dimensions",
    "feedback": "Feedback",
    "gate": "Gate judges",
    "inputs": "Inputs",
    "io": "Float inputs and outputs",
    "keep_fp32": "Keep in fp32",
    "labels": "Labels",
    "max_dims": "Largest dimensions",
    "min_confidence": "Least confidence",
    "name": "Name",
    "opset": "Opset",
    "output_kinds": "Kinds of outputs",
    "output_tolerances": "Tolerances of single outputs",
    "pick": "Model to audit",
    "policy": "Gate policy",
    "precision": "Precision",
    "predict": "Predict",
    "preprocessor": "Preprocessor",
    "ranges": "Input ranges",
    "reference": "Reference",
    "rewrites": "Rules",
    "seed": "Seed",
    "steps": "Steps",
    "tolerance": "Tolerance",
}

_FLAG = r"--([a-z][a-z0-9-]*)"
_PLACEHOLDER = r"[A-Z][A-Z_0-9]*(?:[=:][A-Z_]+)*(?![\w/])"
_FLAG_IN_SENTENCE = re.compile(rf"`{_FLAG}(?: ([^`]+))?`|(?<![^\s(]){_FLAG}(?: {_PLACEHOLDER})?")


def title_of(field: str) -> str | None:
    """A flag or form field that may be repeated is the singular of its setting."""
    name = field.replace("-", "_")
    return TITLES.get(name) or TITLES.get(f"{name}s")


def without_flags(sentence: str) -> str:
    def name_field(match: re.Match[str]) -> str:
        if not (title := title_of(match[1] or match[3])):
            return match[0]
        if title == TITLES["predict"] and match[2]:
            return f"“{title} {device(match[2])}”"
        is_value = match[2] and not re.fullmatch(_PLACEHOLDER, match[2])
        return f"“{title}: {match[2]}”" if is_value else f"“{title}”"

    return _FLAG_IN_SENTENCE.sub(name_field, sentence)
