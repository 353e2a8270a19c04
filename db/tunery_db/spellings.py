"""How senders wrote their workloads. MetaSchedule finds a function only as it was written."""

from collections.abc import Iterable

import sqlalchemy as sa

from tunery_core import limits
from tunery_core.errors import BadInput
from tunery_core.script.functions import functions_of
from tunery_db.database import Database
from tunery_db.names import lock_results, names_of
from tunery_db.paging import where_given
from tunery_db.records import Projects, digest
from tunery_db.tables import spellings


def cleaned(script: str) -> str | None:
    """Its function, and nothing else of the file. None if it doesn't have just one."""
    try:
        functions = functions_of(script)
    except BadInput:
        return None
    return functions[0].script if len(functions) == 1 else None


def remember(
    db: Database, workload: str, project: str, scripts: Iterable[str], make_room: bool = False
) -> None:
    """Only so many are kept. One that is known already costs no write."""
    own = spellings.c.workload == workload, spellings.c.project == project
    with db.read() as connection:
        known = set(connection.execute(sa.select(spellings.c.digest).where(*own)).scalars())
    kept = dict.fromkeys(filter(None, (cleaned(script) for script in scripts if digest(script) not in known)))
    rows = [
        {"workload": workload, "project": project, "digest": digest(script), "script": script}
        for script in kept
    ]
    new = [row for row in rows if row["digest"] not in known]
    surplus = max(0, len(known) + len(new) - limits.SPELLINGS)
    if new := new if make_room else new[: max(0, len(new) - surplus)]:
        with db.write() as connection:
            lock_results(connection, workload)
            if make_room and surplus:
                old = *own, spellings.c.digest.in_(sorted(known)[:surplus])
                connection.execute(spellings.delete().where(*old))
            # The workload may have been deleted since.
            if names_of(connection, [workload], frozenset([project])):
                connection.execute(db.insert(spellings).on_conflict_do_nothing(), new)


def spellings_of(connection: sa.Connection, workload: str, projects: Projects) -> list[str]:
    own = spellings.c.workload == workload, *where_given(spellings, project=projects)
    query = sa.select(spellings.c.script).where(*own)
    return list(dict.fromkeys(connection.execute(query.order_by(spellings.c.digest)).scalars()))[
        : limits.SPELLINGS
    ]
