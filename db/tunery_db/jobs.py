"""Jobs as their callers see them: submit, look at, cancel."""

import contextlib
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from tunery_core.devices import EMULATED
from tunery_core.errors import Denied, NotFound
from tunery_core.wire import Job, JobStatus, ListedJob, Page
from tunery_db.database import Database, Now, erase
from tunery_db.fleet import add_device, is_retired, why_stalled
from tunery_db.names import add_name, hold_workload, lock_results
from tunery_db.paging import page, where_given
from tunery_db.records import LOCAL, Caller, Order, Projects, Slot, TaskKind, digest, moment, new_id
from tunery_db.results import WHY_UNSERVED, read_result
from tunery_db.shapes import refresh
from tunery_db.tables import batches, bests, calls, inputs, jobs, results, shapes, tasks, trials

# Which requests for a job are taken back. With "one", an admin who made none takes back everyone's.
Cancelled = Literal["one", "own", "everyone's"]

_FROM_THE_DATABASE = {"cached": True, "trials_total": 0}
_of_job = trials.c.job == jobs.c.id
_JOBS = sa.select(
    jobs,
    sa.select(sa.func.count()).where(_of_job).scalar_subquery().label("trials_done"),
    sa.select(sa.func.min(trials.c.latency_ms)).where(_of_job).scalar_subquery().label("leading_ms"),
    sa.select(WHY_UNSERVED).where(results.c.id == jobs.c.result).scalar_subquery().label("unserved"),
)


def submit(
    db: Database, order: Order, arrays: bytes | None = None, in_batch: tuple[str, int] | None = None
) -> Job:
    """Answers from the database, joins the same request in flight, or queues a new job.

    `arrays` are for an order with `given_inputs`, which joins only its sender's job for the very same.
    `in_batch` is a batch's id, and the job's position in it.
    """
    with db.write() as connection:
        job = _place(db, connection, order, arrays)
        if arrays is not None:
            connection.execute(db.insert(inputs).values(job=job.id, arrays=arrays).on_conflict_do_nothing())
        if in_batch:
            row = {"job": job.id, "project": job.project, "naming": [job.name, *job.shape]}
            connection.execute(batches.insert().values(id=in_batch[0], position=in_batch[1], **row))
    # Only now, so that a retirement either finds the job or is seen here.
    if not job.ended and is_retired(db, job.device):
        fail_on_retired(db, job.device)
        with contextlib.suppress(NotFound):
            return get(db, job.id)
    return job


def inputs_of(db: Database, job: str) -> bytes | None:
    """For a worker. None once the job has ended."""
    with db.read() as connection:
        return connection.execute(sa.select(inputs.c.arrays).where(inputs.c.job == job)).scalar()


def request_of(order: Order) -> dict[str, Any]:
    """The columns in which two jobs must agree for one to join the other."""
    asked = ("rules_version", "trials", "seconds", "hints", "retune")
    row: dict[str, Any] = {**order.slot.columns(), **{field: getattr(order, field) for field in asked}}
    return row | ({"rules": dict(order.rules)} if order.rules else {})


def _place(db: Database, connection: sa.Connection, order: Order, arrays: bytes | None) -> Job:
    row = request_of(order)
    private = arrays is not None and [order.project, order.sender, hashlib.sha256(arrays).hexdigest()]
    request = digest([row, *private] if private else row)
    row |= {"id": new_id(), "name": order.workload.name, "symbols": order.workload.symbols, "callers": 1}
    row |= {"priority": order.priority, "sender": order.sender, "payer": order.sender, "created_at": Now()}
    row |= {"worked": 0, "given_inputs": order.given_inputs, "project": order.project}
    add_device(db, connection, order.device)
    hold_workload(db, connection, order.workload, Now())
    if known := _known_answer(connection, order):
        job, answered = row["id"], {"status": "succeeded", "ended_at": Now(), **_FROM_THE_DATABASE}
        connection.execute(jobs.insert().values(**row, **answered, result=known))
        had = sa.select(shapes.c.pack).where(order.slot.same_shape(shapes), shapes.c.project == order.project)
        if not connection.execute(had).first():
            lock_results(connection, order.workload.key)
            refresh(connection, [order.workload.key])
    else:
        job = _queue(db, connection, order, row | {"first_hint": order.first_hint}, request)
    add_name(db, connection, order.project, order.workload)
    return _read(connection, job).named(order.workload.name, order.workload.symbols)


def _queue(db: Database, connection: sa.Connection, order: Order, row: dict[str, Any], request: str) -> str:
    """A project never joins another's job: it gets one of its own, which follows that one."""

    def joined(**columns: Any) -> Any:
        insert = db.insert(jobs).values(**row, cached=False, trials_total=order.trials, **columns)
        highest = sa.case((jobs.c.priority < order.priority, order.priority), else_=jobs.c.priority)
        callers = jobs.c.callers + sa.case((jobs.c.project == order.project, 1), else_=0)
        insert = insert.on_conflict_do_update(
            index_elements=["in_flight"], set_={"callers": callers, "priority": highest}
        )
        return connection.execute(insert.returning(*jobs.c["id", "project", "payer", "status"])).one()

    job = leader = joined(status="queued", in_flight=request)
    if leader.project != order.project:
        job = joined(status=leader.status, in_flight=digest([request, order.project]), leader=leader.id)
    connection.execute(calls.insert().values(job=job.id, sender=order.sender))
    if leader.id == row["id"]:
        add_task(connection, leader.id, "plan", [], order.rules)
    elif leader.payer != order.sender and _load(connection, order.sender) < _load(connection, leader.payer):
        # Or whoever joins the last of another's 500 jobs would wait for them all.
        connection.execute(jobs.update().where(jobs.c.id == leader.id).values(payer=order.sender))
    return job.id


def is_answered(db: Database, order: Order) -> bool:
    """Would `submit` need no worker?"""
    with db.read() as connection:
        return _known_answer(connection, order) is not None


def get(db: Database, job: str, projects: Projects = None) -> Job:
    with db.read() as connection:
        return _read(connection, job, projects)


def read_jobs(connection: sa.Connection, among: Collection[str]) -> dict[str, Job]:
    rows = connection.execute(_JOBS.where(jobs.c.id.in_(among))).all()
    return {row.id: _job(connection, row) for row in rows}


def is_emulated(db: Database, job: str) -> bool:
    query = sa.select(jobs.c.id).where(jobs.c.id == job, jobs.c.device.endswith(EMULATED))
    with db.read() as connection:
        return connection.execute(query).first() is not None


def list_jobs(
    db: Database,
    limit: int,
    cursor: str | None,
    since: datetime | None = None,
    brief: bool = False,
    **filters: Collection[str] | None,
) -> Page[ListedJob]:
    def shown(row: Any) -> ListedJob:
        return _job(connection, row).brief() if brief else _job(connection, row)

    query = _JOBS.where(*where_given(jobs, since, **filters))
    with db.snapshot() as connection:
        return page(connection, query, jobs.c.number, shown, limit, cursor, True)


def in_flight(db: Database, among: Collection[str]) -> set[str]:
    query = sa.select(jobs.c.id).where(jobs.c.id.in_(among), jobs.c.in_flight.is_not(None))
    with db.read() as connection:
        return set(connection.execute(query).scalars())


def cancel(db: Database, job: str, caller: Caller = LOCAL, what: Cancelled = "one") -> Job:
    """The job ends when no request for it is left, and its trials stay."""
    flying = jobs.c.id == job, jobs.c.in_flight.is_not(None), *where_given(jobs, project=caller.projects)
    held = (
        sa.select(jobs.c.callers, jobs.c.cancellations, Now().label("now")).where(*flying).with_for_update()
    )
    theirs = sa.select(calls.c.id).where(calls.c.job == job, calls.c.sender == caller.name)
    with db.write() as connection:
        if row := connection.execute(held).first():
            own = connection.execute(theirs).scalars().all()
            for_all = what == "everyone's" or (what == "one" and not own)
            if for_all and caller.role != "admin":
                raise Denied(f"job {job} was asked for by someone else; only they or an admin can cancel it")
            taken = own[:1] if what == "one" else own
            connection.execute(calls.delete().where(calls.c.id.in_(taken)))
            left, noted = 0 if for_all else row.callers - len(taken), row.cancellations
            if for_all or (taken and taken == own):
                others = (earlier for earlier in noted or () if earlier["by"] != caller.name)
                noted = [*others, {"by": caller.name, "for_all": for_all, "at": row.now}]
            connection.execute(
                jobs.update().where(jobs.c.id == job).values(callers=left, cancellations=noted)
            )
            if not left:
                end(connection, job, "cancelled")
        return _read(connection, job, caller.projects)


def add_task(
    connection: sa.Connection, job: str, kind: TaskKind, candidates: list[Any], rules: Mapping[str, int]
) -> None:
    connection.execute(
        tasks.insert().values(
            job=job,
            kind=kind,
            candidates=candidates,
            needs=json.dumps(dict(rules), sort_keys=True),
            attempt=0,
            abandoned=0,
            created_at=Now(),
        )
    )


def end(connection: sa.Connection, job: str, status: JobStatus, **columns: Any) -> None:
    """Its followers end alike. If it is cancelled, the first of them goes on in its place."""
    request = connection.execute(sa.select(jobs.c.in_flight).where(jobs.c.id == job)).scalar()
    ended = {"status": status, "in_flight": None, "leader": None, "ended_at": Now()}
    connection.execute(jobs.update().where(jobs.c.id == job).values(**ended, **columns))
    for table in (tasks, calls):
        connection.execute(table.delete().where(table.c.job == job))
    erase(connection, inputs, inputs.c.job == job)
    following = sa.select(jobs.c.id, jobs.c.rules).where(jobs.c.leader == job).order_by(jobs.c.number)
    followers = connection.execute(following.with_for_update(key_share=True)).all()
    if followers and status == "cancelled":
        heir, leads = followers[0], {"leader": None, "in_flight": request}
        connection.execute(jobs.update().where(jobs.c.id == heir.id).values(leads))
        connection.execute(jobs.update().where(jobs.c.leader == job).values(leader=heir.id))
        add_task(connection, heir.id, "plan", [], heir.rules)
        return
    for follower in followers:
        end(
            connection, follower.id, status, **columns | (_FROM_THE_DATABASE if status == "succeeded" else {})
        )


def end_each(
    db: Database, which: Sequence[sa.ColumnElement[bool]], status: JobStatus, **columns: Any
) -> None:
    """Each in a transaction of its own: a locking query would keep those too that end while it waits."""
    flying = sa.select(jobs.c.id).where(*which, jobs.c.in_flight.is_not(None))
    with db.read() as connection:
        found = connection.execute(flying.order_by(jobs.c.number.desc())).scalars().all()
    for job in found:
        with db.write() as connection:
            if connection.execute(flying.where(jobs.c.id == job).with_for_update()).first():
                end(connection, job, status, **columns)


def fail_on_retired(db: Database, device: str) -> None:
    end_each(db, [jobs.c.device == device], "failed", error=f"its device {device} was retired")


def _load(connection: sa.Connection, payer: str) -> int:
    query = sa.select(sa.func.count()).where(jobs.c.in_flight.is_not(None), jobs.c.payer == payer)
    return connection.execute(query).scalar_one()


def searched_before(connection: sa.Connection, order: Order) -> dict[str, int] | None:
    """For each of its rules that a finished search has had, with as much budget: that search's budget.

    None if there is no such search, or if it doesn't count for this order.
    """
    if order.hints or order.retune or order.given_inputs:
        return None
    enough = jobs.c.searched >= order.trials
    if order.seconds is not None:
        # A search that ran out of time did all that as much time, or less, could do.
        enough |= (
            jobs.c.searched.is_not(None) & (jobs.c.seconds >= order.seconds) & (jobs.c.trials >= order.trials)
        )
    query = sa.select(jobs.c.rules, jobs.c.searched).where(
        order.slot.matches(jobs), jobs.c.rules_version == order.rules_version, enough
    )
    found = connection.execute(query.order_by(jobs.c.searched)).all()
    budgets = {
        name: job.searched
        for job in found
        for name, version in job.rules.items()
        if order.rules.get(name) == version
    }
    return budgets if found else None


def _known_answer(connection: sa.Connection, order: Order) -> str | None:
    searched = {} if order.any_best else searched_before(connection, order)
    if searched is None or (searched.keys() < order.rules.keys() and not order.any_best):
        return None
    return connection.execute(sa.select(bests.c.result).where(order.slot.matches(bests))).scalar()


def _read(connection: sa.Connection, job: str, projects: Projects = None) -> Job:
    row = connection.execute(_JOBS.where(jobs.c.id == job, *where_given(jobs, project=projects))).first()
    if row is None:
        raise NotFound(f"there is no job {job[:80]}")
    return _job(connection, row)


def _job(connection: sa.Connection, row: Any) -> Job:
    stalled = (
        why_stalled(connection, row.device, row.tvm_version, row.rules_version, row.rules)
        if row.in_flight
        else None
    )
    return Job.model_validate(
        {
            **row._mapping,
            "shape": dict(zip(row.symbols, Slot.of(row).sizes, strict=True)),
            "trials_done": row.trials_done + (row.pruned or 0),
            "error": f"its result was {row.unserved}" if row.unserved else row.error,
            "stalled": stalled,
            "best": read_result(connection, row.result, row.symbols)
            if row.result and not row.unserved
            else None,
            "created_at": moment(row.created_at),
            "finished_at": row.ended_at and moment(row.ended_at),
        }
    )
