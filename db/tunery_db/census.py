"""Counts for metrics. None of them reads more as trials pile up."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunery_db.database import Database, Now
from tunery_db.fleet import ALIVE_SECONDS
from tunery_db.paging import where_given
from tunery_db.records import Projects
from tunery_db.tables import jobs, tallies, tasks, workers

_RECENT_JOBS = 1000


@dataclass(frozen=True)
class Census:
    """Each row begins with a device."""

    # With how many tasks wait for a worker, and for how many seconds the oldest has.
    waiting: list[tuple[str, int, float]]
    # With a status and a count.
    jobs: list[tuple[str, str, int]]
    trials: list[tuple[str, str, int]]
    live_workers: list[tuple[str, int]]
    # With the seconds that one of the latest jobs was queued for.
    waits: list[tuple[str, float]]


def take_census(db: Database, projects: Projects = None) -> Census:
    theirs = where_given(jobs, project=projects)
    count, unclaimed = sa.func.count(), sa.func.coalesce(tasks.c.lease_until, 0) < Now()
    longest = Now() - sa.func.min(sa.func.coalesce(tasks.c.lease_until, tasks.c.created_at))
    queries = [
        sa.select(jobs.c.device, count, longest)
        .join(tasks)
        .where(unclaimed, *theirs)
        .group_by(jobs.c.device),
        sa.select(jobs.c.device, jobs.c.status, count)
        .where(jobs.c.status.in_(["queued", "running"]), *theirs)
        .group_by(jobs.c.device, jobs.c.status),
        sa.select(tallies.c.device, tallies.c.status, sa.cast(sa.func.sum(tallies.c.trials), sa.BigInteger))
        .where(*where_given(tallies, project=projects))
        .group_by(tallies.c.device, tallies.c.status),
        sa.select(workers.c.device, count)
        .where(workers.c.seen_at > Now() - ALIVE_SECONDS)
        .group_by(workers.c.device),
        sa.select(jobs.c.device, jobs.c.started_at - jobs.c.created_at)
        .where(jobs.c.started_at.is_not(None), *theirs)
        .order_by(jobs.c.number.desc())
        .limit(_RECENT_JOBS),
    ]
    with db.read() as connection:
        rows: list[Any] = [connection.execute(query).all() for query in queries]
    return Census(*rows)
