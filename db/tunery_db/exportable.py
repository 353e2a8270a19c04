"""What a device has that might be exported to MetaSchedule."""

from typing import Any

import sqlalchemy as sa

from tunery_core.wire import Exportable, Json, Page
from tunery_db.database import Database
from tunery_db.names import as_named, is_seen
from tunery_db.paging import page, where_given
from tunery_db.records import Projects, Slot, digest
from tunery_db.results import SERVED, SHARED, in_slot, read_result
from tunery_db.spellings import spellings_of
from tunery_db.tables import bests, jobs, results, trials, workloads

_AT_ONCE = 100
_HINTS = 64


def list_exportable(
    db: Database,
    device: str,
    tvm_version: str,
    rules_version: int,
    cursor: str | None,
    projects: Projects = None,
) -> Page[Exportable]:
    """Each workload that has a best which needs no packing."""
    own = bests.c.device == device, bests.c.tvm_version == tvm_version, ~bests.c.pack

    def exportable(row: Any) -> Exportable:
        places = sa.select(*bests.primary_key, bests.c.result).where(bests.c.workload == row.key, *own)
        found = connection.execute(places).all()
        # MetaSchedule keeps one schedule for all sizes, and the largest takes the most time.
        best = max(found, key=lambda place: Slot.of(place).sizes)
        slot = Slot.of(best)
        workload = as_named(connection, row, projects)
        result = read_result(connection, best.result, workload.symbols)
        traced = best.result if result.trace else _fastest_traced(connection, slot)
        return Exportable(
            workload=workload,
            spellings=spellings_of(connection, row.key, projects),
            shape=result.shape,
            other_shapes=len(found) - 1,
            best_ms=result.latency_ms,
            traced=read_result(connection, traced, workload.symbols) if traced else None,
            passed=_passed(connection, slot, rules_version),
            compared=_compared(connection, slot, projects),
        )

    query = sa.select(workloads).where(sa.exists().where(bests.c.workload == workloads.c.key, *own))
    with db.snapshot() as connection:
        return page(
            connection,
            query.where(is_seen(workloads.c.key, projects)),
            workloads.c.key,
            exportable,
            _AT_ONCE,
            cursor,
        )


def _fastest_traced(connection: sa.Connection, slot: Slot) -> str | None:
    sound = SERVED, SHARED, results.c.verified_on == "device", results.c.trace.is_not(None)
    query = sa.select(results.c.id).where(in_slot(results, slot), *sound)
    return connection.execute(query.order_by(results.c.loaded, results.c.latency_ms).limit(1)).scalar()


def _passed(connection: sa.Connection, slot: Slot, rules_version: int) -> list[Json]:
    query = sa.select(trials.c.hint).join(jobs)
    query = query.where(in_slot(jobs, slot), jobs.c.rules_version == rules_version, trials.c.status == "ok")
    query = query.where(~jobs.c.given_inputs)
    hints = connection.execute(
        query.order_by(trials.c.contended, trials.c.latency_ms).limit(_HINTS)
    ).scalars()
    return list({digest(hint): hint for hint in hints}.values())


def _compared(connection: sa.Connection, slot: Slot, projects: Projects) -> list[Json]:
    query = sa.select(jobs.c.hints).join(results, results.c.id == jobs.c.result)
    query = query.where(in_slot(jobs, slot), jobs.c.hints.is_not(None), *where_given(jobs, project=projects))
    query = query.where(results.c.trace.is_not(None), SERVED, SHARED)
    given = connection.execute(query.order_by(jobs.c.number.desc()).limit(8)).scalars()
    return [hint for hints in given for hint in hints[:_HINTS]]
