"""Takes results out of service, and finds what stands in. The caller holds `lock_results`.

A withdrawn schedule never returns to its slot. A result that is set aside returns if it passes a final again.
"""

from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from tunery_core.shapes import Sizes
from tunery_db import changes, shapes
from tunery_db.outdated import OUTDATED
from tunery_db.records import Rival, Slot
from tunery_db.results import FASTEST_FIRST, SERVED, SHARED, in_slot
from tunery_db.tables import bests, jobs, results

WITHDRAWN_ELSEWHERE = "set aside until it is checked again, since its schedule was withdrawn elsewhere"
_BANS = results.c.withdrawn != OUTDATED


def withdrawn_scripts(connection: sa.Connection, slot: Slot) -> dict[str, str]:
    """Under any version of TVM, each with its note."""
    alike = (results.c[column] == slot.columns()[column] for column in ("workload", "sizes", "device"))
    query = sa.select(results.c.script, results.c.withdrawn).where(*alike, _BANS)
    return {
        row.script: row.withdrawn for row in connection.execute(query.order_by(results.c.withdrawn.desc()))
    }


def withdrawn_twins(connection: sa.Connection, workload: str, script: str) -> dict[str, Sizes]:
    """The withdrawn results that have this script, at any size and on any device: their sizes, by id."""
    found = _twins(connection, workload, script, _BANS)
    return {row.id: Slot.of(row).sizes for row in found}


def strike(connection: sa.Connection, slot: Slot, script: str, note: str) -> tuple[list[str], list[str]]:
    """Withdraws the slot's results that have this script, and sets aside those elsewhere.

    Returns the ids of those that were withdrawn, and of the bests that were set aside.
    """
    same = in_slot(results, slot), results.c.withdrawn.is_(None) | ~_BANS, results.c.script == script
    marked = results.update().where(*same).values(withdrawn=note).returning(results.c.id)
    if not (gone := connection.execute(marked).scalars().all()):
        return [], []
    _replace(connection, slot, list(gone))
    return list(gone), set_twins_aside(connection, slot.workload, script)


def strike_every_size(connection: sa.Connection, slot: Slot, script: str, note: str) -> list[str]:
    """A result serves every size, so a script that is wrong at one is wrong in each of the device's slots."""
    twins = _twins(connection, slot.workload, script, results.c.device == slot.device)
    return [gone for row in twins for gone in strike(connection, Slot.of(row), script, note)[0]]


def set_twins_aside(connection: sa.Connection, workload: str, script: str) -> list[str]:
    """Those that were not checked since each withdrawal of their script. Returns the bests among them."""
    known, unseated = withdrawn_twins(connection, workload, script).keys(), []
    for row in _twins(connection, workload, script, SERVED) if known else ():
        if not known <= set(row.cleared or ()):
            unseated += set_aside(connection, Slot.of(row), row.id, WITHDRAWN_ELSEWHERE)
    return unseated


def set_aside(connection: sa.Connection, slot: Slot, result: str, note: str) -> list[str]:
    """Returns its id if it was a best."""
    connection.execute(results.update().where(results.c.id == result).values(set_aside=note))
    return [result] if _replace(connection, slot, [result]) else []


def find_heir(connection: sa.Connection, slot: Slot) -> str | None:
    """Where the slot has no best, its fastest sound result becomes that: one of its own, if it has any."""
    fits = sa.true() if slot.pack else results.c.packing.is_(None)
    vacant = ~sa.exists().where(slot.matches(bests))
    left = sa.select(results.c.id).where(in_slot(results, slot), SERVED, SHARED, fits, vacant)
    order = FASTEST_FIRST[0], results.c.loaded, *FASTEST_FIRST[1:]
    if heir := connection.execute(left.order_by(*order).limit(1)).scalar():
        connection.execute(bests.insert().values(**slot.columns(), result=heir))
    return heir


def reopen_searches(connection: sa.Connection, slot: Slot) -> None:
    """No earlier search counts as done. Only ended jobs are touched, which no worker locks."""
    done = in_slot(jobs, slot), jobs.c.searched.is_not(None)
    connection.execute(jobs.update().where(*done).values(searched=None))


def _replace(connection: sa.Connection, slot: Slot, gone: list[str]) -> bool:
    """Returns whether one of them was a best."""
    emptied = bests.delete().where(in_slot(bests, slot), bests.c.result.in_(gone))
    places = connection.execute(emptied.returning(bests.c.pack, bests.c.result)).all()
    for pack, result in places:
        if heir := find_heir(connection, place := replace(slot, pack=pack)):
            changes.record(connection, place, heir, Rival(result), "withdrawal")
    if places:
        shapes.refresh(connection, [slot.workload])
    reopen_searches(connection, slot)
    return bool(places)


def _twins(
    connection: sa.Connection, workload: str, script: str, *which: sa.ColumnElement[bool]
) -> list[Any]:
    columns = results.c["id", "cleared", "workload", "sizes", "device", "tvm_version", "pack"]
    query = sa.select(*columns).where(results.c.workload == workload, results.c.script == script, *which)
    return list(connection.execute(query.order_by(results.c.created_at)))
