"""Times an audit with its repair beside one plain run of the model, and beside AutoCast. Linux only.

    python -m benchmarks.speed FOLDER [NAME...] [--autocast ENVIRONMENT]

FOLDER is the one that `benchmarks.models` filled, and ENVIRONMENT the one that `benchmarks.autocast` made.
AutoCast's model is left in FOLDER, for `benchmarks.accuracy` to score.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.autocast import autocast_command
from benchmarks.models import NAMES
from benchmarks.processes import audit_command, floor_command, measure


def row(folder: Path, autocast: Path | None, scratch: Path) -> list[str]:
    model, sample = folder / "model.onnx", folder / "plan.npz"
    floor = measure(floor_command(model, sample), repeats=2)
    audit = measure(audit_command(model, [sample], scratch / "fixed.onnx"), repeats=2)
    cells = [folder.name, *(f"{cost.seconds:.1f} s, {cost.megabytes:,.0f} MB" for cost in (floor, audit))]
    cells += [f"{audit.seconds / floor.seconds:.1f}x", f"{audit.megabytes / floor.megabytes:.1f}x"]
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
    print("| Model | Floor | Audit | Time / floor | Memory / floor | AutoCast | AutoCast / audit |")
    print("|---" * 7 + "|")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            print(
                f"| {' | '.join(row(arguments.folder / name, arguments.autocast, Path(scratch)))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
