"""Asks Vulkan for its adapters, because ONNX Runtime does not say which one WebGPU runs on."""

import ctypes
import struct

from halfcheck.gpu.providers.base import Adapter, DeviceError

# VkPhysicalDeviceType, in the order in which a high-performance request picks: discrete, integrated,
# virtual, CPU, other.
_PREFERENCE = (2, 1, 3, 4, 0)
_HARDWARE = (1, 2, 3)

# The start of VkPhysicalDeviceProperties: API version, driver version, vendor, device, type, name.
_PROPERTIES = struct.Struct("5I256s")
_PROPERTIES_SIZE = 1024

# A VkInstanceCreateInfo that holds only its structure type.
_CREATE_INFO = struct.pack("I60x", 1)


def preferred_adapter() -> Adapter:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        raise DeviceError("the Vulkan loader, libvulkan.so.1, is not installed") from None
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(_CREATE_INFO, None, ctypes.byref(instance)) != 0:
        raise DeviceError("Vulkan found no driver")
    try:
        found = [_describe(vulkan, handle) for handle in _physical_devices(vulkan, instance)]
    finally:
        vulkan.vkDestroyInstance(instance, None)
    if not found:
        raise DeviceError("Vulkan found no adapter")
    return min(found, key=lambda pair: _PREFERENCE.index(pair[0]))[1]


def _physical_devices(vulkan: ctypes.CDLL, instance: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    count = ctypes.c_uint32(0)
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
    handles = (ctypes.c_void_p * count.value)()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    return [ctypes.c_void_p(handle) for handle in handles[: count.value]]


def _describe(vulkan: ctypes.CDLL, handle: ctypes.c_void_p) -> tuple[int, Adapter]:
    properties = ctypes.create_string_buffer(_PROPERTIES_SIZE)
    vulkan.vkGetPhysicalDeviceProperties(handle, properties)
    api, _, _, _, kind, name = _PROPERTIES.unpack_from(properties)
    version = f"{api >> 22 & 0x7F}.{api >> 12 & 0x3FF}.{api & 0xFFF}"
    return kind, Adapter(name.partition(b"\0")[0].decode(), kind in _HARDWARE, {"vulkan": version})
