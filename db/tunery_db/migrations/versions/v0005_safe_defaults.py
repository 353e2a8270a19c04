"""Scripts without the rest of their files; results that wait for a check; the configured admin's token."""

import sqlalchemy as sa
from alembic import op

from tunery_db.records import digest
from tunery_db.spellings import cleaned
from tunery_db.withdrawals import WITHDRAWN_ELSEWHERE

revision = "0005"
down_revision = "0004"

_AT_ONCE = 100


def upgrade() -> None:
    op.add_column("results", sa.Column("loaded", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("results", sa.Column("set_aside", sa.Text()))
    op.add_column("results", sa.Column("cleared", sa.JSON(none_as_null=True)))
    op.add_column("tokens", sa.Column("configured", sa.Boolean()))
    op.execute("UPDATE tokens SET configured = false WHERE name <> 'admin' OR role <> 'admin'")
    _set_twins_aside(op.get_bind())
    _clean_spellings(op.get_bind())


def _set_twins_aside(connection: sa.Connection) -> None:
    twin = "gone.workload = results.workload AND gone.script = results.script AND gone.withdrawn IS NOT NULL"
    connection.execute(
        sa.text(
            "UPDATE results SET set_aside = :note "
            f"WHERE withdrawn IS NULL AND EXISTS (SELECT 1 FROM results AS gone WHERE {twin})"
        ),
        {"note": WITHDRAWN_ELSEWHERE},
    )
    unserved = "result IN (SELECT id FROM results WHERE set_aside IS NOT NULL)"
    heir = (
        "(SELECT id FROM results AS r WHERE (r.workload, r.sizes, r.device, r.tvm_version) = "
        "(bests.workload, bests.sizes, bests.device, bests.tvm_version) "
        "AND (bests.pack OR r.packing IS NULL) AND r.withdrawn IS NULL AND r.set_aside IS NULL "
        "ORDER BY r.verified_on IS NULL, r.latency_ms, r.estimated_ms NULLS LAST LIMIT 1)"
    )
    op.execute(f"UPDATE bests SET result = coalesce({heir}, result) WHERE {unserved}")
    op.execute(f"DELETE FROM bests WHERE {unserved}")
    op.execute(
        "UPDATE jobs SET searched = NULL WHERE (workload, sizes, device) IN "
        "(SELECT workload, sizes, device FROM results WHERE set_aside IS NOT NULL)"
    )


def _clean_spellings(connection: sa.Connection) -> None:
    """By way of a new table: a row that is updated stays in PostgreSQL's file, and in its statistics."""
    op.execute("CREATE TABLE clean_spellings AS SELECT * FROM spellings WHERE 1 = 0")
    page = sa.text(
        "SELECT workload, digest, script FROM spellings WHERE (workload, digest) > (:workload, :digest) "
        f"ORDER BY workload, digest LIMIT {_AT_ONCE}"
    )
    last = {"workload": "", "digest": ""}
    while rows := connection.execute(page, last).all():
        last = {"workload": rows[-1].workload, "digest": rows[-1].digest}
        for row in rows:
            if script := cleaned(row.script):
                connection.execute(
                    sa.text("INSERT INTO clean_spellings VALUES (:workload, :digest, :script)"),
                    {"workload": row.workload, "digest": digest(script), "script": script},
                )
    op.drop_table("spellings")
    op.create_table(
        "spellings",
        sa.Column("workload", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("script", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["workload"], ["workloads.key"], name="fk_spellings_workload"),
        sa.PrimaryKeyConstraint("workload", "digest", name="pk_spellings"),
    )
    op.execute("INSERT INTO spellings SELECT DISTINCT workload, digest, script FROM clean_spellings")
    op.drop_table("clean_spellings")
