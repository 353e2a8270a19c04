"""The tables. A change here needs a migration. Times are seconds since 1970, on the database's clock."""

from tunery_db.tables.columns import metadata
from tunery_db.tables.of_jobs import batches, calls, inputs, jobs, races, shares, tallies, tasks, trials
from tunery_db.tables.of_results import bests, changes, libraries, results, shapes, summaries
from tunery_db.tables.of_team import audit, devices, sessions, tokens, workers
from tunery_db.tables.of_workloads import models, names, spellings, uses, workloads

__all__ = [
    "audit",
    "batches",
    "bests",
    "calls",
    "changes",
    "devices",
    "inputs",
    "jobs",
    "libraries",
    "metadata",
    "models",
    "names",
    "races",
    "results",
    "sessions",
    "shapes",
    "shares",
    "spellings",
    "summaries",
    "tallies",
    "tasks",
    "tokens",
    "trials",
    "uses",
    "workers",
    "workloads",
]
