"""One workload's past: where it was tuned, and its trials."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import sqlalchemy as sa
from pydantic import JsonValue

from tunery_core.coverage import only_compiled
from tunery_core.devices import Device
from tunery_core.errors import NotFound
from tunery_core.wire import Json, TrialStatus
from tunery_db.database import Database
from tunery_db.outdated import OUTDATED
from tunery_db.paging import where_given
from tunery_db.records import Projects, Slot
from tunery_db.results import SERVED, WHY_UNSERVED, in_slot, is_open_to
from tunery_db.tables import bests, devices, jobs, results, trials


@dataclass(frozen=True)
class TrialLine:
    id: int
    job: str
    hint: Json
    status: TrialStatus
    latency_ms: float | None
    estimated_ms: float | None
    timings_ms: list[float]
    contended: bool
    message: str | None
    worker: str
    resources: dict[str, int] | None
    facts: JsonValue
    code: str | None

    @property
    def is_unchecked(self) -> bool:
        return self.status == "ok" and only_compiled(self.message)


@dataclass(frozen=True)
class Unserved:
    """A result that is withdrawn or set aside."""

    id: str
    hint: Json
    why: str

    @property
    def is_banned(self) -> bool:
        """One that only older checks had passed may well be right, and may win again."""
        return self.why != OUTDATED


@dataclass(frozen=True)
class Origin:
    gain: float | None
    # It came in a dump, and has not been checked here.
    loaded: bool


@dataclass(frozen=True)
class Search:
    number: int
    slot: Slot
    given_inputs: bool


_TRIALS = sa.select(*(trials.c[field.name] for field in fields(TrialLine)))


def searches(db: Database, workload: str, projects: Projects) -> list[Search]:
    """The jobs that the database didn't answer, the latest first."""
    query = sa.select(*jobs.c["number", "workload", "sizes", "device", "tvm_version", "pack", "given_inputs"])
    with db.read() as connection:
        rows = connection.execute(
            query.where(jobs.c.workload == workload, ~jobs.c.cached, *where_given(jobs, project=projects))
        ).all()
    return [Search(row.number, Slot.of(row), row.given_inputs) for row in sorted(rows, reverse=True)]


def searches_behind(db: Database, slot: Slot, among: Sequence[Search]) -> list[Search]:
    """Those whose trials compare with the slot's best. A search that may pack can find the plain best."""
    found_by = (
        sa.select(results.c.pack).join(bests, bests.c.result == results.c.id).where(slot.matches(bests))
    )
    with db.read() as connection:
        packs = {False, slot.pack, bool(connection.execute(found_by).scalar())}
    slots = {replace(slot, pack=pack) for pack in packs}
    return [search for search in among if search.slot in slots and not search.given_inputs]


def trial_lines(db: Database, job_ids: Sequence[str]) -> list[TrialLine]:
    """In the order in which they were stored."""
    with db.read() as connection:
        # Sorted here: asked for an order, a database may walk all trials by their ids.
        rows = connection.execute(_TRIALS.where(trials.c.job.in_(job_ids)))
        return sorted((TrialLine(*row) for row in rows), key=lambda trial: trial.id)


def unserved_in(db: Database, slot: Slot, projects: Projects) -> list[Unserved]:
    query = sa.select(results.c.id, results.c.hint, WHY_UNSERVED).order_by(results.c.created_at.desc())
    with db.read() as connection:
        rows = connection.execute(query.where(in_slot(results, slot), ~SERVED, is_open_to(projects)))
        return [Unserved(*row) for row in rows]


def origin_of(db: Database, result: str) -> Origin:
    with db.read() as connection:
        row = connection.execute(
            sa.select(results.c.gain, results.c.loaded).where(results.c.id == result)
        ).first()
    return Origin(*row or (None, False))


def device_named(db: Database, name: str) -> Device:
    with db.read() as connection:
        found = connection.execute(sa.select(devices.c.description).where(devices.c.name == name)).scalar()
    if found is None:
        raise NotFound(f"there is no device {name[:80]}")
    return Device.model_validate(found)


def code_of(db: Database, result: str, projects: Projects) -> tuple[str, str, str]:
    """Its scheduled script, its generated source and its device. A withdrawn result is never served."""
    query = sa.select(*results.c["script", "source", "device"])
    with db.read() as connection:
        row = connection.execute(query.where(results.c.id == result, SERVED, is_open_to(projects))).first()
    if row is None:
        raise NotFound(f"there is no result {result[:80]}, or it was withdrawn")
    return row.script, row.source, row.device
