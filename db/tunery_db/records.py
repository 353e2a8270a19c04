"""What goes into the database and comes out of it, beside the wire types."""

import hashlib
import json
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import JsonValue

from tunery_core.devices import Device
from tunery_core.errors import BadInput, Denied
from tunery_core.plans import Candidate
from tunery_core.shapes import Sizes
from tunery_core.upkeep import Identity
from tunery_core.wire import (
    ALL_PROJECTS,
    DEFAULT_PROJECT,
    Frozen,
    Json,
    Resources,
    Role,
    TrialStatus,
    Workload,
)

TaskKind = Literal["plan", "trials", "final"]
# Those that a query may tell of. None is all.
Projects = frozenset[str] | None


def new_id() -> str:
    return secrets.token_hex(8)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def sizes_of(column: str) -> Sizes:
    return tuple(map(int, filter(None, column.split(","))))


def seconds_of(when: datetime) -> float:
    """A time without a zone is in UTC."""
    return (when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp()


def projects_of(names: Collection[str]) -> Projects:
    return None if ALL_PROJECTS in names else frozenset(names)


def listed(projects: Projects) -> list[str]:
    return [ALL_PROJECTS] if projects is None else sorted(projects)


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    projects: Projects = None
    # The id of the token that they came with.
    token: str | None = None

    @property
    def default_project(self) -> str | None:
        if self.projects is None or DEFAULT_PROJECT in self.projects:
            return DEFAULT_PROJECT
        return min(self.projects) if len(self.projects) == 1 else None

    @property
    def identity(self) -> Identity:
        return Identity(
            name=self.name, role=self.role, projects=listed(self.projects), project=self.default_project
        )

    def has_all(self, projects: Projects) -> bool:
        return self.projects is None or (projects is not None and projects <= self.projects)

    def among(self, asked: Collection[str] | None) -> Projects:
        """The projects that a request names, or else all of the caller's."""
        if not asked or (projects := projects_of(asked)) is None:
            return self.projects
        if not self.has_all(projects):
            lacking = min(projects - (self.projects or set()))
            raise Denied(f"{self._has()}, and not for {lacking}")
        return projects

    def project_for(self, asked: str | None) -> str:
        """Of a new job."""
        if (project := asked or self.default_project) is None:
            raise BadInput(f"{self._has()}; choose one with `project`, --project or TUNERY_PROJECT")
        self.among([project])
        return project

    def check_unlimited(self) -> None:
        if self.projects is not None:
            raise Denied(f"this concerns every project, and {self._has()}")

    def _has(self) -> str:
        return f"{self.name}'s token is for {', '.join(listed(self.projects))}"


# Whoever has the database itself, or a server that has no tokens.
LOCAL = Caller("local", "admin")


@dataclass(frozen=True)
class Slot:
    """What timings are compared within. It has one best, which may pack its operands only with `pack`."""

    workload: str
    sizes: Sizes
    device: str
    tvm_version: str
    pack: bool

    @classmethod
    def of(cls, row: Any) -> "Slot":
        return cls(row.workload, sizes_of(row.sizes), row.device, row.tvm_version, row.pack)

    def columns(self) -> dict[str, str | bool]:
        sizes = ",".join(map(str, self.sizes))
        return {
            "workload": self.workload,
            "sizes": sizes,
            "device": self.device,
            "tvm_version": self.tvm_version,
            "pack": self.pack,
        }

    def same_shape(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """On any device, and under any TVM."""
        return sa.and_(*(table.c[name] == self.columns()[name] for name in ("workload", "sizes", "pack")))

    def matches(self, table: sa.Table) -> sa.ColumnElement[bool]:
        return sa.and_(*(table.c[column] == value for column, value in self.columns().items()))


@dataclass(frozen=True)
class Order:
    """A request, once its script is read and its device is chosen."""

    workload: Workload
    sizes: Sizes
    device: Device
    tvm_version: str
    rules_version: int
    trials: int
    seconds: float | None = None
    hints: list[Json] | None = None
    retune: bool = False
    priority: int = 0
    pack: bool = False
    sender: str = LOCAL.name
    # It is timed on its sender's own arrays, and so shares no trial and no result with other jobs.
    given_inputs: bool = False
    # By name, the version of each rule that it may use.
    rules: Mapping[str, int] = field(default_factory=dict)
    project: str = DEFAULT_PROJECT
    first_hint: Json | None = None
    # Whatever its budget was, a best answers it: it is for a TVM that no search can run under.
    any_best: bool = False

    @property
    def slot(self) -> Slot:
        return Slot(self.workload.key, self.sizes, self.device.name, self.tvm_version, self.pack)


@dataclass(frozen=True)
class Task:
    """A claimed task. `id` and `attempt` together are its lease."""

    id: int
    attempt: int
    abandoned: int
    kind: TaskKind
    candidates: list[Candidate]
    job: str
    order: Order


@dataclass(frozen=True)
class Outcome:
    """How a trial ended."""

    status: TrialStatus
    message: str | None = None
    latency_ms: float | None = None
    timings_ms: tuple[float, ...] = ()
    contended: bool = False


class Build(Frozen):
    """What is known of a trial's kernel before it runs. The fields are those of a trial."""

    code: str | None = None
    resources: Resources | None = None
    facts: JsonValue = None
    counts: list[Json] | None = None


@dataclass(frozen=True)
class Rival:
    """The standing best that was in a final. The times are the winner's and its own, if they raced."""

    result: str
    winner_ms: float | None = None
    ms: float | None = None


@dataclass(frozen=True)
class Winner:
    """A finalist that passed every check, with its latency in the final if that was on a real device."""

    hint: Json
    latency_ms: float | None
    estimated_ms: float | None
    verified_on: Literal["device", "emulator"] | None
    script: str
    outputs: list[int]
    trace: list[Any] | None
    target: Json
    pass_config: Json
    source: str
    packing: dict[int, str] | None = None
    coverage: float | None = 1.0
    why_unchecked: str | None = None
    # The withdrawn results of the same script, at whose sizes it was checked too.
    cleared: list[str] | None = None
    contended: bool = False
    gain: float | None = None
