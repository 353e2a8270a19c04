"""The tables. A change here needs a migration. Times are seconds since 1970, on the database's clock."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

from tunery_db.columns import Json, Serial, flag, partial_index, project, required, slot
from tunery_db.family import family_of

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    }
)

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

devices = Table(
    "devices",
    metadata,
    Column("name", Text, primary_key=True),
    required("description", Json),
    flag("is_default"),
    flag("retired"),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    required("device", Text, ForeignKey("devices.name")),
    required("versions", Json),
    required("emulates", Boolean),
    Column("confinement", Json),
    # What `tunery rules` lists.
    Column("rules", Json, nullable=False, server_default="[]"),
    required("seen_at", Double),
    flag("draining"),
)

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

_SORTED_TEXTS = ("name", "operator", "dtypes", "device", "words")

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
    *(required(name, Text) for name in ("name", "shape", "operator", "shapes", "dtypes", "rule", "words")),
    # `ms` is the latency if it is `timed`, and else the estimate.
    *(required(name, Double) for name in ("ms", "gflops", "gbs", "gain", "first_ms", "created_at")),
    ForeignKeyConstraint(bests.primary_key.columns.keys(), list(bests.primary_key), ondelete="CASCADE"),
    Index("ix_summaries_result", "result"),
    Index("ix_summaries_project", "project", "timed", "created_at", "result"),
    *(
        Index(f"ix_summaries_{name}", "timed", name, "result")
        for name in (*_SORTED_TEXTS, "ms", "gflops", "gbs", "gain", "created_at")
    ),
)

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

# Never deleted: that there is one is what makes a server ask for one.
tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    required("name", Text),
    required("role", Text),
    Column("digest", Text, nullable=False, unique=True),
    required("created_at", Double),
    Column("revoked_at", Double),
    # Whether it is, or was, a server's TUNERY_ADMIN_TOKEN. Null where that may be so.
    Column("configured", Boolean),
    Column("projects", Json, nullable=False, server_default='["*"]'),
    Column("expires_at", Double),
    Column("last_used_at", Double),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Serial, primary_key=True),
    required("created_at", Double),
    *(required(name, Text) for name in ("actor", "action", "detail")),
)

# Browsers that have signed in. Each is only as good as its token.
sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    required("token", Text, ForeignKey("tokens.digest")),
    required("expires_at", Double),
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
