"""The MIGraphX provider of onnxruntime-migraphx."""

import ctypes
import os
import sys
from pathlib import Path

import onnxruntime as ort

from halfcheck.gpu.providers.base import Adapter, DeviceError, Provider, ProviderList

_RUNTIME = "amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so"


class MIGraphX(Provider):
    name = "migraphx"
    title = "MIGraphX"
    ort_name = "MIGraphXExecutionProvider"
    package = "onnxruntime-migraphx"
    compiles = True

    def load(self) -> Adapter:
        # The provider finds ROCm in its usual folder even when the system's loader does not.
        installed = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", _RUNTIME)
        try:
            hip = ctypes.CDLL(str(installed) if installed.exists() else _RUNTIME)
        except OSError:
            raise DeviceError(f"ROCm's HIP runtime, {_RUNTIME}, is not installed") from None
        version, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        if status := hip.hipDeviceGetName(name, len(name), 0):
            raise DeviceError(f"the HIP runtime found no usable GPU (HIP error {status})")
        hip.hipRuntimeGetVersion(ctypes.byref(version))
        hip_version = f"{version.value // 10_000_000}.{version.value // 100_000 % 100}"
        return Adapter(name.value.decode(), True, {"hip": hip_version})

    def configure(self, options: ort.SessionOptions, *, tf32: bool) -> ProviderList:
        # The graph's own types decide. This option would also narrow the nodes that a repair kept in fp32.
        return [(self.ort_name, {"migraphx_fp16_enable": "0"})]
