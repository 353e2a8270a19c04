"""A team's upkeep: the choice of a project, what retuning has changed, what is stale, and the audit log."""

from http import HTTPStatus
from typing import get_args

from starlette.datastructures import URL
from starlette.responses import RedirectResponse, Response

from tunery_api.dashboard.visit import PROJECT_COOKIE, Visit
from tunery_core.devices import EMULATED
from tunery_core.requests import asking_for
from tunery_core.upkeep import AuditAction, StaleRequest
from tunery_core.wire import Input
from tunery_db import fleet
from tunery_db.records import Slot, listed

_ROWS = 40


class Paged(Input):
    cursor: str | None = None


class StaleOptions(Paged):
    device: str | None = None


class AuditOptions(Paged):
    action: AuditAction | None = None


def choose_project(visit: Visit) -> Response:
    chosen = visit.form.get("project", "")
    response = visit.back()
    # Another project's list begins at its first page.
    page = URL(response.headers["location"]).remove_query_params(["project", "after", "before", "cursor"])
    response.headers["location"] = str(page)
    visit.set_cookie(response, chosen if chosen in visit.known_projects else "", PROJECT_COOKIE)
    return response


def changes(visit: Visit) -> Response:
    cursor = visit.options(Paged).cursor
    found = visit.service.changes(None, listed(visit.projects), cursor, _ROWS, visit.user)
    rows = [
        (one, Slot(one.workload, tuple(one.shape.values()), one.device, one.tvm_version, one.pack))
        for one in found.items
    ]
    return visit.render("changes.html", rows=rows, cursor=cursor, following=found.next)


def stale(visit: Visit) -> Response:
    roster, options = fleet.roster(visit.db), visit.options(StaleOptions)
    devices = [device.name for device in roster.known if device.name not in roster.retired]
    devices.sort(
        key=lambda name: (name.endswith(EMULATED), name not in roster.live, name not in roster.defaults, name)
    )
    device = options.device or next(iter(devices), None)
    found = visit.service.stale(_request(visit, device, options.cursor), visit.user) if device else None
    rows = sorted(found.items if found else (), key=lambda one: (one.name, [*one.shape.values()]))
    return visit.render(
        "stale.html", devices=devices, device=device, cursor=options.cursor, found=found, rows=rows
    )


def retune(visit: Visit) -> Response:
    """The page that was shown."""
    options = visit.options(StaleOptions)
    visit.service.retune_stale(_request(visit, options.device or "auto", options.cursor), visit.user)
    return RedirectResponse("/jobs", HTTPStatus.SEE_OTHER)


def audit(visit: Visit) -> Response:
    options = visit.options(AuditOptions)
    found = visit.service.audit(
        None, options.cursor, _ROWS, visit.user, action=[options.action] if options.action else None
    )
    return visit.render("audit.html", options=options, found=found, actions=get_args(AuditAction))


def _request(visit: Visit, device: str, cursor: str | None) -> StaleRequest:
    return StaleRequest.checked(
        {**asking_for(device), "project": listed(visit.projects), "limit": _ROWS, "cursor": cursor}
    )
