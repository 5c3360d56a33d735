"""Regenerates a provider's kernel table in gpu/placement/tables/ from ONNX Runtime's own registry.

python -m benchmarks.kernel_tables webgpu    # needs an adapter; software Vulkan will do
python -m benchmarks.kernel_tables cuda      # needs onnxruntime-gpu; benchmarks.cuda_stand_ins will do
"""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from halfcheck.gpu.placement.kernel_table import op_key
from halfcheck.gpu.providers import PROVIDERS
from halfcheck.gpu.runtime import CPU_PROVIDER

TABLES = Path(__file__).parents[1] / "gpu" / "placement" / "tables"

_NO_LAST_VERSION = 2**31 - 1

Entries = dict[str, dict[int, list[dict[str, str]]]]


def registry(device: str) -> tuple[list[Any], list[Any], list[Any]]:
    """Op schemas, the device's kernels and the CPU's."""
    from onnxruntime.capi import _pybind_state as runtime

    provider = PROVIDERS[device]
    os.environ.update(provider.environment(tf32=False))
    provider.load()
    built_in = runtime.get_all_opkernel_def()
    on_device = [each for each in built_in if each.provider == provider.ort_name]
    on_cpu = [each for each in built_in if each.provider == CPU_PROVIDER]
    kernels = on_device or runtime.get_registered_ep_kernel_defs(provider.ort_name)
    return runtime.get_all_operator_schema(), kernels, on_cpu


def entries(schemas: Iterable[Any], kernels: Iterable[Any]) -> Entries:
    by_op = defaultdict(list)
    for kernel in kernels:
        by_op[op_key(kernel.domain, kernel.op_name)].append(kernel)
    table: Entries = defaultdict(dict)
    for schema in sorted(schemas, key=lambda each: (each.domain, each.name, each.since_version)):
        key = op_key(schema.domain, schema.name)
        serving = [_slots(kernel, schema) for kernel in by_op[key] if _serves(kernel, schema.since_version)]
        table[key][schema.since_version] = _merged(serving)
    return table


def _serves(kernel: Any, since_version: int) -> bool:
    # A kernel with no last version serves only the op version that it was written for.
    first, last = kernel.version_range
    return bool(first == since_version or first < since_version <= last != _NO_LAST_VERSION)


def _slots(kernel: Any, schema: Any) -> dict[str, set[str]]:
    """A kernel's allowed types, by the first input (`i0`) or output (`o0`) that each constraint binds."""
    formals = [(f"i{position}", each) for position, each in enumerate(schema.inputs)]
    formals += [(f"o{position}", each) for position, each in enumerate(schema.outputs)]
    slots = {}
    for constraint, types in kernel.type_constraints.items():
        if slot := next((slot for slot, each in formals if constraint in (each.typeStr, each.name)), None):
            slots[slot] = {name[7:-1] if name.startswith("tensor(") else name for name in types}
    return slots


def _merged(kernels: list[dict[str, set[str]]]) -> list[dict[str, str]]:
    """Kernels that differ in one slot alone become one entry."""
    merged: list[dict[str, set[str]]] = []
    for kernel in sorted(kernels, key=lambda each: sorted((s, sorted(types)) for s, types in each.items())):
        for other in merged:
            if other.keys() == kernel.keys() and sum(other[slot] != kernel[slot] for slot in kernel) <= 1:
                other.update({slot: other[slot] | kernel[slot] for slot in kernel})
                break
        else:
            merged.append(kernel)
    return [{slot: " ".join(sorted(each[slot])) for slot in sorted(each)} for each in merged]


def _is_function(schema: Any) -> bool:
    from onnx import defs

    if not defs.has(schema.name, schema.since_version, schema.domain):
        return False
    standard = defs.get_schema(schema.name, schema.since_version, schema.domain)
    return bool(standard.has_function or standard.has_context_dependent_function)


def render(device: str) -> str:
    """JSON with one op a line, so that a new release gives a readable diff."""
    schemas, on_device, on_cpu = registry(device)
    schemas = [each for each in schemas if not each.domain.startswith("com.ms.internal")]
    kernels = {op: versions for op, versions in entries(schemas, on_device).items() if any(versions.values())}
    sections = {
        "kernels": kernels,
        "cpu_kernels_of_functions": entries(filter(_is_function, schemas), on_cpu),
    }
    package = PROVIDERS[device].package
    parts = [f'"source": "{package} {version(package)}"']
    for name, section in sections.items():
        lines = ",\n".join(f'"{op}": {json.dumps(versions)}' for op, versions in section.items())
        parts.append(f'"{name}": {{\n{lines}\n}}')
    return "{" + ",\n".join(parts) + "}\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=["webgpu", "cuda"])
    name = parser.parse_args().device
    (TABLES / f"{name}.json").write_text(render(name))
