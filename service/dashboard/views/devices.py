"""The GPU providers that the upload form offers."""

from halfcheck.service.storage.records import WorkerDevice


def device_choices(offered: list[WorkerDevice]) -> list[WorkerDevice]:
    """Each provider as the best worker has it: on hardware, else usable, else with its reason."""
    best: dict[str, WorkerDevice] = {}
    for device in sorted(offered, key=lambda device: (not device.usable, not device.hardware)):
        best.setdefault(device.name, device)
    return list(best.values())
