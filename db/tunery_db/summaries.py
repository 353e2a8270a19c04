"""Keeps `summaries` in step with `bests`.

A list needs each best's operator and FLOPs, which take TVM's analysis. A best marks its summary stale by
changing, so no writer has to know.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunery_core.devices import Device
from tunery_core.wire import Workload
from tunery_db.database import Database
from tunery_db.names import lock_results, names_of
from tunery_db.records import Slot
from tunery_db.tables import bests, devices, models, results, shapes, summaries, uses, workloads
from tunery_db.words import in_natural_order, searchable

# PostgreSQL indexes no row of more than some 2700 bytes.
_INDEXED_BYTES = 2000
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


def summarize(db: Database, stale: Unsummarized, work: Work) -> None:
    slot, columns = stale.slot, results.c
    shown = "hint", "latency_ms", "estimated_ms", "gain", "verified_on", "coverage", "packing", "created_at"
    wanted = sa.select(columns.id, *columns[shown]).where(columns.id == stale.result)
    mark = bests.update().where(slot.matches(bests), bests.c.result == stale.result)
    shape = sa.select(shapes.c.project).where(
        shapes.c.workload == slot.workload, shapes.c.sizes == slot.columns()["sizes"]
    )
    using = sa.select(models.c.project, models.c.name).join(uses).distinct()
    with db.write() as connection:
        lock_results(connection, slot.workload)
        if not connection.execute(mark.values(summarized=stale.result)).rowcount:
            return
        result = connection.execute(wanted).one()
        users = sorted(connection.execute(using.where(uses.c.workload == slot.workload, uses.c.latest)))
        connection.execute(summaries.delete().where(slot.matches(summaries)))
        # A kernel that packs nothing is listed once, for those who allow no packing.
        listed = not slot.pack or result.packing
        for project in connection.execute(shape.distinct()).scalars().all() if listed else ():
            names = names_of(connection, [slot.workload], frozenset([project]))
            own = [model.name for model in users if model.project == project]
            connection.execute(summaries.insert().values(_row(slot, names, own, work, result)))


def _row(slot: Slot, names: list[Any], in_models: list[str], work: Work, result: Any) -> dict[str, Any]:
    """It shows the first of a project's `names`, and is found by each."""
    latency, first = result.latency_ms, names[0]
    sized = [
        " ".join(f"{n}={size}" for n, size in zip(own.symbols, slot.sizes, strict=False)) for own in names
    ]
    texts = {
        "operator": work.operator,
        "dtypes": " ".join(work.dtypes),
        "name": _clipped(first.name, _INDEXED_BYTES // 2),
        "rule": _clipped(str(result.hint["rule"]), _INDEXED_BYTES),
        "shape": sized[0],
        "shapes": work.shapes,
    }
    words = searchable([slot.device, *texts.values(), *(own.name for own in names), *sized, *in_models])
    return {
        **slot.columns(),
        **texts,
        "project": first.project,
        "result": result.id,
        "timed": latency is not None,
        "verified_on": result.verified_on,
        "coverage": result.coverage,
        "words": words,
        "indexed_words": words * (len(words.encode()) <= _INDEXED_BYTES),
        "rank": " ".join(
            [*(in_natural_order(texts[part]) for part in ("name", "shape", "shapes")), result.id]
        ),
        "ms": (result.estimated_ms or 0) if latency is None else latency,
        "gflops": work.flops / latency / 1e6 if latency else 0,
        "gbs": work.bytes / latency / 1e6 if latency else 0,
        "gain": result.gain or 0,
        "created_at": result.created_at,
    }


def _clipped(text: str, size: int) -> str:
    return text.replace("\0", "").encode(errors="replace")[:size].decode(errors="ignore")
