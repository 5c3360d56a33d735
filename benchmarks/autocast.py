"""NVIDIA's AutoCast, the converter that the benchmarks compare Halfcheck with.

    python -m benchmarks.autocast ENVIRONMENT [FOLDER [NAME...]]

Creates AutoCast's environment, which needs an older onnx than Halfcheck's. Given the FOLDER that
`benchmarks.models` filled, it converts each model from its `plan.npz` to `autocast.onnx` beside it.
"""

import argparse
import os
import subprocess
import venv
from pathlib import Path

from benchmarks.models import NAMES

# Installed without its dependencies, which include CUDA builds of ONNX Runtime and CuPy.
_AUTOCAST = "nvidia-modelopt==0.49.0"
_REQUIREMENTS = [
    "cppimport",
    "lief",
    "ml_dtypes",
    "nvidia-ml-py",
    "onnx==1.21.*",
    "onnx-graphsurgeon",
    "onnxconverter-common==1.16.*",
    "onnxruntime",
    "onnxscript",
    "onnxslim",
    "polygraphy",
    "pydantic",
    "scipy",
    "torch==2.13.0",
    "tqdm",
]


def _python(environment: Path) -> str:
    return str(environment / ("Scripts" if os.name == "nt" else "bin") / "python")


def create_environment(environment: Path) -> None:
    """Does nothing if an earlier call finished."""
    finished = environment / "autocast-installed"
    if finished.exists():
        return
    venv.create(environment, with_pip=True)
    install = [_python(environment), "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, *_REQUIREMENTS], check=True)
    subprocess.run([*install, "--no-deps", _AUTOCAST], check=True)
    finished.touch()


def autocast_command(environment: Path, model: Path, calibration: Path, output: Path) -> list[str]:
    """Run it with ORT_DISABLE_TELEMETRY=1."""
    return [
        _python(Path(environment)),
        *("-m", "modelopt.onnx.autocast"),
        *("--onnx_path", str(model)),
        *("--calibration_data", str(calibration)),
        *("--output_path", str(output)),
        *("--providers", "cpu"),
        "--keep_io_types",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("environment", type=Path)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(NAMES)}")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    create_environment(arguments.environment)
    if arguments.folder is None:
        return
    failed = [
        name
        for name in arguments.names or NAMES
        if not _convert(arguments.environment, arguments.folder / name)
    ]
    if failed:
        raise SystemExit(f"AutoCast failed on {', '.join(failed)}: see autocast.log in the model's folder.")


def _convert(environment: Path, folder: Path) -> bool:
    output = folder / "autocast.onnx"
    if output.exists():
        return True
    print(f"converting {folder.name}", flush=True)
    command = autocast_command(environment, folder / "model.onnx", folder / "plan.npz", output)
    with (folder / "autocast.log").open("wb") as log:
        return subprocess.run(command, stdout=log, stderr=subprocess.STDOUT).returncode == 0


if __name__ == "__main__":
    main()
