"""Lists, paged by a column that only ever grows or is unique."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json

from tunery_core import limits
from tunery_core.errors import BadInput
from tunery_core.wire import Item, Page
from tunery_db.records import seconds_of


def page(
    connection: sa.Connection,
    query: sa.Select[Any],
    column: sa.Column[Any],
    convert: Callable[[Any], Item],
    limit: int,
    cursor: str | None,
    newest_first: bool = False,
) -> Page[Item]:
    if cursor is not None:
        numeric = isinstance(column.type, sa.Integer)
        if numeric and not (cursor.isdecimal() and len(cursor) < 19):
            raise BadInput("cursor: pass the `next` of the page before, as it was returned")
        last = int(cursor) if numeric else cursor
        query = query.where(column < last if newest_first else column > last)
    rows = connection.execute(
        query.order_by(column.desc() if newest_first else column).limit(limit + 1)
    ).all()
    items, size = [], 0
    for row in rows[:limit]:
        items.append(convert(row))
        size += len(to_json(items[-1]))
        if size > limits.PAGE_BYTES:
            break
    following = str(getattr(rows[len(items) - 1], column.name)) if len(rows) > len(items) else None
    return Page(items=items, next=following)


def where_given(
    table: sa.Table, since: datetime | None = None, **values: Collection[str] | None
) -> list[sa.ColumnElement[bool]]:
    """Each column has one of its values, and the row was made no earlier than `since`."""
    recent = [] if since is None else [table.c.created_at >= seconds_of(since)]
    return [*recent, *(table.c[column].in_(sorted(own)) for column, own in values.items() if own is not None)]


def values_of(column: sa.Column[str], *which: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """In order. It hops through an index, where DISTINCT would read all of it."""
    least = sa.select(column).where(*which).order_by(column).limit(1)
    found = sa.select(least.where(column > "").scalar_subquery().label("value")).cte(recursive=True)
    following = least.where(column > found.c.value).correlate(found).scalar_subquery()
    found = found.union_all(sa.select(following).where(found.c.value.is_not(None)))
    return sa.select(found.c.value).where(found.c.value.is_not(None))
