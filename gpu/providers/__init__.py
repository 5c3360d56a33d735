"""ONNX Runtime's GPU providers. Their sessions live in a child process: see `process.DeviceProcess`."""

from halfcheck.gpu.providers.amd import MIGraphX
from halfcheck.gpu.providers.base import Provider
from halfcheck.gpu.providers.nvidia import Cuda, TensorRt
from halfcheck.gpu.providers.webgpu import WebGpu

PROVIDERS: dict[str, Provider] = {each.name: each for each in (WebGpu(), Cuda(), TensorRt(), MIGraphX())}
