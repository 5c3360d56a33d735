import numpy as np
import pytest

from halfcheck.service.audit.models.reference import load_reference
from tests.candidates import Bench, in_fp16, mlp

SOURCE = "g (float[N,4] x, int64[N,4] ids) => (float[N,4] y) { f = Cast<to=1>(ids) y = Add(x, f) }"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("x", "z", "only the model has the input 'z'; only the reference has the input 'x'"),
        ("y", "out", "only the model has the output 'out'"),
        (",4]", ",5]", "the input 'x' is [N, 5] in the model and [N, 4] in the reference"),
        ("[N,", "[1,N,", "the input 'x' is [1, N, 4] in the model"),
        ("int64", "bool", "the input 'ids' is bool in the model and int64 in the reference"),
    ],
)
def test_ports_that_differ_are_named(load, write, refusal, old, new, said):
    candidate = load(SOURCE.replace(old, new)).info
    assert said in refusal(load_reference, write(SOURCE, "source.onnx"), candidate, 0)


def test_ports_may_differ_in_width_and_in_what_is_dynamic(load, write):
    narrow = SOURCE.replace("float", "float16").replace("to=1", "to=10").replace("int64", "int32")
    reference = load_reference(write(SOURCE, "source.onnx"), load(narrow.replace("N", "2")).info, 0)
    outputs = reference.run({"x": np.full((2, 4), 0.5, np.float16), "ids": np.full((2, 4), 4096, np.int32)})
    assert outputs["y"].tolist() == [[4096.5] * 4] * 2


def test_a_reference_in_low_precision_is_refused(load, write, refusal, tmp_path):
    for wrong, stored in ((in_fp16(mlp()), "fp16"), (Bench(tmp_path).dynamic(mlp()), "int8")):
        message = refusal(load_reference, write(wrong, "wrong.onnx"), load(mlp()).info, 0)
        assert f"stored in {stored}" in message and "wrong way round" in message


def test_a_broken_reference_is_told_from_a_broken_model(load, refusal, tmp_path):
    (tmp_path / "source.onnx").write_text("not a model")
    assert "The reference" in refusal(load_reference, tmp_path / "source.onnx", load(mlp()).info, 0)
