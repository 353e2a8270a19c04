"""The routes that tell of devices, workers, rules, and the caller."""

from fastapi import Request

from tunery_api.openapi import documented_body
from tunery_api.routes.parameters import Limit, Reader, Several, Tunery, exact_router
from tunery_core.devices import Device
from tunery_core.plans import RuleInfo
from tunery_core.upkeep import Identity, ListedDevice
from tunery_core.wire import Page, Question, Worker
from tunery_db import fleet

router = exact_router()


@router.post("/lookup/device", openapi_extra=documented_body(Question))
async def lookup_device(request: Request, service: Tunery) -> Device:
    """The device whose results a target means. 404 for a GPU that none is known of."""
    return await request.app.state.intake.handle(request, Question, service.lookup_device)


@router.post("/device", openapi_extra=documented_body(Question))
async def choose_device(request: Request, service: Tunery) -> Device:
    """The device that a target means."""
    return await request.app.state.intake.handle(request, Question, service.device)


@router.get("/devices")
def list_devices(service: Tunery, limit: Limit = 100, cursor: str | None = None) -> Page[ListedDevice]:
    return fleet.list_devices(service.db, limit, cursor)


@router.get("/workers")
def list_workers(
    service: Tunery,
    caller: Reader,
    device: Several[str] = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[Worker]:
    return fleet.list_workers(service.db, limit, cursor, caller.projects, device=device)


@router.get("/rules")
def list_rules(service: Tunery) -> Page[RuleInfo]:
    """Tunery's own, and those of other packages that live workers have."""
    return Page(items=service.rules(), next=None)


@router.get("/me")
def get_identity(caller: Reader) -> Identity:
    """The token's name, role and projects."""
    return caller.identity
