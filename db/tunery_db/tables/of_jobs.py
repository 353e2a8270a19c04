"""Jobs, their tasks and their timings."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
)

from tunery_db.tables.columns import Json, Serial, flag, metadata, partial_index, project, required, slot

jobs = Table(
    "jobs",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    project(),
    *slot(),
    # The version of what all rules share, and by name that of each rule which the job may use.
    required("rules_version", Integer),
    Column("rules", Json, nullable=False, server_default="{}"),
    required("name", Text),
    required("symbols", Json),
    required("trials", Integer),
    Column("seconds", Double),
    Column("hints", Json),
    # The hint to try first, which won where this job's result is missing.
    Column("first_hint", Json),
    required("retune", Boolean),
    flag("given_inputs"),
    required("priority", Integer),
    required("sender", Text),
    # Whose share of the workers it uses: of those who asked for it, the one with the fewest jobs.
    required("payer", Text),
    # A hash of the request while the job is in flight, so that the same request can only join it.
    Column("in_flight", Text, unique=True),
    # Another project's job in flight for the same request. This one then has no task, and ends as that does.
    Column("leader", Text),
    required("status", Text),
    required("cached", Boolean),
    required("callers", Integer),
    required("trials_total", Integer),
    # Those of earlier searches that count towards its budget.
    Column("trials_before", Integer, nullable=False, server_default="0"),
    # Who took back their requests, or stopped it.
    Column("cancellations", Json),
    # How many of its trials have been pruned; null if it has not been.
    Column("pruned", Integer),
    # The largest budget of trials that this job's finished search stands for.
    Column("searched", Integer),
    Column("error", Text),
    Column("result", Text, ForeignKey("results.id")),
    required("created_at", Double),
    Column("started_at", Double),
    # Seconds in which it had a worker, up to the time `worked_at`.
    required("worked", Double),
    Column("worked_at", Double),
    Column("ended_at", Double),
    Index("ix_jobs_slot", "workload", "sizes", "device", "tvm_version", "searched"),
    Index("ix_jobs_status", "status", "number"),
    Index("ix_jobs_project", "project", "number"),
    Index("ix_jobs_result", "result", "project", "number"),
    partial_index("ix_jobs_leader", "leader", "leader IS NOT NULL"),
)

# A row for each script of a batch. `job` is null once its workload has been deleted.
batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    project(),
    Column("job", Text, ForeignKey("jobs.id")),
    # The function's name and its symbols'. A job that it joined has those of its first caller.
    Column("naming", Json),
    Index("ix_batches_job", "job"),
)

# A caller's own arrays, for as long as the job is in flight. Only workers read them.
inputs = Table(
    "inputs",
    metadata,
    Column("job", Text, ForeignKey("jobs.id"), primary_key=True),
    required("arrays", LargeBinary),
)

# A row for each request that waits for a job in flight.
calls = Table(
    "calls",
    metadata,
    Column("id", Serial, primary_key=True),
    required("job", Text, ForeignKey("jobs.id")),
    required("sender", Text),
    Index("ix_calls_job", "job"),
)

shares = Table(
    "shares",
    metadata,
    Column("payer", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    # The order in which users last had a task taken up.
    required("served_at", Double),
)

# Only what is left to do: a finished task is deleted.
tasks = Table(
    "tasks",
    metadata,
    Column("id", Serial, primary_key=True),
    required("job", Text, ForeignKey("jobs.id")),
    required("kind", Text),
    required("candidates", Json),
    # Those of its job's `rules` that a worker must have, as the text of their JSON.
    Column("needs", Text, nullable=False, server_default="{}"),
    required("attempt", Integer),
    # How many attempts in a row ended with the lease running out, and no trial stored.
    required("abandoned", Integer),
    Column("worker", Text),
    Column("lease_until", Double),
    required("created_at", Double),
    Index("ix_tasks_job", "job"),
    # An id that came back would let an old lease pass for a new task's.
    sqlite_autoincrement=True,
)

trials = Table(
    "trials",
    metadata,
    Column("id", Serial, primary_key=True),
    required("job", Text, ForeignKey("jobs.id")),
    required("hint_key", Text),
    required("hint", Json),
    required("status", Text),
    Column("latency_ms", Double),
    Column("estimated_ms", Double),
    required("timings_ms", Json),
    flag("contended"),
    Column("message", Text),
    Column("code", Text),
    Column("resources", Json),
    Column("facts", Json),
    Column("counts", Json),
    required("worker", Text),
    required("versions", Json),
    required("created_at", Double),
    UniqueConstraint("job", "hint_key"),
    partial_index("ix_trials_failed", "id", "status <> 'ok'"),
)

# The timings of a job's heat and final.
races = Table(
    "races",
    metadata,
    Column("job", Text, ForeignKey("jobs.id"), primary_key=True),
    required("timings", Json),
)

# Counts of trials, for metrics. Each worker has its own rows, so none waits for another.
tallies = Table(
    "tallies",
    metadata,
    Column("worker", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    Column("status", Text, primary_key=True),
    project(primary_key=True),
    required("trials", BigInteger),
)
