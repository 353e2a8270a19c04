"""Under which devices and versions each of a project's shapes has a best, and so which are stale.

Shapes with the same editions share a digest, so a list passes over all that are up to date in a few steps.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from tunery_core.errors import BadInput
from tunery_core.upkeep import Stale
from tunery_core.versions import release
from tunery_core.wire import Page
from tunery_db.database import Database
from tunery_db.names import first_names
from tunery_db.records import Projects, digest, sizes_of
from tunery_db.tables import bests, jobs, shapes

_KEY = ("workload", "project", "sizes", "pack")
_WITHIN_GROUP = shapes.c["workload", "sizes", "pack"]
_CURSOR = re.compile(r"([\w.-]+):(\w+):([\w-]+):([\d,]*):([01])")


class Edition(NamedTuple):
    """What a best was searched for and with."""

    device: str
    tvm_version: str
    rules_version: int
    rules: Mapping[str, int]


@dataclass(frozen=True)
class _Lack:
    why: Literal["rules", "tvm", "device", "withdrawn"]
    nearest: Edition | None


def refresh(connection: sa.Connection, keys: Collection[str]) -> None:
    """After a job of these workloads has succeeded, or a best has gone. The caller holds `lock_results`."""
    # Each project that has a shape gets a summary of its own.
    if joined := derive(connection, keys):
        connection.execute(bests.update().where(bests.c.workload.in_(joined)).values(summarized=None))


def derive(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    """Returns the keys of those that have a new row."""
    slot = ("workload", "sizes", "device", "tvm_version")
    query = sa.select(
        *jobs.c[(*slot, "pack", "project", "rules_version")],
        sa.cast(jobs.c.rules, sa.Text).label("rules"),
        jobs.c.hints.is_(None).label("searches"),
    ).where(jobs.c.workload.in_(keys), jobs.c.result.is_not(None), ~jobs.c.given_inputs)
    done, asked = defaultdict(list), set()
    for job in connection.execute(query.distinct()):
        done[job[: len(slot)]].append(job)
        asked.add((job.workload, job.project, job.sizes, job.pack))
    editions = defaultdict(list)
    for best in sorted(
        connection.execute(sa.select(*bests.c[(*slot, "pack")]).where(bests.c.workload.in_(keys)))
    ):
        # A search that allowed packing stands for one that doesn't, and not the other way round.
        if behind := [job for job in done[best[: len(slot)]] if job.pack or not best.pack]:
            editions[best.workload, best.sizes, best.pack].append(_edition(behind))
    stored = sa.select(*shapes.c[_KEY], shapes.c.digest).where(shapes.c.workload.in_(keys))
    before = {row[:-1]: row.digest for row in connection.execute(stored)}
    new = []
    for key in sorted(asked):
        own, row = editions[key[0], key[2], key[3]], dict(zip(_KEY, key, strict=True))
        held = {"editions": own, "digest": digest(own)[:32]}
        if key not in before:
            new.append(row | held)
        elif before[key] != held["digest"]:
            connection.execute(shapes.update().filter_by(**row).values(held))
    if new:
        connection.execute(shapes.insert(), new)
    return {key[0] for key in asked - before.keys()}


def _edition(behind: list[Any]) -> Edition:
    searches = [job for job in behind if job.searches] or behind
    latest = max(job.rules_version for job in searches)
    rules = (json.loads(job.rules).items() for job in searches if job.rules_version == latest)
    return Edition(behind[0].device, behind[0].tvm_version, latest, dict(sorted(itertools.chain(*rules))))


def list_stale(
    db: Database, today: Edition, projects: Projects, limit: int, cursor: str | None
) -> Page[Stale]:
    if cursor is not None and not _CURSOR.fullmatch(cursor):
        raise BadInput("cursor: pass the `next` of the page before, as it was returned")
    with db.read() as connection:
        after = cursor.split(":") if cursor else None
        found = list(itertools.islice(_lacking(connection, today, projects, after, limit + 1), limit + 1))
        named = first_names(connection, {row.workload for row, _ in found}, projects)
    items = [
        Stale(
            project=row.project,
            workload=row.workload,
            name=own.name,
            shape=dict(zip(own.symbols, sizes_of(row.sizes), strict=True)),
            pack=row.pack,
            why=lack.why,
            device=lack.nearest and lack.nearest.device,
            tvm_version=lack.nearest and lack.nearest.tvm_version,
        )
        for row, lack in found[:limit]
        if (own := named.get((row.workload, row.project)))
    ]
    if len(found) <= limit:
        return Page(items=items, next=None)
    last = found[limit - 1][0]
    return Page(items=items, next=f"{last.project}:{last.digest}:{last.workload}:{last.sizes}:{last.pack:d}")


def _lacking(
    connection: sa.Connection, today: Edition, projects: Projects, after: list[str] | None, most: int
) -> Iterator[tuple[Any, _Lack]]:
    """`after` is a cursor's parts. Of each group it yields no more than `most`."""
    for project in _projects(connection, projects, after[0] if after else ""):
        own = shapes.c.project == project
        resumed = after if after and after[0] == project else None
        groups = sa.select(shapes.c.digest, shapes.c.editions).where(own).order_by(shapes.c.digest).limit(1)
        onward = shapes.c.digest >= (resumed[1] if resumed else "")
        while group := connection.execute(groups.where(onward)).first():
            onward = shapes.c.digest > group.digest
            if lack := _lack(today, [Edition(*one) for one in group.editions]):
                rows = sa.select(*shapes.c[_KEY], shapes.c.digest).where(own, shapes.c.digest == group.digest)
                if resumed and resumed[1] == group.digest:
                    rows = rows.where(sa.tuple_(*_WITHIN_GROUP) > (*resumed[2:4], resumed[4] == "1"))
                yield from (
                    (row, lack) for row in connection.execute(rows.order_by(*_WITHIN_GROUP).limit(most)).all()
                )


def _projects(connection: sa.Connection, projects: Projects, first: str) -> Iterator[str]:
    if projects is not None:
        yield from (project for project in sorted(projects) if project >= first)
        return
    least, onward = sa.select(sa.func.min(shapes.c.project)), shapes.c.project >= first
    while project := connection.execute(least.where(onward)).scalar():
        yield project
        onward = shapes.c.project > project


def _lack(today: Edition, editions: list[Edition]) -> _Lack | None:
    def nearness(one: Edition) -> tuple[Any, ...]:
        return one.device == today.device, one.tvm_version == today.tvm_version, release(one.tvm_version)

    if (nearest := max(editions, key=nearness, default=None)) is None:
        return _Lack("withdrawn", None)
    if nearest.device != today.device:
        return _Lack("device", nearest)
    if nearest.tvm_version != today.tvm_version:
        return _Lack("tvm", nearest)
    older = any(nearest.rules.get(name, 0) < version for name, version in today.rules.items())
    return (
        _Lack("rules", nearest) if (nearest.rules_version, not older) < (today.rules_version, True) else None
    )
