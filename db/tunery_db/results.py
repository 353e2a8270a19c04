"""Workloads, their trials and their results."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from tunery_core.errors import NotFound
from tunery_core.hint_json import rules_in
from tunery_core.shapes import Sizes
from tunery_core.versions import CHECKS_VERSION
from tunery_core.wire import Json, Page, Result, Trial, Workload
from tunery_db.database import Database, Now
from tunery_db.outdated import OUTDATED
from tunery_db.paging import page, where_given
from tunery_db.records import Order, Slot, Winner, digest, new_id
from tunery_db.tables import bests, jobs, results, trials, workloads

# Made once: building a statement costs more than running it.
_RESULTS = sa.select(results, workloads.c.script.label("definition")).select_from(results.join(workloads))
_own = results.alias("own")
_OWN = (
    sa.select(_own.c.id)
    .where(
        *(
            _own.c[name] == sa.bindparam(name)
            for name in ("owner", "workload", "sizes", "device", "tvm_version")
        )
    )
    .where(_own.c.withdrawn.is_(None), _own.c.set_aside.is_(None))
    .where(_own.c.packing.is_(None) | sa.bindparam("pack", type_=sa.Boolean))
    .order_by(_own.c.created_at.desc())
    .limit(sa.literal_column("1"))
)
_SHARED = sa.select(bests.c.result).where(
    *(column == sa.bindparam(column.name) for column in bests.primary_key)
)
_BEST = _RESULTS.where(results.c.id == sa.func.coalesce(_OWN.scalar_subquery(), _SHARED.scalar_subquery()))
_RESULT = _RESULTS.where(results.c.id == sa.bindparam("id"))
WHY_UNSERVED = sa.func.coalesce(results.c.withdrawn, results.c.set_aside)
SERVED = WHY_UNSERVED.is_(None)
SHARED = results.c.owner.is_(None)
# A plan comes after all that was checked, and a busy machine's timing after those of a quiet one.
FASTEST_FIRST = (
    results.c.verified_on.is_(None),
    results.c.contended,
    results.c.latency_ms,
    results.c.estimated_ms.nulls_last(),
)


def get_workload(db: Database, key: str) -> Workload:
    with db.read() as connection:
        row = connection.execute(sa.select(workloads).where(workloads.c.key == key)).first()
    if row is None:
        raise NotFound(f"there is no workload {key[:80]}")
    return _workload(row)


def list_workloads(db: Database, name: str | None, limit: int, cursor: str | None) -> Page[Workload]:
    query = sa.select(workloads).where(*where_given(workloads, name=name))
    with db.read() as connection:
        return page(connection, query, workloads.c.key, _workload, limit, cursor)


def best(db: Database, slot: Slot, symbols: Sequence[str], owner: str | None = None) -> Result | None:
    """The shared best, unless `owner` has a result for inputs of their own: then the latest of those.

    `symbols` are the caller's names, for the result's `shape`.
    """
    return next((_result(row, symbols) for row in db.fetch(_BEST, **slot.columns(), owner=owner)), None)


def tuned_slots(
    db: Database, keys: Sequence[str], device: str, tvm_version: str
) -> list[tuple[Slot, Sequence[str]]]:
    """Those without packing in which these workloads have any result, each with its workload's symbols."""
    query = sa.select(*results.c["workload", "sizes", "device", "tvm_version"], sa.false().label("pack"))
    query = query.where(
        results.c.workload.in_(keys), results.c.device == device, results.c.tvm_version == tvm_version
    )
    with db.read() as connection:
        slots = sorted(map(Slot.of, connection.execute(query.distinct())), key=lambda slot: slot.sizes)
        named = connection.execute(sa.select(*workloads.c["key", "symbols"]).where(workloads.c.key.in_(keys)))
        symbols = {row.key: row.symbols for row in named}
    return [(slot, symbols[slot.workload]) for slot in slots]


def earlier_winners(db: Database, order: Order) -> list[Json]:
    """Of results that can't stand for this job: those of older checks, another TVM, or other inputs."""
    slot = order.slot
    alike = [results.c[column] == slot.columns()[column] for column in ("workload", "sizes", "device")]
    is_best = sa.exists().where(bests.c.result == results.c.id, bests.c.workload == slot.workload)
    elsewhere = sa.true() if order.given_inputs else results.c.tvm_version != slot.tvm_version
    fits = sa.true() if slot.pack else results.c.packing.is_(None)
    outdated = (results.c.withdrawn == OUTDATED) & (results.c.tvm_version == slot.tvm_version)
    query = sa.select(results.c.hint).where(*alike, fits, (is_best & elsewhere) | outdated)
    with db.read() as connection:
        hints = connection.execute(query.order_by(results.c.created_at.desc())).scalars()
        return list({digest(hint): hint for hint in hints}.values())


def in_slot(table: sa.Table, slot: Slot) -> sa.ColumnElement[bool]:
    """Whether it allows packing or not."""
    return sa.and_(
        *(table.c[column] == value for column, value in slot.columns().items() if column != "pack")
    )


def challenger(db: Database, slot: Slot, symbols: Sequence[str]) -> Result | None:
    """The fastest result that was loaded or set aside, if it is ahead of the best: it needs a final here."""
    fits = sa.true() if slot.pack else results.c.packing.is_(None)
    waits = results.c.withdrawn.is_(None) & (results.c.loaded | results.c.set_aside.is_not(None))
    standing = sa.select(bests.c.result).where(slot.matches(bests)).scalar_subquery()
    query = sa.select(results.c.id, standing).where(
        in_slot(results, slot), SHARED, fits, waits | (results.c.id == standing)
    )
    with db.read() as connection:
        first = connection.execute(query.order_by(*FASTEST_FIRST).limit(1)).first()
        return read_result(connection, first[0], symbols) if first and first[0] != first[1] else None


def lock_results(connection: sa.Connection, workload: str) -> None:
    """Whoever changes a workload's bests takes this first, after any lock on a job."""
    connection.execute(
        sa.select(workloads.c.key).where(workloads.c.key == workload).with_for_update(key_share=True)
    )


def read_result(connection: sa.Connection, result: str, symbols: Sequence[str]) -> Result:
    return _result(connection.execute(_RESULT, {"id": result}).one(), symbols)


def store_result(connection: sa.Connection, order: Order, winner: Winner) -> str:
    row: dict[str, Any] = {
        **asdict(winner),
        **order.slot.columns(),
        "id": new_id(),
        "rules_version": order.rules_version,
        "checks_version": CHECKS_VERSION,
        "owner": order.sender if order.given_inputs else None,
    }
    connection.execute(results.insert().values(**row, created_at=Now()))
    return row["id"]


def promote(db: Database, connection: sa.Connection, slot: Slot, result: str, rival: str | None) -> None:
    """Makes `result` the best in place of `rival`, which it met in a final.

    If another job's result has become the best since, the lower latency stays, or the lower estimate.
    """
    connection.execute(db.insert(bests).values(**slot.columns(), result=result).on_conflict_do_nothing())
    standing = connection.execute(
        sa.select(bests.c.result).where(slot.matches(bests)).with_for_update()
    ).scalar_one()
    if standing == rival or fastest_of(connection, [result, standing]) == result:
        connection.execute(bests.update().where(slot.matches(bests)).values(result=result))


def loaded_best(connection: sa.Connection, slot: Slot) -> str | None:
    """The best, if it has never been verified here."""
    query = sa.select(results.c.id).join(bests, bests.c.result == results.c.id)
    return connection.execute(query.where(slot.matches(bests), results.c.loaded)).scalar()


def fastest_of(connection: sa.Connection, among: Sequence[str]) -> str | None:
    query = sa.select(results.c.id).where(results.c.id.in_(among))
    return connection.execute(query.order_by(*FASTEST_FIRST)).scalars().first()


def list_trials(db: Database, job: str, status: str | None, limit: int, cursor: str | None) -> Page[Trial]:
    query = sa.select(trials).where(trials.c.job == job, *where_given(trials, status=status))
    with db.read() as connection:
        return page(connection, query, trials.c.id, _trial, limit, cursor)


def wrong_at(db: Database, slot: Slot, hint: Json, code: str | None) -> set[Sizes]:
    """The sizes at which a trial of this hint, or of this code, gave a wrong result on the slot's device."""
    alike = (trials.c.hint_key == digest(hint)) | (trials.c.code == (code or ""))
    query = (
        sa.select(*jobs.c["workload", "sizes", "device", "tvm_version", "pack"])
        .distinct()
        .join_from(jobs, trials)
    )
    query = query.where(jobs.c.workload == slot.workload, jobs.c.device == slot.device, alike)
    with db.read() as connection:
        return {
            Slot.of(row).sizes for row in connection.execute(query.where(trials.c.status == "wrong_result"))
        }


def job_trials(db: Database, job: str) -> list[Trial]:
    return _trials(db, trials.c.job == job)


def slot_trials(db: Database, order: Order) -> list[Trial]:
    """Those of every job for the same slot, on generated inputs, whose rules have not changed since."""
    alike = order.slot.matches(jobs), jobs.c.rules_version == order.rules_version, ~jobs.c.given_inputs
    query = sa.select(trials, jobs.c.rules).join(jobs).where(*alike).order_by(trials.c.id)
    with db.read() as connection:
        rows = connection.execute(query).all()
    return [
        _trial(row)
        for row in rows
        if all(row.rules.get(name) == order.rules.get(name) for name in rules_in(row.hint))
    ]


def counted_timings(
    db: Database, device: str, rules_version: int, most: int
) -> list[tuple[Slot, list[Json], float]]:
    """The latest that a quiet machine made on generated inputs: each one's counts and its milliseconds."""
    own = jobs.c.device == device, jobs.c.rules_version == rules_version, ~jobs.c.given_inputs
    sound = (
        trials.c.status == "ok",
        ~trials.c.contended,
        trials.c.latency_ms > 0,
        trials.c.counts.is_not(None),
    )
    query = sa.select(
        *jobs.c["workload", "sizes", "device", "tvm_version", "pack"], trials.c.counts, trials.c.latency_ms
    )
    query = query.join_from(jobs, trials).where(*own, *sound).order_by(trials.c.id.desc()).limit(most)
    with db.read() as connection:
        return [(Slot.of(row), row.counts, row.latency_ms) for row in connection.execute(query)]


def _trials(db: Database, condition: sa.ColumnElement[bool]) -> list[Trial]:
    with db.read() as connection:
        return [
            _trial(row)
            for row in connection.execute(sa.select(trials).where(condition).order_by(trials.c.id))
        ]


def _workload(row: Any) -> Workload:
    return Workload.model_validate(row._mapping)


def _trial(row: Any) -> Trial:
    return Trial.model_validate({**row._mapping, "rule": row.hint["rule"]})


def _result(row: Any, symbols: Sequence[str]) -> Result:
    shape = dict(zip(symbols, Slot.of(row).sizes, strict=True))
    return Result.model_validate({**row._asdict(), "rule": row.hint["rule"], "shape": shape})
