"""Small models that run for many steps."""

import numpy as np

from tests.support import parse

VOCABULARY, WIDTH = 40, 16
_DRAW = np.random.default_rng(3).standard_normal
WEIGHTS = {
    "words": _DRAW((VOCABULARY, WIDTH), np.float32),
    "places": _DRAW((64, WIDTH), np.float32),
    "mix": _DRAW((WIDTH, WIDTH), np.float32) / 4,
    "head": _DRAW((WIDTH, VOCABULARY), np.float32),
}
_EMBED = """
    w = Gather(words, input_ids)
    p = Gather(places, position_ids)
    x = Add(w, p)
    k = MatMul(x, mix)
"""
# The newest token attends to all that the mask keeps. Only the last position's logits mean anything.
_ATTEND = """
    kt = Transpose<perm = [0, 2, 1]>(present_key)
    raw = MatMul(x, kt)
    mask = Unsqueeze(attention_mask, one)
    keep = Cast<to = 9>(mask)
    masked = Where(keep, raw, low)
    odds = Softmax(masked)
    seen = MatMul(odds, present_key)
    h = Add(x, seen)
    [head] logits = MatMul(h, head)
"""
_CAUSAL = """
    past = Shape<start = 1, end = 2>(past_key)
    diagonal = Squeeze(past)
    size = Shape(masked)
    all = ConstantOfShape<value = bool[1] {1}>(size)
    earlier = Trilu<upper = 0>(all, diagonal)
    causal = Where(earlier, masked, low)
    odds = Softmax(causal)
"""
_PROMPT = "int64[batch, S] input_ids, int64[batch, T] attention_mask, int64[batch, S] position_ids"
_LOGITS = f"float[batch, S, {VOCABULARY}] logits"
_CONSTANTS = {"one": np.array([1]), "low": -1e4}


def decoder(*, merged=False, causal=False, **weights):
    append = "present_key = Concat<axis = 1>(past_key, k)"
    if merged:
        append = """present_key = If(use_cache_branch) <
            then_branch = cached () => (float[batch, T, 16] all) { all = Concat<axis = 1>(past_key, k) },
            else_branch = fresh () => (float[batch, T, 16] first) { first = Identity(k) }>"""
    inputs = f"{_PROMPT}, float[batch, P, 16] past_key" + (", bool[1] use_cache_branch" if merged else "")
    attend = _ATTEND.replace("odds = Softmax(masked)", _CAUSAL) if causal else _ATTEND
    graph = f"g ({inputs}) => ({_LOGITS}, float[batch, T, 16] present_key) {{ {_EMBED} {append} {attend} }}"
    return parse(graph, **(WEIGHTS | weights), **_CONSTANTS)


def decoder_without_cache():
    return parse(
        f"g ({_PROMPT}) => ({_LOGITS}) {{ {_EMBED} present_key = Identity(k) {_ATTEND} }}",
        **WEIGHTS,
        **_CONSTANTS,
    )


def first_step(model, ids, mask):
    mask = np.array(mask)
    feeds = {
        "input_ids": np.array(ids),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0),
        "past_key": np.zeros((len(mask), 0, WIDTH), np.float32),
        "use_cache_branch": np.array([False]),
    }
    return {value.name: feeds[value.name] for value in model.graph.inputs}


def greedy_by_hand(prompt, steps):
    """The same decoder in NumPy, on one text, with no cache, mask or padding."""
    text = list(prompt)
    for _ in range(steps):
        x = WEIGHTS["words"][text] + WEIGHTS["places"][: len(text)]
        keys = x @ WEIGHTS["mix"]
        odds = np.exp(keys @ x[-1] - (keys @ x[-1]).max())
        text.append(int(((x[-1] + odds / odds.sum() @ keys) @ WEIGHTS["head"]).argmax()))
    return text[len(prompt) :]


def leaky_sum(decay=0.9993):
    """fp16 stores the decay a little off, and the state feels that more with each step."""
    return parse(
        """g (float[1, 32] x, float[1, 32] state) => (float[1, 32] y, float[1, 32] next) {
            [project] u = MatMul(x, w)
            [decay] kept = Mul(state, rate)
            [sum] next = Add(kept, u)
            [read] y = MatMul(next, w) }""",
        w=np.random.default_rng(0).standard_normal((32, 32), np.float32) / 32,
        rate=decay,
    )


STATE_SAMPLE = {"x": _DRAW((1, 32), np.float32), "state": np.zeros((1, 32), np.float32)}
