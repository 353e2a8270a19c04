"""Every page, with the role that it needs."""

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import compile_path, request_response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from tunery_api.dashboard.door import Door, Page
from tunery_api.dashboard.pages import (
    downloads,
    fleet,
    jobs,
    models,
    reference,
    results,
    sign_in,
    submit,
    team,
    workload,
)
from tunery_api.dashboard.rendering import STATIC
from tunery_api.dashboard.visit import Visit
from tunery_api.guard import PUBLIC
from tunery_core.errors import NotFound
from tunery_core.script.functions import FILE_BYTES

# Room for a file and a paste, so that what was typed comes back.
_SCRIPTS_BYTES = 3 * FILE_BYTES

PAGES = [
    Page("GET", "/sign-in", sign_in.show, None),
    Page("POST", "/sign-in", sign_in.sign_in, None),
    Page("POST", "/sign-out", sign_in.sign_out, None),
    Page("GET", "/docs", reference.show, None),
    Page("GET", "/", fleet.overview),
    Page("GET", "/workers", fleet.workers),
    Page("GET", "/models", models.listing),
    Page("GET", "/models/{id}", models.show),
    Page("GET", "/results", results.show),
    Page("GET", "/results.csv", downloads.table),
    Page("POST", "/results/{result}/withdraw", workload.withdraw, "admin"),
    Page("GET", "/results/{result}/{part}", downloads.code),
    Page("GET", "/workloads/{key}", workload.show),
    Page("GET", "/jobs", jobs.listing),
    Page("GET", "/jobs/{id}", jobs.show),
    Page("POST", "/jobs/{id}/withdraw", jobs.withdraw, "submit"),
    Page("POST", "/jobs/{id}/stop", jobs.stop, "admin"),
    Page("GET", "/batches/{id}", jobs.batch),
    Page("POST", "/batches/{id}/withdraw", jobs.withdraw_batch, "submit"),
    Page("POST", "/project", team.choose_project),
    Page("GET", "/changes", team.changes),
    Page("GET", "/stale", team.stale),
    Page("POST", "/stale", team.retune, "submit"),
    Page("GET", "/audit", team.audit, "admin"),
    Page("GET", "/submit", submit.show),
    Page("POST", "/submit", submit.submit, "submit", _SCRIPTS_BYTES, submit.refill),
    Page("POST", "/sign-in/submit", submit.sign_in, None, _SCRIPTS_BYTES, submit.refill),
]
# The first segments of the paths that the dashboard guards itself.
SECTIONS = frozenset({"static", *(page.path.split("/")[1] for page in PAGES)})
_FOR_PROGRAMS = frozenset({"v1", "metrics", *(path[1:] for path in PUBLIC)})
_ADDRESSES = [compile_path(page.path)[0] for page in PAGES if page.method == "GET"]


def add_dashboard(app: FastAPI) -> None:
    door = Door(app.state.gate, app.state.service, app.state.summarizer)
    for page in PAGES:
        app.add_route(page.path, door.endpoint(page), [page.method], include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_middleware(_Mistyped, page=request_response(door.endpoint(Page("GET", "", _no_page, None))))


class _Mistyped:
    """Gives a browser that has lost its way a page, where a program gets a problem document."""

    def __init__(self, app: ASGIApp, page: ASGIApp) -> None:
        self._app, self._page = app, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._page if scope.get("method") == "GET" and _is_lost(scope) else self._app)(
            scope, receive, send
        )


def _is_lost(scope: Scope) -> bool:
    path = scope["path"].rstrip("/") or "/"
    if path[1:].partition("/")[0] in _FOR_PROGRAMS or path.startswith("/static/"):
        return False
    is_browser = "text/html" in Headers(scope=scope).get("accept", "")
    return is_browser and not any(address.match(path) for address in _ADDRESSES)


def _no_page(visit: Visit) -> Response:
    raise NotFound(f"there is no page {visit.request.scope['path'][:200]}")
