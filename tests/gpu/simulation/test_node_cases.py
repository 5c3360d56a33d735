"""A seeded part of ONNX's own node cases; benchmarks/node_cases.py runs them all."""

import random

from benchmarks.node_cases import FAILED, PASSED, all_cases, try_case


def test_converted_node_cases_check_load_and_simulate(tmp_path):
    cases = random.Random(0).sample(all_cases(), 300)
    outcomes = {case.name: try_case(case, tmp_path) for case in cases}
    assert {name: reason for name, (outcome, reason) in outcomes.items() if outcome == FAILED} == {}
    assert sum(outcome == PASSED for outcome, _ in outcomes.values()) > 200
