"""The audit log. An entry is written in the transaction that it tells of, and is never changed."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tunery_core.upkeep import AuditAction, AuditEntry
from tunery_core.wire import Page
from tunery_db.database import Database, Now
from tunery_db.paging import page, where_given
from tunery_db.records import moment
from tunery_db.tables import audit


def record(connection: sa.Connection, actor: str, action: AuditAction, detail: str) -> None:
    """`detail` names no function and quotes no script, since it outlives a deletion."""
    connection.execute(audit.insert().values(created_at=Now(), actor=actor, action=action, detail=detail))


def list_entries(
    db: Database, limit: int, cursor: str | None, since: datetime | None, **filters: Collection[str] | None
) -> Page[AuditEntry]:
    def convert(row: Any) -> AuditEntry:
        return AuditEntry.model_validate({**row._mapping, "created_at": moment(row.created_at)})

    query = sa.select(audit).where(*where_given(audit, since, **filters))
    with db.read() as connection:
        return page(connection, query, audit.c.id, convert, limit, cursor, newest_first=True)
