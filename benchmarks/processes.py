"""Times whole processes."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HALFCHECK = Path(sys.executable).with_name("halfcheck")

_LOAD_AND_RUN = """
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The peak resident memory of the largest process involved."""


def measure(command: Sequence[str | Path], repeats: int = 1) -> Cost:
    """The fastest of the runs."""
    costs = []
    for _ in range(repeats):
        started = time.perf_counter()
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        # An installed package has its bytecode, so a checkout must be allowed to keep it too.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"Exit status {process.returncode}: {' '.join(map(str, command))}")
        costs.append(Cost(time.perf_counter() - started, usage.ru_maxrss / 1024))
    return min(costs, key=lambda cost: cost.seconds)


def floor_command(model: Path, sample: Path) -> list[str | Path]:
    """The least that any tool must do: load the model and run it once."""
    return [sys.executable, "-c", _LOAD_AND_RUN, model, sample]


def audit_command(model: Path, samples: Sequence[Path], fixed: Path) -> list[str | Path]:
    """It succeeds only if the fixed model is verified."""
    inputs = [argument for sample in samples for argument in ("--inputs", sample)]
    return [HALFCHECK, "audit", model, *inputs, "--fixed", fixed, "--device", "none", "--gate", "fixed"]
