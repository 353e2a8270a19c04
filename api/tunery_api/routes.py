"""The routes under /v1 for jobs, results and the fleet."""

import functools
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic_core import to_json

from tunery_api.bodies import documented_body, is_form, query_options
from tunery_api.guard import caller_with
from tunery_api.service import Service
from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.wire import (
    ExplainRequest,
    Explanation,
    Exportable,
    Job,
    JobRequest,
    JobStatus,
    Lookup,
    LookupRequest,
    Page,
    Question,
    Result,
    RuleInfo,
    SizesRequest,
    Trial,
    TrialStatus,
    TunedSizes,
    Worker,
    Workload,
)
from tunery_db import fleet, jobs, results
from tunery_db.records import Caller

router = APIRouter(prefix="/v1")


async def _service(request: Request) -> Service:
    return request.app.state.service


Tunery = Annotated[Service, Depends(_service)]
Submitter = Annotated[Caller, Depends(caller_with("submit"))]
Limit = Annotated[int, Query(ge=1, le=limits.PAGE_SIZE)]
_BEST_PARAMETERS = [{"name": "key", "in": "path", "required": True, "schema": {"type": "string"}}] + [
    {"name": name, "in": "query", "schema": {"type": kind}}
    for name, kind in {"target": "string", "shape": "string", "emulate": "boolean", "pack": "boolean"}.items()
]


# The busiest route comes first, and reads its own parameters: FastAPI's way costs as much as the query.
@router.get("/workloads/{key}/best", response_model=Result, openapi_extra={"parameters": _BEST_PARAMETERS})
async def get_best(request: Request) -> Response:
    """`shape` is such as m=16."""
    options = {name: value for name, value in query_options(request).items() if value != ""}
    found = await run_in_threadpool(
        request.app.state.service.best,
        request.path_params["key"],
        Question.checked(options),
        request.scope["caller"],
    )
    return Response(to_json(found), media_type="application/json")


@router.post(
    "/jobs",
    status_code=202,
    responses={200: {"model": Job, "description": "Answered from the database"}},
    openapi_extra=documented_body(JobRequest),
)
async def submit_job(request: Request, response: Response, service: Tunery, caller: Submitter) -> Job:
    intake, submit = request.app.state.intake, functools.partial(service.submit, caller=caller)
    job: Job = await (
        intake.handle_upload(request, submit)
        if is_form(request)
        else intake.handle(request, JobRequest, submit)
    )
    response.status_code = 200 if job.cached else 202
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("/jobs")
def list_jobs(
    service: Tunery,
    status: JobStatus | None = None,
    workload: str | None = None,
    device: str | None = None,
    limit: Limit = 20,
    cursor: str | None = None,
) -> Page[Job]:
    """The newest first."""
    return jobs.list_jobs(service.db, limit, cursor, status=status, workload=workload, device=device)


@router.get("/jobs/{id}")
async def get_job(
    id: str, request: Request, service: Tunery, wait: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0
) -> Job:
    """`wait` holds the reply until the job ends, for at most that many seconds, and at most 300."""
    job = await run_in_threadpool(jobs.get, service.db, id)
    if job.ended or not wait:
        return job
    await request.app.state.watch.wait(id, min(wait, limits.WAIT_SECONDS), request.is_disconnected)
    return await run_in_threadpool(jobs.get, service.db, id)


@router.get("/jobs/{id}/trials")
def list_trials(
    id: str, service: Tunery, status: TrialStatus | None = None, limit: Limit = 100, cursor: str | None = None
) -> Page[Trial]:
    return results.list_trials(service.db, jobs.get(service.db, id).id, status, limit, cursor)


@router.post("/jobs/{id}/cancel")
def cancel_job(id: str, service: Tunery, caller: Submitter) -> Job:
    """Takes back one of your requests. The job stops when none is left, and keeps what was measured."""
    return jobs.cancel(service.db, id, caller)


@router.get("/workloads")
def list_workloads(
    service: Tunery, name: str | None = None, limit: Limit = 100, cursor: str | None = None
) -> Page[Workload]:
    return results.list_workloads(service.db, name, limit, cursor)


@router.get("/workloads/{key}")
def get_workload(key: str, service: Tunery) -> Workload:
    return results.get_workload(service.db, key)


@router.post("/lookup", openapi_extra=documented_body(LookupRequest))
async def lookup(request: Request, service: Tunery) -> Lookup:
    """The best result for each script, or null. It never tunes."""
    answer = functools.partial(
        service.lookup, caller=request.scope["caller"], most_bytes=limits.LOOKUP_REPLY_BYTES
    )
    return Lookup(results=await request.app.state.intake.handle(request, LookupRequest, answer))


@router.post("/lookup/sizes", openapi_extra=documented_body(SizesRequest))
async def lookup_sizes(request: Request, service: Tunery) -> TunedSizes:
    """For each workload's key, its best result at every size that has been tuned."""
    answer = functools.partial(
        service.lookup_sizes, caller=request.scope["caller"], most_bytes=limits.LOOKUP_REPLY_BYTES
    )
    return await request.app.state.intake.handle(request, SizesRequest, answer)


@router.post("/lookup/device", openapi_extra=documented_body(Question))
async def lookup_device(request: Request, service: Tunery) -> Device:
    """The device whose results a target means. 404 for a GPU that none is known of."""
    return await request.app.state.intake.handle(request, Question, service.lookup_device)


@router.post("/explain", openapi_extra=documented_body(ExplainRequest))
async def explain(request: Request, service: Tunery) -> Explanation:
    """The analysis and the ranked hints. Nothing is built or stored."""
    return await request.app.state.intake.handle(request, ExplainRequest, service.explain)


@router.get("/exportable")
def list_exportable(service: Tunery, device: str, cursor: str | None = None) -> Page[Exportable]:
    """What `tunery export` works from."""
    return service.exportable(device, cursor)


@router.post("/device", openapi_extra=documented_body(Question))
async def choose_device(request: Request, service: Tunery) -> Device:
    """The device that a target means."""
    return await request.app.state.intake.handle(request, Question, service.device)


@router.get("/workers")
def list_workers(
    service: Tunery, device: str | None = None, limit: Limit = 100, cursor: str | None = None
) -> Page[Worker]:
    return fleet.list_workers(service.db, device, limit, cursor)


@router.get("/rules")
def list_rules(service: Tunery) -> Page[RuleInfo]:
    """Tunery's own, and those of other packages that live workers have."""
    return Page(items=service.rules(), next=None)


@router.get("/devices")
def list_devices(service: Tunery, limit: Limit = 100, cursor: str | None = None) -> Page[Device]:
    return fleet.list_devices(service.db, limit, cursor)
