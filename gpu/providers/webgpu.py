"""The WebGPU plugin, which installs beside any build of ONNX Runtime."""

import sys
from dataclasses import replace
from importlib.util import find_spec

import onnxruntime as ort

from halfcheck.gpu.providers import vulkan
from halfcheck.gpu.providers.base import Adapter, DeviceError, Provider


class WebGpu(Provider):
    name = "webgpu"
    title = "WebGPU"
    ort_name = "WebGpuExecutionProvider"
    package = "onnxruntime-ep-webgpu"

    def missing(self) -> str | None:
        return None if find_spec("onnxruntime_ep_webgpu") else f"{self.package} is not installed"

    def environment(self, *, tf32: bool) -> dict[str, str]:
        # A software adapter is always let in and labelled. The caller decides whether it wants one.
        return {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}

    def load(self) -> Adapter:
        import onnxruntime_ep_webgpu

        ort.register_execution_provider_library(self.name, onnxruntime_ep_webgpu.get_library_path())
        offer = self._offer()
        if sys.platform == "linux":
            adapter = vulkan.preferred_adapter()
        else:
            device = offer.device
            name = device.metadata.get("Description") or f"{device.vendor} {device.type.name}"
            adapter = Adapter(name, hardware=device.type == ort.OrtHardwareDeviceType.GPU)
        return replace(adapter, versions={self.package: offer.ep_metadata["version"], **adapter.versions})

    def configure(self, options: ort.SessionOptions, *, tf32: bool) -> None:
        options.add_provider_for_devices([self._offer()], {"powerPreference": "high-performance"})

    def _offer(self) -> ort.OrtEpDevice:
        for offer in ort.get_ep_devices():
            if offer.ep_name == self.ort_name:
                return offer
        raise DeviceError("the WebGPU plugin found no adapter")
