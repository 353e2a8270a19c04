"""Projects, with all that exists in `default`; changes, batches, libraries and the audit log."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from tunery_db import shapes

revision = "0008"
down_revision = "0007"

_AT_ONCE = 500
_SLOT = ("workload", "sizes", "device", "tvm_version", "pack")
_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_JSON = sa.JSON(none_as_null=True)


def upgrade() -> None:
    for column in (_project(), sa.Column("first_hint", _JSON), sa.Column("leader", sa.Text())):
        op.add_column("jobs", column)
    op.create_index("ix_jobs_project", "jobs", ["project", "number"])
    op.create_index("ix_jobs_result", "jobs", ["result", "project", "number"])
    follows = sa.text("leader IS NOT NULL")
    op.create_index("ix_jobs_leader", "jobs", ["leader"], postgresql_where=follows, sqlite_where=follows)
    for table, flag in (("devices", "is_default"), ("devices", "retired"), ("workers", "draining")):
        op.add_column(table, sa.Column(flag, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("tokens", sa.Column("projects", _JSON, nullable=False, server_default='["*"]'))
    op.add_column("tokens", sa.Column("expires_at", sa.Double()))
    op.add_column("tokens", sa.Column("last_used_at", sa.Double()))
    op.execute("""UPDATE tokens SET projects = '["default"]' WHERE role <> 'admin'""")
    _add_project_to_key("spellings", "workload", "project", "digest")
    _add_project_to_key("tallies", "worker", "device", "status", "project")
    _add_project_to_key("summaries", *_SLOT, "project")
    op.create_index("ix_summaries_project", "summaries", ["project", "timed", "created_at", "result"])
    _create_tables()
    _fill_names()
    _fill_shapes(op.get_bind())


def _project() -> sa.Column[Any]:
    return sa.Column("project", sa.Text(), nullable=False, server_default="default")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _refers(table: str, column: str, target: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [target], name=f"fk_{table}_{column}")


def _add_project_to_key(table: str, *key: str) -> None:
    with op.batch_alter_table(table) as batch:
        batch.add_column(_project())
        batch.drop_constraint(f"pk_{table}", type_="primary")
        batch.create_primary_key(f"pk_{table}", list(key))


def _create(table: str, key: tuple[str, ...], *parts: Any, **indexes: list[str]) -> None:
    op.create_table(table, *parts, sa.PrimaryKeyConstraint(*key, name=f"pk_{table}"))
    for name, columns in indexes.items():
        op.create_index(f"ix_{table}_{name}", table, columns)


def _create_tables() -> None:
    _create(
        "names",
        ("workload", "project", "name"),
        *_required(sa.Text(), "workload", "name"),
        _project(),
        *_required(_JSON, "symbols"),
        *_required(sa.Double(), "created_at"),
        _refers("names", "workload", "workloads.key"),
        project=["project", "workload"],
        name=["name"],
    )
    _create(
        "shapes",
        ("workload", "project", "sizes", "pack"),
        *_required(sa.Text(), "workload", "sizes", "digest"),
        _project(),
        *_required(sa.Boolean(), "pack"),
        *_required(_JSON, "editions"),
        _refers("shapes", "workload", "workloads.key"),
        digest=["project", "digest", "workload", "sizes", "pack"],
    )
    _create(
        "changes",
        ("id",),
        *_required(_SERIAL, "id"),
        _project(),
        *_required(sa.Text(), *_SLOT[:-1], "cause", "result", "replaced"),
        *_required(sa.Boolean(), "pack"),
        *(sa.Column(name, sa.Double()) for name in ("latency_ms", "replaced_ms")),
        *_required(sa.Double(), "created_at"),
        _refers("changes", "workload", "workloads.key"),
        _refers("changes", "device", "devices.name"),
        project=["project", "id"],
        created_at=["created_at"],
        workload=["workload"],
    )
    _create(
        "libraries",
        ("digest",),
        *_required(sa.Text(), "digest", "result"),
        _project(),
        *_required(_JSON, "naming"),
        sa.Column("archive", sa.LargeBinary()),
        sa.Column("error", sa.Text()),
        sa.Column("lease_until", sa.Double()),
        *_required(sa.Double(), "created_at"),
        _refers("libraries", "result", "results.id"),
        result=["result"],
        lease_until=["lease_until"],
    )
    _create(
        "batches",
        ("id", "position"),
        *_required(sa.Text(), "id"),
        *_required(sa.Integer(), "position"),
        _project(),
        sa.Column("job", sa.Text()),
        sa.Column("naming", _JSON),
        _refers("batches", "job", "jobs.id"),
        job=["job"],
    )
    _create(
        "audit",
        ("id",),
        *_required(_SERIAL, "id"),
        *_required(sa.Double(), "created_at"),
        *_required(sa.Text(), "actor", "action", "detail"),
    )


def _fill_names() -> None:
    """A workload's first name, and those of its later jobs, which its summaries then need too."""
    into = "INSERT INTO names (workload, name, symbols, created_at)"
    op.execute(f"{into} SELECT key, name, symbols, created_at FROM workloads")
    op.execute(
        f"{into} SELECT workload, name, symbols, created_at FROM jobs WHERE number IN "
        "(SELECT min(number) FROM jobs JOIN workloads ON key = workload WHERE jobs.name <> workloads.name "
        "GROUP BY workload, jobs.name)"
    )
    op.execute(
        "UPDATE bests SET summarized = NULL WHERE workload IN "
        "(SELECT workload FROM names GROUP BY workload HAVING count(*) > 1)"
    )


def _fill_shapes(connection: sa.Connection) -> None:
    page, last = sa.text(f"SELECT key FROM workloads WHERE key > :last ORDER BY key LIMIT {_AT_ONCE}"), ""
    while keys := connection.execute(page, {"last": last}).scalars().all():
        shapes.derive(connection, keys)
        last = keys[-1]
