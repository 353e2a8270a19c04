"""The objects that cross the REST API for the upkeep of a team's database: access, history and the fleet."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.wire import Frozen, Input, Job, Json, ProjectOrAll, Result, Role, Target

AuditAction = Literal[
    "token_create", "token_revoke", "withdraw", "delete", "prune", "load", "device", "drain"
]
# What made another result the best.
Cause = Literal["final", "withdrawal", "load"]


class TokenRequest(Input):
    """`name` is the user's. Tokens of one name have one share of the workers.

    Without `projects`, an admin's token has those of its maker, and any other the maker's default project.
    """

    name: str = Field(pattern=r"^\w[\w .@+-]{0,63}$")
    role: Role
    projects: list[ProjectOrAll] | None = Field(default=None, min_length=1, max_length=limits.PROJECTS)
    expires_in_days: float | None = Field(default=None, gt=0, le=36500)


class Token(Frozen):
    """Only the reply that makes a token has its `secret`."""

    id: str
    name: str
    role: Role
    projects: list[str]
    created_at: datetime
    expires_at: datetime | None
    # To within a minute.
    last_used_at: datetime | None
    revoked_at: datetime | None
    secret: str | None = Field(default=None, repr=False)


class Identity(Frozen):
    """Who is asking. `project` takes their jobs that name none; there is none if they must choose."""

    name: str
    role: Role
    projects: list[str]
    project: str | None


class AuditEntry(Frozen):
    id: int
    created_at: datetime
    actor: str
    action: AuditAction
    detail: str


class WithdrawRequest(Input):
    reason: str = Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")


class Withdrawal(Frozen):
    """What stands in for a withdrawn result now, and the job that picks anew among the other trials."""

    best: Result | None
    job: Job


class PruneRequest(Input):
    older_than_days: float = Field(ge=0, le=36500)


class Pruned(Frozen):
    trials: int


class Deleted(Frozen):
    """How many of each went."""

    jobs: int
    trials: int
    results: int


class Change(Frozen):
    """A new best, and the one that it replaced. The times are from one final; null where they met in none."""

    id: int
    created_at: datetime
    project: str
    workload: str
    name: str
    shape: dict[str, int]
    pack: bool
    device: str
    tvm_version: str
    cause: Cause
    result: str
    hint: Json
    latency_ms: float | None
    replaced: str
    replaced_hint: Json
    replaced_ms: float | None
    speedup: float | None


class StaleRequest(Input):
    target: Target = "auto"
    emulate: bool = False
    project: list[ProjectOrAll] | None = Field(default=None, max_length=limits.PROJECTS)
    limit: int = Field(default=100, ge=1, le=limits.PAGE_SIZE)
    cursor: str | None = Field(default=None, pattern=r"^[ -~]*$")


class Stale(Frozen):
    """What a project has tuned, and a device lacks under today's TVM and rules.

    `why` says what differs for the nearest result, which is on `device` under `tvm_version`.
    """

    project: str
    workload: str
    name: str
    shape: dict[str, int]
    pack: bool
    why: Literal["rules", "tvm", "device", "withdrawn"]
    device: str | None
    tvm_version: str | None


class ListedDevice(Device):
    # It is meant where several of its kind fit a target.
    default: bool
    # It takes no jobs, and only its name means it.
    retired: bool


class DeviceRequest(Input):
    """What is left out stays as it is."""

    default: bool | None = None
    retired: bool | None = None


class FitRequest(Input):
    target: Target = "auto"
    # Go back to the typical constants.
    reset: bool = False


class Constant(Frozen):
    """`uncertainty` is one standard error, as a factor."""

    typical: float
    fitted: float
    uncertainty: float


class Fit(Frozen):
    """The constants that the timings move. Each pair is with the typical constants, and with these."""

    device: str
    timings: int
    constants: dict[str, Constant]
    # Geometric means: the factor by which an estimate is off; and the speed of a workload's first-ranked
    # hint, as a share of its fastest's.
    error: tuple[float, float] | None = None
    first_ranked: tuple[float, float] | None = None
