"""Tuned models. Each tuning has a row, which keeps its kernels' times as they were then.

A writer locks the kernels' workloads, and then takes its turn at the project's models.

A row names its kernels' jobs without a foreign key, so a dump needn't hold jobs that the database answered.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tunery_core.dump.entries import ModelEntry
from tunery_core.errors import BadInput, Denied, NotFound
from tunery_core.tuned_models import (
    KernelRequest,
    ListedModel,
    Model,
    ModelDescription,
    ModelKernel,
    ModelRequest,
    StoredKernel,
    shares,
)
from tunery_core.wire import Page
from tunery_db import audit
from tunery_db.database import Database, Now, erase
from tunery_db.names import lock_each, names_of
from tunery_db.paging import page, where_given
from tunery_db.records import Caller, Projects, moment, new_id, sizes_of
from tunery_db.results import is_open_to
from tunery_db.tables import bests, jobs, models, results, uses
from tunery_db.words import searchable

LISTED = sa.select(models.c.number, *(models.c[name] for name in ListedModel.model_fields))
# Rows that agree in these are one model's history on one device.
_LINE = ("project", "name", "graph", "device")
_PLACE = ("id", "workload", "sizes", "device", "pack", "tvm_version")
_MEASURES = ("latency_ms", "estimated_ms", "verified_on", "coverage", "contended")
_INDEXED_CHARACTERS = 600
_DELETED = "its workload has been deleted"


def save(db: Database, request: ModelRequest, caller: Caller, id: str | None = None) -> ListedModel:
    """Without an `id` it is a new tuning. Only its sender can change one."""
    with db.write() as connection:
        before = _row(connection, id, caller.projects, sa.select(models)) if id else None
        if before and before.sender != caller.name:
            raise Denied(f"model {id} was sent by {before.sender}, and only they can change it")
        if before and request.project not in (None, before.project):
            raise BadInput(f"model {id} is in the project {before.project}")
        project = before.project if before else caller.project_for(request.project)
        used = set(connection.execute(_used_by(id)).scalars()) if id else set()
        lock_each(connection, used | _workloads(_resolved(connection, request, project, before)))
        _take_turn(connection, [project])
        # Again, since either may have changed or gone before the locks.
        before = _row(connection, id, None, sa.select(models)) if id else None
        kernels = _resolved(connection, request, project, before)
        row = _columns(request, kernels) | {"updated_at": Now()}
        if id:
            connection.execute(models.update().where(models.c.id == id).values(row))
        else:
            own = {"id": (id := new_id()), "project": project, "sender": caller.name, "created_at": Now()}
            connection.execute(models.insert().values(row | own))
        _derive(connection, id, kernels)
        if before:
            _summarize_anew(connection, used if before.name != request.name else used - _workloads(kernels))
            _mark_latest(connection, before)
        return listed(_row(connection, id, None))


def load(db: Database, entry: ModelEntry) -> bool:
    """Returns whether it is new. A kernel keeps its figures, even if the dump lacks its workload."""
    with db.write() as connection:
        lock_each(connection, keys := _workloads(entry.kernels))
        _take_turn(connection, [entry.project])
        known = {row.workload for row in names_of(connection, keys, frozenset([entry.project]))}
        kernels = [
            k if k.workload in known else k.model_copy(update={"workload": None}) for k in entry.kernels
        ]
        own = entry.model_dump(include={"id", "project", "sender", "created_at", "updated_at"})
        insert = db.insert(models).values(_columns(entry, kernels) | own).on_conflict_do_nothing()
        if is_new := connection.execute(insert.returning(models.c.id)).first() is not None:
            _derive(connection, entry.id, kernels)
    return is_new


def get(db: Database, id: str, projects: Projects) -> Model:
    with db.read() as connection:
        row = _row(connection, id, projects, sa.select(models))
    stored = [StoredKernel.model_validate(kernel) for kernel in row.kernels]
    each = zip(stored, shares(stored, [kernel.ms for kernel in stored]), strict=True)
    kernels = [ModelKernel.model_construct(**dict(kernel), share=share) for kernel, share in each]
    kernels.sort(key=lambda kernel: (kernel.point, -(kernel.share or 0)))
    return Model(**dict(listed(row)), inputs=row.inputs, kernels=kernels, left=row.left)


def list_models(
    db: Database,
    limit: int,
    cursor: str | None,
    since: datetime | None = None,
    latest: bool = False,
    workload: Collection[str] | None = None,
    **filters: Collection[str] | None,
) -> Page[ListedModel]:
    query = LISTED.where(*where_given(models, since, **filters), *[models.c.latest] * latest)
    if workload is not None:
        query = query.where(models.c.id.in_(sa.select(uses.c.model).where(uses.c.workload.in_(workload))))
    with db.read() as connection:
        return page(connection, query, models.c.number, listed, limit, cursor, newest_first=True)


def delete(db: Database, id: str, caller: Caller) -> ListedModel:
    """Its kernels and their results stay."""
    with db.write() as connection:
        project = _row(connection, id, caller.projects).project
        lock_each(connection, used := set(connection.execute(_used_by(id)).scalars()))
        _take_turn(connection, [project])
        row = _row(connection, id, None)
        _summarize_anew(connection, used)
        _erase(connection, row)
        audit.record(connection, caller.name, "delete", f"model {id} from {row.project}")
    return listed(row)


def prune(db: Database, before: Any, projects: Projects) -> None:
    """The old records that no history shows, such as each start of a PyTorch program leaves."""
    old = models.c.is_repeat, ~models.c.latest, models.c.updated_at < before
    with db.read() as connection:
        theirs = sa.select(models.c.project).where(*old, *where_given(models, project=projects))
        found = connection.execute(theirs.distinct()).scalars().all()
    for project in found:
        going = sa.select(models.c.id).where(*old, models.c.project == project).correlate(None)
        with db.write() as connection:
            _take_turn(connection, [project])
            connection.execute(uses.delete().where(uses.c.model.in_(going)))
            connection.execute(models.delete().where(models.c.id.in_(going)))


def forget_kernel(connection: sa.Connection, key: str, projects: Projects) -> None:
    """For a workload that is being deleted. A model goes with the last of its kernels."""
    using = models.c.id.in_(sa.select(uses.c.model).where(uses.c.workload == key))
    query = sa.select(models.c.id).where(using, *where_given(models, project=projects))
    _take_turn(connection, set(connection.execute(query.with_only_columns(models.c.project)).scalars()))
    for id in connection.execute(query.order_by(models.c.number)).scalars().all():
        row = _row(connection, id, None, sa.select(models))
        kernels = [
            _deleted(k) if k.workload == key else k for k in map(StoredKernel.model_validate, row.kernels)
        ]
        if not _workloads(kernels):
            _erase(connection, row)
            continue
        # A fault's text names the kernel or its operators.
        check = row.check and row.check | {"fault": row.check["fault"] and _DELETED}
        texts = {"check": check, "error": row.error and _DELETED}
        connection.execute(models.update().where(models.c.id == id).values(_of_kernels(kernels) | texts))
        erase(connection, uses, (uses.c.model == id) & (uses.c.workload == key))


def listed(row: Any) -> ListedModel:
    times = {name: moment(getattr(row, name)) for name in ("created_at", "updated_at")}
    return ListedModel.model_validate({**row._mapping, **times})


def _row(connection: sa.Connection, id: str, projects: Projects, query: sa.Select[Any] = LISTED) -> Any:
    row = connection.execute(query.where(models.c.id == id, *where_given(models, project=projects))).first()
    if row is None:
        raise NotFound(f"there is no model {id[:80]}")
    return row


def _take_turn(connection: sa.Connection, projects: Collection[str]) -> None:
    """A change to one row may mark any other of its name, and no row can be locked for those yet to come."""
    for project in sorted(projects) if connection.dialect.name == "postgresql" else ():
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(f"models of {project}"))))


def _used_by(id: str) -> sa.Select[str]:
    return sa.select(uses.c.workload).where(uses.c.model == id)


def _summarize_anew(connection: sa.Connection, keys: Collection[str]) -> None:
    """A search for a model's name finds its kernels, through their summaries."""
    if keys:
        connection.execute(bests.update().where(bests.c.workload.in_(keys)).values(summarized=None))


def _workloads(kernels: Sequence[StoredKernel]) -> set[str]:
    return {kernel.workload for kernel in kernels if kernel.workload}


def _deleted(kernel: KernelRequest) -> StoredKernel:
    return StoredKernel(name="deleted", calls=kernel.calls, point=kernel.point, problem=_DELETED)


def _resolved(
    connection: sa.Connection, request: ModelRequest, project: str, before: Any
) -> list[StoredKernel]:
    """The times are the database's, and never the sender's word."""
    # Its sender goes on naming the jobs of a workload that was deleted meanwhile.
    has_lost_one = before and any(kernel.get("problem") == _DELETED for kernel in before.kernels)
    of_jobs = sa.select(*jobs.c[_PLACE]).where(
        jobs.c.id.in_({k.job for k in request.kernels if k.job}), jobs.c.project == project
    )
    of_results = sa.select(
        *results.c[(*_PLACE, *_MEASURES)], results.c.hint["rule"].as_string().label("rule")
    )
    of_results = of_results.where(
        results.c.id.in_({k.result for k in request.kernels if k.result}), is_open_to(frozenset([project]))
    )
    found = {
        kind: {row.id: row._asdict() for row in connection.execute(query)}
        for kind, query in (("job", of_jobs), ("result", of_results))
    }

    def resolved(kernel: KernelRequest) -> StoredKernel:
        fields: dict[str, Any] = {}
        for kind, rows in found.items():
            if id := getattr(kernel, kind):
                if id not in rows and has_lost_one:
                    return _deleted(kernel)
                if id not in rows or rows[id]["device"] != request.device:
                    raise BadInput(f"{kernel.name}: {project} has no {kind} {id} for {request.device}")
                fields |= rows[id] | {"sizes": list(sizes_of(rows[id]["sizes"]))}
        known = {name: value for name, value in fields.items() if name not in ("id", "device")}
        return StoredKernel.model_construct(**dict(kernel), **known)

    return list(map(resolved, request.kernels))


def _columns(model: ModelDescription, kernels: Sequence[StoredKernel]) -> dict[str, Any]:
    words = searchable([model.name, model.front_end, model.device])[:_INDEXED_CHARACTERS]
    return (
        model.model_dump(include=set(ModelDescription.model_fields)) | _of_kernels(kernels) | {"words": words}
    )


def _of_kernels(kernels: Sequence[StoredKernel]) -> dict[str, Any]:
    first = [kernel for kernel in kernels if not kernel.point]
    return {
        "kernels": [kernel.model_dump(exclude_defaults=True) for kernel in kernels],
        "kernel_count": len(first),
        "tuned_count": sum(kernel.result is not None for kernel in first),
        "total_ms": sum(kernel.calls * (kernel.latency_ms or 0) for kernel in first) or None,
    }


def _derive(connection: sa.Connection, id: str, kernels: Sequence[StoredKernel]) -> None:
    row = _row(connection, id, None, sa.select(models))
    namesakes = sa.select(models.c.id).filter_by(project=row.project, name=row.name, latest=True)
    listed_as_its = connection.execute(
        sa.select(uses.c.workload).where(uses.c.model.in_(namesakes))
    ).scalars()
    _summarize_anew(connection, _workloads(kernels) - set(listed_as_its))
    connection.execute(uses.delete().where(uses.c.model == id))
    if rows := _uses(kernels):
        connection.execute(uses.insert().values(model=id, latest=row.latest), rows)
    earlier = sa.select(models).where(*_in_line(row), models.c.created_at < row.created_at)
    before = (
        None
        if row.trials
        else connection.execute(earlier.order_by(models.c.created_at.desc()).limit(1)).first()
    )
    is_repeat = before is not None and _outcome(before) == _outcome(row)
    connection.execute(models.update().where(models.c.id == id).values(is_repeat=is_repeat))
    _mark_latest(connection, row)


def _uses(kernels: Sequence[StoredKernel]) -> list[dict[str, Any]]:
    """One that is the same at several of the model's shapes has its figures from the first."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    first: dict[tuple[str, str], int] = {}
    each = zip(kernels, shares(kernels, [kernel.ms for kernel in kernels]), strict=True)
    for kernel, share in sorted(each, key=lambda pair: pair[0].point):
        key = kernel.workload or "", ",".join(map(str, kernel.sizes))
        if kernel.workload and first.setdefault(key, kernel.point) == kernel.point:
            use = found.setdefault(key, {"workload": key[0], "sizes": key[1], "calls": 0, "share": None})
            use |= {"calls": use["calls"] + kernel.calls, "share": (use["share"] or 0) + (share or 0) or None}
    return list(found.values())


def _outcome(row: Any) -> list[Any]:
    return [row.status, row.check, row.left, *(kernel.get("result") for kernel in row.kernels)]


def _in_line(row: Any) -> list[sa.ColumnElement[bool]]:
    return [models.c[name] == getattr(row, name) for name in _LINE]


def _mark_latest(connection: sa.Connection, row: Any) -> None:
    line = sa.select(models.c.id).where(*_in_line(row))
    newest = connection.execute(line.order_by(models.c.created_at.desc()).limit(1)).scalar()
    marked = set(connection.execute(line.filter_by(latest=True)).scalars())
    for id in sorted(marked ^ ({newest} if newest else set())):
        connection.execute(models.update().where(models.c.id == id).values(latest=id == newest))
        connection.execute(uses.update().where(uses.c.model == id).values(latest=id == newest))


def _erase(connection: sa.Connection, row: Any) -> None:
    erase(connection, uses, uses.c.model == row.id)
    erase(connection, models, models.c.id == row.id)
    # So that the history still shows what they ended with.
    later = sa.select(models.c.id).where(*_in_line(row), models.c.created_at > row.created_at)
    following = connection.execute(later.order_by(models.c.created_at).limit(1)).scalar()
    connection.execute(models.update().where(models.c.id == following).values(is_repeat=False))
    _mark_latest(connection, row)
