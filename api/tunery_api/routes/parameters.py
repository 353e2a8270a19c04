"""What routes have in common. Each refuses a query that it would not wholly heed."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query, Request

from tunery_api.bodies import Model
from tunery_api.guard import caller_with
from tunery_api.service import Service
from tunery_core import limits
from tunery_core.errors import BadInput
from tunery_core.wire import ProjectOrAll
from tunery_db.records import Caller

Value = TypeVar("Value")


async def _service(request: Request) -> Service:
    return request.app.state.service


Tunery = Annotated[Service, Depends(_service)]
Reader = Annotated[Caller, Depends(caller_with("read"))]
Submitter = Annotated[Caller, Depends(caller_with("submit"))]
Admin = Annotated[Caller, Depends(caller_with("admin"))]
Limit = Annotated[int, Query(ge=1, le=limits.PAGE_SIZE)]
Several = Annotated[list[Value] | None, Query(max_length=limits.PAGE_SIZE, description="Any of these.")]
InProjects = Annotated[
    list[ProjectOrAll] | None,
    Query(max_length=limits.PROJECTS, description="By default, all of the token's."),
]
Since = Annotated[datetime | None, Query(description="A date or a time; in UTC unless it has a zone.")]
Brief = Annotated[bool, Query(description="Leave out the results' scripts and sources.")]
Wait = Annotated[
    float, Query(ge=0, allow_inf_nan=False, description="Hold the reply until the end: seconds, at most 300.")
]


async def check_query(request: Request) -> None:
    """By the route's own entry in the OpenAPI document."""
    known: dict[str, bool] = request.app.state.queries[request.scope["endpoint"].__name__]
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in known:
            takes = ", ".join(known) or "nothing in the query"
            raise BadInput(f"there is no parameter {name[:80]}; this route takes {takes}")
        if count > 1 and not known[name]:
            raise BadInput(f"{name} is given {count} times, and takes one value")


def exact_router() -> APIRouter:
    return APIRouter(prefix="/v1", dependencies=[Depends(check_query)])


async def handle(request: Request, model: type[Model], answer: Callable[..., Value], **more: Any) -> Value:
    """`answer` gets the body as a `model`, and the caller."""
    caller = request.scope["caller"]
    return await request.app.state.intake.handle(request, model, lambda asked: answer(asked, caller, **more))
