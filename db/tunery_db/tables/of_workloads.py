"""Workloads, and the names and models that they came with."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    Table,
    Text,
)

from tunery_db.family import family_of
from tunery_db.tables.columns import Json, Serial, flag, metadata, project, required

workloads = Table(
    "workloads",
    metadata,
    Column("key", Text, primary_key=True),
    required("name", Text),
    required("symbols", Json),
    required("script", Text),
    required("created_at", Double),
    Column("family", Text, default=lambda context: family_of(context.get_current_parameters()["script"])),
    Index("ix_workloads_family", "family"),
)

# What each project has called a workload. A project that has no row here doesn't see it.
names = Table(
    "names",
    metadata,
    Column("workload", Text, ForeignKey("workloads.key"), primary_key=True),
    project(primary_key=True),
    Column("name", Text, primary_key=True),
    required("symbols", Json),
    required("created_at", Double),
    Index("ix_names_project", "project", "workload"),
    Index("ix_names_name", "name"),
)

# How senders wrote a workload. MetaSchedule finds a function only as it was written.
spellings = Table(
    "spellings",
    metadata,
    Column("workload", Text, ForeignKey("workloads.key"), primary_key=True),
    project(primary_key=True),
    Column("digest", Text, primary_key=True),
    required("script", Text),
)

# A row for each time that a model was tuned.
models = Table(
    "models",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    project(),
    *(required(name, Text) for name in ("name", "graph", "front_end", "device", "status", "sender", "words")),
    # No later row has its project, name, graph and device.
    flag("latest"),
    # It made no trial, and ended as the one before it did.
    flag("is_repeat"),
    *(required(name, Integer) for name in ("trials", "kernel_count", "tuned_count")),
    Column("total_ms", Double),
    *(required(name, Double) for name in ("created_at", "updated_at")),
    Column("error", Text),
    Column("check", Json),
    *(required(name, Json) for name in ("shapes", "inputs", "left", "kernels")),
    Index("ix_models_latest", "latest", "number", "project", "words"),
    Index("ix_models_name", "project", "name", "latest"),
    Index("ix_models_history", "project", "name", "is_repeat", "created_at"),
    Index("ix_models_graph", "project", "name", "graph", "device", "created_at"),
    Index("ix_models_project", "project", "latest", "number"),
)

# Which workloads are a model's kernels. All of it is derived from `models.kernels`.
uses = Table(
    "uses",
    metadata,
    Column("model", Text, ForeignKey("models.id"), primary_key=True),
    Column("workload", Text, ForeignKey("workloads.key"), primary_key=True),
    Column("sizes", Text, primary_key=True),
    required("latest", Boolean),
    required("calls", BigInteger),
    Column("share", Double),
    Index("ix_uses_workload", "workload", "latest"),
)
