"""The web application: routes, the dashboard, health checks, and the loop that delivers lost work again."""

import asyncio
import contextlib
import importlib.metadata
import logging
from collections.abc import AsyncIterator, Callable

import prometheus_client
from fastapi import Depends, FastAPI
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse

from tunery_api import openapi
from tunery_api.bodies import Intake
from tunery_api.dashboard.site import SECTIONS, add_dashboard
from tunery_api.dashboard.summarizer import Summarizer
from tunery_api.guard import Gate, Guard
from tunery_api.metrics import Metrics
from tunery_api.problems import DOCUMENTED, answer_with_problems
from tunery_api.routes import ROUTERS
from tunery_api.routes.parameters import InProjects, Reader, check_query
from tunery_api.service import Service
from tunery_api.watch import Watch
from tunery_core.errors import Unavailable
from tunery_db import fleet

log = logging.getLogger(__name__)

_RECONCILE_SECONDS = 2


def create_app(service: Service, closing: Callable[[], bool] = lambda: False) -> FastAPI:
    """`closing` says that the server is shutting down, so that polls stop waiting."""

    async def reconcile() -> None:
        while True:
            try:
                await run_in_threadpool(service.reconcile)
                await run_in_threadpool(service.carry_over)
                await run_in_threadpool(fleet.forget_the_dead, service.db)
            except Exception as error:
                log.warning("%s", error, exc_info=not isinstance(error, Unavailable))
            await asyncio.sleep(_RECONCILE_SECONDS)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.reader.warm_up()
        loops = [
            asyncio.create_task(run()) for run in (reconcile, app.state.watch.run, app.state.summarizer.run)
        ]
        yield
        for loop in loops:
            loop.cancel()

    version = importlib.metadata.version("tunery")
    app = FastAPI(
        title="Tunery",
        version=version,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        responses=DOCUMENTED,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
    )
    app.state.service, app.state.watch, app.state.intake = service, Watch(service.db, closing), Intake()
    app.state.gate, app.state.summarizer = Gate(service.db, service.why_unconfined), Summarizer(service)
    app.add_middleware(Guard, gate=app.state.gate, elsewhere=SECTIONS)
    answer_with_problems(app)

    @app.get("/healthz")
    async def is_alive() -> dict[str, str]:
        return {"status": "ok"}

    for router in ROUTERS:
        app.include_router(router)
    add_dashboard(app)

    @app.get("/readyz")
    def is_ready() -> dict[str, str]:
        """503 while the database or the queue is out of reach."""
        for name, part in (("database", service.db), ("queue", service.delivery)):
            try:
                part.ping()
            except Unavailable:
                # Anyone may ask, so the address stays in the log.
                raise Unavailable(f"the {name} is out of reach") from None
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse, dependencies=[Depends(check_query)])
    def metrics(caller: Reader, project: InProjects = None) -> PlainTextResponse:
        text = prometheus_client.generate_latest(Metrics(service.db, caller.among(project)))
        return PlainTextResponse(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    openapi.complete(app.openapi())
    app.state.queries = openapi.queries_of(app.openapi())
    return app
