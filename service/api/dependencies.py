"""What routes ask for."""

from typing import Annotated

from fastapi import Depends, Request

from halfcheck.service.jobs.backend import Backend


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


BackendDep = Annotated[Backend, Depends(_backend)]
