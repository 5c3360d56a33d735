"""One set of values for a model's inputs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sample:
    name: str
    feeds: dict[str, Any]
    """By input name, in the model's declared types: an array, or a list of arrays for a sequence."""
    generated: bool = False
