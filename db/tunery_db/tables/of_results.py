"""Results, the bests among them, and what is derived from those."""

from sqlalchemy import (
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
)

from tunery_db.tables.columns import Json, Serial, flag, metadata, partial_index, project, required, slot

results = Table(
    "results",
    metadata,
    Column("id", Text, primary_key=True),
    *slot(),
    required("hint", Json),
    Column("latency_ms", Double),
    Column("estimated_ms", Double),
    Column("verified_on", Text),
    Column("coverage", Double),
    Column("why_unchecked", Text),
    required("script", Text),
    required("outputs", Json),
    Column("trace", Json),
    required("target", Json),
    required("pass_config", Json),
    required("source", Text),
    Column("packing", Json),
    required("rules_version", Integer),
    required("created_at", Double),
    Column("checks_version", Integer, nullable=False, server_default="1"),
    flag("contended"),
    # The first candidate's time over its own, from a race that both ran in.
    Column("gain", Double),
    # Who gave the inputs that it was timed on. Such a result is in no row of `bests`.
    Column("owner", Text),
    # It came in a dump, so it has not been verified here.
    flag("loaded"),
    # The ids of the withdrawn results of the same script, at whose sizes too it has passed the checks.
    Column("cleared", Json),
    # By whom, and why; and why it must pass a final again.
    Column("withdrawn", Text),
    Column("set_aside", Text),
    Index("ix_results_slot", "workload", "sizes", "device"),
)

bests = Table(
    "bests",
    metadata,
    *slot(primary_key=True),
    required("result", Text, ForeignKey("results.id")),
    # The result that its row in `summaries` was made for. So whoever changes a best need do no more.
    Column("summarized", Text),
    partial_index("ix_bests_unsummarized", "result", "summarized IS NULL OR summarized <> result"),
)

# Each shape that a project has had a result for. All of it is derived, by `shapes.refresh`.
shapes = Table(
    "shapes",
    metadata,
    Column("workload", Text, ForeignKey("workloads.key"), primary_key=True),
    project(primary_key=True),
    Column("sizes", Text, primary_key=True),
    Column("pack", Boolean, primary_key=True),
    # The devices and versions under which it has a best. Many rows have the same, and so one digest.
    required("editions", Json),
    required("digest", Text),
    Index("ix_shapes_digest", "project", "digest", "workload", "sizes", "pack"),
)

# A row for each project that had the shape when its best was replaced.
changes = Table(
    "changes",
    metadata,
    Column("id", Serial, primary_key=True),
    project(),
    *slot(),
    required("cause", Text),
    required("result", Text),
    required("replaced", Text),
    # Both from the final in which they met.
    Column("latency_ms", Double),
    Column("replaced_ms", Double),
    required("created_at", Double),
    Index("ix_changes_project", "project", "id"),
    Index("ix_changes_created_at", "created_at"),
    Index("ix_changes_workload", "workload"),
)

# What `--output` writes for a result, as a zip. A worker fills in `archive` or `error`.
libraries = Table(
    "libraries",
    metadata,
    Column("digest", Text, primary_key=True),
    required("result", Text, ForeignKey("results.id")),
    project(),
    required("naming", Json),
    Column("archive", LargeBinary),
    Column("error", Text),
    # Null once it is done.
    Column("lease_until", Double),
    required("created_at", Double),
    Index("ix_libraries_result", "result"),
    Index("ix_libraries_lease_until", "lease_until"),
)

# What lists of bests show, in rows narrow enough to search. All of it is derived. An unknown figure is 0.
summaries = Table(
    "summaries",
    metadata,
    *(Column(column.name, column.type, primary_key=True) for column in bests.primary_key),
    project(primary_key=True),
    required("result", Text),
    required("timed", Boolean),
    Column("verified_on", Text),
    Column("coverage", Double),
    *(required(name, Text) for name in ("name", "shape", "operator", "shapes", "dtypes", "rule")),
    # What a search looks through; and the same again if an index can hold it, or else nothing.
    required("words", Text),
    required("indexed_words", Text),
    # Its name and sizes in their natural order, and then its result.
    required("rank", Text),
    # `ms` is the latency if it is `timed`, and else the estimate.
    *(required(name, Double) for name in ("ms", "gflops", "gbs", "gain", "created_at")),
    ForeignKeyConstraint(bests.primary_key.columns.keys(), list(bests.primary_key), ondelete="CASCADE"),
    Index("ix_summaries_result", "result"),
    Index("ix_summaries_project", "project", "timed", "created_at", "result"),
    Index("ix_summaries_words", "timed", "indexed_words", "project", "result"),
    Index("ix_summaries_rank", "timed", "rank"),
    *(Index(f"ix_summaries_{name}", "timed", name, "rank") for name in ("operator", "dtypes", "device")),
    *(
        Index(f"ix_summaries_{name}", "timed", name, "result")
        for name in ("ms", "gflops", "gbs", "gain", "created_at")
    ),
)
