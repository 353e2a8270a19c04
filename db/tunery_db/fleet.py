"""Devices and their workers.

A device is its name. Its description may change, and its results stay: each keeps its own target.
"""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from tunery_core.devices import EMULATED, Device, Roster
from tunery_core.gpus import catalogue, catalogue_device, emulated_device
from tunery_core.plans import RuleInfo
from tunery_core.upkeep import ListedDevice
from tunery_core.wire import Json, Page, Worker
from tunery_db.database import Database, Now
from tunery_db.paging import page, where_given
from tunery_db.records import Projects, moment
from tunery_db.tables import devices, jobs, tasks, workers

ALIVE_SECONDS = 15
_REMEMBERED_SECONDS = 24 * 3600

_alive = workers.c.seen_at > Now() - ALIVE_SECONDS
_working = _alive & ~workers.c.draining
_ROSTER = sa.select(
    sa.cast(devices.c.description, sa.Text).label("text"),
    sa.exists().where(workers.c.device == devices.c.name, _working).label("live"),
    *devices.c["is_default", "retired"],
)
_parsed = functools.lru_cache(1024)(Device.model_validate_json)


@functools.lru_cache(64)
def _rules(text: str) -> list[RuleInfo]:
    return list(map(RuleInfo.model_validate, json.loads(text)))


def add_device(db: Database, connection: sa.Connection, device: Device) -> None:
    """For a job or a dump, whose description may be an old one. Only a worker changes a real device's."""
    row = {"name": device.name, "description": device.model_dump(mode="json")}
    connection.execute(db.insert(devices).values(row).on_conflict_do_nothing())
    if device.emulated:
        _follow_original(connection, device.name)


def heartbeat(
    db: Database,
    worker: str,
    device: Device,
    versions: dict[str, str],
    emulates: bool,
    confinement: Sequence[str] | None = None,
    rules: Sequence[RuleInfo] = (),
) -> bool:
    """Returns whether the worker has been told to drain."""
    news = {"seen_at": Now(), "versions": versions, "confinement": confinement}
    with db.write() as connection:
        update = workers.update().where(workers.c.id == worker).values(news).returning(workers.c.draining)
        if (draining := connection.execute(update).scalar()) is None:
            _join(db, connection, device, versions)
            connection.execute(
                workers.insert().values(
                    id=worker,
                    device=device.name,
                    emulates=emulates,
                    rules=[rule.model_dump() for rule in rules],
                    **news,
                )
            )
    return bool(draining)


def forget_the_dead(db: Database) -> None:
    with db.write() as connection:
        connection.execute(workers.delete().where(workers.c.seen_at < Now() - _REMEMBERED_SECONDS))


def offered_rules(
    connection: sa.Connection, device: str | None, tvm_version: str, rules_version: int
) -> list[list[RuleInfo]]:
    """Those of each live worker that has these versions and takes the device's jobs, or any jobs."""
    same = (
        workers.c.versions["tvm"].as_string() == tvm_version,
        workers.c.versions["rules"].as_string() == str(rules_version),
    )
    query = sa.select(sa.cast(workers.c.rules, sa.Text)).where(
        _working, *same, *([_able(device)] if device else [])
    )
    return list(map(_rules, sorted(connection.execute(query.distinct()).scalars())))


def has_rules(offered: Sequence[RuleInfo], needed: Mapping[str, int]) -> bool:
    return needed.items() <= {(rule.name, rule.version) for rule in offered}


def why_stalled(
    connection: sa.Connection, device: str, tvm_version: str, rules_version: int, rules: Mapping[str, int]
) -> str | None:
    """None if some live worker would take a job of this device and these versions."""
    if offers := offered_rules(connection, device, tvm_version, rules_version):
        lacking = min(
            ([f"{n} {v}" for n, v in rules.items() if not has_rules(offer, {n: v})] for offer in offers),
            key=len,
        )
        return f"no live worker for {device} has all of its rules: {', '.join(lacking)}" if lacking else None
    if connection.execute(sa.select(workers.c.id).where(_able(device), _working).limit(1)).first():
        return f"no live worker for {device} has TVM {tvm_version} and version {rules_version} of the rules"
    return f"there is no live worker for {device}"


def leave(db: Database, worker: str) -> None:
    with db.write() as connection:
        connection.execute(workers.delete().where(workers.c.id == worker))


def live_workers(db: Database, device: Device) -> int:
    """How many would take a job for the device."""
    with db.read() as connection:
        return connection.execute(sa.select(sa.func.count()).where(_able(device.name), _working)).scalar_one()


def has_worker(db: Database, device: str, tvm_version: str) -> bool:
    able = sa.select(workers.c.id).where(
        _able(device), _working, workers.c.versions["tvm"].as_string() == tvm_version
    )
    with db.read() as connection:
        return connection.execute(able.limit(1)).first() is not None


def set_costs(db: Database, device: str, costs: Mapping[str, float] | None) -> None:
    own = devices.c.name == device
    with db.write() as connection:
        stored = connection.execute(
            sa.select(devices.c.description).where(own).with_for_update(key_share=True)
        ).scalar()
        if stored is not None:
            connection.execute(devices.update().where(own).values(description=stored | {"costs": costs}))


def with_costs(db: Database, device: Device) -> Device:
    """With the constants that were fitted for it."""
    with db.read() as connection:
        return device.model_copy(update={"costs": (_description(connection, device.name) or {}).get("costs")})


def is_retired(db: Database, device: str) -> bool:
    with db.read() as connection:
        return bool(connection.execute(sa.select(devices.c.retired).where(devices.c.name == device)).scalar())


def known_devices(db: Database) -> Sequence[Device]:
    return roster(db).known


def roster(db: Database) -> Roster:
    with db.read() as connection:
        rows = [(_parsed(row.text), row) for row in connection.execute(_ROSTER)]
    marked = ({d.name for d, row in rows if getattr(row, flag)} for flag in ("live", "is_default", "retired"))
    return Roster([device for device, _ in rows], *marked)


def list_devices(db: Database, limit: int, cursor: str | None) -> Page[ListedDevice]:
    with db.read() as connection:
        return page(connection, sa.select(devices), devices.c.name, listed_device, limit, cursor)


def listed_device(row: Any) -> ListedDevice:
    return ListedDevice.model_validate(row.description | {"default": row.is_default, "retired": row.retired})


def list_workers(
    db: Database, limit: int, cursor: str | None, projects: Projects = None, **filters: Collection[str] | None
) -> Page[Worker]:
    """A worker's `job` is null if it is another project's."""

    def convert(row: Any) -> Worker:
        return Worker.model_validate({**row._mapping, "seen_at": moment(row.seen_at)})

    held = (
        sa.select(tasks.c.job).join(jobs).where(tasks.c.worker == workers.c.id, tasks.c.lease_until > Now())
    )
    job = held.where(*where_given(jobs, project=projects)).limit(1).scalar_subquery()
    query = sa.select(workers, _alive.label("alive"), job.label("job")).where(
        *where_given(workers, None, **filters)
    )
    with db.read() as connection:
        return page(connection, query, workers.c.id, convert, limit, cursor)


def _join(db: Database, connection: sa.Connection, device: Device, versions: dict[str, str]) -> None:
    """A worker has the hardware at hand, so its word counts, unless a live one is of a later release."""
    add_device(db, connection, device)
    # Workers that join at once take turns, so that each sees those before it.
    own = sa.select(devices.c.name).where(devices.c.name == device.name)
    connection.execute(own.with_for_update(key_share=True))
    peers = connection.execute(sa.select(workers.c.versions).where(workers.c.device == device.name, _alive))
    if all(_release(theirs) <= _release(versions) for theirs in peers.scalars().all()):
        _describe(connection, device)
    # For the jobs that were queued before an upgrade.
    emulated = sa.select(devices.c.name).where(devices.c.name.endswith(EMULATED)).order_by(devices.c.name)
    for name in connection.execute(emulated).scalars().all():
        _follow_original(connection, name)


def _release(versions: dict[str, str]) -> int:
    return int(versions.get("rules", 0))


def _follow_original(connection: sa.Connection, name: str) -> None:
    """An emulated device is as today's catalogue has it, or else as its card was last described."""
    original = name.removesuffix(EMULATED)
    if original in catalogue():
        _describe(connection, catalogue_device(original, emulated=True))
    elif (card := _description(connection, original)) and card.get("gpu"):
        _describe(connection, emulated_device(Device.model_validate(card)))


def _describe(connection: sa.Connection, device: Device) -> None:
    """Its fitted constants stay."""
    before = _description(connection, device.name) or {}
    description = device.model_dump(mode="json") | {"costs": before.get("costs")}
    # A write would make all the jobs of a device wait for each other's row lock.
    if before != description:
        connection.execute(
            devices.update().where(devices.c.name == device.name).values(description=description)
        )


def _description(connection: sa.Connection, name: str) -> Json | None:
    return connection.execute(sa.select(devices.c.description).where(devices.c.name == name)).scalar()


def _able(device: str) -> sa.ColumnElement[bool]:
    return workers.c.emulates if device.endswith(EMULATED) else workers.c.device == device
