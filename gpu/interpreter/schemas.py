"""The operators that the installed ONNX Runtime knows, which are more than the ONNX standard's."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnxruntime as ort


@dataclass(frozen=True)
class Signature:
    """The type variable of each input and output, and the types that each variable allows."""

    inputs: list[str]
    outputs: list[str]
    allowed: dict[str, list[str]]


@cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in ort.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas


def first_opset(domain: str, op_type: str) -> int | None:
    """The opset that introduced an op, or None if ONNX Runtime does not know it."""
    return min((schema.since_version for schema in _schemas().get((domain, op_type), [])), default=None)


@cache
def newest_opset(domain: str = "") -> int | None:
    """The newest opset of a domain that ONNX Runtime loads, or None if it does not know the domain."""
    versions = (s.since_version for key, group in _schemas().items() if key[0] == domain for s in group)
    return max(versions, default=None)


def newest_ir_version() -> int:
    """The IR version of the ONNX release that ONNX Runtime's newest opset came with."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", newest_opset() or 1)], True)


@cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    usable = [schema for schema in _schemas().get((domain, op_type), []) if schema.since_version <= opset]
    if not usable:
        return None
    schema = max(usable, key=lambda schema: schema.since_version)
    return Signature(
        inputs=[parameter.typeStr for parameter in schema.inputs],
        outputs=[parameter.typeStr for parameter in schema.outputs],
        allowed={c.type_param_str: list(c.allowed_type_strs) for c in schema.type_constraints},
    )
