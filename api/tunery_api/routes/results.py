"""The routes for results: each by its id, its library, what has changed, and what is stale."""

import asyncio

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from tunery_api.openapi import documented_body
from tunery_api.routes.parameters import (
    Brief,
    InProjects,
    Limit,
    Reader,
    Since,
    Submitter,
    Tunery,
    Wait,
    exact_router,
    handle,
)
from tunery_backends.shipping.manifest import plain_name
from tunery_core import limits
from tunery_core.errors import Unavailable
from tunery_core.upkeep import (
    Change,
    Stale,
    StaleRequest,
)
from tunery_core.wire import (
    BriefResult,
    ListedJob,
    Page,
    Result,
    ResultIds,
    Unserved,
)
from tunery_db import results

router = exact_router()
_FILE = {"schema": {"type": "string", "format": "binary"}}
_POLL_SECONDS = 0.25


@router.get("/results/{id}")
def get_result(id: str, service: Tunery, caller: Reader, brief: Brief = False) -> Result | BriefResult:
    """404, with the reason, for one that is withdrawn or set aside."""
    result, _ = results.get_result(service.db, id, caller.projects)
    return result.brief() if brief else result


@router.get(
    "/results/{id}/library",
    response_class=Response,
    responses={200: {"description": "A zip", "content": {"application/octet-stream": _FILE}}},
)
async def get_library(
    id: str, request: Request, service: Tunery, caller: Reader, name: str | None = None, wait: Wait = 120
) -> Response:
    """What `--output` writes, as a zip that a worker builds. `name` is one of the function's.

    503 at once if the result's device and TVM have no worker.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + min(wait, limits.WAIT_SECONDS)
    while True:
        naming, archive = await run_in_threadpool(service.library, id, name, caller)
        if archive is not None:
            saved_as = {"Content-Disposition": f'attachment; filename="{plain_name(naming.name)}.zip"'}
            return Response(archive, headers=saved_as, media_type="application/octet-stream")
        if clock() >= deadline or request.app.state.watch.closing() or await request.is_disconnected():
            raise Unavailable("a worker has yet to build the library; ask again")
        await asyncio.sleep(_POLL_SECONDS)


@router.post("/lookup/unserved", openapi_extra=documented_body(ResultIds))
async def why_unserved(request: Request, service: Tunery) -> Unserved:
    """Which of these results are withdrawn or set aside."""
    return await handle(request, ResultIds, service.why_unserved)


@router.get("/changes")
def list_changes(
    service: Tunery,
    caller: Reader,
    since: Since = None,
    project: InProjects = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[Change]:
    """Each new best beside the one that it replaced, the newest first."""
    return service.changes(since, project, cursor, limit, caller)


@router.get("/stale")
def list_stale(
    service: Tunery,
    caller: Reader,
    target: str = "auto",
    emulate: bool = False,
    project: InProjects = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[Stale]:
    """What another TVM, older rules or another device has, and the target lacks."""
    asked = {"target": target, "emulate": emulate, "project": project, "limit": limit, "cursor": cursor}
    return service.stale(StaleRequest.checked(asked), caller)


@router.post("/stale/retune", openapi_extra=documented_body(StaleRequest))
async def retune_stale(request: Request, service: Tunery, caller: Submitter) -> Page[ListedJob]:
    """Queues a page of what is stale, at a low priority."""
    return await handle(request, StaleRequest, service.retune_stale)
