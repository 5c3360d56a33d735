import numpy as np
import onnx_ir as ir
import pytest

from halfcheck.gpu.providers.integer_probes import Probe, find_defects
from halfcheck.gpu.simulation.program import run_reference
from halfcheck.service.audit.devices.integers import integer_findings
from halfcheck.service.audit.devices.selection import Targets
from tests.device_graphs import typed

BOOL, INT8, INT32, INT64, UINT8, UINT32 = (
    ir.DataType[name] for name in ("BOOL", "INT8", "INT32", "INT64", "UINT8", "UINT32")
)


def wrong_runner(function):
    """Computes a single probe with `function` in place of its op."""
    return lambda model, feeds: {model.graph.outputs[0].name: function(*feeds.values())}


def saturating_add(a, b):
    return np.clip(a.astype(int) + b, -128, 127).astype(np.int8)


@pytest.mark.parametrize(
    ("probe", "function", "habit", "example"),
    [
        (
            Probe("Greater", UINT8, BOOL),
            lambda a, b: a.view(np.int8) > b.view(np.int8),
            "treats unsigned values as signed",
            ((0, 128), 0, 1),
        ),
        (
            Probe("Max", UINT32, UINT32),
            lambda a, b: np.maximum(a.view(np.int32), b.view(np.int32)).view(np.uint32),
            "treats unsigned values as signed",
            ((0, 2**31), 2**31, 0),
        ),
        (
            Probe("Equal", INT64, BOOL),
            lambda a, b: a.astype(np.int32) == b.astype(np.int32),
            "keeps only 32 bits",
            ((-(2**32), 0), 0, 1),
        ),
        (
            Probe("Gather", INT64, INT64),
            lambda a, index: a.astype(np.int32)[index].astype(np.int64),
            "keeps only 32 bits",
            ((2**31,), 2**31, -(2**31)),
        ),
        (Probe("Add", INT8, INT8), saturating_add, "saturates instead of wrapping", ((1, 127), -128, 127)),
        (
            Probe("Equal", INT32, BOOL),
            lambda a, b: a.astype(np.float32) == b.astype(np.float32),
            "loses digits beyond 24 bits",
            ((-(2**31), -(2**31) + 1), 0, 1),
        ),
        (Probe("Div", INT8, INT8), np.floor_divide, "computes wrongly", ((-1, 2), 0, -1)),
    ],
)
def test_a_wrong_runner_is_caught_and_its_mistake_named(probe, function, habit, example):
    defect = find_defects({probe}, wrong_runner(function))[probe]
    assert (defect.habit, (defect.operands, defect.expected, defect.given)) == (habit, example)


def test_a_right_runner_passes_every_probe_even_if_it_refuses_one():
    ops = [
        "Add",
        "Div",
        "Mod",
        "Min",
        "Neg",
        "ReduceSum",
        "Gather",
        "Where",
        "Expand",
        "Concat",
        "Slice",
        "Tile",
    ]
    probes = {Probe(op, INT64, INT64) for op in ops} | {
        Probe("Cast", INT64, INT8),
        Probe("ArgMax", INT32, INT64),
    }
    answered = set()

    def runner(model, feeds):
        if any(node.op_type == "Mod" for node in model.graph):
            return None
        answered.update(node.op_type for node in model.graph)
        return run_reference(model, feeds)

    assert find_defects(probes, runner) == {}
    assert answered == {probe.op_type for probe in probes} - {"Mod"}


def test_webgpu_differs_only_in_a_sum_that_overflows(webgpu):
    model = typed("""g (uint32[2] a, int32[2] b, int64[2] c) =>
        (bool[2] p, int32[2] q, bool[2] r, int32[1] s) {
        [above] p = Greater(a, a)
        [double] q = Add(b, b)
        [same] r = Equal(c, c)
        [total] s = ReduceSum(b)
    }""")
    (finding,) = integer_findings(Targets((webgpu,)), model)
    assert (finding.node, finding.severity, finding.device) == ("total", "info", "webgpu")
    assert finding.message == (
        "On WebGPU, ReduceSum of int32 wraps instead of saturating: "
        "ReduceSum(1, 2147483647) gives -2147483648 where the CPU gives 2147483647."
    )


def test_a_wrong_device_gets_one_warning_for_all_its_nodes(webgpu, monkeypatch):
    monkeypatch.setattr(webgpu, "compute", wrong_runner(lambda a, b: a.view(np.int32) > b.view(np.int32)))
    model = typed("""g (uint32[2] a, uint32[2] b) => (bool[2] p, bool[2] q) {
        [above] p = Greater(a, b)
        [below] q = Greater(b, a)
    }""")
    (finding,) = integer_findings(Targets((webgpu,)), model)
    assert (finding.severity, finding.nodes) == ("warning", ["above", "below"])
    assert "as signed: Greater(0, 2147483648) gives True where the CPU gives False" in finding.message
