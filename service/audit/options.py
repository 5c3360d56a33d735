"""What a caller can ask of an audit."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, StringConstraints

from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.report.tasks import OutputKind

if TYPE_CHECKING:
    from halfcheck.rewrites.rule import Rule

Progress = Callable[[str, float], None]
"""Called with the stage that is starting and the share of the audit that is done, from 0 to 1."""

MOST_STEPS = 10_000

DeviceName = Literal["auto", "none", "webgpu", "cuda", "tensorrt", "migraphx"]
PredictedDevice = Literal["webgpu", "cuda"]
Tolerance = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Pattern = Annotated[str, Field(min_length=1)]
Label = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")
]


class AuditSettings(BaseModel):
    """The options that name no file, and so mean the same locally and on a server."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    pick: Pattern | None = Field(
        default=None, description="Which model of a folder or a zip archive, by its path, file name or stem."
    )
    dims: dict[str, PositiveInt] = Field(
        default={}, description="Sizes of dynamic dimensions in generated inputs."
    )
    devices: list[DeviceName] = Field(
        default=["auto"], description="GPU providers to run on. A named one must run."
    )
    predict: list[PredictedDevice] = Field(
        default=[],
        description="Devices to target without running them: numbers simulated, placement predicted.",
    )
    rewrites: Literal["auto", "none"] | list[str] = Field(
        default="auto",
        description="`auto` plans a repair. A list applies exactly those rules and nothing else.",
    )
    tolerance: Tolerance = Field(
        default=0.01, description="Largest relative L2 error that an output may have."
    )
    output_tolerances: dict[str, Tolerance] = Field(
        default={}, description="Tolerances of single outputs, by name."
    )
    precision: Literal["fp16", "bf16"] = Field(
        default="fp16", description="bf16 is simulated, and runs on no device."
    )
    seed: NonNegativeInt = Field(default=0, description="Seeds generated inputs and the model's random ops.")
    ranges: dict[str, tuple[FiniteFloat, FiniteFloat]] = Field(
        default={}, description="The lowest and highest value of an input, for proofs and searches."
    )
    max_dims: dict[str, PositiveInt] = Field(
        default={}, description="The largest size of a dynamic dimension, for proofs and searches."
    )
    keep_fp32: list[Pattern] = Field(
        default=[], description="Nodes, by name or op type, that stay in fp32. `*` stands for any text."
    )
    io: Literal["keep", "half"] = Field(
        default="keep", description="`half` gives the fixed model half-precision float inputs and outputs."
    )
    opset: PositiveInt | None = Field(default=None, description="Raises the fixed model's opset to this.")
    budget: PositiveInt = Field(
        default=300, description="Seconds that the search for a repair may take. Its best so far is kept."
    )
    steps: Annotated[int, Field(gt=0, le=MOST_STEPS)] | None = Field(
        default=None, description="Steps to run. By default a few if outputs are fed back, and else one."
    )
    feedback: dict[Pattern, Pattern] = Field(
        default={}, description="Outputs, each with the input that gets it in the next step."
    )
    output_kinds: dict[str, OutputKind] = Field(
        default={}, description="What outputs are, by name. The kinds of the others are guessed."
    )
    name: Label | None = Field(
        default=None, description="Groups the audits of one model, in place of its file's name."
    )
    labels: dict[Label, Label] = Field(
        default={}, max_length=20, description="Facts to keep, such as a commit."
    )


class AuditOptions(AuditSettings):
    """Settings, and the files that an audit reads and writes."""

    inputs: list[Path] = Field(
        default=[], description="Sample files or folders. Without any, inputs are generated."
    )
    reference: Path | None = Field(
        default=None, description="The fp32 model that this one was made from, and is judged against."
    )
    preprocessor: Path | None = Field(
        default=None, description="A folder with the tokenizer or preprocessor files, if not the model's own."
    )
    save_inputs: Path | None = Field(default=None, description="A folder that gets the samples as tensors.")
    fixed: Path | None = Field(default=None, description="Where to write the fixed model.")
    reproducers: Path | None = Field(
        default=None, description="A folder that gets one subfolder per error finding."
    )


def check_settings(settings: AuditSettings) -> None:
    """Refuse options that make no sense for any model. Light enough for a server to call."""
    if isinstance(settings.rewrites, list):
        named_rules(settings.rewrites)
    if settings.precision == "bf16":
        devices = set(settings.devices) - {"auto", "none"} or settings.predict
        if devices:
            raise UnusableInputError("bf16 is only simulated: it takes no devices.")


def named_rules(names: Iterable[str]) -> list["Rule"]:
    # Imported late: it loads onnx, which a server otherwise never needs.
    from halfcheck.rewrites.registry import RULES

    rules = []
    for name in names:
        if name not in RULES:
            close = get_close_matches(name.lower(), RULES, n=1)
            hint = f"did you mean '{close[0]}'?" if close else f"the rules are {', '.join(RULES)}."
            raise UnusableInputError(f"There is no rule named {name!r}; {hint}")
        rules.append(RULES[name])
    return rules
