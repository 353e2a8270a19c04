"""The objects that cross the REST API, and the database's edge."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from decimal import ROUND_DOWN, Context
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from tunery_core import limits
from tunery_core.errors import BadInput

Json = dict[str, Any]
Target = str | Json
Size = Annotated[int, Field(ge=0, le=limits.BUFFER_ELEMENTS)]
Shape = dict[str, Size]
JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
TrialStatus = Literal["ok", "invalid", "build_error", "wrong_result", "crashed", "timeout"]

# Each may do all that those before it may.
Role = Literal["read", "submit", "admin"]

DEFAULT_PROJECT = "default"
Project = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
# In the place of a project's name.
ALL_PROJECTS = "*"
ProjectOrAll = Annotated[str, Field(pattern=r"^(\*|[A-Za-z0-9][A-Za-z0-9_.-]{0,63})$")]
Key = Annotated[str, Field(pattern=r"^[\w-]{1,128}$")]
# The one that the caller builds with. None is the server's.
TvmVersion = Annotated[str, Field(pattern=r"^[\w.+!-]{1,200}$")] | None

Item = TypeVar("Item")


class Frozen(BaseModel):
    """Unknown fields are ignored, so that an older client reads a newer server's replies."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Input(Frozen):
    """What a user writes. An unknown field is a typo, and is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            strange = any(e["type"] == "extra_forbidden" and len(e["loc"]) == 1 for e in error.errors())
            fields_there = f"; the fields are {', '.join(cls.model_fields)}" * strange
            raise BadInput(describe_errors(error.errors()) + fields_there) from None


def describe_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    return "; ".join(
        f"{'.'.join(map(str, error['loc']))}: {error['msg']}".removeprefix(": ") for error in errors
    )


def percentage(coverage: float) -> str:
    """To two digits, rounded down, so that a sample never reads as 100%."""
    share = Context(prec=2, rounding=ROUND_DOWN).create_decimal(str(coverage))
    return f"{share.scaleb(2):f}%"


class Question(Input):
    """Which hardware, which value of each symbolic dimension, and whether constants may be packed."""

    # Which hardware.
    target: Target = "auto"
    # A size for each symbolic dimension.
    shape: Shape | None = None
    # The target is a GPU that need not be here. Kernels are checked in the emulator, and never timed.
    emulate: bool = False
    # Allow kernels that want constant operands packed.
    pack: bool = False

    def question(self) -> Json:
        """These fields alone, for another kind of request about the same."""
        return {field: getattr(self, field) for field in Question.model_fields}


class ExplainRequest(Question):
    script: str


class BestRequest(Question):
    # The TVM that the caller builds with. By default, the server's.
    tvm_version: TvmVersion = None


class LookupRequest(BestRequest):
    scripts: list[str] = Field(max_length=limits.LOOKUP_SCRIPTS)


class SizesRequest(Input):
    """`workloads` are keys."""

    workloads: list[Key] = Field(max_length=limits.LOOKUP_SCRIPTS)
    target: Target = "auto"
    emulate: bool = False
    tvm_version: TvmVersion = None


class ResultIds(Input):
    ids: list[Key] = Field(max_length=limits.PAGE_SIZE)


class JobOptions(BestRequest):
    """A best under `tvm_version` answers the job. A search always runs under the server's TVM."""

    project: Project | None = None
    # The most candidates to try, counting those already stored.
    trials: int | None = Field(default=None, ge=1, le=limits.TRIALS)
    # Begin no trial after workers have spent this long on the job.
    seconds: float | None = Field(default=None, gt=0, le=limits.SECONDS)
    # Try exactly these.
    hints: list[Json] | None = Field(default=None, min_length=1, max_length=limits.TRIALS)
    # Search afresh. The standing best still enters the final.
    retune: bool = False
    # Higher runs first.
    priority: int = Field(default=0, ge=-100, le=100)


class JobRequest(JobOptions):
    # TVMScript, with one function.
    script: str


class BatchRequest(JobOptions):
    scripts: list[str] = Field(min_length=1, max_length=limits.LOOKUP_SCRIPTS)


class BriefResult(Frozen):
    """A result without its scripts and its source."""

    id: str
    # The workload's key.
    workload: str
    device: str
    shape: dict[str, int]
    rule: str
    # It includes its rule and any `groups`, and is accepted as it is returned.
    hint: Json
    # The median in the first final that it won: with a warm cache on a CPU, and a cold one on a GPU. Null if
    # emulated.
    latency_ms: float | None
    # The cost model's estimate, which is no timing.
    estimated_ms: float | None
    # Null for a plan, which the emulator couldn't check.
    verified_on: Literal["device", "emulator"] | None
    # The share of the output that was compared: below 1 where the emulator ran a sample. A plan has none.
    coverage: float | None = None
    # For a plan, the reason.
    why_unchecked: str | None = Field(default=None, repr=False)
    # The positions of the parameters that it writes. A scheduled script may hide them behind views.
    outputs: list[int] = Field(repr=False)
    # The TVM target that it is compiled for.
    target: Json = Field(repr=False)
    # TVM's pass configuration for it.
    pass_config: Json = Field(repr=False)
    tvm_version: str
    # The version of the checks that it passed.
    checks_version: int = Field(default=1, repr=False)
    # It was timed on a busy machine only.
    contended: bool = False
    # Who gave the inputs that it was timed on. It answers their lookups alone.
    owner: str | None = None

    @property
    def sampled(self) -> bool:
        return self.coverage is not None and self.coverage < 1


class Result(BriefResult):
    """A workload's winning schedule, on one device and at one shape."""

    # The scheduled TVMScript: the very text that was checked.
    script: str = Field(repr=False)
    # Its workload's canonical script, from which follow the sizes that it is valid for.
    definition: str | None = Field(default=None, repr=False)
    # TVM's JSON trace from `definition` to `script`. Null where stock TVM can't replay it.
    trace: list[Any] | None = Field(repr=False)
    # The generated assembly, or CUDA.
    source: str = Field(repr=False)
    # By the parameter's position, the TVMScript that packs it. The latency leaves these out.
    packing: dict[int, str] | None = Field(default=None, repr=False)

    def brief(self) -> BriefResult:
        return BriefResult.model_validate(dict(self))


class ListedJob(Frozen):
    """A job whose `best` may be brief."""

    id: str
    status: JobStatus
    project: str = DEFAULT_PROJECT
    workload: str
    # The function's name.
    name: str
    device: str
    shape: dict[str, int]
    pack: bool
    # It is timed on its sender's own inputs.
    given_inputs: bool = False
    # It was answered from the database.
    cached: bool
    # Who first asked, or `local`.
    sender: str
    # The highest that any caller gave.
    priority: int
    # How many requests share it.
    callers: int
    # This job's own trials, without those of earlier searches.
    trials_done: int
    trials_total: int
    # The fastest trial so far, which has yet to pass the final.
    leading_ms: float | None
    # Why it failed, or why its result was withdrawn or set aside.
    error: str | None
    # Why no live worker can take it.
    stalled: str | None = None
    # Its result.
    best: Result | BriefResult | None
    created_at: datetime
    # Null while it is in flight.
    finished_at: datetime | None = None

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")


class Job(ListedJob):
    """One request to tune a workload, on one device and at one shape."""

    best: Result | None

    def named(self, name: str, symbols: Iterable[str]) -> "Job":
        """As a caller who joined it calls the function and its symbols."""
        shape = dict(zip(symbols, self.shape.values(), strict=True))
        best = self.best and self.best.model_copy(update={"shape": shape})
        return self.model_copy(update={"name": name, "shape": shape, "best": best})

    def brief(self) -> ListedJob:
        return ListedJob.model_validate(dict(self) | {"best": self.best and self.best.brief()})


class Batch(Frozen):
    """Jobs in the order of their scripts.

    It is `running` until all have ended. Then it is `failed` if one failed, `cancelled` if one was cancelled
    or deleted, and otherwise `succeeded`.
    """

    id: str
    status: JobStatus
    jobs: list[ListedJob]


class Resources(Frozen):
    """What a GPU kernel takes: per thread, but shared memory per block. Local memory includes spills."""

    registers: int
    spill_bytes: int
    local_bytes: int
    shared_bytes: int


class Footprint(Frozen):
    """`code` is a hash of the source and the launches. For a CPU, it is the script's."""

    code: str | None = None
    resources: Resources | None = None


class Trial(Frozen):
    """One hint that was tried."""

    id: int
    rule: str
    hint: Json
    # `invalid`: the hint doesn't fit. `build_error`: scheduling or compiling failed, or the emulator doesn't
    # know a construct. `wrong_result`: a check failed. `crashed`: the kernel killed its process, raised, or
    # caused a device error. `timeout`: compiling took over 60 s, or a run over 10 s plus ten times the
    # reference's time, or 300 s more in the emulator.
    status: TrialStatus
    # The median of `timings_ms`, for `ok` on a real device alone.
    latency_ms: float | None
    estimated_ms: float | None
    timings_ms: list[float]
    # The machine was busy.
    contended: bool = False
    # The cause, for any status but `ok`; or a note, such as whose code it shares.
    message: str | None
    worker: str
    versions: dict[str, str]
    # A hash of its code.
    code: str | None = None
    # On a GPU, the most `registers`, `spill_bytes`, `local_bytes` and `shared_bytes` of any of its kernels.
    resources: Resources | None = None
    # Whatever its rule has to tell about the schedule.
    facts: JsonValue = None
    # What its estimate was worked out from: for each kernel or loop nest, the counts of the cost model.
    counts: list[Json] | None = None


class Workload(Frozen):
    """`name` and `symbols` are as the sender spelled them; `script` is canonical."""

    key: str
    name: str
    symbols: tuple[str, ...]
    script: str


class Worker(Frozen):
    """A process that runs trials for one device."""

    id: str
    device: str
    versions: dict[str, str]
    # It takes emulated jobs.
    emulates: bool
    # What its child is cut off from; None until that has started.
    confinement: list[str] | None
    # The job in hand.
    job: str | None
    # It was heard from in the last 15 s.
    alive: bool
    # It takes no more tasks, and exits after the one in hand.
    draining: bool = False
    seen_at: datetime


class Lookup(Frozen):
    """`elsewhere` says of each miss where there is a result, if anywhere. `tvm_version` is the server's."""

    results: list[Result | None]
    elsewhere: list[str | None]
    tvm_version: str


class Unserved(Frozen):
    """By id, why a result is withdrawn or set aside; and the ids that mean nothing here."""

    reasons: dict[str, str]
    unknown: list[str]


class TunedSizes(Frozen):
    """For each workload, its best at every size that has one. `kind` is the device's, if one is known."""

    kind: str | None
    results: list[list[Result]]
    # The server's.
    tvm_version: str | None = None


class Exportable(Frozen):
    """A workload's best on one device, at its largest shape, and what might stand in for it in an export."""

    workload: Workload
    # Its function as senders wrote it.
    spellings: list[str]
    shape: dict[str, int]
    other_shapes: int
    best_ms: float | None
    # The best if that has a trace, or else the fastest result that has one.
    traced: Result | None
    # The hints that passed their trials, the fastest first.
    passed: list[Json]
    # Those of earlier jobs that were given their hints, and whose winner has a trace.
    compared: list[Json]


class Page(Frozen, Generic[Item]):
    items: list[Item]
    next: str | None


def every_item(page_after: Callable[[str | None], Page[Item]], most: int | None = None) -> list[Item]:
    page = page_after(None)
    items = list(page.items)
    while page.next is not None and (most is None or len(items) < most):
        page = page_after(page.next)
        items += page.items
    return items[:most]
