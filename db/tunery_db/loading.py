"""Merges a dump's entries into the database. Each is stored whole or not at all, and only once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import sqlalchemy as sa

from tunery_core.dump.entries import (
    DeviceEntry,
    Entry,
    JobEntry,
    LaterName,
    Loaded,
    ModelEntry,
    TrialEntry,
    WorkloadEntry,
)
from tunery_core.errors import BadInput
from tunery_core.wire import Workload
from tunery_db import audit, models, shapes, spellings
from tunery_db.database import Database
from tunery_db.fleet import add_device
from tunery_db.names import add_name, hold_workload, lock_each, lock_results
from tunery_db.outdated import OUTDATED, is_outdated
from tunery_db.records import LOCAL, Slot, digest
from tunery_db.results import SERVED, fastest_of, in_slot, own_best, promote
from tunery_db.tables import bests, devices, jobs, races, results, trials, workloads
from tunery_db.withdrawals import find_heir, reopen_searches, set_twins_aside, strike, withdrawn_scripts

_SCRIPT = sa.select(workloads.c.script).where(workloads.c.key == sa.bindparam("key"))


def stored_script(db: Database, key: str) -> str | None:
    with db.read() as connection:
        return connection.execute(_SCRIPT, {"key": key}).scalar()


def load(db: Database, entries: Sequence[Entry], by: str = LOCAL.name) -> Loaded:
    """The caller has checked their scripts."""
    loaded = Loaded()
    try:
        for part in _load_each(db, entries):
            loaded += part
    finally:
        if new := [f"{count} {what}" for what, count in loaded if count]:
            with db.write() as connection:
                audit.record(connection, by, "load", ", ".join(new))
    return loaded


def _load_each(db: Database, entries: Sequence[Entry]) -> Iterator[Loaded]:
    for _, group in itertools.groupby(entries, type):
        waiting: list[TrialEntry] = []
        for entry in group:
            if isinstance(entry, DeviceEntry):
                with db.write() as connection:
                    add_device(db, connection, entry.device)
            elif isinstance(entry, WorkloadEntry):
                yield _load_workload(db, entry)
            elif isinstance(entry, JobEntry):
                yield _load_job(db, entry)
            elif isinstance(entry, ModelEntry):
                yield Loaded(models=models.load(db, entry))
            else:
                waiting.append(entry)
        if waiting:
            yield _load_trials(db, waiting)


def _load_workload(db: Database, entry: WorkloadEntry) -> Loaded:
    def named(own: WorkloadEntry | LaterName) -> Workload:
        return Workload(key=entry.key, name=own.name, symbols=own.symbols, script=entry.script)

    with db.write() as connection:
        is_new = hold_workload(db, connection, named(entry), entry.created_at)
        names: list[WorkloadEntry | LaterName] = [entry, *entry.later_names]
        for own in names:
            add_name(db, connection, entry.project, named(own), own.created_at)
    spellings.remember(db, entry.key, entry.project, entry.spellings)
    return Loaded(workloads=is_new)


def _load_job(db: Database, job: JobEntry) -> Loaded:
    slot = Slot(job.workload, tuple(job.sizes), job.device, job.tvm_version, job.pack)
    with db.write() as connection:
        lock_results(connection, job.workload)
        _check_references(connection, job)
        loaded = Loaded()
        if job.result and job.result.withdrawn not in (None, OUTDATED):
            loaded += Loaded(
                withdrawals=len(strike(connection, slot, job.result.script, str(job.result.withdrawn))[0])
            )
        # Only a job that is new competes for a best, so an old dump can't undo a later final.
        table = results if job.stands_in else jobs
        if connection.execute(sa.select(table.c.id).where(table.c.id == job.id)).first():
            return loaded
        row = job.model_dump(exclude={"kind", "result", "races"}) | slot.columns()
        connection.execute(jobs.insert().values(**row, payer=job.sender, cached=False, callers=0))
        if job.races:
            connection.execute(races.insert().values(job=job.id, timings=job.races.model_dump()))
        named = Workload(key=job.workload, name=job.name, symbols=job.symbols, script="")
        add_name(db, connection, job.project, named, job.created_at)
        return loaded + Loaded(jobs=1) + (_load_result(db, connection, slot, job) if job.result else Loaded())


def _check_references(connection: sa.Connection, job: JobEntry) -> None:
    symbols = connection.execute(
        sa.select(workloads.c.symbols).where(workloads.c.key == job.workload)
    ).scalar()
    if symbols is None or len(symbols) != len(job.sizes):
        raise BadInput(f"job {job.id} is for a workload that no entry before it describes")
    if not connection.execute(sa.select(devices.c.name).where(devices.c.name == job.device)).first():
        raise BadInput(f"job {job.id} is for a device that no entry before it describes")


def _load_result(db: Database, connection: sa.Connection, slot: Slot, job: JobEntry) -> Loaded:
    result = job.result
    assert result is not None
    withdrawn = result.withdrawn or withdrawn_scripts(connection, slot).get(result.script)
    definition = connection.execute(_SCRIPT, {"key": slot.workload}).scalar_one()
    if is_outdated(result.checks_version, definition, result.script, result.hint, result.target):
        withdrawn = withdrawn or OUTDATED
    row = (
        result.model_dump(exclude={"best"})
        | slot.columns()
        | {"owner": job.sender if job.given_inputs else None}
    )
    row |= {"withdrawn": withdrawn, "rules_version": job.rules_version, "loaded": True}
    insert = db.insert(results).values(row).on_conflict_do_nothing().returning(results.c.id)
    same = sa.select(results.c.id).where(in_slot(results, slot), results.c.script == result.script)
    is_new = connection.execute(insert).first() is not None
    if not is_new and not connection.execute(same.filter_by(id=result.id, owner=row["owner"])).first():
        raise BadInput(f"the result of job {job.id} has the id of another job's")
    set_twins_aside(connection, slot.workload, result.script)
    served = connection.execute(sa.select(SERVED).where(results.c.id == result.id)).scalar_one()
    ended = {"result": result.id, "searched": job.searched if served and not job.given_inputs else None}
    connection.execute(jobs.update().where(jobs.c.id == job.id).values(ended))
    for place in (replace(slot, pack=pack) for pack in result.best if is_new):
        if not served:
            find_heir(connection, place)
        elif (own := own_best(connection, place)) is None:
            promote(db, connection, place, result.id, None, "load")
        elif fastest_of(connection, [own, result.id]) == result.id:
            # The next `tune` then puts it through a final here.
            reopen_searches(connection, slot)
    shapes.refresh(connection, [slot.workload])
    won = sa.select(bests.c.result).where(bests.c.workload == slot.workload, bests.c.result == result.id)
    return Loaded(results=is_new, bests=is_new and connection.execute(won).first() is not None)


def _load_trials(db: Database, entries: list[TrialEntry]) -> Loaded:
    rows = [entry.model_dump(exclude={"kind"}) | {"hint_key": digest(entry.hint)} for entry in entries]
    named = {entry.job for entry in entries}
    ended = sa.select(jobs.c.id, jobs.c.pruned).where(jobs.c.id.in_(named), jobs.c.ended_at.is_not(None))
    with db.write() as connection:
        lock_each(connection, sa.select(jobs.c.workload).where(jobs.c.id.in_(named)))
        # The lock keeps a prune from coming in between.
        pruned = {
            job.id: job.pruned for job in connection.execute(ended.order_by(jobs.c.number).with_for_update())
        }
        # Only a prune here can have taken a trial out on purpose.
        rows = [row for row in rows if pruned.get(row["job"], -1) in (row.pop("pruned"), None)]
        insert = db.insert(trials).on_conflict_do_nothing().returning(trials.c.id)
        return Loaded(trials=len(connection.execute(insert, rows).all()) if rows else 0)
