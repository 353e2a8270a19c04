"""Takes a workload out of some projects and, with the last of them, out of the database."""

import time

import sqlalchemy as sa

from tunery_core.errors import NotFound
from tunery_core.upkeep import Deleted
from tunery_db import audit, shapes, tables
from tunery_db.database import Database, erase
from tunery_db.jobs import end_each
from tunery_db.models import forget_kernel
from tunery_db.names import is_seen, names_of
from tunery_db.paging import where_given
from tunery_db.records import Projects, Slot
from tunery_db.tables import batches, bests, jobs, libraries, results, trials, workloads

# Enough for an admin to know it again, and too little to ask for it.
_KEY_IN_THE_LOG = 8
_RETRY_SECONDS = 0.01


def delete(db: Database, key: str, projects: Projects, by: str) -> Deleted:
    theirs = jobs.c.workload == key, *where_given(jobs, project=projects)
    flying = sa.select(jobs.c.id).where(*theirs, jobs.c.in_flight.is_not(None)).limit(1)
    held = sa.select(workloads.c.key).where(workloads.c.key == key, is_seen(workloads.c.key, projects))
    while True:
        # A job is locked before its workload, so those in flight are ended apart.
        end_each(db, theirs, "cancelled")
        with db.write() as connection:
            if not connection.execute(held).first():
                raise NotFound(f"there is no workload {key[:80]}")
            # Waiting would hold up a final, whose job a submission that has the workload may be waiting for.
            is_free = connection.execute(held.with_for_update(of=workloads, skip_locked=True)).first()
            if is_free and not connection.execute(flying).first():
                return _erase(connection, key, projects, by)
        time.sleep(_RETRY_SECONDS)


def _erase(connection: sa.Connection, key: str, projects: Projects, by: str) -> Deleted:
    def rows(table: sa.Table) -> sa.ColumnElement[bool]:
        return sa.and_(table.c.workload == key, *where_given(table, project=projects))

    left = sorted({row.project for row in names_of(connection, [key], projects)})
    own_jobs = sa.select(jobs.c.id).where(rows(jobs))
    # Before their trials, as a prune takes them.
    connection.execute(own_jobs.with_for_update())
    _hand_on_searches(connection, rows(jobs))
    connection.execute(batches.update().where(batches.c.job.in_(own_jobs)).values(job=None, naming=None))
    trial_count = erase(connection, trials, trials.c.job.in_(own_jobs))
    erase(connection, tables.races, tables.races.c.job.in_(own_jobs))
    forget_kernel(connection, key, projects)
    job_count = erase(connection, jobs, rows(jobs))
    for table in (tables.summaries, tables.changes, tables.shapes, tables.spellings, tables.names):
        erase(connection, table, rows(table))
    every = sa.select(results.c.id).where(results.c.workload == key)
    erase(connection, libraries, libraries.c.result.in_(every) & libraries.c.project.in_(left))
    if others := names_of(connection, [key], None):
        renamed = {"name": others[0].name, "symbols": others[0].symbols}
        connection.execute(workloads.update().where(workloads.c.key == key).values(renamed))
        private = results.c.owner.is_not(None) & ~sa.exists().where(jobs.c.result == results.c.id)
        erase(connection, libraries, libraries.c.result.in_(every.where(private)))
        result_count = erase(connection, results, (results.c.workload == key) & private)
        shapes.refresh(connection, [key])
    else:
        erase(connection, bests, bests.c.workload == key)
        result_count = erase(connection, results, results.c.workload == key)
        erase(connection, workloads, workloads.c.key == key)
    counts = f"{job_count} jobs, {trial_count} trials, {result_count} results"
    audit.record(
        connection, by, "delete", f"workload {key[:_KEY_IN_THE_LOG]}… from {', '.join(left)}: {counts}"
    )
    return Deleted(jobs=job_count, trials=trial_count, results=result_count)


def _hand_on_searches(connection: sa.Connection, going: sa.ColumnElement[bool]) -> None:
    """Each goes to a job of another project that it had answered, which would otherwise search again."""
    searches = sa.select(jobs).where(going, jobs.c.searched.is_not(None)).order_by(jobs.c.searched)
    for search in connection.execute(searches).all():
        alike = Slot.of(search).matches(jobs), jobs.c.rules_version == search.rules_version
        answered = sa.select(jobs.c.id, jobs.c.rules, jobs.c.searched).where(*alike, jobs.c.cached, ~going)
        heir = next((job for job in connection.execute(answered).all() if job.rules == search.rules), None)
        if heir and (heir.searched or 0) < search.searched:
            connection.execute(jobs.update().where(jobs.c.id == heir.id).values(searched=search.searched))
