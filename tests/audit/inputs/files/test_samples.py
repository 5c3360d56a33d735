import base64
import io
import json
import os
import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

from halfcheck.service.audit import CannotRunError
from halfcheck.service.audit.models import limits
from tests.audit.inputs.support import load_samples
from tests.support import parse

PAIR = parse("g (int64[B,S] ids, float[B,2] x) => (float[B,2] y) { y = Neg(x) }")
FEEDS = {"ids": np.array([[2**53 + 1, 0, 5]]), "x": np.array([[0.5, -3.0]], np.float32)}
LISTS = {name: array.tolist() for name, array in FEEDS.items()}


def single(type_):
    return parse(f"g ({type_} x) => ({type_} y) {{ y = Identity(x) }}")


def npz(folder, name="s.npz", *unnamed, **arrays):
    with (folder / name).open("wb") as stream:
        np.savez(stream, *unnamed, **arrays)
    return [folder / name]


def as_json(folder, content, encoding="utf-8"):
    (folder / "s.json").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return [folder / "s.json"]


def as_polygraphy(folder):
    def encode(array):
        np.save(buffer := io.BytesIO(), array)
        return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}

    return as_json(folder, [{name: encode(array) for name, array in FEEDS.items()}])


def as_safetensors(folder):
    safetensors.numpy.save_file(FEEDS, folder / "s.safetensors")
    return [folder / "s.safetensors"]


def as_npy_files(folder):
    for name, array in FEEDS.items():
        np.save(folder / f"{name}.npy", array)
    return sorted(folder.iterdir(), reverse=True)


def as_test_data(folder, name="test_data_set_0", feeds=FEEDS, named=False):
    (folder / name).mkdir()
    for index, (key, array) in enumerate(reversed(feeds.items()) if named else feeds.items()):
        tensor = onnx.numpy_helper.from_array(array, key if named else None)
        onnx.save_tensor(tensor, folder / name / f"input_{index}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(-feeds["x"], "y"), folder / name / "output_0.pb")
    return [folder]


def as_zip(folder):
    return [shutil.make_archive(folder / "data", "zip", as_test_data(folder)[0], "test_data_set_0")]


FORMATS = {
    "npz": lambda folder: npz(folder, **FEEDS),
    "upper case": lambda folder: npz(folder, "Données.NPZ", **FEEDS),
    "npz without names": lambda folder: npz(folder, "s.npz", *FEEDS.values()),
    "big-endian": lambda folder: npz(folder, ids=FEEDS["ids"].astype(">i8"), x=FEEDS["x"].astype(">f4")),
    "json": lambda folder: as_json(folder, LISTS),
    "json from PowerShell": lambda folder: as_json(folder, LISTS, "utf-16"),
    "polygraphy": as_polygraphy,
    "safetensors": as_safetensors,
    "npy files": as_npy_files,
    "npy folder": lambda folder: [as_npy_files(folder)[0].parent],
    "test data": as_test_data,
    "test data with names": lambda folder: as_test_data(folder, named=True),
    "test data files": lambda folder: sorted(as_test_data(folder)[0].rglob("*.pb")),
    "zip": as_zip,
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_sample(tmp_path, form):
    (sample,), _ = load_samples(FORMATS[form](tmp_path), PAIR)
    assert list(sample.feeds) == ["ids", "x"] and sample.source == "given"
    for name, array in FEEDS.items():
        np.testing.assert_array_equal(sample.feeds[name], array, strict=True)


def test_a_folders_samples_come_in_counting_order_and_other_files_are_skipped(tmp_path):
    for number in (10, 2):
        as_test_data(tmp_path, f"set_{number}", FEEDS | {"ids": np.array([[number]])})
    npz(tmp_path, "expected.npz", y=FEEDS["x"])
    (tmp_path / "._litter.npz").touch()
    samples, notes = load_samples([tmp_path], PAIR)
    assert [(sample.name, sample.feeds["ids"].item()) for sample in samples] == [("set_2", 2), ("set_10", 10)]
    assert "no samples: 'expected.npz', 'set_2/output_0.pb'" in notes[0]


def test_samples_get_distinct_names(tmp_path):
    paths = as_json(tmp_path, [LISTS, LISTS]) + npz(tmp_path, **FEEDS) * 2
    assert [s.name for s in load_samples(paths, PAIR)[0]] == ["s.json #1", "s.json #2", "s.npz", "s.npz_2"]


def test_each_npy_is_a_sample_of_a_model_with_one_input(tmp_path):
    for number in (1, 2):
        np.save(tmp_path / f"photo{number}.npy", np.float32([number]))
    np.save(tmp_path / "expected.npy", np.float32([9]))
    for paths in ([tmp_path], sorted(tmp_path.iterdir())):
        assert [s.feeds["x"].item() for s in load_samples(paths, single("float[1]"))[0]] == [1, 2]


def test_types_batches_and_extra_keys_are_adjusted_with_one_note_each(tmp_path):
    paths = npz(tmp_path, ids=np.int32([1, 2]), x=np.float64([[1, 2]]), labels=[0]) * 2
    samples, notes = load_samples(paths, PAIR)
    np.testing.assert_array_equal(samples[0].feeds["ids"], np.int64([[1, 2]]), strict=True)
    assert samples[0].feeds["x"].dtype == np.float32
    expected = ["Ignored 'labels'", "from int32 to int64", "no batch dimension", "from float64 to float32"]
    assert all(part in note for part, note in zip(expected, notes, strict=True))


@pytest.mark.parametrize(
    ("type_", "given", "expected"),
    [
        ("bool[2]", np.array([1, 0]), np.array([True, False])),
        ("int64[2]", np.array([1.0, -2.0]), np.array([1, -2])),
        ("float", np.float32([2]), np.array(2, np.float32)),
        ("float16[1]", np.float32([-np.inf]), np.float16([-np.inf])),
        ("string[1]", np.array(["é"]), np.array(["é"], object)),
        ("bfloat16[1]", np.array([3], ml_dtypes.bfloat16), np.array([3], ml_dtypes.bfloat16)),
    ],
)
def test_lossless_conversions(tmp_path, type_, given, expected):
    (sample,), _ = load_samples(npz(tmp_path, x=given), single(type_))
    np.testing.assert_array_equal(sample.feeds["x"], expected, strict=True)


def test_sequences_optional_inputs_and_defaults(tmp_path):
    model = parse("g (seq(float[N]) s, optional(float[1]) o, float w = {1}) => (float y) { y = Neg(w) }")
    first, second = load_samples(as_json(tmp_path, [{"s": [[1], [2, 3]]}, {"s": [[1]], "w": 4}]), model)[0]
    assert list(first.feeds) == ["s"] and [item.tolist() for item in first.feeds["s"]] == [[1], [2, 3]]
    assert second.feeds["w"] == 4


@pytest.mark.parametrize(
    ("type_", "given", "expected"),
    [
        ("float[N,3]", np.zeros((2, 4)), "'x' in 's.npz' has the shape [2, 4], and the model expects [N, 3]"),
        ("float[4,3]", np.zeros(3), "has the shape [3], and the model expects [4, 3]"),
        ("int64[1]", np.array([1.5]), "holds 1.5, which the model's int64 cannot hold"),
        ("int32[1]", np.array([2**40]), "int32 cannot hold"),
        ("uint64[1]", np.array([-1]), "holds -1"),
        ("bool[1]", np.array([2]), "holds 2"),
        ("float16[1]", np.float32([1e5]), "float16 cannot hold"),
        ("float[1]", np.array(["1"]), "holds text"),
        ("float[1]", np.array([1j]), "holds complex128"),
        ("float[N]", np.zeros(0), "only empty arrays"),
        ("float[1]", np.array([{}]), "'x' in 's.npz' holds Python objects, which are never unpickled"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(tmp_path, refusal, type_, given, expected):
    assert expected in refusal(load_samples, npz(tmp_path, x=given), single(type_))


def test_a_wrong_name_is_refused_with_both_names(tmp_path, refusal):
    message = refusal(load_samples, npz(tmp_path, tokens=FEEDS["ids"], x=FEEDS["x"]), PAIR)
    assert (
        message == "'s.npz' lacks the input 'ids': the model expects 'ids', 'x', and it gives 'tokens', 'x'."
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"x": [[1, 2], [3]]}', "rows of different lengths"),
        ('{"x": [[1, null]]}', "holds null"),
        ('{"x": [["1,5"]]}', "holds '1,5'"),
        ('{"x": [[1]], "x": [[2]]}', "the key 'x' twice"),
        ('{"x": [[1]', "line 1 column 11"),
        ("[]", "holds no samples"),
        ('[{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]', "a Polygraphy Tensor"),
    ],
)
def test_bad_json_is_refused(tmp_path, refusal, text, expected):
    assert expected in refusal(load_samples, as_json(tmp_path, text), single("float[N,M]"))


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".pb", ".safetensors", ".json", ".pt"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (pickle.dumps([1.0]), "pickle"),
    ],
)
def test_what_is_no_sample_is_called_what_it_is(tmp_path, refusal, suffix, content, expected):
    (path := tmp_path / f"s{suffix}").write_bytes(content)
    assert expected in refusal(load_samples, [path], single("float[N]"))


@pytest.mark.parametrize("form", ["npz", "safetensors", "npy files", "test data files", "zip"])
def test_a_truncated_file_is_refused(tmp_path, refusal, form):
    paths = FORMATS[form](tmp_path)
    os.truncate(paths[0], Path(paths[0]).stat().st_size - 5)
    assert "truncated" in refusal(load_samples, paths, PAIR)


def test_one_unnamed_array_is_not_enough_for_two_inputs(tmp_path, refusal):
    np.save(tmp_path / "batch.npy", FEEDS["x"])
    assert "name each file after its input" in refusal(load_samples, [tmp_path / "batch.npy"], PAIR)


def test_an_npz_over_the_limit_is_refused(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100)
    assert "the limit is 100" in refusal(load_samples, npz(tmp_path, **FEEDS), PAIR, error=CannotRunError)
