"""Reads the database as a dump's entries, a page at a time.

No transaction lasts from page to page. Instead a dump holds the jobs that had ended when it began.

A result whose own job is another project's, or was deleted, comes under a stand-in job of the sender `dump`.
So a dump holds every best and withdrawal that its projects see, with no new kind of entry.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa

from tunery_core.dump.entries import (
    DeviceEntry,
    Entry,
    JobEntry,
    LaterName,
    ModelEntry,
    StoredResult,
    TrialEntry,
    WorkloadEntry,
)
from tunery_core.errors import BadInput
from tunery_core.wire import Input, Page
from tunery_db.database import Database, Now
from tunery_db.names import names_of
from tunery_db.paging import page, where_given
from tunery_db.records import Projects, Slot, sizes_of
from tunery_db.results import SHARED, in_slot
from tunery_db.spellings import spellings_of
from tunery_db.tables import bests, devices, jobs, models, races, results, trials, workloads

Model = TypeVar("Model", bound=Input)
_NO_SEARCH: dict[str, Any] = {
    **{"kind": "job", "status": "succeeded", "sender": "dump", "rules": {}},
    **dict.fromkeys(["retune", "given_inputs"], False),
    **dict.fromkeys(["trials", "trials_total", "trials_before", "priority", "worked"], 0),
    **dict.fromkeys(
        ["seconds", "hints", "pruned", "searched", "error", "started_at", "cancellations", "races"]
    ),
}


@dataclass(frozen=True)
class _Scope:
    began: float
    projects: Projects

    @property
    def jobs(self) -> sa.ColumnElement[bool]:
        """One that was answered from the database adds nothing, unless it brought its project the result."""
        earlier = jobs.alias("earlier")
        alike = (earlier.c[name] == jobs.c[name] for name in ("result", "project", "pack"))
        before = earlier.c.number < jobs.c.number, earlier.c.ended_at <= self.began
        is_news = ~jobs.c.cached | ~sa.exists().where(*alike, *before).correlate(jobs)
        return sa.and_(jobs.c.ended_at <= self.began, is_news, *where_given(jobs, project=self.projects))

    @property
    def holder(self) -> sa.ColumnElement[Any]:
        """The number of a job, under whose project and names a result without one of its own is dumped."""
        query = sa.select(sa.func.min(jobs.c.number)).where(jobs.c.workload == results.c.workload, self.jobs)
        first = query.where(jobs.c.sizes == results.c.sizes).correlate(results).scalar_subquery()
        if self.projects is not None:
            return first
        return sa.func.coalesce(first, query.correlate(results).scalar_subquery())

    @property
    def strays(self) -> sa.ColumnElement[bool]:
        """Results that the dump needs, whose jobs are another project's or were deleted with that."""
        carried = sa.exists().where(jobs.c.result == results.c.id, self.jobs).correlate(results)
        is_best = sa.exists().where(bests.c.workload == results.c.workload, bests.c.result == results.c.id)
        needed = sa.true() if self.projects is None else is_best | results.c.withdrawn.is_not(None)
        return sa.and_(SHARED, results.c.created_at <= self.began, ~carried, needed, self.holder.is_not(None))


def dump_page(db: Database, cursor: str | None, projects: Projects = None) -> Page[Entry]:
    with db.snapshot() as connection:
        if cursor is None:
            section, began, after = 0, float(connection.execute(sa.select(Now())).scalar_one()), None
        elif parts := re.fullmatch(r"([0-5]):(\d{1,12}\.\d+):(.*)", cursor):
            section, began, after = int(parts[1]), float(parts[2]), parts[3] or None
        else:
            raise BadInput("cursor: pass the `next` of the page before, as it was returned")
        found = _SECTIONS[section](connection, _Scope(began, projects), after)
    section += found.next is None
    following = f"{section}:{began!r}:{found.next or ''}" if section < len(_SECTIONS) else None
    return Page[Entry](items=found.items, next=following)


def _devices(connection: sa.Connection, scope: _Scope, after: str | None) -> Page[Any]:
    def entry(row: Any) -> DeviceEntry:
        return DeviceEntry(kind="device", device=row.description)

    used = sa.exists().where(jobs.c.device == devices.c.name, scope.jobs)
    by_stray = sa.exists().where(results.c.device == devices.c.name, scope.strays)
    return page(connection, sa.select(devices).where(used | by_stray), devices.c.name, entry, 1000, after)


def _workloads(connection: sa.Connection, scope: _Scope, after: str | None) -> Page[Any]:
    def entries(row: Any) -> list[WorkloadEntry]:
        by_project = defaultdict(list)
        for name in names_of(connection, [row.key], scope.projects):
            by_project[name.project].append(name)
        return [
            _entry(
                WorkloadEntry,
                first,
                kind="workload",
                key=row.key,
                script=row.script,
                sizes=sizes_of(row.sizes),
                spellings=spellings_of(connection, row.key, frozenset([project])),
                later_names=[_entry(LaterName, name) for name in later],
            )
            for project, (first, *later) in by_project.items()
        ]

    first = sa.select(sa.func.min(jobs.c.sizes)).where(jobs.c.workload == workloads.c.key, scope.jobs)
    sizes = first.scalar_subquery().label("sizes")
    query = sa.select(workloads, sizes).where(sizes.is_not(None))
    found = page(connection, query, workloads.c.key, entries, 200, after)
    return Page(items=[entry for own in found.items for entry in own], next=found.next)


def _jobs(connection: sa.Connection, scope: _Scope, after: str | None) -> Page[Any]:
    def entry(row: Any) -> JobEntry:
        result = _result(connection, row.result, scope) if row.result else None
        return _entry(JobEntry, row, kind="job", sizes=Slot.of(row).sizes, result=result)

    query = sa.select(jobs, races.c.timings.label("races")).outerjoin(races).where(scope.jobs)
    return page(connection, query, jobs.c.number, entry, 200, after)


def _strays(connection: sa.Connection, scope: _Scope, after: str | None) -> Page[Any]:
    def entry(row: Any) -> JobEntry:
        holder = connection.execute(sa.select(jobs).where(jobs.c.number == row.holder)).one()
        own = {name: getattr(row, name) for name in ("id", "device", "tvm_version", "pack", "rules_version")}
        own |= {"sizes": sizes_of(row.sizes), "result": _result(connection, row.id, scope)}
        own |= dict.fromkeys(["created_at", "ended_at"], row.created_at)
        return _entry(JobEntry, holder, **_NO_SEARCH, **own)

    columns = results.c["id", "sizes", "device", "tvm_version", "pack", "rules_version", "created_at"]
    query = sa.select(*columns, scope.holder.label("holder")).where(scope.strays)
    return page(connection, query, results.c.id, entry, 200, after)


def _result(connection: sa.Connection, result: str, scope: _Scope) -> StoredResult:
    row = connection.execute(sa.select(results).where(results.c.id == result)).one()
    # Where the best is too new for this dump, all the others stand for its place.
    too_new = sa.exists().where(results.c.id == bests.c.result, results.c.created_at > scope.began)
    holds = (bests.c.result == result) | too_new
    places = connection.execute(sa.select(bests.c.pack).where(in_slot(bests, Slot.of(row)), holds)).scalars()
    best = sorted(
        pack
        for pack in places
        if not (row.withdrawn or row.set_aside or row.owner) and (pack or not row.packing)
    )
    return _entry(StoredResult, row, best=best)


def _trials(connection: sa.Connection, scope: _Scope, after: str | None) -> Page[Any]:
    query = sa.select(trials, jobs.c.pruned).join(jobs).where(scope.jobs)
    return page(
        connection, query, trials.c.id, lambda row: _entry(TrialEntry, row, kind="trial"), 1000, after
    )


def _models(connection: sa.Connection, scope: _Scope, after: str | None) -> Page[Any]:
    ended = models.c.status != "running", models.c.created_at <= scope.began
    query = sa.select(models).where(*ended, *where_given(models, project=scope.projects))
    return page(
        connection, query, models.c.number, lambda row: _entry(ModelEntry, row, kind="model"), 50, after
    )


def _entry(model: type[Model], row: Any, **given: Any) -> Model:
    fields = {field: getattr(row, field) for field in model.model_fields if field not in given}
    # SQLite keeps a NUL in the last words of a crashed child, and PostgreSQL could not.
    texts = {
        field: value.replace("\0", "\ufffd") for field, value in fields.items() if isinstance(value, str)
    }
    return model(**fields | texts | given)


_SECTIONS: list[Callable[[sa.Connection, _Scope, str | None], Page[Any]]] = [
    _devices,
    _workloads,
    _jobs,
    _strays,
    _trials,
    _models,
]
