"""The tables. A change here needs a migration. Times are seconds since 1970, on the database's clock."""

from typing import Any

from sqlalchemy import (
    JSON,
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
    false,
    text,
)

from tunery_core.wire import DEFAULT_PROJECT
from tunery_db.family import family_of

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    }
)

# SQLite counts up only a key that is declared INTEGER.
_Serial = BigInteger().with_variant(Integer(), "sqlite")
_Json = JSON(none_as_null=True)


def _required(name: str, kind: Any, *constraints: Any) -> Column[Any]:
    return Column(name, kind, *constraints, nullable=False)


def _flag(name: str) -> Column[Any]:
    return Column(name, Boolean, nullable=False, server_default=false())


def _project(primary_key: bool = False) -> Column[Any]:
    return Column("project", Text, nullable=False, primary_key=primary_key, server_default=DEFAULT_PROJECT)


def _partial_index(name: str, column: str, condition: str) -> Index:
    return Index(name, column, postgresql_where=text(condition), sqlite_where=text(condition))


def _slot(primary_key: bool = False) -> list[Column[Any]]:
    """What a timing belongs to. `sizes` is the shape by position, such as "16,8"."""
    return [
        Column("workload", Text, ForeignKey("workloads.key"), nullable=False, primary_key=primary_key),
        Column("sizes", Text, nullable=False, primary_key=primary_key),
        Column("device", Text, ForeignKey("devices.name"), nullable=False, primary_key=primary_key),
        Column("tvm_version", Text, nullable=False, primary_key=primary_key),
        # Whether packing was allowed.
        Column("pack", Boolean, nullable=False, primary_key=primary_key),
    ]


workloads = Table(
    "workloads",
    metadata,
    Column("key", Text, primary_key=True),
    _required("name", Text),
    _required("symbols", _Json),
    _required("script", Text),
    _required("created_at", Double),
    Column("family", Text, default=lambda context: family_of(context.get_current_parameters()["script"])),
    Index("ix_workloads_family", "family"),
)

# What each project has called a workload. A project that has no row here doesn't see it.
names = Table(
    "names",
    metadata,
    Column("workload", Text, ForeignKey("workloads.key"), primary_key=True),
    _project(primary_key=True),
    Column("name", Text, primary_key=True),
    _required("symbols", _Json),
    _required("created_at", Double),
    Index("ix_names_project", "project", "workload"),
    Index("ix_names_name", "name"),
)

# How senders wrote a workload. MetaSchedule finds a function only as it was written.
spellings = Table(
    "spellings",
    metadata,
    Column("workload", Text, ForeignKey("workloads.key"), primary_key=True),
    _project(primary_key=True),
    Column("digest", Text, primary_key=True),
    _required("script", Text),
)

devices = Table(
    "devices",
    metadata,
    Column("name", Text, primary_key=True),
    _required("description", _Json),
    _flag("is_default"),
    _flag("retired"),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    _required("device", Text, ForeignKey("devices.name")),
    _required("versions", _Json),
    _required("emulates", Boolean),
    Column("confinement", _Json),
    # What `tunery rules` lists.
    Column("rules", _Json, nullable=False, server_default="[]"),
    _required("seen_at", Double),
    _flag("draining"),
)

results = Table(
    "results",
    metadata,
    Column("id", Text, primary_key=True),
    *_slot(),
    _required("hint", _Json),
    Column("latency_ms", Double),
    Column("estimated_ms", Double),
    Column("verified_on", Text),
    Column("coverage", Double),
    Column("why_unchecked", Text),
    _required("script", Text),
    _required("outputs", _Json),
    Column("trace", _Json),
    _required("target", _Json),
    _required("pass_config", _Json),
    _required("source", Text),
    Column("packing", _Json),
    _required("rules_version", Integer),
    _required("created_at", Double),
    Column("checks_version", Integer, nullable=False, server_default="1"),
    _flag("contended"),
    # Who gave the inputs that it was timed on. Such a result is in no row of `bests`.
    Column("owner", Text),
    # It came in a dump, so it has not been verified here.
    _flag("loaded"),
    # The ids of the withdrawn results of the same script, at whose sizes too it has passed the checks.
    Column("cleared", _Json),
    # By whom, and why; and why it must pass a final again.
    Column("withdrawn", Text),
    Column("set_aside", Text),
    Index("ix_results_slot", "workload", "sizes", "device"),
)

bests = Table(
    "bests",
    metadata,
    *_slot(primary_key=True),
    _required("result", Text, ForeignKey("results.id")),
    # The result that its row in `summaries` was made for. So whoever changes a best need do no more.
    Column("summarized", Text),
    _partial_index("ix_bests_unsummarized", "result", "summarized IS NULL OR summarized <> result"),
)

# Each shape that a project has had a result for. All of it is derived, by `shapes.refresh`.
shapes = Table(
    "shapes",
    metadata,
    Column("workload", Text, ForeignKey("workloads.key"), primary_key=True),
    _project(primary_key=True),
    Column("sizes", Text, primary_key=True),
    Column("pack", Boolean, primary_key=True),
    # The devices and versions under which it has a best. Many rows have the same, and so one digest.
    _required("editions", _Json),
    _required("digest", Text),
    Index("ix_shapes_digest", "project", "digest", "workload", "sizes", "pack"),
)

# A row for each project that had the shape when its best was replaced.
changes = Table(
    "changes",
    metadata,
    Column("id", _Serial, primary_key=True),
    _project(),
    *_slot(),
    _required("cause", Text),
    _required("result", Text),
    _required("replaced", Text),
    # Both from the final in which they met.
    Column("latency_ms", Double),
    Column("replaced_ms", Double),
    _required("created_at", Double),
    Index("ix_changes_project", "project", "id"),
    Index("ix_changes_created_at", "created_at"),
    Index("ix_changes_workload", "workload"),
)

# What `--output` writes for a result, as a zip. A worker fills in `archive` or `error`.
libraries = Table(
    "libraries",
    metadata,
    Column("digest", Text, primary_key=True),
    _required("result", Text, ForeignKey("results.id")),
    _required("naming", _Json),
    Column("archive", LargeBinary),
    Column("error", Text),
    # Null once it is done.
    Column("lease_until", Double),
    _required("created_at", Double),
    Index("ix_libraries_result", "result"),
    Index("ix_libraries_lease_until", "lease_until"),
)

_SORTED_TEXTS = ("name", "operator", "dtypes", "device", "words")

# What lists of bests show, in rows narrow enough to search. All of it is derived. An unknown figure is 0.
summaries = Table(
    "summaries",
    metadata,
    *(Column(column.name, column.type, primary_key=True) for column in bests.primary_key),
    _project(primary_key=True),
    _required("result", Text),
    _required("timed", Boolean),
    Column("verified_on", Text),
    Column("coverage", Double),
    *(_required(name, Text) for name in ("name", "shape", "operator", "shapes", "dtypes", "rule", "words")),
    # `ms` is the latency if it is `timed`, and else the estimate.
    *(_required(name, Double) for name in ("ms", "gflops", "gbs", "gain", "first_ms", "created_at")),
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
    Column("number", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    _project(),
    *_slot(),
    # The version of what all rules share, and by name that of each rule which the job may use.
    _required("rules_version", Integer),
    Column("rules", _Json, nullable=False, server_default="{}"),
    _required("name", Text),
    _required("symbols", _Json),
    _required("trials", Integer),
    Column("seconds", Double),
    Column("hints", _Json),
    # The hint to try first, which won where this job's result is missing.
    Column("first_hint", _Json),
    _required("retune", Boolean),
    _flag("given_inputs"),
    _required("priority", Integer),
    _required("sender", Text),
    # Whose share of the workers it uses: of those who asked for it, the one with the fewest jobs.
    _required("payer", Text),
    # A hash of the request while the job is in flight, so that the same request can only join it.
    Column("in_flight", Text, unique=True),
    # Another project's job in flight for the same request. This one then has no task, and ends as that does.
    Column("leader", Text),
    _required("status", Text),
    _required("cached", Boolean),
    _required("callers", Integer),
    _required("trials_total", Integer),
    # How many of its trials have been pruned; null if it has not been.
    Column("pruned", Integer),
    # The largest budget of trials that this job's finished search stands for.
    Column("searched", Integer),
    Column("error", Text),
    Column("result", Text, ForeignKey("results.id")),
    _required("created_at", Double),
    Column("started_at", Double),
    # Seconds in which it had a worker, up to the time `worked_at`.
    _required("worked", Double),
    Column("worked_at", Double),
    Column("ended_at", Double),
    Index("ix_jobs_slot", "workload", "sizes", "device", "tvm_version", "searched"),
    Index("ix_jobs_status", "status", "number"),
    Index("ix_jobs_project", "project", "number"),
    Index("ix_jobs_result", "result", "project", "number"),
    _partial_index("ix_jobs_leader", "leader", "leader IS NOT NULL"),
)

# A row for each script of a batch. `job` is null once its workload has been deleted.
batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    _project(),
    Column("job", Text, ForeignKey("jobs.id")),
    # The function's name and its symbols'. A job that it joined has those of its first caller.
    Column("naming", _Json),
    Index("ix_batches_job", "job"),
)

# A caller's own arrays, for as long as the job is in flight. Only workers read them.
inputs = Table(
    "inputs",
    metadata,
    Column("job", Text, ForeignKey("jobs.id"), primary_key=True),
    _required("arrays", LargeBinary),
)

# A row for each request that waits for a job in flight.
calls = Table(
    "calls",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("job", Text, ForeignKey("jobs.id")),
    _required("sender", Text),
    Index("ix_calls_job", "job"),
)

shares = Table(
    "shares",
    metadata,
    Column("payer", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    # The order in which users last had a task taken up.
    _required("served_at", Double),
)

# Never deleted: that there is one is what makes a server ask for one.
tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    _required("name", Text),
    _required("role", Text),
    Column("digest", Text, nullable=False, unique=True),
    _required("created_at", Double),
    Column("revoked_at", Double),
    # Whether it is, or was, a server's TUNERY_ADMIN_TOKEN. Null where that may be so.
    Column("configured", Boolean),
    Column("projects", _Json, nullable=False, server_default='["*"]'),
    Column("expires_at", Double),
    Column("last_used_at", Double),
)

audit = Table(
    "audit",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("created_at", Double),
    *(_required(name, Text) for name in ("actor", "action", "detail")),
)

# Browsers that have signed in. Each is only as good as its token.
sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    _required("token", Text, ForeignKey("tokens.digest")),
    _required("expires_at", Double),
)

# Counts of trials, for metrics. Each worker has its own rows, so none waits for another.
tallies = Table(
    "tallies",
    metadata,
    Column("worker", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    Column("status", Text, primary_key=True),
    _project(primary_key=True),
    _required("trials", BigInteger),
)

# Only what is left to do: a finished task is deleted.
tasks = Table(
    "tasks",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("job", Text, ForeignKey("jobs.id")),
    _required("kind", Text),
    _required("candidates", _Json),
    # Those of its job's `rules` that a worker must have, as the text of their JSON.
    Column("needs", Text, nullable=False, server_default="{}"),
    _required("attempt", Integer),
    # How many attempts in a row ended with the lease running out, and no trial stored.
    _required("abandoned", Integer),
    Column("worker", Text),
    Column("lease_until", Double),
    _required("created_at", Double),
    Index("ix_tasks_job", "job"),
    # An id that came back would let an old lease pass for a new task's.
    sqlite_autoincrement=True,
)

trials = Table(
    "trials",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("job", Text, ForeignKey("jobs.id")),
    _required("hint_key", Text),
    _required("hint", _Json),
    _required("status", Text),
    Column("latency_ms", Double),
    Column("estimated_ms", Double),
    _required("timings_ms", _Json),
    _flag("contended"),
    Column("message", Text),
    Column("code", Text),
    Column("resources", _Json),
    Column("facts", _Json),
    Column("counts", _Json),
    _required("worker", Text),
    _required("versions", _Json),
    _required("created_at", Double),
    UniqueConstraint("job", "hint_key"),
    _partial_index("ix_trials_failed", "id", "status <> 'ok'"),
)
