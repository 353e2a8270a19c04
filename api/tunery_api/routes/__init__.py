"""The routes under /v1."""

from tunery_api.routes import admin, fleet, jobs, models, results, workloads

# The busiest comes first.
ROUTERS = (
    workloads.busiest,
    jobs.router,
    workloads.router,
    results.router,
    models.router,
    fleet.router,
    admin.router,
)
