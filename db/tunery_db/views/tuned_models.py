"""Lists of models: the latest of each, one's relatives, and those that use a workload."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tunery_core.tuned_models import ListedModel
from tunery_db.database import Database
from tunery_db.models import LISTED, listed
from tunery_db.paging import where_given
from tunery_db.records import Projects
from tunery_db.tables import models, uses
from tunery_db.words import holds


@dataclass(frozen=True)
class Use:
    model: str
    name: str
    project: str
    device: str
    sizes: str
    calls: int
    share: float | None


def latest(
    db: Database, projects: Projects, words: Sequence[str], limit: int, before: int | None = None
) -> dict[int, ListedModel]:
    """By their numbers, the newest first."""
    numbers = sa.select(models.c.number).where(
        models.c.latest == sa.true(),
        *where_given(models, project=projects),
        *(holds(db, models.c.words, word) for word in words),
        *([] if before is None else [models.c.number < before]),
    )
    with db.read() as connection:
        found = connection.execute(numbers.order_by(models.c.number.desc()).limit(limit)).scalars().all()
        rows = connection.execute(LISTED.where(models.c.number.in_(found))).all() if found else []
    return {row.number: listed(row) for row in sorted(rows, key=lambda row: -row.number)}


def namesakes(db: Database, model: ListedModel, limit: int) -> list[ListedModel]:
    """The latest for each graph and device, those with its own graph first."""
    query = LISTED.filter_by(project=model.project, name=model.name, latest=True)
    return _listed(
        db, query.order_by(models.c.graph != model.graph, models.c.device, models.c.number).limit(limit)
    )


def history(db: Database, model: ListedModel, limit: int) -> list[ListedModel]:
    """Each tuning under its name that made a trial or changed something, the newest first."""
    query = LISTED.filter_by(project=model.project, name=model.name, is_repeat=False)
    return _listed(db, query.order_by(models.c.created_at.desc()).limit(limit))


def using(db: Database, workload: str, projects: Projects, limit: int) -> list[Use]:
    query = sa.select(*models.c["id", "name", "project", "device"], *uses.c["sizes", "calls", "share"])
    query = query.select_from(uses.join(models)).where(
        uses.c.workload == workload, uses.c.latest == sa.true()
    )
    with db.read() as connection:
        rows = connection.execute(query.where(*where_given(models, project=projects)).limit(limit))
        return sorted((Use(*row) for row in rows), key=lambda use: (use.name, use.device))


def _listed(db: Database, query: sa.Executable) -> list[ListedModel]:
    with db.read() as connection:
        return list(map(listed, connection.execute(query)))
