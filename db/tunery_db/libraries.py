"""A result's files as a zip: a server asks for them, a worker builds them, and they are kept."""

from dataclasses import dataclass

import sqlalchemy as sa

from tunery_core.devices import EMULATED
from tunery_core.errors import Error, NotFound
from tunery_core.script.functions import functions_of
from tunery_core.wire import Frozen, Result, Workload
from tunery_db.database import Database, Now
from tunery_db.names import is_seen, lock_results, names_of
from tunery_db.records import Projects, digest
from tunery_db.results import read_result
from tunery_db.spellings import spellings_of
from tunery_db.tables import libraries, results

# Longer than a worker lets a build take.
_LEASE_SECONDS = 180


class Naming(Frozen):
    """What a project calls the function, its parameters and its symbols. The files use these."""

    project: str
    name: str
    parameters: tuple[str, ...]
    symbols: tuple[str, ...]


@dataclass(frozen=True)
class Wanted:
    digest: str
    result: Result
    naming: Naming


def fetch(db: Database, result: str, naming: Naming) -> bytes | None:
    """None until it is built. A build that failed raises its cause once, and may then be asked for again."""
    own = libraries.c.digest == _digest(result, naming)
    with db.read() as connection:
        row = connection.execute(sa.select(libraries.c.archive, libraries.c.error).where(own)).first()
    if row and row.error:
        with db.write() as connection:
            connection.execute(libraries.delete().where(own))
        raise Error(f"the worker could not build the library: {row.error}")
    return row.archive if row else None


def naming_of(db: Database, workload: Workload, projects: Projects) -> Naming:
    """By the first of the projects that gave it this name."""
    with db.read() as connection:
        for own in names_of(connection, [workload.key], projects):
            if own.name == workload.name:
                written = spellings_of(connection, workload.key, frozenset([own.project]))
                break
        else:
            raise NotFound(f"there is no workload {workload.key}")
    found = (f.parameters for script in written for f in functions_of(script) if f.name == own.name)
    return Naming(project=own.project, name=own.name, parameters=next(found, ()), symbols=own.symbols)


def ask_for(db: Database, result: str, naming: Naming) -> bool:
    """Returns whether nobody had."""
    row = {"digest": _digest(result, naming), "result": result, "project": naming.project}
    insert = db.insert(libraries).values(**row, naming=naming.model_dump(), lease_until=0, created_at=Now())
    theirs = results.c.id == result, is_seen(results.c.workload, frozenset([naming.project]))
    workload = sa.select(results.c.workload).where(*theirs)
    with db.write() as connection:
        if key := connection.execute(workload).scalar():
            lock_results(connection, key)
        if not connection.execute(workload).first():
            raise NotFound(f"result {result} has been deleted")
        added = insert.on_conflict_do_nothing().returning(libraries.c.digest)
        return connection.execute(added).first() is not None


def claim(db: Database, device: str, emulates: bool, tvm_version: str) -> Wanted | None:
    free = libraries.c.lease_until < Now()
    able = (results.c.device == device) | (results.c.device.endswith(EMULATED) & emulates)
    query = sa.select(*libraries.c["digest", "result", "naming"]).join(results)
    query = query.where(free, able, results.c.tvm_version == tvm_version).order_by(libraries.c.created_at)
    with db.read() as connection:
        waiting = connection.execute(query.limit(8)).all()
    for row in waiting:
        taken = libraries.update().where(libraries.c.digest == row.digest, free)
        with db.write() as connection:
            if connection.execute(taken.values(lease_until=Now() + _LEASE_SECONDS)).rowcount:
                naming = Naming.model_validate(row.naming)
                return Wanted(row.digest, read_result(connection, row.result, naming.symbols), naming)
    return None


def finish(db: Database, wanted: Wanted, archive: bytes | None = None, error: str | None = None) -> None:
    """With neither, it is handed back."""
    done = {"archive": archive, "error": error, "lease_until": None if archive or error else 0}
    unfinished = libraries.c.digest == wanted.digest, libraries.c.archive.is_(None)
    with db.write() as connection:
        connection.execute(libraries.update().where(*unfinished).values(done))


def _digest(result: str, naming: Naming) -> str:
    return digest([result, naming.model_dump()])
