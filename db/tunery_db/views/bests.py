"""The list of bests: searched, filtered, sorted and paged. Timings and estimates are never in one list."""

import re
from dataclasses import dataclass, fields

import sqlalchemy as sa

from tunery_db.database import Database
from tunery_db.paging import where_given
from tunery_db.records import Projects
from tunery_db.tables import summaries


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
    ms: float
    gflops: float
    gbs: float
    gain: float
    first_ms: float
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


# The start of a workload's key, or a result's id.
_KEY = re.compile(r"#([0-9a-f]+)|([0-9a-f]{16,})")
_FEW = 200
_SUMMARIES = sa.select(*(summaries.c[field.name] for field in fields(Summary)))


def select(
    db: Database, selection: Selection, limit: int, after: tuple[str | float, str, str] | None = None
) -> list[Summary]:
    """`after` is the sort value, the result and the project of the row before the first."""
    columns, conditions = summaries.c, _conditions(db, selection)
    order = columns[selection.sort], columns.result, columns.project
    if after is not None:
        # The indexes end with the result, so that is where the list is entered.
        position, indexed = sa.tuple_(*order), sa.tuple_(*order[:2])
        conditions.append(position < after if selection.descending else position > after)
        conditions.append(indexed <= after[:2] if selection.descending else indexed >= after[:2])
    query = _SUMMARIES.where(*conditions)
    query = query.order_by(*(column.desc() if selection.descending else column for column in order))
    return _summaries(db, query.limit(limit))


def of_workload(db: Database, workload: str, projects: Projects) -> list[Summary]:
    return _summaries(
        db, _SUMMARIES.where(summaries.c.workload == workload, *where_given(summaries, project=projects))
    )


def distinct(db: Database, name: str, timed: bool, projects: Projects) -> list[str]:
    """A column's values. It hops through the index, where DISTINCT would read all of it."""
    column = summaries.c[name]
    least = (
        sa.select(column)
        .where(summaries.c.timed == timed, *where_given(summaries, project=projects))
        .order_by(column)
        .limit(1)
    )
    found = sa.select(least.where(column > "").scalar_subquery().label("value")).cte(recursive=True)
    following = least.where(column > found.c.value).correlate(found).scalar_subquery()
    found = found.union_all(sa.select(following).where(found.c.value.is_not(None)))
    with db.read() as connection:
        return [value for value in connection.execute(sa.select(found.c.value)).scalars() if value]


def _conditions(db: Database, selection: Selection) -> list[sa.ColumnElement[bool]]:
    columns = summaries.c
    exact = {"device": selection.device, "operator": selection.operator}
    conditions = [columns[name] == value for name, value in exact.items() if value]
    if selection.dtype:
        mixes = [
            mix
            for mix in distinct(db, "dtypes", selection.timed, selection.projects)
            if selection.dtype in mix.split()
        ]
        conditions.append(columns.dtypes.in_(mixes))
    keys = [key[1] or key[2] for word in selection.words if (key := _KEY.fullmatch(word))]
    words = [_holds(db, word) for word in selection.words if not _KEY.fullmatch(word)]
    by_key = [_keyed(key) for key in keys]
    of_kind: sa.ColumnElement[bool] = columns.timed == selection.timed
    theirs = where_given(summaries, project=selection.projects)
    if conditions or words or keys or theirs:
        # Walking the list in order finds what is common at once, but reads every row for what is rare.
        # So a narrow index is read first. `words` holds the filters' values too.
        values = [_holds(db, value) for value in (*exact.values(), selection.dtype) if value]
        narrowing = by_key or [of_kind, *theirs, *words, *values]
        found = sa.select(columns.result).where(*narrowing)
        with db.read() as connection:
            few = connection.execute(found.limit(_FEW)).scalars().all()
        if len(few) < _FEW:
            # As an expression, so that no index in the list's order is taken instead.
            of_kind = columns.result.in_(few) & sa.case((of_kind, True), else_=False)
    return [of_kind, *theirs, *conditions, *words, *by_key]


def _keyed(start: str) -> sa.ColumnElement[bool]:
    """Keys are hexadecimal, so all that begin alike sort before a g."""
    return summaries.c.workload.between(start, f"{start}g") | (summaries.c.result == start)


def _holds(db: Database, word: str) -> sa.ColumnElement[bool]:
    position = sa.func.instr if db.engine.name == "sqlite" else sa.func.strpos
    return position(summaries.c.words, word.lower()) > 0


def _summaries(db: Database, query: sa.Executable) -> list[Summary]:
    with db.read() as connection:
        return [Summary(*row) for row in connection.execute(query)]
