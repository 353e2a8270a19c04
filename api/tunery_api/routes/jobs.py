"""The routes for jobs and batches."""

import functools

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from tunery_api.bodies import is_form
from tunery_api.openapi import documented_body
from tunery_api.routes.parameters import (
    Brief,
    InProjects,
    Limit,
    Reader,
    Several,
    Since,
    Submitter,
    Tunery,
    Wait,
    exact_router,
    handle,
)
from tunery_core import limits
from tunery_core.errors import NotFound
from tunery_core.races import Races
from tunery_core.wire import (
    Batch,
    BatchRequest,
    Job,
    JobRequest,
    JobStatus,
    ListedJob,
    Page,
    Trial,
    TrialStatus,
)
from tunery_db import batches, jobs, trials

router = exact_router()


@router.post(
    "/jobs",
    status_code=202,
    responses={200: {"model": Job, "description": "Answered from the database"}},
    openapi_extra=documented_body(JobRequest),
)
async def submit_job(request: Request, response: Response, service: Tunery, caller: Submitter) -> Job:
    """202 for a new job, or 200 for an answer from the database, with `Location`.

    With a content type other than JSON, the body is the script itself, and options go in the query. With your
    own inputs it is a multipart form: the files `script` and `inputs`, and options in the query or as JSON in
    `options`.
    """
    job: Job = await (
        request.app.state.intake.handle_upload(request, functools.partial(service.submit, caller=caller))
        if is_form(request)
        else handle(request, JobRequest, service.submit)
    )
    response.status_code = 200 if job.cached else 202
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("/jobs")
def list_jobs(
    service: Tunery,
    caller: Reader,
    status: Several[JobStatus] = None,
    workload: Several[str] = None,
    device: Several[str] = None,
    sender: Several[str] = None,
    project: InProjects = None,
    since: Since = None,
    brief: Brief = False,
    limit: Limit = 20,
    cursor: str | None = None,
) -> Page[ListedJob]:
    """The newest first."""
    filters = {"status": status, "workload": workload, "device": device, "sender": sender}
    return jobs.list_jobs(service.db, limit, cursor, since, brief, project=caller.among(project), **filters)


@router.get("/jobs/{id}")
async def get_job(
    id: str, request: Request, service: Tunery, caller: Reader, wait: Wait = 0, brief: Brief = False
) -> ListedJob:
    """With `wait`, the reply is held until the job ends."""
    job = await run_in_threadpool(jobs.get, service.db, id, caller.projects)
    if await _waited(request, [job], wait):
        job = await run_in_threadpool(jobs.get, service.db, id, caller.projects)
    return job.brief() if brief else job


@router.get("/jobs/{id}/trials")
def list_trials(
    id: str,
    service: Tunery,
    caller: Reader,
    status: Several[TrialStatus] = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[Trial]:
    return trials.list_trials(service.db, jobs.get(service.db, id, caller.projects).id, status, limit, cursor)


@router.get("/jobs/{id}/races")
def get_races(id: str, service: Tunery, caller: Reader) -> Races:
    """The timings of its heat and its final. 404 where none were made or stored."""
    if not (found := trials.races_of(service.db, [jobs.get(service.db, id, caller.projects).id])):
        raise NotFound(f"job {id} has no timings of a final")
    return found[id]


@router.post("/jobs/{id}/cancel")
def cancel_job(id: str, service: Tunery, caller: Submitter) -> Job:
    """Takes back one of your requests. The job stops when none is left, and keeps what was measured."""
    return jobs.cancel(service.db, id, caller)


@router.post(
    "/batches",
    status_code=202,
    responses={200: {"model": Batch, "description": "Answered from the database"}},
    openapi_extra=documented_body(BatchRequest),
)
async def submit_batch(
    request: Request, response: Response, service: Tunery, caller: Submitter, brief: Brief = False
) -> Batch:
    """A job for each script, or for each function of each file of a form. If one is refused, none is made."""
    id = await request.app.state.intake.handle_batch(
        request, lambda asked: service.submit_batch(asked, caller)
    )
    batch = await run_in_threadpool(batches.get, service.db, id, caller.projects, brief)
    response.status_code = 200 if all(job.cached for job in batch.jobs) else 202
    response.headers["Location"] = f"/v1/batches/{id}"
    return batch


@router.get("/batches/{id}")
async def get_batch(
    id: str, request: Request, service: Tunery, caller: Reader, wait: Wait = 0, brief: Brief = False
) -> Batch:
    """With `wait`, the reply is held until all its jobs have ended."""
    batch = await run_in_threadpool(batches.get, service.db, id, caller.projects, brief)
    if await _waited(request, batch.jobs, wait):
        batch = await run_in_threadpool(batches.get, service.db, id, caller.projects, brief)
    return batch


async def _waited(request: Request, among: list[ListedJob], seconds: float) -> bool:
    if not (flying := {job.id for job in among if not job.ended}) or not seconds:
        return False
    await request.app.state.watch.wait(flying, min(seconds, limits.WAIT_SECONDS), request.is_disconnected)
    return True
