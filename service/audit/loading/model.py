"""Loads a model file into the prepared form that rules, the simulator and reports rely on."""

import mmap
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.loading import wire
from halfcheck.service.audit.loading.describe import describe
from halfcheck.service.audit.loading.functions import inline_functions
from halfcheck.service.audit.loading.inference import typed_model
from halfcheck.service.audit.loading.locate import model_file
from halfcheck.service.audit.loading.opsets import check_opsets, unify_default_domain
from halfcheck.service.audit.loading.prepare import prepare
from halfcheck.service.audit.loading.weights import Weights
from halfcheck.service.audit.report import ModelInfo


@dataclass(frozen=True)
class LoadedModel:
    model: ir.Model
    """Prepared: see `load_model`."""
    info: ModelInfo
    notes: list[str]
    """What was adjusted while reading."""


def load_model(path: str | PathLike[str]) -> LoadedModel:
    """Read an .onnx file, or the one model in a folder or zip archive."""
    with model_file(Path(path)) as file:
        proto = _parse(file)
        unify_default_domain(proto)
        node_count = inline_functions(proto)
        notes = check_opsets(proto)
        weights = Weights(file)
        weights.embed_sparse(proto)
        notes += prepare(proto)
        model, type_notes = typed_model(proto, weights.take(proto))
    return LoadedModel(model, describe(model, file.name, node_count), notes + type_notes)


def _parse(file: Path) -> onnx.ModelProto:
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return onnx.load_model_from_string(wire.without_weights(data))
    except (OSError, ValueError, DecodeError):
        raise UnusableInputError(f"'{file.name}' is not an ONNX model.") from None
