"""The search stays inside its domain and its budget, and tells an ordinary find from an adversarial one."""

import math

import numpy as np
import pytest

from halfcheck.rewrites.bounds import Domain, InputKind, InputRange
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.inputs.search import search

DOMAIN = Domain(
    {
        "x": InputRange(InputKind.FLOATS, -9.7, 9.7, ("b", "s", 4)),
        "ids": InputRange(InputKind.TOKENS, 0, 999, ("b", "s")),
        "mask": InputRange(InputKind.MASK, 0, 1, ("b", "s")),
        "step": InputRange(InputKind.INTEGERS, -(2**63), 2**63 - 1, ("b",)),
    },
    {"b": 64, "s": 300},
)
DRAW = np.random.default_rng(0)
SAMPLE = Scenario(
    "first",
    {
        "x": DRAW.standard_normal((2, 6, 4)).astype(np.float16),
        "ids": DRAW.integers(100, size=(2, 6)),
        "mask": np.ones((2, 6), np.int32),
        "step": np.zeros(2, np.int64),
    },
)


def tried(seed, budget):
    seen = []
    result = search(DOMAIN, SAMPLE, seed, budget, lambda feeds: (seen.append(feeds), 1.0))
    assert (result.runs, result.find) == (len(seen), None)
    return seen


def test_every_input_is_in_the_domain_and_the_budget_is_kept():
    seen = tried(0, 40)
    assert len(seen) == 40
    for feeds in seen:
        assert feeds["x"].shape[:2] == feeds["ids"].shape == feeds["mask"].shape
        assert 1 <= feeds["x"].shape[1] <= 300
        for name, limits in DOMAIN.inputs.items():
            assert feeds[name].dtype == SAMPLE.feeds[name].dtype
            assert limits.low <= feeds[name].min().item() <= feeds[name].max().item() <= limits.high
    assert tried(0, 0) == []


def test_the_seed_decides_the_inputs():
    def digests(seed):
        return [Scenario("", feeds).digest for feeds in tried(seed, 30)]

    assert digests(1) == digests(1) != digests(2)


FAULTS = {
    "zeros": (lambda feeds: not feeds["x"].any(), False),
    "masked throughout": (lambda feeds: not feeds["mask"][0].any(), False),
    "s=300": (lambda feeds: feeds["ids"].shape[1] > 256, False),
    "999 higher": (lambda feeds: feeds["step"].max() > 65, False),
    "one token repeated": (lambda feeds: np.ptp(feeds["ids"]) == 0, False),
    "last tokens": (lambda feeds: feeds["ids"].min() > 900, True),
    "top of its range": (lambda feeds: feeds["x"].min() > 9, True),
}


@pytest.mark.parametrize("wording", FAULTS)
def test_a_find_is_described(wording):
    fails, adversarial = FAULTS[wording]
    find = search(DOMAIN, SAMPLE, 0, 24, lambda feeds: (fails(feeds), math.inf)).find
    assert wording in find.scenario.description
    assert find.adversarial == adversarial
    assert fails(find.scenario.feeds)


def test_the_climb_reaches_what_no_fixed_pattern_does():
    signs = np.repeat([1, -1, 1, -1], 12).reshape(2, 6, 4)

    def judge(feeds):
        x = feeds["x"].astype(np.float64)
        reached = max((x * signs).mean(), 1e-9) if x.shape == signs.shape else 1e-9
        return reached > 7, 7 / reached

    find = search(DOMAIN, SAMPLE, 0, 400, judge).find
    assert find.adversarial
    assert "step by step" in find.scenario.description
