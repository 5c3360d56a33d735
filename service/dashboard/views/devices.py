"""The GPU providers that the upload form offers."""

from typing import Any

from halfcheck.service.storage.workers import GPU_DEVICES, WorkerRow


def device_choices(workers: list[WorkerRow]) -> list[dict[str, Any]]:
    """Each provider as the best worker has it: on hardware, else usable, else with its reason."""
    offered = [device for worker in workers for device in worker.devices]
    choices = [
        max(
            (device for device in offered if device["name"] == name),
            key=lambda device: (device["usable"], bool(device["hardware"])),
            default={"name": name, "usable": False, "reason": "No running worker has it."},
        )
        for name in GPU_DEVICES
    ]
    return sorted(choices, key=lambda device: not device["usable"])
