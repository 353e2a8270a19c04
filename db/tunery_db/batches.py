"""Jobs that were sent together, to be waited for together."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from tunery_core.errors import NotFound
from tunery_core.wire import Batch, JobStatus, ListedJob
from tunery_db.database import Database
from tunery_db.jobs import read_jobs
from tunery_db.paging import where_given
from tunery_db.records import Projects
from tunery_db.tables import batches


def get(db: Database, batch: str, projects: Projects, brief: bool) -> Batch:
    """One that has lost a job to a deletion counts as cancelled."""
    with db.snapshot() as connection:
        rows = _rows(connection, batch, projects)
        found = read_jobs(connection, {row.job for row in rows if row.job})
    named = (found[row.job].named(row.naming[0], row.naming[1:]) for row in rows if row.job in found)
    listed: list[ListedJob] = [job.brief() if brief else job for job in named]
    statuses = {job.status for job in listed} | ({"cancelled"} if len(listed) < len(rows) else set())
    return Batch(id=batch, status=_status(statuses), jobs=listed)


def job_ids(db: Database, batch: str, projects: Projects) -> list[str]:
    with db.read() as connection:
        return [row.job for row in _rows(connection, batch, projects) if row.job]


def _rows(connection: sa.Connection, batch: str, projects: Projects) -> Sequence[Any]:
    query = sa.select(batches).where(batches.c.id == batch, *where_given(batches, project=projects))
    if not (rows := connection.execute(query.order_by(batches.c.position)).all()):
        raise NotFound(f"there is no batch {batch[:80]}")
    return rows


def _status(statuses: set[str]) -> JobStatus:
    if statuses & {"queued", "running"}:
        return "queued" if statuses == {"queued"} else "running"
    return "failed" if "failed" in statuses else "cancelled" if "cancelled" in statuses else "succeeded"
