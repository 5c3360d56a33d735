"""How pages write numbers and labels. static/format.js writes numbers the same way."""

import math
import re

from markupsafe import Markup, escape

MISSING = "\N{EN DASH}"

_DEVICES = {
    "cpu": "CPU",
    "simulated": "Simulated device",
    "webgpu": "WebGPU",
    "cuda": "CUDA",
    "tensorrt": "TensorRT",
    "migraphx": "MIGraphX",
}
_SPELLINGS = {"nan": "NaN", "cpu": "CPU", "gpu": "GPU"}


def number(value: float | None) -> str:
    """Plain digits where they are easy to read, such as 196,903 or 0.017, and 1.2e-3 elsewhere."""
    if value is None:
        return MISSING
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if value == 0:
        return "0"
    if 100 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    if 0.01 <= abs(value) < 100:
        return f"{value:.3g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def percent(share: float | None) -> str:
    """Never rounds to 0% or 100%: those claim none and all."""
    if share is None:
        return MISSING
    if share in (0, 1):
        return f"{share:.0%}"
    return f"{min(max(share, 0.001), 0.999):.1%}".replace(".0%", "%")


def device(name: str) -> str:
    return _DEVICES.get(name, name)


def label(identifier: str) -> str:
    """`not_run` as "Not run"."""
    words = [_SPELLINGS.get(word, word) for word in identifier.replace("_", " ").split(" ")]
    text = " ".join(words)
    return text if words[0] in ("fp16", "fp32") else text[:1].upper() + text[1:]


def code_spans(sentence: str) -> Markup:
    """The service's sentences put commands between backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def shape(dims: list[int | str | None] | None) -> str:
    if dims is None:
        return "any shape"
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def tail(name: str, length: int) -> str:
    """The end of a long name, which is the part that tells it from its neighbours."""
    return name if len(name) <= length else "…" + name[1 - length :]
