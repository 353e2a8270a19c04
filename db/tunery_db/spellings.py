"""How senders wrote their workloads. MetaSchedule finds a function only as it was written."""

from collections.abc import Iterable

import sqlalchemy as sa

from tunery_core import limits
from tunery_core.errors import BadInput
from tunery_core.script.functions import functions_of
from tunery_db.database import Database
from tunery_db.records import digest
from tunery_db.tables import spellings


def cleaned(script: str) -> str | None:
    """Its function, and nothing else of the file. None if it doesn't have just one."""
    try:
        functions = functions_of(script)
    except BadInput:
        return None
    return functions[0].script if len(functions) == 1 else None


def remember(db: Database, workload: str, scripts: Iterable[str], make_room: bool = False) -> None:
    """Only so many are kept. One that is known already costs no write."""
    with db.read() as connection:
        query = sa.select(spellings.c.digest).where(spellings.c.workload == workload)
        known = set(connection.execute(query).scalars())
    kept = dict.fromkeys(filter(None, (cleaned(script) for script in scripts if digest(script) not in known)))
    rows = [{"workload": workload, "digest": digest(script), "script": script} for script in kept]
    new = [row for row in rows if row["digest"] not in known]
    surplus = max(0, len(known) + len(new) - limits.SPELLINGS)
    if new := new if make_room else new[: max(0, len(new) - surplus)]:
        with db.write() as connection:
            if make_room and surplus:
                old = spellings.c.workload == workload, spellings.c.digest.in_(sorted(known)[:surplus])
                connection.execute(spellings.delete().where(*old))
            connection.execute(db.insert(spellings).on_conflict_do_nothing(), new)


def spellings_of(connection: sa.Connection, workload: str) -> list[str]:
    query = sa.select(spellings.c.script).where(spellings.c.workload == workload)
    return list(connection.execute(query.order_by(spellings.c.digest).limit(limits.SPELLINGS)).scalars())
