"""What has been tried, by job and by slot."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from tunery_core.hint_json import rules_in
from tunery_core.races import Races
from tunery_core.shapes import Sizes
from tunery_core.wire import Json, Page, Trial
from tunery_db.database import Database
from tunery_db.paging import page, where_given
from tunery_db.records import Order, Slot, digest
from tunery_db.tables import jobs, races, trials


def list_trials(
    db: Database, job: str, status: Collection[str] | None, limit: int, cursor: str | None
) -> Page[Trial]:
    query = sa.select(trials).where(trials.c.job == job, *where_given(trials, status=status))
    with db.read() as connection:
        return page(connection, query, trials.c.id, _trial, limit, cursor)


def wrong_at(db: Database, slot: Slot, hint: Json, code: str | None) -> set[Sizes]:
    """The sizes at which a trial of this hint, or of this code, gave a wrong result on the slot's device."""
    alike = (trials.c.hint_key == digest(hint)) | (trials.c.code == (code or ""))
    query = (
        sa.select(*jobs.c["workload", "sizes", "device", "tvm_version", "pack"])
        .distinct()
        .join_from(jobs, trials)
    )
    query = query.where(jobs.c.workload == slot.workload, jobs.c.device == slot.device, alike)
    with db.read() as connection:
        return {
            Slot.of(row).sizes for row in connection.execute(query.where(trials.c.status == "wrong_result"))
        }


def job_trials(db: Database, job: str) -> list[Trial]:
    return _trials(db, trials.c.job == job)


def races_of(db: Database, among: Collection[str]) -> dict[str, Races]:
    """By job. One that was emulated, or ran under an earlier release, has none."""
    with db.read() as connection:
        rows = connection.execute(sa.select(races).where(races.c.job.in_(among)))
        return {row.job: Races.model_validate(row.timings) for row in rows}


def slot_trials(db: Database, order: Order) -> list[Trial]:
    """Those of every job for the same slot, on generated inputs, whose rules have not changed since."""
    alike = order.slot.matches(jobs), jobs.c.rules_version == order.rules_version, ~jobs.c.given_inputs
    query = sa.select(trials, jobs.c.rules).join(jobs).where(*alike).order_by(trials.c.id)
    with db.read() as connection:
        rows = connection.execute(query).all()
    return [
        _trial(row)
        for row in rows
        if all(row.rules.get(name) == order.rules.get(name) for name in rules_in(row.hint))
    ]


def counted_timings(
    db: Database, device: str, rules_version: int, most: int
) -> list[tuple[Slot, list[Json], float]]:
    """The latest that a quiet machine made on generated inputs: each one's counts and its milliseconds."""
    own = jobs.c.device == device, jobs.c.rules_version == rules_version, ~jobs.c.given_inputs
    sound = (
        trials.c.status == "ok",
        ~trials.c.contended,
        trials.c.latency_ms > 0,
        trials.c.counts.is_not(None),
    )
    query = sa.select(
        *jobs.c["workload", "sizes", "device", "tvm_version", "pack"], trials.c.counts, trials.c.latency_ms
    )
    query = query.join_from(jobs, trials).where(*own, *sound).order_by(trials.c.id.desc()).limit(most)
    with db.read() as connection:
        return [(Slot.of(row), row.counts, row.latency_ms) for row in connection.execute(query)]


def _trials(db: Database, condition: sa.ColumnElement[bool]) -> list[Trial]:
    with db.read() as connection:
        return [
            _trial(row)
            for row in connection.execute(sa.select(trials).where(condition).order_by(trials.c.id))
        ]


def _trial(row: Any) -> Trial:
    return Trial.model_validate({**row._mapping, "rule": row.hint["rule"]})
