"""Builds empty stand-ins for NVIDIA's libraries, so that onnxruntime-gpu loads on a machine without a GPU.

    python -m benchmarks.cuda_stand_ins FOLDER      # needs onnxruntime-gpu, gcc and binutils
    export LD_LIBRARY_PATH=FOLDER

ONNX Runtime can then list its CUDA kernels and partition a graph. It cannot compute anything.
"""

import argparse
import re
import subprocess
from collections import defaultdict
from importlib.metadata import distribution
from pathlib import Path

DRIVER = "libcuda.so.1"

# Every other function only reports success.
_ALLOCATE = "(void **pointer, size_t size) { *pointer = calloc(1, size); return 0; }"
_BODIES = {
    "cudaMalloc": _ALLOCATE,
    "cudaMallocHost": _ALLOCATE,
    "cudaFree": "(void *pointer) { free(pointer); return 0; }",
    "cudaFreeHost": "(void *pointer) { free(pointer); return 0; }",
    "cudaGetDevice": "(int *device) { *device = 0; return 0; }",
    "cudaGetDeviceCount": "(int *count) { *count = 1; return 0; }",
    "cuDeviceGetName": '(char *name) { strcpy(name, "stand-in"); return 0; }',
}
_USED_BY_HALFCHECK = ("cuDeviceGetName", "cuDriverGetVersion")
_NVIDIA_SYMBOL = re.compile(r" U ((?:_*cu|create|get(?:Infer|Plugin))\w+)(?:@(\S+))?")


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def build(folder: Path) -> None:
    functions: dict[str, set[str]] = defaultdict(set, {DRIVER: set(_USED_BY_HALFCHECK)})
    needed: set[str] = set()
    # Listing kernels loads every provider of the build, so TensorRT's libraries must exist too.
    for name, unversioned in (("cuda", DRIVER), ("tensorrt", "libnvinfer.so.10")):
        file = f"onnxruntime/capi/libonnxruntime_providers_{name}.so"
        provider = str(distribution("onnxruntime-gpu").locate_file(file))
        for symbol, library in _NVIDIA_SYMBOL.findall(_output("nm", "-D", "--undefined-only", provider)):
            functions[library or unversioned].add(symbol)
        needed.update(re.findall(r"NEEDED.*\[(lib(?:cu|nv)\S+)\]", _output("readelf", "-d", provider)))
    folder.mkdir(parents=True, exist_ok=True)
    for library in needed:
        bodies = [f"int {name}{_BODIES.get(name, '() { return 0; }')}" for name in functions[library]]
        source = "\n".join(["#include <stdlib.h>", "#include <string.h>", *bodies])
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver"]
        subprocess.run(
            ["gcc", *flags, "-x", "c", "-", "-o", folder / library], input=source.encode(), check=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    build(parser.parse_args().folder)
