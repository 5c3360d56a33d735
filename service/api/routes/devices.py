"""The GPU providers, as each running worker found them when it started."""

from fastapi import APIRouter

from halfcheck.service.api.dependencies import BackendDep
from halfcheck.service.storage.records import WorkerDevice

router = APIRouter(tags=["operations"])


@router.get("/devices")
def list_devices(backend: BackendDep) -> list[WorkerDevice]:
    """One entry for each provider on each running worker, with the reason if it is not usable."""
    return [
        WorkerDevice(**device, worker=worker.id, host=worker.host)
        for worker in backend.workers.running()
        for device in worker.devices
    ]
