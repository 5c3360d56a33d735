"""Times an audit with its repair beside one plain run of the model, and beside AutoCast. Linux only.

    python -m benchmarks.speed FOLDER [NAME...] [--autocast ENVIRONMENT]

FOLDER is the one that `benchmarks.models` filled, and ENVIRONMENT the one that `benchmarks.autocast` made.
AutoCast's model is left in FOLDER, for `benchmarks.accuracy` to score.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.autocast import autocast_command
from benchmarks.models import NAMES
from benchmarks.processes import audit_command, floor_command, measure

_BOUNDS = """
import sys, time, numpy
from halfcheck.rewrites.bounds import analyse
from halfcheck.service.audit.inputs.domain import domain_of
from halfcheck.service.audit.inputs.scenario import Scenario
from halfcheck.service.audit.models.load import load_model
model = load_model(sys.argv[1]).model
domain = domain_of(model, [Scenario("", dict(numpy.load(sys.argv[2])))], {}, {})
started = time.perf_counter()
analyse(model, domain)
print(time.perf_counter() - started)
"""
_COLUMNS = (
    *("Model", "Floor", "Audit", "Time / floor", "Memory / floor", "First verdict / floor"),
    *("No repair / floor", "Bounds / floor", "One core / two", "AutoCast", "AutoCast / audit"),
)
_REPEAT_UNDER_S, _ONE_CORE_UNDER_S = 10, 30


def row(folder: Path, autocast: Path | None, scratch: Path) -> list[str]:
    model, sample = folder / "model.onnx", folder / "plan.npz"
    command = audit_command(model, [sample], scratch / "fixed.onnx")
    floor, audit = measure(floor_command(model, sample), repeats=3), measure(command)
    if audit.seconds < _REPEAT_UNDER_S:
        audit = min(audit, measure(command), key=lambda cost: cost.seconds)
    plain = audit_command(model, [sample], scratch / "plain.onnx")
    unrepaired = measure([*plain, "--rewrites", "none"], allowed=(0, 1))
    bounds = float(subprocess.check_output([sys.executable, "-c", _BOUNDS, model, sample]))
    cells = [folder.name, *(f"{cost.seconds:.1f} s, {cost.megabytes:,.0f} MB" for cost in (floor, audit))]
    cells += [f"{audit.seconds / floor.seconds:.1f}x", f"{audit.megabytes / floor.megabytes:.1f}x"]
    cells += [
        f"{time / floor.seconds:.1f}x" for time in (audit.first_line_seconds, unrepaired.seconds, bounds)
    ]
    if audit.seconds < _ONE_CORE_UNDER_S:
        one_core = measure(["taskset", "--cpu-list", "0", *command])
        cells.append(f"{one_core.seconds / audit.seconds:.1f}x")
    else:
        cells.append("not run")
    if autocast is None:
        return [*cells, "not run", ""]
    other = measure(autocast_command(autocast, model, sample, folder / "autocast.onnx"))
    return [
        *cells,
        f"{other.seconds:.0f} s, {other.megabytes:,.0f} MB",
        f"{other.seconds / audit.seconds:.1f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES)
    parser.add_argument("--autocast", type=Path, metavar="ENVIRONMENT")
    arguments = parser.parse_args()
    print(f"| {' | '.join(_COLUMNS)} |")
    print("|---" * len(_COLUMNS) + "|")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            print(
                f"| {' | '.join(row(arguments.folder / name, arguments.autocast, Path(scratch)))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
