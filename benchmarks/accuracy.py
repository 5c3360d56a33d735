"""Repairs each model from its one short sample, and scores the result on the three that it never saw.

    python -m benchmarks.accuracy FOLDER [NAME...]

FOLDER is the one that `benchmarks.models` filled. Where `benchmarks.autocast` has left a model there, it is
scored the same way: in simulated fp16, against the original run whole in ONNX Runtime in fp32.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import NAMES, SAMPLE_FILES
from halfcheck.gpu.interpreter.schedule import Schedule
from halfcheck.gpu.providers.cpu import run_file
from halfcheck.gpu.simulation.program import Program
from halfcheck.service.audit import AuditOptions, audit
from halfcheck.service.audit.compare import metrics
from halfcheck.service.audit.models.load import load_model
from halfcheck.service.audit.repair import shares
from halfcheck.service.audit.report import figures

Test = tuple[dict[str, Any], dict[str, Any]]


def score(path: Path, tests: list[Test]) -> list[str]:
    """The worst error, the worst row, and the MatMuls and Convs in fp16."""
    if not path.exists():
        return ["no model"] * 3
    model = load_model(path).model
    program = Program(Schedule(model))
    outputs = metrics.worst(
        [metrics.Judge().assess(expected, program.attempt(feeds)) for feeds, expected in tests]
    )
    matmuls = shares.matmuls(model)
    share = f"{sum(map(shares.in_half, matmuls))} of {len(matmuls)}"
    if any(output.shape != output.reference_shape for output in outputs):
        return ["length changes", "", share]
    if any(output.new_non_finite for output in outputs):
        return ["non-finite", "", share]
    worst_row = max(output.worst_row or 0 for output in outputs)
    return [figures.error(metrics.largest_error(outputs)), figures.error(worst_row), share]


def row(folder: Path) -> list[str]:
    plan, *test_files = (folder / name for name in SAMPLE_FILES)
    samples = [dict(np.load(file)) for file in test_files]
    tests = [(feeds, run_file(folder / "model.onnx", feeds) or {}) for feeds in samples]
    with tempfile.TemporaryDirectory() as scratch:
        fixed = Path(scratch, "fixed.onnx")
        report = audit(folder / "model.onnx", AuditOptions(inputs=[plan], devices=["none"], fixed=fixed))
        return [folder.name, report.verdict, *score(fixed, tests), *score(folder / "autocast.onnx", tests)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES)
    arguments = parser.parse_args()
    print("| Model | Verdict | Error | Worst row | In fp16 | AutoCast: error | Worst row | In fp16 |")
    print("|---" * 8 + "|")
    for name in arguments.names:
        print(f"| {' | '.join(row(arguments.folder / name))} |", flush=True)


if __name__ == "__main__":
    main()
