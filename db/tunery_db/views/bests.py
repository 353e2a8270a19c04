"""The list of bests: searched, filtered, sorted and paged. Timings and estimates are never in one list."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import sqlalchemy as sa

from tunery_db.database import Database
from tunery_db.paging import values_of, where_given
from tunery_db.records import Projects
from tunery_db.tables import summaries
from tunery_db.words import contains, holds


@dataclass(frozen=True)
class Summary:
    workload: str
    sizes: str
    device: str
    tvm_version: str
    pack: bool
    project: str
    result: str
    timed: bool
    verified_on: str | None
    coverage: float | None
    name: str
    shape: str
    operator: str
    shapes: str
    dtypes: str
    rule: str
    rank: str
    ms: float
    gflops: float
    gbs: float
    gain: float
    created_at: float


@dataclass(frozen=True)
class Selection:
    """Empty filters take everything. `sort` names an indexed column."""

    projects: Projects
    timed: bool = True
    words: tuple[str, ...] = ()
    device: str = ""
    operator: str = ""
    dtype: str = ""
    sort: str = "created_at"
    descending: bool = True

    @property
    def order(self) -> tuple[str, ...]:
        """The columns that tell rows apart. Each index holds all but the last."""
        among_equals = "rank" if isinstance(summaries.c[self.sort].type, sa.Text) else "result"
        return tuple(dict.fromkeys([self.sort, among_equals, "project"]))

    def position_of(self, row: Summary) -> "Position":
        return tuple(getattr(row, name) for name in self.order)


Position = tuple[str | float, ...]

# The start of a workload's key or of a result's id. Without the mark it may also be part of a name.
_KEY = re.compile(r"#([0-9a-f]+)|([0-9a-f]{6,})")
_FEW = 200
_SUMMARIES = sa.select(*(summaries.c[field.name] for field in fields(Summary)))


def select(db: Database, selection: Selection, limit: int, after: Position | None = None) -> list[Summary]:
    """`after` is the position of the row before the first."""
    of_kind: sa.ColumnElement[bool] = summaries.c.timed == selection.timed
    conditions = [of_kind, *where_given(summaries, project=selection.projects)]
    if (few := _candidates(db, selection)) is not None:
        if not few:
            return []
        # As an expression, so that no index in the list's order is taken instead.
        conditions = [summaries.c.result.in_(few), sa.case((sa.and_(*conditions), True), else_=False)]
    order = [summaries.c[name] for name in selection.order]
    if after is not None:
        position, indexed = sa.tuple_(*order), sa.tuple_(*order[:-1])
        conditions.append(position < after if selection.descending else position > after)
        conditions.append(indexed <= after[:-1] if selection.descending else indexed >= after[:-1])
    query = _SUMMARIES.where(*conditions, *_filters(db, selection))
    query = query.order_by(*(column.desc() if selection.descending else column for column in order))
    return _summaries(db, query.limit(limit))


def finds_the_other_kind(db: Database, selection: Selection) -> bool:
    """With its words. No device has results of both kinds."""
    other = replace(selection, timed=not selection.timed, sort="created_at")
    return bool(selection.words and not selection.device and select(db, other, 1))


def of_workload(db: Database, workload: str, projects: Projects) -> list[Summary]:
    return _summaries(
        db, _SUMMARIES.where(summaries.c.workload == workload, *where_given(summaries, project=projects))
    )


def distinct(db: Database, name: str, timed: bool, projects: Projects) -> list[str]:
    own = summaries.c.timed == timed, *where_given(summaries, project=projects)
    with db.read() as connection:
        return list(connection.execute(values_of(summaries.c[name], *own)).scalars())


def _filters(db: Database, selection: Selection) -> list[sa.ColumnElement[bool]]:
    columns = summaries.c
    exact = {"device": selection.device, "operator": selection.operator}
    conditions = [columns[name] == value for name, value in exact.items() if value]
    if selection.dtype:
        conditions.append(contains(db, " " + columns.dtypes + " ", f" {selection.dtype} "))
    for word in selection.words:
        key, text = _KEY.fullmatch(word), holds(db, columns.words, word)
        conditions.append(text if not key else _keyed(key[1]) if key[1] else _keyed(key[2]) | text)
    return conditions


def _candidates(db: Database, selection: Selection) -> Sequence[str] | None:
    """The results that may match, if they are few.

    Walking the list in order finds what is common at once, but reads every row for what is rare. So a
    narrow index is read first. `words` holds the filters' values too.
    """
    columns, projects, of_kind = summaries.c, selection.projects, summaries.c.timed == selection.timed

    def found(*conditions: sa.ColumnElement[bool]) -> Sequence[str]:
        with db.read() as connection:
            return (
                connection.execute(sa.select(columns.result).where(*conditions).limit(_FEW)).scalars().all()
            )

    if projects is not None and len(own := found(of_kind, *where_given(summaries, project=projects))) < _FEW:
        return own
    texts = [*selection.words, *filter(None, [selection.device, selection.operator, selection.dtype])]
    keys = [key for word in selection.words if (key := _KEY.fullmatch(word))]
    few = [result for key in keys for result in found(_keyed(key[1] or key[2]))]
    if texts and not any(key[1] for key in keys):
        in_text = sa.and_(*(holds(db, columns.indexed_words, word) for word in texts))
        # As an expression, so that its own index is not taken.
        theirs = [] if projects is None else [(columns.project + "").in_(sorted(projects))]
        few += found(of_kind, in_text | (columns.indexed_words == ""), *theirs)
    return few if texts and len(few) < _FEW else None


def _keyed(start: str) -> sa.ColumnElement[bool]:
    """Both are hexadecimal, so all that begin alike sort before a g."""
    return sa.or_(*(summaries.c[name].between(start, f"{start}g") for name in ("workload", "result")))


def _summaries(db: Database, query: sa.Executable) -> list[Summary]:
    with db.read() as connection:
        return [Summary(*row) for row in connection.execute(query)]
