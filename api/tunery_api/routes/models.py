"""The routes for tuned models."""

from fastapi import Request, Response

from tunery_api.openapi import documented_body
from tunery_api.routes.parameters import (
    Admin,
    InProjects,
    Limit,
    Reader,
    Several,
    Since,
    Submitter,
    Tunery,
    exact_router,
    handle,
)
from tunery_core.tuned_models import ListedModel, Model, ModelRequest
from tunery_core.wire import Page
from tunery_db import models

router = exact_router()


@router.post("/models", status_code=201, openapi_extra=documented_body(ModelRequest))
async def create_model(
    request: Request, response: Response, service: Tunery, caller: Submitter
) -> ListedModel:
    """Records one tuning of a model. Its kernels name jobs and results, whose times the server fills in."""
    model = await handle(request, ModelRequest, lambda asked, by: service.save_model(asked, None, by))
    response.headers["Location"] = f"/v1/models/{model.id}"
    return model


@router.put("/models/{id}", openapi_extra=documented_body(ModelRequest))
async def update_model(id: str, request: Request, service: Tunery, caller: Submitter) -> ListedModel:
    """Replaces the record, as its tuning goes on. Only its sender may."""
    return await handle(request, ModelRequest, lambda asked, by: service.save_model(asked, id, by))


@router.get("/models")
def list_models(
    service: Tunery,
    caller: Reader,
    name: Several[str] = None,
    device: Several[str] = None,
    workload: Several[str] = None,
    project: InProjects = None,
    latest: bool = False,
    since: Since = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[ListedModel]:
    """Each tuning, the newest first. With `latest`, only the last of each name, graph and device."""
    filters = {"name": name, "device": device, "project": caller.among(project)}
    return models.list_models(service.db, limit, cursor, since, latest, workload, **filters)


@router.get("/models/{id}")
def get_model(id: str, service: Tunery, caller: Reader) -> Model:
    """With its kernels, and each one's share of the time."""
    return models.get(service.db, id, caller.projects)


@router.delete("/models/{id}")
def delete_model(id: str, service: Tunery, caller: Admin) -> ListedModel:
    """Only this record goes. Its kernels and their results stay."""
    return models.delete(service.db, id, caller)
