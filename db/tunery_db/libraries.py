"""A result's files as a zip: a server asks for them, a worker builds them, and they are kept."""

from dataclasses import dataclass

import sqlalchemy as sa

from tunery_core.devices import EMULATED
from tunery_core.errors import Error
from tunery_core.wire import Frozen, Result
from tunery_db.database import Database, Now
from tunery_db.records import digest
from tunery_db.results import read_result
from tunery_db.tables import libraries, results

# Longer than a worker lets a build take.
_LEASE_SECONDS = 180


class Naming(Frozen):
    """What a project calls the function, its parameters and its symbols. The files use these."""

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


def ask_for(db: Database, result: str, naming: Naming) -> bool:
    """Returns whether nobody had."""
    row = {
        "digest": _digest(result, naming),
        "result": result,
        "naming": naming.model_dump(),
        "lease_until": 0,
    }
    insert = db.insert(libraries).values(**row, created_at=Now()).on_conflict_do_nothing()
    with db.write() as connection:
        return connection.execute(insert.returning(libraries.c.digest)).first() is not None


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
