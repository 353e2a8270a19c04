"""Which projects have a workload, and what each calls it. The workload and its results are shared."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from tunery_core.errors import NotFound
from tunery_core.wire import Page, Workload
from tunery_db.database import Database, Now
from tunery_db.paging import page, values_of, where_given
from tunery_db.records import Projects
from tunery_db.tables import bests, names, workloads

# Made once, since every page asks.
_PROJECTS = values_of(names.c.project)


def is_seen(workload: Any, projects: Projects) -> sa.ColumnElement[bool]:
    """Has one of the projects sent the workload with this key?"""
    if projects is None:
        return sa.true()
    return sa.exists().where(names.c.workload == workload, *where_given(names, project=projects))


def hold_workload(db: Database, connection: sa.Connection, workload: Workload, created_at: Any) -> bool:
    """Stores it, and keeps it from being deleted until the transaction ends. Returns whether it is new."""
    insert = db.insert(workloads).values(**workload.model_dump(), created_at=created_at)
    held = sa.select(workloads.c.key).where(workloads.c.key == workload.key)
    while not connection.execute(held.with_for_update(read=True, key_share=True)).first():
        if connection.execute(insert.on_conflict_do_nothing().returning(workloads.c.key)).first():
            return True
    return False


def lock_results(connection: sa.Connection, workload: str) -> None:
    """Whoever changes a workload's bests or ended jobs takes this first, after any lock on a job."""
    connection.execute(
        sa.select(workloads.c.key).where(workloads.c.key == workload).with_for_update(key_share=True)
    )


def lock_each(connection: sa.Connection, keys: Any) -> None:
    """As `lock_results`, for several, in an order that all agree on."""
    in_order = sa.select(workloads.c.key).where(workloads.c.key.in_(keys)).order_by(workloads.c.key)
    connection.execute(in_order.with_for_update(key_share=True))


def add_name(
    db: Database, connection: sa.Connection, project: str, workload: Workload, created_at: Any = None
) -> None:
    row = {"workload": workload.key, "project": project, "name": workload.name}
    if connection.execute(sa.select(names.c.name).filter_by(**row)).first():
        return
    lock_results(connection, workload.key)
    since = Now() if created_at is None else created_at
    connection.execute(
        db.insert(names).values(**row, symbols=workload.symbols, created_at=since).on_conflict_do_nothing()
    )
    connection.execute(bests.update().where(bests.c.workload == workload.key).values(summarized=None))


def all_projects(db: Database) -> list[str]:
    """Those that have sent anything."""
    with db.read() as connection:
        return list(connection.execute(_PROJECTS).scalars())


def names_of(connection: sa.Connection, keys: Collection[str], projects: Projects) -> list[Any]:
    """The rows, the earliest first."""
    query = sa.select(names).where(names.c.workload.in_(keys), *where_given(names, project=projects))
    return sorted(connection.execute(query), key=lambda row: (row.created_at, row.name))


def first_names(connection: sa.Connection, keys: Collection[str], projects: Projects) -> dict[Any, Any]:
    """By key and project."""
    return {(row.workload, row.project): row for row in reversed(names_of(connection, keys, projects))}


def as_named(connection: sa.Connection, row: Any, projects: Projects, name: str | None = None) -> Workload:
    """A row of `workloads`, by the first name that one of the projects gave it, or by this one of theirs."""
    if projects is None and name is None:
        return Workload.model_validate(row._mapping)
    for own in names_of(connection, [row.key], projects):
        if name in (None, own.name):
            return Workload(key=row.key, name=own.name, symbols=own.symbols, script=row.script)
    raise NotFound(f"there is no workload {row.key}" + f" of the name {name}"[:250] * bool(name))


def get_workload(db: Database, key: str, projects: Projects = None, name: str | None = None) -> Workload:
    with db.read() as connection:
        query = sa.select(workloads).where(workloads.c.key == key, is_seen(workloads.c.key, projects))
        if (row := connection.execute(query).first()) is None:
            raise NotFound(f"there is no workload {key[:80]}")
        return as_named(connection, row, projects, name)


def list_workloads(
    db: Database, name: str | None, limit: int, cursor: str | None, projects: Projects = None
) -> Page[Workload]:
    own = where_given(names, project=projects, name=None if name is None else [name])
    query = sa.select(workloads)
    query = query.where(workloads.c.key.in_(sa.select(names.c.workload).where(*own))) if own else query
    with db.snapshot() as connection:
        return page(
            connection,
            query,
            workloads.c.key,
            lambda row: as_named(connection, row, projects, name),
            limit,
            cursor,
        )
