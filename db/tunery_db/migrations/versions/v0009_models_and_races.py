"""Models, and the timings of heats and finals. Summaries are made anew, with true traffic and gains."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_JSON = sa.JSON(none_as_null=True)


def upgrade() -> None:
    op.add_column("results", sa.Column("gain", sa.Double()))
    op.add_column("jobs", sa.Column("trials_before", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("cancellations", _JSON))
    op.create_table(
        "races",
        *_required(sa.Text(), "job"),
        *_required(_JSON, "timings"),
        sa.PrimaryKeyConstraint("job", name="pk_races"),
        sa.ForeignKeyConstraint(["job"], ["jobs.id"], name="fk_races_job"),
    )
    _index("audit", action=["action", "id"])
    _create_models()
    _renew_summaries()


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _index(table: str, **indexes: list[str]) -> None:
    for name, columns in indexes.items():
        op.create_index(f"ix_{table}_{name}", table, columns)


def _create_models() -> None:
    op.create_table(
        "models",
        *_required(_SERIAL, "number"),
        sa.Column("project", sa.Text(), nullable=False, server_default="default"),
        *_required(sa.Text(), "id", "name", "graph", "front_end", "device", "status", "sender", "words"),
        *(
            sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
            for name in ("latest", "is_repeat")
        ),
        *_required(sa.Integer(), "trials", "kernel_count", "tuned_count"),
        sa.Column("total_ms", sa.Double()),
        *_required(sa.Double(), "created_at", "updated_at"),
        sa.Column("error", sa.Text()),
        sa.Column("check", _JSON),
        *_required(_JSON, "shapes", "inputs", "left", "kernels"),
        sa.PrimaryKeyConstraint("number", name="pk_models"),
        sa.UniqueConstraint("id", name="uq_models_id"),
    )
    _index(
        "models",
        latest=["latest", "number", "project", "words"],
        name=["project", "name", "latest"],
        history=["project", "name", "is_repeat", "created_at"],
        graph=["project", "name", "graph", "device", "created_at"],
        project=["project", "latest", "number"],
    )
    op.create_table(
        "uses",
        *_required(sa.Text(), "model", "workload", "sizes"),
        *_required(sa.Boolean(), "latest"),
        *_required(sa.BigInteger(), "calls"),
        sa.Column("share", sa.Double()),
        sa.PrimaryKeyConstraint("model", "workload", "sizes", name="pk_uses"),
        sa.ForeignKeyConstraint(["model"], ["models.id"], name="fk_uses_model"),
        sa.ForeignKeyConstraint(["workload"], ["workloads.key"], name="fk_uses_workload"),
    )
    _index("uses", workload=["workload", "latest"])


def _renew_summaries() -> None:
    op.execute("DELETE FROM summaries")
    op.execute("UPDATE bests SET summarized = NULL")
    for name in ("name", "operator", "dtypes", "device", "words"):
        op.drop_index(f"ix_summaries_{name}", "summaries")
    with op.batch_alter_table("summaries") as batch:
        batch.drop_column("first_ms")
        for column in _required(sa.Text(), "indexed_words", "rank"):
            batch.add_column(column)
    _index(
        "summaries",
        words=["timed", "indexed_words", "project", "result"],
        rank=["timed", "rank"],
        **{name: ["timed", name, "rank"] for name in ("operator", "dtypes", "device")},
    )
