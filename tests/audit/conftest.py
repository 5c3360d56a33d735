import numpy as np
import onnx
import onnx_ir as ir
import pytest

from halfcheck.gpu.runtime import cpu_session
from halfcheck.service.audit import UnusableInputError
from halfcheck.service.audit.models.load import load_model
from halfcheck.service.audit.models.save import save_model
from tests.support import parse


@pytest.fixture
def write(tmp_path):
    """Writes a protobuf, an `ir.Model` or a graph in text syntax, and returns the file."""

    def write(model, name="model.onnx", **parse_arguments):
        if isinstance(model, str):
            model = parse(model, **parse_arguments)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((ir.to_proto(model) if isinstance(model, ir.Model) else model).SerializeToString())
        return path

    return write


@pytest.fixture
def load(write):
    return lambda model, **parse_arguments: load_model(write(model, **parse_arguments))


@pytest.fixture
def run(tmp_path):
    """Saves a loaded model and runs the file, which must pass the full checker if it is standard ONNX."""

    def run(model, feeds, *, standard=True):
        path = tmp_path / "saved" / "run.onnx"
        save_model(model, path)
        if standard:
            onnx.checker.check_model(path, full_check=True)
        return cpu_session(path, optimize=False).run(None, feeds)

    return run


@pytest.fixture
def weight():
    return np.random.default_rng(0).standard_normal((64, 48), np.float32)


@pytest.fixture
def dense(weight):
    """A model with one weight that is too large to stay in the protobuf."""
    return ir.to_proto(parse("g (float[N,64] x) => (float[N,48] y) { [fc] y = MatMul(x, w) }", w=weight))


@pytest.fixture
def refusal(tmp_path):
    """Calls a function that must refuse, and returns its sentence."""

    def refusal(function, *arguments, error=UnusableInputError):
        with pytest.raises(error) as raised:
            function(*arguments)
        message = str(raised.value)
        assert "\n" not in message and message.endswith(".")
        assert tmp_path.name not in message and "halfcheck-" not in message
        return message

    return refusal
