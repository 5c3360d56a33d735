"""Prints the dependencies of an image variant, `cpu` or `cuda`. Run it beside pyproject.toml."""

import sys
import tomllib
from pathlib import Path


def requirements(variant: str) -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    wanted: list[str] = project["dependencies"] + project["optional-dependencies"]["preprocess"]
    if variant == "cpu":
        return wanted
    if variant != "cuda":
        sys.exit(f"VARIANT must be cpu or cuda, not {variant!r}.")
    # Both packages install the same module, so one replaces the other. The extras bring NVIDIA's libraries.
    pins = Path("constraints.txt").read_text().splitlines()
    pin = next(line for line in pins if line.startswith("onnxruntime=="))
    others = [each for each in wanted if not each.startswith("onnxruntime")]
    return [*others, pin.replace("onnxruntime", "onnxruntime-gpu[cuda,cudnn]")]


if __name__ == "__main__":
    print("\n".join(requirements(sys.argv[1])))
