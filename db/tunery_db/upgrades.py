"""What a new release or a new device takes over: the jobs in flight, and what earlier searches had found."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from tunery_core.devices import EMULATED
from tunery_core.versions import release
from tunery_core.wire import Json
from tunery_db.database import Database
from tunery_db.fleet import why_stalled
from tunery_db.jobs import add_task, request_of
from tunery_db.ledger import order_of
from tunery_db.records import Order, digest
from tunery_db.shapes import Edition
from tunery_db.tables import bests, devices, jobs, results, tasks, trials

_RULES = sa.cast(jobs.c.rules, sa.Text)
_VERSIONS = jobs.c.device, jobs.c.tvm_version, jobs.c.rules_version, _RULES
_FLYING = jobs.c.status.in_(["queued", "running"]), jobs.c.leader.is_(None)


def as_before(db: Database, order: Order) -> Order:
    """With the largest budget that its project gave the shape, and the nearest winner to be tried first."""
    # What is emulated gets few trials, since more would find nothing.
    alike = jobs.c.device.endswith(EMULATED) == order.device.emulated, jobs.c.hints.is_(None)
    asked = sa.select(jobs.c.trials, jobs.c.seconds).where(
        order.slot.same_shape(jobs), jobs.c.project == order.project, jobs.c.status == "succeeded"
    )
    won = (
        sa.select(results.c.hint)
        .join(bests, bests.c.result == results.c.id)
        .where(order.slot.same_shape(bests))
    )
    won = won.join(devices, devices.c.name == bests.c.device)
    won = won.where(devices.c.description["kind"].as_string() == order.device.kind)
    nearest = bests.c.device != order.device.name, results.c.latency_ms.is_(None), results.c.created_at.desc()
    with db.read() as connection:
        budget = connection.execute(asked.where(*alike).order_by(jobs.c.trials.desc()).limit(1)).first()
        first = connection.execute(won.order_by(*nearest).limit(1)).scalar()
    return replace(order, first_hint=first, **(budget._asdict() if budget else {}))


def carry_over(db: Database, today: Callable[[Edition], Edition | None]) -> int:
    """Moves the jobs that no live worker can take as they are, and one can as `today` would have them.

    Returns how many there were.
    """
    with db.read() as connection:
        groups = connection.execute(sa.select(*_VERSIONS).where(*_FLYING).distinct()).all()
        stalled = [(row, old) for row in groups if why_stalled(connection, *(old := _edition(row)))]
    moved = 0
    for row, old in stalled:
        if (new := today(old)) is None or not _is_later(new, old):
            continue
        alike = [column == value for column, value in zip(_VERSIONS, row, strict=True)]
        with db.read() as connection:
            if why_stalled(connection, *new):
                continue
            waiting = connection.execute(sa.select(jobs.c.id).where(*_FLYING, *alike)).scalars().all()
        for job in waiting:
            with db.write() as connection:
                own = sa.select(jobs.c.id).where(jobs.c.id == job, *_FLYING, *alike)
                if connection.execute(own.with_for_update(key_share=True)).first():
                    _begin_again(connection, job, new)
                    moved += 1
    return moved


def _edition(row: Any) -> Edition:
    return Edition(row[0], row[1], row[2], json.loads(row[3]))


def _is_later(new: Edition, old: Edition) -> bool:
    """A server that has yet to be upgraded must not take a job back."""
    earlier_rule = any(new.rules.get(name, version) < version for name, version in old.rules.items())
    no_earlier = (
        release(new.tvm_version) >= release(old.tvm_version) and new.rules_version >= old.rules_version
    )
    return new != old and no_earlier and not earlier_rule


def _begin_again(connection: sa.Connection, job: str, new: Edition) -> None:
    """Its timings are of other code, and can't be compared with those to come. The fastest is tried first."""
    passed = sa.select(trials.c.hint).where(trials.c.job == job, trials.c.status == "ok")
    leading: Json | None = connection.execute(passed.order_by(trials.c.latency_ms).limit(1)).scalar()
    for table in (tasks, trials):
        connection.execute(table.delete().where(table.c.job == job))
    versions: Mapping[str, object] = new._asdict() | {"status": "queued", "worked": 0}
    first = {"first_hint": leading} if leading else {}
    connection.execute(jobs.update().where(jobs.c.id == job).values(**versions, **first))
    connection.execute(jobs.update().where(jobs.c.leader == job).values(**versions))
    add_task(connection, job, "plan", [], new.rules)
    # Today's request for the same then joins it, unless that has a job already.
    if not (order := order_of(connection, job)).given_inputs:
        with contextlib.suppress(sa.exc.IntegrityError), connection.begin_nested():
            connection.execute(
                jobs.update().where(jobs.c.id == job).values(in_flight=digest(request_of(order)))
            )
