"""The routes that need the role admin."""

import functools

from fastapi import Depends, Request

from tunery_api.guard import caller_with
from tunery_api.openapi import documented_body
from tunery_api.routes.parameters import (
    Admin,
    InProjects,
    Limit,
    Several,
    Since,
    Tunery,
    exact_router,
    handle,
)
from tunery_core.dump.entries import Entry, Loaded, LoadRequest
from tunery_core.upkeep import (
    AuditAction,
    AuditEntry,
    Deleted,
    DeviceRequest,
    Fit,
    FitRequest,
    ListedDevice,
    Pruned,
    PruneRequest,
    Token,
    TokenRequest,
    Withdrawal,
    WithdrawRequest,
)
from tunery_core.wire import Page, Worker
from tunery_db import tokens

router = exact_router()
router.dependencies.insert(0, Depends(caller_with("admin")))


@router.post("/tokens", status_code=201, openapi_extra=documented_body(TokenRequest))
async def create_token(request: Request, service: Tunery) -> Token:
    """The secret is in this reply, and nowhere else."""
    return await handle(request, TokenRequest, service.create_token)


@router.get("/tokens")
def list_tokens(service: Tunery, caller: Admin, limit: Limit = 100, cursor: str | None = None) -> Page[Token]:
    """Those that have no project but the caller's."""
    return tokens.list_tokens(service.db, limit, cursor, caller)


@router.post("/tokens/{id}/revoke")
def revoke_tokens(id: str, service: Tunery, caller: Admin) -> Page[Token]:
    """`id` may be a name, for all of that user's tokens."""
    return Page(items=service.revoke_tokens(id, caller), next=None)


@router.post("/results/{id}/withdraw", openapi_extra=documented_body(WithdrawRequest))
async def withdraw_result(id: str, request: Request, service: Tunery) -> Withdrawal:
    """It is never served again, and the next best takes its place."""
    return await handle(request, WithdrawRequest, functools.partial(service.withdraw, id))


@router.delete("/workloads/{key}")
def delete_workload(key: str, service: Tunery, caller: Admin, project: InProjects = None) -> Deleted:
    """With its scripts, jobs, trials and inputs. Its results stay for as long as another project has it."""
    return service.delete(key, project, caller)


@router.post("/prune", openapi_extra=documented_body(PruneRequest))
async def prune_trials(request: Request, service: Tunery) -> Pruned:
    """Deletes the losing trials of old jobs."""
    return await handle(request, PruneRequest, service.prune)


@router.post("/fit", openapi_extra=documented_body(FitRequest))
async def fit_costs(request: Request, service: Tunery) -> Fit:
    """Fits a device's cost model to its stored timings. Later searches rank their hints by it."""
    return await handle(request, FitRequest, service.fit)


@router.patch("/devices/{name}", openapi_extra=documented_body(DeviceRequest))
async def set_device(name: str, request: Request, service: Tunery) -> ListedDevice:
    """Makes it the default of its kind, retires it, or undoes either."""
    return await handle(request, DeviceRequest, functools.partial(service.set_device, name))


@router.post("/workers/{id}/drain")
def drain_worker(id: str, service: Tunery, caller: Admin) -> Worker:
    """It finishes its task, takes no other, and exits."""
    return service.drain(id, caller)


@router.get("/audit")
def list_audit_entries(
    service: Tunery,
    caller: Admin,
    action: Several[AuditAction] = None,
    actor: Several[str] = None,
    since: Since = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[AuditEntry]:
    """The newest first."""
    return service.audit(since, cursor, limit, caller, action=action, actor=actor)


@router.get("/dump")
def dump(
    service: Tunery, caller: Admin, project: InProjects = None, cursor: str | None = None
) -> Page[Entry]:
    """The jobs that had ended at the first page, with all that they refer to. A page may be empty."""
    return service.dump(cursor, project, caller)


@router.post("/load", openapi_extra=documented_body(LoadRequest))
async def load(request: Request, service: Tunery) -> Loaded:
    """Merges a dump's entries, given in its order. Those that are here already change nothing."""
    return await handle(request, LoadRequest, service.load)
