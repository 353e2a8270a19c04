"""Results, and which is the best."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from tunery_core.errors import NotFound
from tunery_core.upkeep import Cause
from tunery_core.versions import CHECKS_VERSION
from tunery_core.wire import Json, Result, Unserved, Workload
from tunery_db import changes
from tunery_db.database import Database, Now
from tunery_db.names import get_workload, is_seen, names_of
from tunery_db.outdated import OUTDATED
from tunery_db.paging import where_given
from tunery_db.records import Order, Projects, Rival, Slot, Winner, digest, new_id
from tunery_db.tables import bests, jobs, libraries, names, results, workloads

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


def best(
    db: Database, slot: Slot, symbols: Sequence[str], owner: str | None = None, projects: Projects = None
) -> Result | None:
    """The shared best, unless `owner` has a result for inputs of their own: then the latest of those.

    `symbols` are the caller's names, for the result's `shape`.
    """
    named = {f"project{number}": project for number, project in enumerate(projects or ())}
    rows = db.fetch(_best_among(len(named)), **slot.columns(), owner=owner, **named)
    return next((_result(row, symbols) for row in rows), None)


@functools.cache
def _best_among(count: int) -> sa.Select[Any]:
    """For a caller who is limited to so many projects, if to any."""
    own, shared = _OWN, _SHARED
    if projects := [sa.bindparam(f"project{number}", type_=sa.Text) for number in range(count)]:
        sent = names.c.workload == sa.bindparam("workload"), names.c.project.in_(projects)
        own = own.where(sa.exists().where(jobs.c.result == _own.c.id, jobs.c.project.in_(projects)))
        shared = shared.where(sa.exists().where(*sent))
    return _RESULTS.where(results.c.id == sa.func.coalesce(own.scalar_subquery(), shared.scalar_subquery()))


def is_open_to(projects: Projects) -> sa.ColumnElement[bool]:
    """A result is, if its workload is. One for a caller's own inputs is only where its job is."""
    if projects is None:
        return sa.true()
    own_job = sa.exists().where(jobs.c.result == results.c.id, *where_given(jobs, project=projects))
    return is_seen(results.c.workload, projects) & (SHARED | own_job)


def get_result(
    db: Database, result: str, projects: Projects, name: str | None = None
) -> tuple[Result, Workload]:
    """With its workload, by the projects' first name for it or by `name`. It must be one that is served."""
    query = sa.select(results.c.workload, WHY_UNSERVED).where(results.c.id == result, is_open_to(projects))
    with db.read() as connection:
        key, why = connection.execute(query).first() or (None, None)
    if key is None or why:
        raise NotFound(f"result {result} was {why}" if why else f"there is no result {result[:80]}")
    workload = get_workload(db, key, projects, name)
    with db.read() as connection:
        return read_result(connection, result, workload.symbols), workload


def why_unserved(db: Database, ids: Sequence[str], projects: Projects) -> Unserved:
    query = sa.select(results.c.id, WHY_UNSERVED).where(results.c.id.in_(ids), is_open_to(projects))
    with db.read() as connection:
        found = dict(connection.execute(query).all())
    reasons = {id: why for id, why in found.items() if why}
    return Unserved(reasons=reasons, unknown=[id for id in ids if id not in found])


def bests_elsewhere(db: Database, slot: Slot, projects: Projects) -> list[tuple[str, str]]:
    """The devices and versions of TVM under which the slot's shape has a best."""
    query = sa.select(bests.c.device, bests.c.tvm_version).where(slot.same_shape(bests))
    with db.read() as connection:
        return sorted(connection.execute(query.where(is_seen(bests.c.workload, projects))))


def tuned_slots(
    db: Database, keys: Sequence[str], device: str, tvm_version: str, projects: Projects
) -> list[tuple[Slot, Sequence[str]]]:
    """Those without packing in which these workloads have any result, each with its workload's symbols."""
    query = sa.select(*results.c["workload", "sizes", "device", "tvm_version"], sa.false().label("pack"))
    query = query.where(
        results.c.workload.in_(keys), results.c.device == device, results.c.tvm_version == tvm_version
    )
    with db.read() as connection:
        slots = sorted(map(Slot.of, connection.execute(query.distinct())), key=lambda slot: slot.sizes)
        symbols = {row.workload: row.symbols for row in reversed(names_of(connection, keys, projects))}
    return [(slot, symbols[slot.workload]) for slot in slots if slot.workload in symbols]


def earlier_winners(db: Database, order: Order) -> list[Json]:
    """Of results that can't stand for this job: of older checks, another TVM or device, other inputs."""
    slot = order.slot
    alike = [results.c[column] == slot.columns()[column] for column in ("workload", "sizes", "device")]
    is_best = sa.exists().where(bests.c.result == results.c.id, bests.c.workload == slot.workload)
    elsewhere = sa.true() if order.given_inputs else results.c.tvm_version != slot.tvm_version
    fits = sa.true() if slot.pack else results.c.packing.is_(None)
    outdated = (results.c.withdrawn == OUTDATED) & (results.c.tvm_version == slot.tvm_version)
    query = sa.select(results.c.hint).where(*alike, fits, (is_best & elsewhere) | outdated)
    with db.read() as connection:
        hints = connection.execute(query.order_by(results.c.created_at.desc())).scalars()
        return list({digest(hint): hint for hint in filter(None, (order.first_hint, *hints))}.values())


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


def read_result(connection: sa.Connection, result: str, symbols: Sequence[str]) -> Result:
    if (row := connection.execute(_RESULT, {"id": result}).first()) is None:
        raise NotFound(f"result {result} has been deleted")
    return _result(row, symbols)


def store_result(connection: sa.Connection, order: Order, winner: Winner) -> str:
    """A schedule that is stored already keeps its id, and its timing if that was made here and in quiet."""
    checked: dict[str, Any] = {"rules_version": order.rules_version, "checks_version": CHECKS_VERSION}
    if order.given_inputs or (known := _stored_as(connection, order, winner)) is None:
        owner = order.sender if order.given_inputs else None
        row = {**asdict(winner), **order.slot.columns(), **checked, "id": new_id(), "owner": owner}
        connection.execute(results.insert().values(**row, created_at=Now()))
        return row["id"]
    renewed = ["cleared"]
    if known.loaded:
        # All but its script was the dump's word.
        renewed += ["hint", "outputs", "packing", "trace"]
    if (winner.coverage or 0) > (known.coverage or 0) or known.loaded:
        renewed += ["verified_on", "coverage", "why_unchecked", "source"]
    if known.loaded or (known.contended and not winner.contended):
        renewed += ["latency_ms", "estimated_ms", "contended"]
    if known.loaded or (winner.gain and ("latency_ms" in renewed or not known.gain)):
        renewed += ["gain"]
    checked |= {field: getattr(winner, field) for field in renewed} | {"loaded": False, "set_aside": None}
    connection.execute(results.update().where(results.c.id == known.id).values(checked))
    if len(renewed) > 1:
        own = bests.c.workload == order.workload.key, bests.c.result == known.id
        connection.execute(bests.update().where(*own).values(summarized=None))
        connection.execute(libraries.delete().where(libraries.c.result == known.id))
    return known.id


def _stored_as(connection: sa.Connection, order: Order, winner: Winner) -> Any:
    """The best comes first. A job that names its hints is answered with one of them."""
    is_best = sa.exists().where(order.slot.matches(bests), bests.c.result == results.c.id)
    columns = results.c["id", "hint", "pass_config", "target", "coverage", "loaded", "contended", "gain"]
    same = (
        in_slot(results, order.slot),
        SHARED,
        results.c.withdrawn.is_(None),
        results.c.script == winner.script,
    )
    for row in connection.execute(
        sa.select(*columns).where(*same).order_by(~is_best, results.c.created_at)
    ).all():
        as_built = (row.pass_config, row.target) == (winner.pass_config, winner.target)
        if as_built and (not order.hints or row.hint == winner.hint):
            return row
    return None


def promote(
    db: Database, connection: sa.Connection, slot: Slot, result: str, rival: Rival | None, cause: Cause
) -> None:
    """Makes `result` the best in place of `rival`, which it met in a final.

    If another job's result has become the best since, the lower latency stays, or the lower estimate.
    """
    connection.execute(db.insert(bests).values(**slot.columns(), result=result).on_conflict_do_nothing())
    standing = connection.execute(
        sa.select(bests.c.result).where(slot.matches(bests)).with_for_update()
    ).scalar_one()
    met = rival if rival and rival.result == standing else None
    if standing != result and (met or fastest_of(connection, [result, standing]) == result):
        connection.execute(bests.update().where(slot.matches(bests)).values(result=result))
        changes.record(connection, slot, result, met or Rival(standing), cause)


def loaded_best(connection: sa.Connection, slot: Slot) -> str | None:
    """The best, if it has never been verified here."""
    query = sa.select(results.c.id).join(bests, bests.c.result == results.c.id)
    return connection.execute(query.where(slot.matches(bests), results.c.loaded)).scalar()


def own_best(connection: sa.Connection, slot: Slot) -> str | None:
    """The best, if it was verified here."""
    query = sa.select(results.c.id).join(bests, bests.c.result == results.c.id).where(slot.matches(bests))
    return connection.execute(query.where(~results.c.loaded, results.c.verified_on.is_not(None))).scalar()


def fastest_of(connection: sa.Connection, among: Sequence[str]) -> str | None:
    query = sa.select(results.c.id).where(results.c.id.in_(among))
    return connection.execute(query.order_by(*FASTEST_FIRST)).scalars().first()


def _result(row: Any, symbols: Sequence[str]) -> Result:
    shape = dict(zip(symbols, Slot.of(row).sizes, strict=True))
    return Result.model_validate({**row._asdict(), "rule": row.hint["rule"], "shape": shape})
