"""What an admin does to keep a shared database sound: withdraw a result, and prune old trials."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.errors import BadInput, NotFound
from tunery_core.upkeep import Withdrawal
from tunery_db import audit, models
from tunery_db.database import Database, Now
from tunery_db.jobs import submit
from tunery_db.ledger import order_of
from tunery_db.names import lock_results
from tunery_db.paging import where_given
from tunery_db.records import LOCAL, Caller, Order, Slot, digest, listed
from tunery_db.results import best, is_open_to
from tunery_db.tables import devices, jobs, libraries, results, trials
from tunery_db.withdrawals import strike

_KEPT = 4
_JOBS_AT_ONCE = 200


def withdraw(
    db: Database, result: str, by: Caller, reason: str, renewed: Callable[[Order], Order]
) -> Withdrawal:
    """Every result of the slot that has the same script goes with it, and that script can't win there again.

    The next best result stands in, and a job, `renewed` for today's TVM and rules, runs the final again.
    So does one for each best that has the script at another size or on another device.
    """
    with db.write() as connection:
        found = sa.select(results).where(results.c.id == result, is_open_to(by.projects))
        if seen := connection.execute(found.with_only_columns(results.c.workload)).scalar():
            lock_results(connection, seen)
        if (row := connection.execute(found).first()) is None:
            raise NotFound(f"there is no result {result[:80]}")
        slot = Slot.of(row)
        # What is set aside elsewhere is searched again in the project that found it.
        unlimited = Caller(by.name, by.role)
        twins = sa.select(results).where(results.c.script == row.script, results.c.workload == row.workload)
        searches = {
            twin.id: _search_again(connection, twin, by if twin.id == result else unlimited)
            for twin in connection.execute(twins).all()
        }
        _, unseated = strike(connection, slot, row.script, f"withdrawn by {by.name}: {reason}")
        audit.record(connection, by.name, "withdraw", f"result {result}: {reason}")
    queued = [submit(db, renewed(searches[one])) for one in (result, *unseated)]
    return Withdrawal(best=best(db, slot, searches[result].workload.symbols), job=queued[0])


def _search_again(connection: sa.Connection, result: Any, by: Caller) -> Order:
    """In a project of the caller's: the one that found the result, if that is theirs."""
    theirs = sa.select(jobs.c.id).where(
        jobs.c.workload == result.workload, *where_given(jobs, project=by.projects)
    )
    nearest = theirs.order_by(jobs.c.result.is_distinct_from(result.id), jobs.c.number).limit(1)
    if (job := connection.execute(nearest).scalar()) is None:
        raise BadInput(f"no job of your projects is left for workload {result.workload}; tune it first")
    searched = connection.execute(sa.select(sa.func.max(jobs.c.searched)).where(jobs.c.result == result.id))
    # One more trial than before, in case the withdrawn one was the only one.
    trials = min((searched.scalar() or 0) + 1, limits.TRIALS)
    device = connection.execute(
        sa.select(devices.c.description).where(devices.c.name == result.device)
    ).scalar()
    sent = order_of(connection, job)
    return Order(
        sent.workload,
        Slot.of(result).sizes,
        Device.model_validate(device),
        result.tvm_version,
        result.rules_version,
        trials,
        priority=sent.priority,
        pack=result.pack,
        sender=by.name,
        project=sent.project,
    )


def prune(db: Database, older_than_days: float, by: Caller = LOCAL) -> int:
    """Of each job so old, its winner, first, fastest few and wrong ones stay. Returns how many went."""
    before, theirs = Now() - older_than_days * 86400, where_given(jobs, project=by.projects)
    old = jobs.c.ended_at < before, jobs.c.pruned.is_(None), ~jobs.c.cached, *theirs
    with db.write() as connection:
        which = f"the trials of jobs older than {older_than_days:g} days, in {', '.join(listed(by.projects))}"
        audit.record(connection, by.name, "prune", which)
        # A worker builds them again when they are asked for.
        built = libraries.c.created_at < before, libraries.c.lease_until.is_(None)
        free = sa.select(libraries.c.digest).where(*built, *where_given(libraries, project=by.projects))
        free = free.with_for_update(skip_locked=True).correlate(None)
        connection.execute(libraries.delete().where(libraries.c.digest.in_(free)))
    models.prune(db, before, by.projects)
    query = sa.select(jobs.c.id, jobs.c.number, results.c.hint).outerjoin(
        results, results.c.id == jobs.c.result
    )
    query = query.where(*old).order_by(jobs.c.number).limit(_JOBS_AT_ONCE)
    # It holds many workloads' jobs, so it waits for none. One that is busy is left to the next prune.
    query = query.with_for_update(of=jobs, skip_locked=True)
    total, last = 0, 0
    while True:
        with db.write() as connection:
            found = connection.execute(query.where(jobs.c.number > last)).all()
            for job, _, winner in found:
                passed = sa.select(trials.c.id).where(trials.c.job == job, trials.c.status == "ok")
                fastest = passed.order_by(trials.c.latency_ms, trials.c.estimated_ms.nulls_last()).limit(
                    _KEPT
                )
                # A later search takes its gain over the first.
                first = passed.order_by(trials.c.id + 0).limit(1)
                losing = (
                    trials.c.id.not_in(first.correlate(None)),
                    trials.c.id.not_in(fastest.correlate(None)),
                    trials.c.hint_key != digest(winner),
                    trials.c.status != "wrong_result",
                )
                count = connection.execute(trials.delete().where(trials.c.job == job, *losing)).rowcount
                connection.execute(jobs.update().where(jobs.c.id == job).values(pruned=count))
                total += count
        if not found:
            return total
        last = found[-1].number
