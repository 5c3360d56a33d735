import io
import mmap
import pickle
import stat
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from halfcheck.service.audit import CannotRunError
from halfcheck.service.audit.models import limits
from halfcheck.service.audit.models.load import load_model, model_files
from tests.support import parse


def loaded_weight(path):
    return load_model(path).model.graph.initializers["w"].const_value.numpy()


def split(model, location, offset=0):
    """Points the model's weight at `location`, and returns the bytes that belong there."""
    tensor = model.graph.initializer[0]
    data = bytes(offset) + tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(offset))
    return data


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("name", ["model.onnx", "MODEL.ONNX", "modèle 模型.onnx", "model.json", "blob"])
def test_a_model_loads_under_any_name(write, dense, weight, name):
    path = write(dense, name)
    assert load_model(path).info.name == name
    np.testing.assert_array_equal(loaded_weight(path), weight)


def test_inline_weights_are_aligned_read_only_and_free_to_read(load, dense):
    tensor = load(dense).model.graph.initializers["w"].const_value
    assert tensor.numpy() is tensor.numpy()
    assert tensor.numpy().flags.aligned and not tensor.numpy().flags.writeable


def test_weights_in_typed_fields_load(write, dense, weight):
    dense.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", 1, weight.shape, weight.ravel()))
    np.testing.assert_array_equal(loaded_weight(write(dense)), weight)


def test_external_weights_are_mapped(write, dense, weight, tmp_path):
    put(tmp_path / "w.bin", split(dense, "w.bin", offset=64))
    array = base = loaded_weight(write(dense))
    while isinstance(base, np.ndarray):
        base = base.base
    assert isinstance(base.obj, mmap.mmap)
    np.testing.assert_array_equal(array, weight)


@pytest.mark.parametrize(
    ("location", "file", "offset"),
    [
        ("w.bin", "w.bin", 3),
        ("./w.bin", "w.bin", 0),
        ("weights/w.bin", "weights/w.bin", 0),
        ("weights\\w.bin", "weights/w.bin", 0),
        ("weights/w.bin", "w.bin", 0),
    ],
)
def test_external_data_is_found(write, dense, weight, tmp_path, monkeypatch, location, file, offset):
    put(tmp_path / file, split(dense, location, offset))
    path = write(dense)
    assert model_files(tmp_path) == (path, {location: tmp_path / file})
    monkeypatch.chdir(tmp_path)
    array = loaded_weight(path.name)
    assert array.flags.aligned
    np.testing.assert_array_equal(array, weight)


def test_one_file_never_stands_in_for_two(write, dense, tmp_path, refusal):
    put(tmp_path / "w.bin", split(dense, "a/w.bin"))
    twin = dense.graph.initializer.add()
    twin.CopyFrom(dense.graph.initializer[0])
    twin.name, twin.external_data[0].value = "v", "b/w.bin"
    assert "'a/w.bin' and 'b/w.bin'" in refusal(load_model, write(dense))


def test_a_folder_and_a_zip_load_despite_litter(dense, weight, tmp_path):
    data = split(dense, "gewichte ü.bin")
    members = {
        "export/Model.ONNX": dense.SerializeToString(),
        "export/gewichte ü.bin": data,
        "export/._Model.ONNX": b"resource fork",
        "__MACOSX/export/Model.ONNX": b"resource fork",
    }
    for name, content in members.items():
        put(tmp_path / "folder" / name, content)
    for path in (tmp_path / "folder", put(tmp_path / "export.ZIP", zipped(members))):
        np.testing.assert_array_equal(loaded_weight(path), weight)


@pytest.mark.parametrize("shared", [False, True], ids=["own blobs", "blobs shared among repositories"])
def test_a_hugging_face_snapshot_loads(dense, weight, tmp_path, shared):
    repository = tmp_path / "hub" / "models--org--name"
    snapshot = repository / "snapshots" / "0123" / "onnx"
    snapshot.mkdir(parents=True)
    data = split(dense, "model.onnx_data")
    for name, blob, content in (
        ("model.onnx", "aa", dense.SerializeToString()),
        ("model.onnx_data", "bb", data),
    ):
        file = put(repository / "blobs" / blob, content)
        if shared:
            file.replace(put(tmp_path / "hub" / "blobs" / blob / "hash", b""))
            file.symlink_to(f"../../blobs/{blob}/hash")
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    for path in (snapshot / "model.onnx", snapshot.parent):
        np.testing.assert_array_equal(loaded_weight(path), weight)


def test_a_linked_model_finds_the_data_beside_its_target(write, dense, weight, tmp_path):
    put(tmp_path / "v3" / "w.bin", split(dense, "w.bin"))
    (tmp_path / "latest.onnx").symlink_to(write(dense, "v3/model.onnx"))
    np.testing.assert_array_equal(loaded_weight(tmp_path / "latest.onnx"), weight)


@pytest.mark.parametrize("folder", ["upload", "hub/repository/snapshots/0123"])
@pytest.mark.parametrize(
    "location", ["../other.bin", "..\\other.bin", "ABSOLUTE", "C:\\other.bin", "link.bin"]
)
def test_nothing_outside_the_models_folder_is_read(write, dense, tmp_path, refusal, folder, location):
    other = (tmp_path / folder).parent / "other.bin"
    put(other, split(dense, location.replace("ABSOLUTE", str(other))))
    path = write(dense, f"{folder}/model.onnx")
    (path.parent / "link.bin").symlink_to(other)
    assert "outside the model's folder" in refusal(load_model, path)
    assert "outside the model's folder" in refusal(model_files, path)


def test_a_constant_in_a_function_reads_nothing_outside_either(write, dense, tmp_path, refusal):
    put(tmp_path / "other.bin", split(dense, "../other.bin"))
    constant = onnx.helper.make_node("Constant", [], ["c"], value=dense.graph.initializer.pop())
    dense.functions.append(onnx.helper.make_function("local", "F", [], ["c"], [constant], dense.opset_import))
    dense.graph.node.append(onnx.helper.make_node("F", [], ["w"], domain="local"))
    assert "outside the model's folder" in refusal(load_model, write(dense, "upload/model.onnx"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "needs the external data file 'w.bin', which is missing"),
        (b"\0" * 100, "'w.bin' is truncated: it has 100 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "'w.bin' is a Git LFS pointer"),
    ],
)
def test_unusable_external_data_is_named(write, dense, tmp_path, refusal, content, expected):
    split(dense, "w.bin")
    if content is not None:
        put(tmp_path / "w.bin", content)
    assert expected in refusal(load_model, write(dense))


def link_member():
    member = zipfile.ZipInfo("w.bin")
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


REFUSED = {
    "is empty": b"",
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n",
    "is a PyTorch checkpoint, which": zipped({"archive/data.pkl": b""}),
    "is a PyTorch checkpoint or another pickle": pickle.dumps({"weight": [1.0]}, protocol=2),
    "is a web page": b"\n<!DOCTYPE html><html></html>",
    "is a safetensors file": b'\x02\0\0\0\0\0\0\0{"w":{}}',
    "is a NumPy archive": zipped({"x.npy": b""}),
    "is an archive but not a zip": b"\x1f\x8b\x08\0",
    "is not an ONNX model": b"some notes about the model",
    "holds no .onnx file": zipped({"README.md": b""}),
    "holds 2 models ('a.onnx', 'b/c.onnx')": zipped({"a.onnx": b"", "b/c.onnx": b""}),
    "is a truncated or damaged zip": zipped({"a.onnx": bytes(100)})[:-30],
    "holds '../a.onnx', a path that leads out": zipped({"../a.onnx": b""}),
    "holds the link 'w.bin'": zipped({"a.onnx": b"", link_member(): b"../w.bin"}),
}


@pytest.mark.parametrize("expected", REFUSED)
def test_what_is_no_model_is_called_what_it_is(tmp_path, refusal, expected):
    assert f"'model.onnx' {expected}" in refusal(load_model, put(tmp_path / "model.onnx", REFUSED[expected]))


def test_a_missing_file_is_named(tmp_path, refusal):
    assert refusal(load_model, tmp_path / "typo.onnx") == "There is no file or folder 'typo.onnx'."


def test_a_file_cut_anywhere_is_called_truncated(dense, tmp_path, refusal):
    del dense.opset_import[1:]
    data = dense.SerializeToString()
    for size in [*range(1, len(data), 251), *range(len(data) - 12, len(data))]:
        assert "truncated" in refusal(load_model, put(tmp_path / "model.onnx", data[:size]))


def test_a_weight_with_too_little_data_is_named(write, dense, refusal):
    dense.graph.initializer[0].dims[0] = 10**9
    assert "the data of 'w' does not fit" in refusal(load_model, write(dense))


@pytest.mark.parametrize(
    ("limit", "expected"), [("MAX_UNPACKED_BYTES", "2,000 bytes"), ("MAX_ARCHIVE_MEMBERS", "2 files")]
)
def test_an_archive_over_a_limit_is_refused(tmp_path, refusal, monkeypatch, limit, expected):
    monkeypatch.setattr(limits, limit, 1)
    path = put(tmp_path / "big.zip", zipped({"a.onnx": bytes(1000), "b.bin": bytes(1000)}))
    assert f"{expected}, and the limit is 1." in refusal(load_model, path, error=CannotRunError)


def test_the_limits_import_without_onnx():
    code = "import sys, halfcheck.service.audit.models.limits; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_name_that_is_not_utf8_is_refused(dense, tmp_path, refusal):
    damaged = dense.SerializeToString().replace(b"fc", b"f\xff", 1)
    assert "is not UTF-8" in refusal(load_model, put(tmp_path / "model.onnx", damaged))


@pytest.mark.parametrize("external", [False, True])
def test_a_streamed_model_has_the_same_weights(tmp_path, external):
    weight = np.random.default_rng(0).standard_normal((600, 512), np.float32)
    model = parse("g (float[N,600] x) => (float[N,512] y) { y = MatMul(x, w) }", w=weight)
    ir.save(model, tmp_path / "model.onnx", external_data="weights" if external else None)
    streamed = load_model(tmp_path / "model.onnx", streamed=True).model.graph.initializers["w"].const_value
    for _ in range(2):
        np.testing.assert_array_equal(streamed.numpy(), weight)
