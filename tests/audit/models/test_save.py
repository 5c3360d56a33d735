import errno

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from halfcheck.service.audit import CannotRunError
from halfcheck.service.audit.models import save
from halfcheck.service.audit.models.load import load_model
from halfcheck.service.audit.models.save import save_model
from tests.support import parse


@pytest.fixture
def small_limit(monkeypatch, weight):
    """The weight fits under it, and the whole file does not."""
    monkeypatch.setattr(save, "MAX_FILE_BYTES", weight.nbytes + 10)


def set_weight(model, produce, dtype=ir.DataType.FLOAT):
    model.graph.initializers["w"].const_value = ir.LazyTensor(produce, dtype, ir.Shape([64, 48]))


def saved_weight(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])


def test_the_file_is_what_protobuf_would_write(load, dense, tmp_path):
    model = load(dense).model
    save_model(model, tmp_path / "out" / "saved.onnx")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["saved.onnx"]
    assert onnx.load(tmp_path / "out" / "saved.onnx") == ir.to_proto(model)


def test_a_lazy_weight_is_computed_once_whatever_its_layout(load, dense, weight, tmp_path):
    model, calls = load(dense).model, []
    set_weight(model, lambda: calls.append(1) or ir.Tensor(np.asfortranarray(weight * 2)))
    save_model(model, tmp_path / "saved.onnx")
    assert calls == [1]
    np.testing.assert_array_equal(saved_weight(tmp_path / "saved.onnx"), weight * 2)


@pytest.mark.parametrize("dtype", [ir.DataType.BFLOAT16, ir.DataType.INT4, ir.DataType.BOOL])
def test_weights_of_other_types_survive(load, tmp_path, dtype):
    values = (np.arange(20_001) % 7).astype(dtype.numpy())
    model = load(parse("g () => (float[20001] y) { y = Cast<to=1>(w) }", opset=21, w=values)).model
    np.testing.assert_array_equal(model.graph.initializers["w"].const_value.numpy(), values)
    save_model(model, tmp_path / "saved.onnx")
    np.testing.assert_array_equal(saved_weight(tmp_path / "saved.onnx"), values)


@pytest.mark.parametrize("split", [False, True])
def test_weights_in_subgraphs_survive(load, run, weight, request, split):
    if split:
        request.getfixturevalue("small_limit")
    model = parse("""g (bool c) => (float[64,48] y) { y = If(c) <
        then_branch = t () => (float[64,48] a) { a = Constant<value_float=0.0>() },
        else_branch = e () => (float[64,48] b) { k = Constant<value_float=0.0>() b = Neg(k) }> }""")
    for node in model.graph.all_nodes():
        if node.op_type == "Constant":
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(weight))
    model = load(model).model
    np.testing.assert_array_equal(run(model, {"c": np.array(True)})[0], weight)
    np.testing.assert_array_equal(run(model, {"c": np.array(False)})[0], -weight)


def test_saving_over_the_loaded_files_leaves_the_loaded_model_intact(
    load, dense, weight, tmp_path, small_limit
):
    path = tmp_path / "out" / "big.onnx"
    save_model(load(dense).model, path)
    first, second = load_model(path).model, load_model(path).model
    mapped = second.graph.initializers["w"].const_value
    set_weight(second, lambda: ir.Tensor(-mapped.numpy()))
    save_model(second, path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["big.onnx", "big.onnx.data"]
    np.testing.assert_array_equal(saved_weight(path), -weight)
    np.testing.assert_array_equal(first.graph.initializers["w"].const_value.numpy(), weight)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(write, dense, tmp_path, refusal):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write(dense)
    model, before = load_model(path).model, path.read_bytes()
    set_weight(model, fail)
    assert "No space left" in refusal(save_model, model, path, error=CannotRunError)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_a_folder_is_not_overwritten(load, dense, tmp_path, refusal):
    (tmp_path / "out").mkdir()
    assert "Cannot write 'out'" in refusal(save_model, load(dense).model, tmp_path / "out")
