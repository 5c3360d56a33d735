"""The pages. They read the store directly; the browser uploads, cancels and deletes through the REST API."""

import math
from typing import Annotated, Any, get_args

from fastapi import APIRouter, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from halfcheck.service.api.dependencies import BackendDep
from halfcheck.service.api.routes.devices import list_devices
from halfcheck.service.audit.options import AuditSettings, PredictedDevice
from halfcheck.service.dashboard import assets, login
from halfcheck.service.dashboard.responses import PageRoute, page
from halfcheck.service.dashboard.views.comparison import compare
from halfcheck.service.dashboard.views.devices import device_choices
from halfcheck.service.dashboard.views.tensors import json_number
from halfcheck.service.jobs.submission import submit_example
from halfcheck.service.storage.audits import AuditStore
from halfcheck.service.storage.records import Audit

AUDITS_PER_PAGE = 15
LONGEST_HISTORY = 200

_router = APIRouter(route_class=PageRoute)


def mount(app: FastAPI) -> None:
    for router in (_router, login.router):
        app.include_router(router, include_in_schema=False)


@_router.get("/")
def home_page(
    request: Request,
    backend: BackendDep,
    search: str = "",
    number: Annotated[int, Query(alias="page", ge=1)] = 1,
) -> Response:
    # Imported late: it loads onnx, which a server that shows no page never needs.
    from halfcheck.rewrites.registry import RULES

    found = backend.audits.page(
        search=search.strip(), limit=AUDITS_PER_PAGE, offset=(number - 1) * AUDITS_PER_PAGE
    )
    last_page = max(math.ceil(found.total / AUDITS_PER_PAGE), 1)
    if number > last_page:
        return RedirectResponse(f"/?{request.url.include_query_params(page=last_page).query}", 303)
    return page(
        request,
        "home.html",
        found=found,
        search=search,
        number=number,
        last_page=last_page,
        rules=RULES.values(),
        devices=device_choices(list_devices(backend)),
        predictable=get_args(PredictedDevice),
        defaults=AuditSettings(),
        max_upload_size=backend.settings.max_upload_size,
    )


@_router.post("/example")
def audit_example(backend: BackendDep) -> Response:
    return RedirectResponse(f"/audits/{submit_example(backend).id}", 303)


@_router.get("/audits/{id}")
def audit_page(id: str, request: Request, backend: BackendDep) -> Response:
    audit = backend.audits.get(id)
    if audit.status != "done":
        return page(request, "status.html", audit=audit)
    return page(request, "report/page.html", audit=audit, report=backend.audits.report(id))


@_router.get("/compare")
def compare_page(request: Request, backend: BackendDep, after: str, before: str = "") -> Response:
    store = backend.audits
    later = store.finished(after)
    earlier = store.finished(before) if before else _previous(store, later)
    recent = store.page(status="done", limit=LONGEST_HISTORY).items
    return page(
        request,
        "compare.html",
        before=earlier,
        after=later,
        choices={audit.id: audit for audit in (*recent, later, earlier) if audit}.values(),
        comparison=earlier and compare(store.report(earlier.id), store.report(later.id)),
    )


@_router.get("/trend")
def trend_page(request: Request, backend: BackendDep, model: Annotated[str, Query(min_length=1)]) -> Response:
    found = backend.audits.page(status="done", model_name=model, limit=LONGEST_HISTORY)
    points = [_trend_point(audit) for audit in reversed(found.items)]
    return page(request, "trend.html", model=model, found=found, points=points)


@_router.get("/static/{name}")
def static_file(name: str, v: str = "") -> Response:
    if name not in assets.names():
        raise HTTPException(404)
    lifetime = "max-age=31536000, immutable" if v == assets.asset_version(name) else "no-cache"
    return FileResponse(assets.asset_path(name), headers={"Cache-Control": lifetime})


def _previous(store: AuditStore, audit: Audit) -> Audit | None:
    found = store.page(status="done", model_name=audit.model_name, created_before=audit.created_at, limit=1)
    return next(iter(found.items), None)


def _trend_point(audit: Audit) -> dict[str, Any]:
    return {
        "id": audit.id,
        "time": audit.created_at.isoformat(),
        "verdict": audit.verdict,
        "error": json_number(audit.error),
        "tolerance": audit.settings.tolerance,
    }
