"""Each time that one best has replaced another."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tunery_core.upkeep import Cause, Change
from tunery_core.wire import Page
from tunery_db.database import Database, Now
from tunery_db.paging import page, where_given
from tunery_db.records import Projects, Rival, Slot, moment, sizes_of
from tunery_db.tables import changes, names, results, shapes

# No more rows than this are written at once, so only they can have ids and times in another order.
_AT_ONE_TIME = 100


def _hint(result: sa.Column[str]) -> Any:
    return sa.select(results.c.hint).where(results.c.id == result).scalar_subquery()


def _first(column: sa.Column[Any]) -> Any:
    own = names.c.workload == changes.c.workload, names.c.project == changes.c.project
    return sa.select(column).where(*own).order_by(names.c.created_at, names.c.name).limit(1).scalar_subquery()


_CHANGES = sa.select(
    changes,
    _hint(changes.c.result).label("hint"),
    _hint(changes.c.replaced).label("replaced_hint"),
    _first(names.c.name).label("name"),
    _first(names.c.symbols).label("symbols"),
)


def record(connection: sa.Connection, slot: Slot, result: str, replaced: Rival, cause: Cause) -> None:
    row = {**slot.columns(), "result": result, "replaced": replaced.result, "cause": cause}
    row_ms = {"latency_ms": replaced.winner_ms, "replaced_ms": replaced.ms}
    for project in (
        connection.execute(sa.select(shapes.c.project).where(slot.same_shape(shapes))).scalars().all()
    ):
        connection.execute(changes.insert().values(**row, **row_ms, project=project, created_at=Now()))


def list_changes(
    db: Database, limit: int, cursor: str | None, projects: Projects, since: datetime | None = None
) -> Page[Change]:
    def convert(row: Any) -> Change:
        derived = {
            "created_at": moment(row.created_at),
            "shape": dict(zip(row.symbols, sizes_of(row.sizes), strict=True)),
            "speedup": row.replaced_ms / row.latency_ms if row.replaced_ms and row.latency_ms else None,
        }
        return Change.model_validate({**row._mapping, **derived})

    query = _CHANGES.where(*where_given(changes, since, project=projects))
    with db.read() as connection:
        if since is not None:
            # Or a short list would be looked for among all the older rows too.
            first = sa.select(changes.c.id).where(*where_given(changes, since))
            earliest = connection.execute(first.order_by(changes.c.created_at).limit(_AT_ONE_TIME))
            query = query.where(changes.c.id >= min(earliest.scalars(), default=2**62))
        return page(connection, query, changes.c.id, convert, limit, cursor, newest_first=True)
