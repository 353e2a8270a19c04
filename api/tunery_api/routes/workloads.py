"""The routes for workloads, and the lookups of their bests."""

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic_core import to_json

from tunery_api.bodies import query_options
from tunery_api.openapi import documented_body, documented_query
from tunery_api.routes.parameters import InProjects, Limit, Reader, Tunery, check_query, exact_router, handle
from tunery_core import limits
from tunery_core.plans import Explanation
from tunery_core.wire import (
    BestRequest,
    ExplainRequest,
    Exportable,
    Lookup,
    LookupRequest,
    Page,
    Result,
    SizesRequest,
    TunedSizes,
    Workload,
)
from tunery_db import names

router = exact_router()
# These read their own parameters and write their own replies: FastAPI's way costs as much as the query.
busiest = APIRouter(prefix="/v1")
_KEY = {"name": "key", "in": "path", "required": True, "schema": {"type": "string"}}


@busiest.get(
    "/workloads/{key}/best",
    response_model=Result,
    openapi_extra={"parameters": [_KEY, *documented_query(BestRequest)]},
)
async def get_best(request: Request) -> Response:
    """The best result, or your latest for your own inputs, or 404.

    With several symbolic dimensions, `shape` uses the workload's `symbols`.
    """
    options = {name: value for name, value in query_options(request).items() if value != ""}
    found = await run_in_threadpool(
        request.app.state.service.best,
        request.path_params["key"],
        BestRequest.checked(options),
        request.scope["caller"],
    )
    return Response(to_json(found), media_type="application/json")


@router.get("/workloads")
def list_workloads(
    service: Tunery,
    caller: Reader,
    name: str | None = None,
    project: InProjects = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[Workload]:
    """`name` is any that the function was sent with."""
    return names.list_workloads(service.db, name, limit, cursor, caller.among(project))


@router.get("/workloads/{key}")
def get_workload(key: str, service: Tunery, caller: Reader) -> Workload:
    return names.get_workload(service.db, key, caller.projects)


@busiest.post("/lookup", response_model=Lookup, openapi_extra=documented_body(LookupRequest))
async def lookup(request: Request) -> Response:
    """The best result for each script, or null. It never tunes. 413 if the reply would pass 64 MiB."""
    await check_query(request)
    answer = request.app.state.service.looked_up
    found = await handle(request, LookupRequest, answer, most_bytes=limits.LOOKUP_REPLY_BYTES)
    return Response(to_json(found), media_type="application/json")


@router.post("/lookup/sizes", openapi_extra=documented_body(SizesRequest))
async def lookup_sizes(request: Request, service: Tunery) -> TunedSizes:
    """For each workload's key, its best result at every size that has been tuned."""
    return await handle(request, SizesRequest, service.lookup_sizes, most_bytes=limits.LOOKUP_REPLY_BYTES)


@router.post("/explain", openapi_extra=documented_body(ExplainRequest))
async def explain(request: Request, service: Tunery) -> Explanation:
    """The analysis and the ranked hints. Nothing is built or stored."""
    return await request.app.state.intake.handle(request, ExplainRequest, service.explain)


@router.get("/exportable")
def list_exportable(
    service: Tunery, caller: Reader, device: str, cursor: str | None = None
) -> Page[Exportable]:
    """What `tunery export` works from."""
    return service.exportable(device, cursor, caller)
