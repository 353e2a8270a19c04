"""The routes under /v1."""

from tunery_api.routes import admin, fleet, jobs, results, workloads

# The busiest comes first.
ROUTERS = workloads.busiest, jobs.router, workloads.router, results.router, fleet.router, admin.router
