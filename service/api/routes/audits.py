"""Create, list, follow, cancel and delete audits."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import AfterValidator

from halfcheck.service.api.dependencies import BackendDep
from halfcheck.service.api.forms import AuditForm, read_form
from halfcheck.service.api.problems import declared
from halfcheck.service.audit.report import Verdict
from halfcheck.service.gate import Policy
from halfcheck.service.jobs.backend import Backend
from halfcheck.service.jobs.submission import submit
from halfcheck.service.storage.records import Audit, AuditPage, Status

router = APIRouter(prefix="/audits", tags=["audits"])


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError as error:
        raise ValueError("the date is out of range") from error


Moment = Annotated[datetime, AfterValidator(_in_utc)]


@router.post(
    "",
    status_code=202,
    responses=declared("bad_request", "device_missing", "too_large", "queue_full", "disk_full"),
    openapi_extra=AuditForm.openapi(required=True),
)
async def create_audit(request: Request, response: Response, backend: BackendDep) -> Audit:
    """Upload a model and queue its audit. Once this has answered 202, the audit survives any crash."""
    await run_in_threadpool(backend.queue.check_room)
    async with read_form(request, AuditForm) as form:
        audit = await run_in_threadpool(_submit, backend, form)
    response.headers["Location"] = f"{request.url.path}/{audit.id}"
    return audit


def _submit(backend: Backend, form: AuditForm) -> Audit:
    return submit(
        backend,
        form.model_parts(),
        form.input_parts(),
        form.settings(),
        policy=form.gate_policy(Policy()),
        fixed_name=form.fixed_name,
    )


@router.get("")
def list_audits(
    backend: BackendDep,
    status: Status | None = None,
    verdict: Verdict | None = None,
    model_name: Annotated[str | None, Query(description="The model's exact file name.")] = None,
    search: Annotated[str | None, Query(description="Part of the name, or the start of the id.")] = None,
    created_after: Moment | None = None,
    created_before: Moment | None = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> AuditPage:
    """Audits, newest first."""
    return backend.audits.page(
        status=status,
        verdict=verdict,
        model_name=model_name,
        search=search,
        created_after=created_after,
        created_before=created_before,
        limit=limit,
        offset=offset,
    )


@router.get("/{id}", responses=declared("not_found"))
def get_audit(id: str, backend: BackendDep) -> Audit:
    """Status, stage and progress; then the verdict, or why the audit failed."""
    return backend.audits.get(id)


@router.post("/{id}/cancel", responses=declared("not_found", "wrong_state"))
def cancel_audit(id: str, backend: BackendDep) -> Audit:
    """Stop a queued or running audit."""
    return backend.audits.cancel(id)


@router.delete("/{id}", status_code=204, responses=declared("not_found"))
def delete_audit(id: str, backend: BackendDep) -> None:
    """Stop the audit, and delete it with its results and every upload that no other audit uses."""
    backend.audits.delete(id)
