"""Keeps `summaries` in step with `bests`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunery_core.devices import Device
from tunery_core.wire import Workload
from tunery_db.database import Database
from tunery_db.names import lock_results, names_of
from tunery_db.records import Slot, digest
from tunery_db.tables import bests, devices, jobs, results, shapes, summaries, trials, workloads

# PostgreSQL indexes no row of more than some 2700 bytes.
_WORDS_BYTES = 2000
# Spelled as the partial index is, or SQLite would not use that.
_stale = sa.text("(summarized IS NULL OR summarized <> result)")
_STALE = sa.select(*bests.primary_key, bests.c.result).where(_stale).limit(1)


@dataclass(frozen=True)
class Unsummarized:
    """A best whose summary is missing or out of date."""

    slot: Slot
    result: str
    workload: Workload
    device: Device


@dataclass(frozen=True)
class Work:
    """What a workload does at one shape. Only TVM can tell; where it can't either, these defaults stand."""

    operator: str = ""
    shapes: str = ""
    dtypes: tuple[str, ...] = ()
    flops: int = 0
    bytes: int = 0


def next_stale(db: Database, key: str | None = None) -> Unsummarized | None:
    """Of the workload with this key, or of any."""
    query = _STALE.order_by(bests.c.result) if key is None else _STALE.where(bests.c.workload == key)
    with db.read() as connection:
        if (best := connection.execute(query).first()) is None:
            return None
        if not (
            workload := connection.execute(
                sa.select(workloads).where(workloads.c.key == best.workload)
            ).first()
        ):
            return None
        device = connection.execute(sa.select(devices).where(devices.c.name == best.device)).one()
    return Unsummarized(
        Slot.of(best),
        best.result,
        Workload.model_validate(workload._mapping),
        Device.model_validate(device.description),
    )


def mark_stale(db: Database, job_ids: Collection[str]) -> None:
    """For trials that were stored after their jobs' results: the first of them is what a gain is over."""
    theirs = sa.select(jobs.c.workload).where(jobs.c.id.in_(job_ids))
    # A locked best is about to change, and waiting for it could deadlock with its final.
    free = sa.select(*bests.primary_key).where(bests.c.workload.in_(theirs)).with_for_update(skip_locked=True)
    among = sa.tuple_(*bests.primary_key).in_(free.correlate(None))
    with db.write() as connection:
        connection.execute(bests.update().where(among).values(summarized=None))


def summarize(db: Database, stale: Unsummarized, work: Work) -> None:
    slot, columns = stale.slot, results.c
    wanted = sa.select(
        *columns[
            "id", "hint", "latency_ms", "estimated_ms", "verified_on", "coverage", "packing", "created_at"
        ]
    ).where(columns.id == stale.result)
    mark = bests.update().where(slot.matches(bests), bests.c.result == stale.result)
    shape = sa.select(shapes.c.project).where(
        shapes.c.workload == slot.workload, shapes.c.sizes == slot.columns()["sizes"]
    )
    with db.write() as connection:
        lock_results(connection, slot.workload)
        if not connection.execute(mark.values(summarized=stale.result)).rowcount:
            return
        result = connection.execute(wanted).one()
        first_ms, is_winner = _first_candidate(connection, slot, digest(result.hint))
        connection.execute(summaries.delete().where(slot.matches(summaries)))
        # A kernel that packs nothing is listed once, for those who allow no packing.
        listed = not slot.pack or result.packing
        for project in connection.execute(shape.distinct()).scalars().all() if listed else ():
            row = _row(
                slot, names_of(connection, [slot.workload], frozenset([project])), work, result, first_ms
            )
            # Two timings of one kernel differ by noise alone.
            gain = {"gain": 1.0} if is_winner and row["gain"] else {}
            connection.execute(summaries.insert().values(row | gain))


def _row(slot: Slot, names: list[Any], work: Work, result: Any, first_ms: float) -> dict[str, Any]:
    """It shows the first of a project's `names`, and is found by each."""
    latency, first = result.latency_ms, names[0]
    sizes = zip(first.symbols, slot.sizes, strict=False)
    texts = {
        "operator": work.operator,
        "dtypes": " ".join(work.dtypes),
        "name": _clipped(first.name, _WORDS_BYTES // 2),
        "rule": _clipped(str(result.hint["rule"]), _WORDS_BYTES),
        "shape": " ".join(f"{symbol}={size}" for symbol, size in sizes),
        "shapes": work.shapes,
    }
    return {
        **slot.columns(),
        **texts,
        "project": first.project,
        "result": result.id,
        "timed": latency is not None,
        "verified_on": result.verified_on,
        "coverage": result.coverage,
        "words": _clipped(
            " ".join([slot.device, *texts.values(), *(n.name for n in names[1:])]).lower(), _WORDS_BYTES
        ),
        "ms": (result.estimated_ms or 0) if latency is None else latency,
        "gflops": work.flops / latency / 1e6 if latency else 0,
        "gbs": work.bytes / latency / 1e6 if latency else 0,
        "gain": first_ms / latency if latency else 0,
        "first_ms": first_ms,
        "created_at": result.created_at,
    }


def _clipped(text: str, size: int) -> str:
    return text.replace("\0", "").encode(errors="replace")[:size].decode(errors="ignore")


def _first_candidate(connection: sa.Connection, slot: Slot, winner: str) -> tuple[float, bool]:
    """The latency of the first trial that passed, and whether it had the winner's hint."""
    alike = [jobs.c[name] == value for name, value in slot.columns().items() if name != "pack"]
    passed = sa.select(trials.c.latency_ms, trials.c.hint_key, jobs.c.pruned).join(jobs)
    passed = passed.where(*alike, ~jobs.c.given_inputs, trials.c.status == "ok").order_by(
        jobs.c.number, trials.c.id
    )
    first = connection.execute(passed.limit(1)).first()
    if first is not None and not first.pruned:
        return first.latency_ms or 0, first.hint_key == winner
    # Pruning may have taken the real first, and then only an earlier summary knows it.
    earlier = sa.select(summaries.c.first_ms).where(slot.matches(summaries))
    return connection.execute(earlier).scalar() or 0, False
