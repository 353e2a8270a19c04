"""What the fleet is doing: jobs, failures, workers and queues."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

import sqlalchemy as sa

from tunery_core import limits
from tunery_core.devices import EMULATED
from tunery_core.errors import NotFound
from tunery_core.wire import JobStatus, Json, TrialStatus
from tunery_db.database import Database, Now
from tunery_db.fleet import ALIVE_SECONDS, why_stalled
from tunery_db.paging import where_given
from tunery_db.records import Projects, TaskKind
from tunery_db.results import WHY_UNSERVED
from tunery_db.tables import calls, jobs, results, tasks, trials, workers


@dataclass(frozen=True)
class JobLine:
    """A job without its result, which is large."""

    number: int
    id: str
    project: str
    workload: str
    sizes: str
    device: str
    tvm_version: str
    pack: bool
    name: str
    symbols: list[str]
    status: JobStatus
    cached: bool
    sender: str
    error: str | None
    trials: int
    seconds: float | None
    worked: float
    trials_total: int
    trials_before: int
    cancellations: list[Json] | None
    rules_version: int
    rules: dict[str, int]
    result: str | None
    pruned: int | None
    created_at: float
    started_at: float | None
    ended_at: float | None
    trials_kept: int
    # Its result's latency or, while it runs, its fastest trial's.
    leading_ms: float | None
    # Why its result is withdrawn or set aside.
    unserved: str | None
    verified_on: str | None
    coverage: float | None
    # Why no worker can take it.
    stalled: str | None = None

    @property
    def tried(self) -> int:
        """As its budget counts: with the trials of earlier searches."""
        return self.trials_before + self.trials_kept + (self.pruned or 0)

    @property
    def planned(self) -> int | None:
        """Likewise. None if it was given only seconds."""
        return (
            None if self.seconds and self.trials == limits.TRIALS else self.trials_before + self.trials_total
        )

    @property
    def shape(self) -> str:
        return " ".join(map("=".join, zip(self.symbols, self.sizes.split(","), strict=False)))

    @property
    def emulated(self) -> bool:
        return self.device.endswith(EMULATED)


@dataclass(frozen=True)
class FailedTrial:
    job: str
    name: str
    device: str
    status: TrialStatus
    message: str | None
    created_at: float


@dataclass(frozen=True)
class WorkerLine:
    id: str
    device: str
    versions: dict[str, str]
    emulates: bool
    confinement: list[str] | None
    draining: bool
    silent_seconds: float
    task: TaskKind | None
    job: str | None
    name: str | None

    @property
    def alive(self) -> bool:
        return self.silent_seconds < ALIVE_SECONDS


@dataclass(frozen=True)
class Backlog:
    """The tasks of a device that wait for a worker."""

    device: str
    tasks: int
    oldest_seconds: float


_SEARCHES = 20
_SHOWN = 50
_of_job = trials.c.job == jobs.c.id
_JOBS = sa.select(
    *(jobs.c[field.name] for field in fields(JobLine) if field.name in jobs.c),
    sa.select(sa.func.count()).where(_of_job).scalar_subquery(),
    sa.case(
        (
            jobs.c.status == "running",
            sa.select(sa.func.min(trials.c.latency_ms)).where(_of_job).scalar_subquery(),
        ),
        else_=results.c.latency_ms,
    ),
    WHY_UNSERVED,
    *results.c["verified_on", "coverage"],
).outerjoin(results, results.c.id == jobs.c.result)


def job_line(db: Database, job: str, projects: Projects) -> JobLine:
    for found in _job_lines(db, _JOBS.where(jobs.c.id == job, *_among(projects))):
        return found
    raise NotFound(f"there is no job {job[:80]}")


def latest_jobs(
    db: Database, projects: Projects, status: JobStatus | None, limit: int, before: int | None = None
) -> list[JobLine]:
    numbers = sa.select(jobs.c.number).where(*where_given(jobs, project=projects, status=status and [status]))
    numbers = numbers if before is None else numbers.where(jobs.c.number < before)
    # Chosen first, or the trials of all of several projects' jobs would be counted before they are sorted.
    latest = jobs.c.number.in_(numbers.order_by(jobs.c.number.desc()).limit(limit).correlate(None))
    return _job_lines(db, _JOBS.where(latest).order_by(jobs.c.number.desc()))


def latest_among(db: Database, numbers: list[int]) -> list[JobLine]:
    """Of these, the latest first, as many as have no more trials together than one job may."""
    found = _job_lines(db, _JOBS.where(jobs.c.number.in_(numbers[:_SHOWN])).order_by(jobs.c.number.desc()))
    totals = itertools.accumulate(job.trials_kept for job in found)
    return [
        job for job, total in zip(found, totals, strict=True) if total <= limits.TRIALS or job is found[0]
    ]


def jobs_by_id(db: Database, ids: Collection[str], projects: Projects) -> dict[str, JobLine]:
    found = _job_lines(db, _JOBS.where(jobs.c.id.in_(ids))) if ids else []
    return {job.id: job for job in found if projects is None or job.project in projects}


def jobs_in_flight(db: Database, projects: Projects) -> dict[str, int]:
    """How many have each status."""
    query = sa.select(jobs.c.status, sa.func.count()).where(
        jobs.c.status.in_(["queued", "running"]), *_among(projects)
    )
    with db.read() as connection:
        return dict(connection.execute(query.group_by(jobs.c.status)).all())


def waiting_for(db: Database, among: Collection[str]) -> list[str]:
    """Who has a request for one of these jobs."""
    query = sa.select(calls.c.sender).where(calls.c.job.in_(among)).distinct()
    with db.read() as connection:
        return sorted(connection.execute(query).scalars())


def latest_failed_trials(db: Database, projects: Projects, limit: int) -> list[FailedTrial]:
    """Of some projects, those of their latest searches: others' trials may be any number."""
    # Not a parameter, or the partial index would go unused.
    failed = (
        sa.select(*trials.c["id", "job", "status", "message", "created_at"])
        .where(sa.text("status <> 'ok'"))
        .order_by(trials.c.id.desc())
    )
    if projects is not None:
        begun = sa.select(jobs.c.id).where(~jobs.c.cached, jobs.c.status != "queued", *_among(projects))
        with db.read() as connection:
            searches = (
                connection.execute(begun.order_by(jobs.c.number.desc()).limit(_SEARCHES)).scalars().all()
            )
        # As an expression, so that the trials aren't walked by their ids.
        failed = failed.where(trials.c.job.in_(searches)).order_by(None).order_by((trials.c.id + 0).desc())
    latest = failed.limit(limit).subquery()
    query = sa.select(*jobs.c["id", "name", "device"], *latest.c["status", "message", "created_at"])
    return _rows(db, FailedTrial, query.where(latest.c.job == jobs.c.id).order_by(latest.c.id.desc()))


def worker_lines(db: Database, projects: Projects) -> list[WorkerLine]:
    """The live ones first. One that works for another project has a task, and no job."""
    query = sa.select(
        *workers.c["id", "device", "versions", "emulates", "confinement", "draining"],
        Now() - workers.c.seen_at,
        tasks.c.kind,
        *jobs.c["id", "name"],
    )
    held = (tasks.c.worker == workers.c.id) & (tasks.c.lease_until > Now())
    theirs = sa.and_(jobs.c.id == tasks.c.job, *_among(projects))
    found = _rows(db, WorkerLine, query.select_from(workers.outerjoin(tasks, held).outerjoin(jobs, theirs)))
    once = {worker.id: worker for worker in found}.values()
    return sorted(once, key=lambda worker: (not worker.alive, worker.device, worker.id))


def backlogs(db: Database, projects: Projects) -> list[Backlog]:
    device = (
        sa.select(jobs.c.device)
        .where(jobs.c.id == tasks.c.job, *_among(projects))
        .scalar_subquery()
        .label("device")
    )
    since = sa.func.coalesce(tasks.c.lease_until, tasks.c.created_at).label("since")
    waiting = sa.select(device, since).where(sa.func.coalesce(tasks.c.lease_until, 0) < Now()).subquery()
    query = sa.select(waiting.c.device, sa.func.count(), Now() - sa.func.min(waiting.c.since))
    return _rows(db, Backlog, query.where(waiting.c.device.is_not(None)).group_by(waiting.c.device))


def _among(projects: Projects) -> list[sa.ColumnElement[bool]]:
    return where_given(jobs, project=projects)


def _job_lines(db: Database, query: sa.Executable) -> list[JobLine]:
    why: dict[str, str | None] = {}

    def line(job: JobLine) -> JobLine:
        if job.ended_at:
            return job
        needs = job.device, job.tvm_version, job.rules_version, job.rules
        if (key := repr(needs)) not in why:
            why[key] = why_stalled(connection, *needs)
        return replace(job, stalled=why[key]) if why[key] else job

    with db.read() as connection:
        return [line(JobLine(*row)) for row in connection.execute(query).all()]


def _rows(db: Database, kind: Any, query: sa.Executable) -> list[Any]:
    with db.read() as connection:
        return [kind(*row) for row in connection.execute(query)]
