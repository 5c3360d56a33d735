"""The multipart forms. Their fields are named like the command line's flags.

Routes read them by hand, because FastAPI would take in a whole upload before a full queue could refuse it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeVar, get_origin

from fastapi import Request, UploadFile
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from starlette import datastructures

from halfcheck.service.api.problems import describe_invalid
from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.options import AuditSettings, DeviceName, PredictedDevice, Tolerance
from halfcheck.service.audit.report import Report
from halfcheck.service.gate import Policy
from halfcheck.service.jobs.submission import Part
from halfcheck.service.settings import format_size
from halfcheck.service.storage.errors import TooLargeError

Form = TypeVar("Form", bound="_Form")

# Each file holds a descriptor, and each text field memory, until the request ends.
_MAX_FILES = 500
_MAX_FIELDS = 10_000
_LARGEST_FIELD = 16 * 1024
_LARGEST_POLICY = 10**6
_LARGEST_BASELINE = 200 * 10**6
_FORM_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded", "")
_NOT_A_FORM = "The body must be a multipart form, as curl -F sends."

_Stored = Annotated[str, StringConstraints(pattern="^.+=[0-9a-f]{64}$")]
_Assignment = Annotated[str, StringConstraints(pattern="^.+=.+$")]


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    policy: UploadFile | str | None = None
    """A gate policy in TOML, as a file or as text."""
    gate: Literal["original", "fixed"] | None = None
    """The model that the gate judges. It overrides the policy."""
    tolerance: Tolerance | None = None
    """Largest relative L2 error of an output. It overrides the policy. The default is 0.01."""
    fail_on_fallback: bool = False
    """Fail the gate when a node falls back to the CPU, unless the policy allows it."""

    @classmethod
    def openapi(cls, *, required: bool) -> dict[str, Any]:
        content = {"multipart/form-data": {"schema": cls.model_json_schema()}}
        return {"requestBody": {"required": required, "content": content}}

    def gate_policy(self, default: Policy) -> Policy:
        stated = default
        if isinstance(self.policy, str):
            stated = Policy.from_toml(self.policy)
        elif self.policy:
            stated = Policy.from_toml(_text(self.policy, "policy", _LARGEST_POLICY))
        return stated.model_copy(
            update={
                "tolerance": self.tolerance or stated.tolerance,
                "gate": self.gate or stated.gate,
                "allowed_fallbacks": (stated.allowed_fallbacks or [])
                if self.fail_on_fallback
                else stated.allowed_fallbacks,
            }
        )


class AuditForm(_Form):
    model: list[UploadFile] = []
    """The ONNX file and any external data files, or one zip that holds them."""
    inputs: list[UploadFile] = []
    """Sample files. Without any, inputs are generated."""
    model_upload: list[_Stored] = []
    """`NAME=SHA256`: an earlier upload, as one of the model's files."""
    inputs_upload: list[_Stored] = []
    """`NAME=SHA256`: an earlier upload, as a sample file."""
    dim: list[_Assignment] = []
    """`NAME=N`: the size of a dynamic dimension in generated inputs."""
    device: list[DeviceName] = ["auto"]
    """GPU providers to run on. A named one must run."""
    predict: list[PredictedDevice] = []
    """Devices to target without running them."""
    rewrites: list[str] = ["auto"]
    """`auto`, `none`, or names of rules, repeated or with commas between them."""
    output_tolerance: list[_Assignment] = []
    """`NAME=ERROR`: the tolerance of one output."""
    precision: Literal["fp16", "bf16"] = "fp16"
    seed: int = Field(0, ge=0)
    fixed_name: str | None = None
    """The file name of the fixed model. Above 2 GB, the model refers to its weights as this plus `.data`."""

    def model_parts(self) -> list[Part]:
        return _parts(self.model, self.model_upload)

    def input_parts(self) -> list[Part]:
        return _parts(self.inputs, self.inputs_upload)

    def settings(self) -> AuditSettings:
        rules = [name.strip() for names in self.rewrites for name in names.split(",") if name.strip()]
        values = {
            "dims": dict(dim.rsplit("=", 1) for dim in self.dim),
            "devices": self.device,
            "predict": self.predict,
            "rewrites": rules[0] if rules in (["auto"], ["none"]) else rules or "auto",
            "output_tolerances": dict(entry.rsplit("=", 1) for entry in self.output_tolerance),
            "precision": self.precision,
            "seed": self.seed,
        }
        try:
            return AuditSettings.model_validate(values)
        except ValidationError as error:
            raise UnusableInputError(describe_invalid(error.errors()[0])) from error


class GateForm(_Form):
    baseline: UploadFile | None = None
    """An earlier JSON report. Only what has become worse since then fails the gate."""
    baseline_id: str | None = None
    """An earlier audit on this server, in place of `baseline`."""

    def baseline_report(self) -> Report | None:
        if self.baseline is None:
            return None
        if self.baseline_id:
            raise UnusableInputError("Send either baseline or baseline_id, not both.")
        try:
            return Report.model_validate_json(_text(self.baseline, "baseline", _LARGEST_BASELINE))
        except ValidationError as error:
            raise UnusableInputError("The baseline is not a Halfcheck JSON report.") from error


@asynccontextmanager
async def read_form(request: Request, kind: type[Form]) -> AsyncIterator[Form]:
    """The form, whose files are on disk until the block ends."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() not in _FORM_TYPES:
        raise UnusableInputError(_NOT_A_FORM)
    async with request.form(
        max_files=_MAX_FILES, max_fields=_MAX_FIELDS, max_part_size=_LARGEST_FIELD
    ) as data:
        fields = {
            name: _field(kind, name, values) for name in data if (values := _filled(data.getlist(name)))
        }
        try:
            form = kind.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            if "Expected UploadFile" in first["msg"]:
                name = first["loc"][0]
                raise UnusableInputError(f"{name} must be a file, as in curl -F {name}=@FILE.") from error
            raise UnusableInputError(describe_invalid(first)) from error
        yield form


def _filled(values: list[datastructures.UploadFile | str]) -> list[datastructures.UploadFile | str]:
    """Browsers also send the fields that were left empty."""
    return [value for value in values if (value if isinstance(value, str) else value.filename or value.size)]


def _field(kind: type[_Form], name: str, values: list[datastructures.UploadFile | str]) -> object:
    if name not in kind.model_fields:
        if not name.isprintable():
            raise UnusableInputError(_NOT_A_FORM)
        close = get_close_matches(name, kind.model_fields, n=1)
        hint = (
            f"did you mean {close[0]!r}?"
            if close
            else f"the fields are {', '.join(sorted(kind.model_fields))}."
        )
        raise UnusableInputError(f"There is no field {name[:80]!r}; {hint}")
    if get_origin(kind.model_fields[name].annotation) is list:
        return values
    if len(values) > 1:
        raise UnusableInputError(f"{name} was given more than once.")
    return values[0]


def _parts(files: list[UploadFile], stored: list[str]) -> list[Part]:
    sent = [Part(file.filename or "", file.file) for file in files]
    return sent + [Part(*entry.rsplit("=", 1)) for entry in stored]


def _text(file: UploadFile, what: str, limit: int) -> str:
    if (file.size or 0) > limit:
        raise TooLargeError(f"The {what} is larger than {format_size(limit)}.")
    try:
        return file.file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UnusableInputError(f"The {what} is not UTF-8 text.") from error
