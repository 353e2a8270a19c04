"""The entries of a dump, in the order in which they come. Times are seconds since 1970.

Dumps are kept for years: a new field needs a default, and any other change a new `FORMAT`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from tunery_core import limits
from tunery_core.devices import EMULATED, Device
from tunery_core.errors import BadInput
from tunery_core.hint_json import group_hints
from tunery_core.races import Races
from tunery_core.script.screen import screen
from tunery_core.tuned_models import ModelDescription, StoredKernel
from tunery_core.wire import DEFAULT_PROJECT, Frozen, Input, Json, Project, Resources, Size, TrialStatus

FORMAT = 1


def _with_rule(hint: Json) -> Json:
    if not isinstance(hint.get("rule"), str):
        raise ValueError("a hint needs a `rule`")
    try:
        group_hints(hint)
    except BadInput as error:
        raise ValueError(error.cause) from None
    return hint


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("the text holds a NUL character")
    return text


Text = Annotated[str, Field(max_length=limits.REQUEST_BYTES), AfterValidator(_storable)]
Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_storable)]
Id = Annotated[str, Field(pattern=r"^[0-9a-z]{1,64}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Moment = Annotated[float, Field(ge=0, le=1e11)]
Duration = Annotated[float, Field(ge=0)]
Hint = Annotated[Json, AfterValidator(_with_rule)]


class DeviceEntry(Input):
    kind: Literal["device"]
    device: Device

    @model_validator(mode="after")
    def _named(self) -> Self:
        if not 0 < len(_storable(self.device.name)) <= 200:
            raise ValueError("a device's name has 1 to 200 characters")
        return self


class LaterName(Input):
    name: Name
    symbols: list[Text]
    created_at: Moment


class WorkloadEntry(Input):
    """As one project has it. `sizes` are those of a job, since a script can be checked only at some shape."""

    kind: Literal["workload"]
    key: Id
    project: Project = DEFAULT_PROJECT
    name: Name
    symbols: list[Text]
    sizes: list[Size]
    script: Text
    spellings: list[Text] = Field(max_length=limits.SPELLINGS)
    created_at: Moment
    later_names: list[LaterName] = Field(default_factory=list)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(len(later.symbols) != len(self.symbols) for later in self.later_names):
            raise ValueError("a workload has as many symbols under each of its names")
        return self


class StoredResult(Input):
    """`best` has False if it is the best for those who don't allow packing, and True for those who do."""

    id: Id
    hint: Hint
    latency_ms: Duration | None
    estimated_ms: Duration | None
    verified_on: Literal["device", "emulator"] | None
    # A dump that lacks it is from before anything was sampled.
    coverage: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default_factory=lambda fields: 1.0 if fields.get("verified_on") else None
    )
    why_unchecked: Text | None = None
    script: Text
    outputs: list[Count]
    trace: list[Any] | None
    target: Json
    pass_config: Json
    source: Text
    packing: dict[int, Text] | None
    created_at: Moment
    checks_version: Count = 1
    contended: bool = False
    gain: Annotated[float, Field(gt=0)] | None = None
    cleared: list[Id] | None = None
    withdrawn: Text | None
    set_aside: Text | None = None
    best: list[bool] = Field(max_length=2)


class Cancellation(Input):
    by: Name
    # They stopped the job, and did not just take back their own requests.
    for_all: bool
    at: Moment


class JobEntry(Input):
    """A job that has ended, with its result."""

    kind: Literal["job"]
    id: Id
    project: Project = DEFAULT_PROJECT
    workload: Id
    sizes: list[Size]
    device: Name
    tvm_version: Name
    pack: bool
    rules_version: Count
    rules: dict[Name, Count] = Field(default_factory=dict)
    name: Name
    symbols: list[Text]
    trials: Count
    seconds: Duration | None
    hints: list[Hint] | None
    retune: bool
    given_inputs: bool = False
    priority: int = Field(ge=-100, le=100)
    sender: Name
    status: Literal["succeeded", "failed", "cancelled"]
    trials_total: Count
    trials_before: Count = 0
    pruned: Count | None
    searched: Count | None
    error: Text | None
    created_at: Moment
    started_at: Moment | None
    worked: float
    ended_at: Moment
    cancellations: list[Cancellation] | None = None
    result: StoredResult | None
    races: Races | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        result, timed = self.result, not self.device.endswith(EMULATED)
        if len(self.sizes) != len(self.symbols):
            raise ValueError("a job has a size for each symbol")
        if (result is not None) != (self.status == "succeeded"):
            raise ValueError("a job has a result if it succeeded, and only then")
        if result and not timed == (result.verified_on == "device") == (result.latency_ms is not None):
            raise ValueError("a real device's result is verified and timed on it, and no other result is")
        if result and (result.coverage or 1) < 1 and result.verified_on != "emulator":
            raise ValueError("only the emulator checks a sample")
        if result and result.packing and False in result.best:
            raise ValueError("a result that packs can't be the best for those who don't allow packing")
        if result and result.best and self.given_inputs:
            raise ValueError("a result for its sender's own inputs is nobody else's best")
        return self

    @property
    def stands_in(self) -> bool:
        """It only carries a result whose own job is another project's, or was deleted."""
        return self.result is not None and self.result.id == self.id

    @property
    def schedule(self) -> tuple[object, ...]:
        """What two jobs have in common if they have one result."""
        return self.workload, self.sizes, self.device, self.tvm_version, self.result and self.result.script

    def screen(self) -> None:
        if (result := self.result) is not None:
            for script in (result.script, *(result.packing or {}).values()):
                screen(f"result {result.id}", script, result.target)


class TrialEntry(Input):
    """`pruned` is its job's. It is left out where the loading side has pruned that job otherwise."""

    kind: Literal["trial"]
    job: Id
    pruned: Count | None
    hint: Hint
    status: TrialStatus
    latency_ms: Duration | None
    estimated_ms: Duration | None
    timings_ms: list[Duration]
    contended: bool = False
    message: Text | None
    code: Text | None
    resources: Resources | None
    facts: JsonValue
    counts: list[Json] | None = None
    worker: Text
    versions: dict[str, str]
    created_at: Moment


class ModelEntry(ModelDescription):
    """One tuning of a model that has ended. The jobs that it names need not be in the dump."""

    kind: Literal["model"]
    id: Id
    project: Project
    sender: Name
    status: Literal["succeeded", "failed", "cancelled"]
    kernels: list[StoredKernel] = Field(max_length=limits.MODEL_KERNELS)
    created_at: Moment
    updated_at: Moment

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.check_points(self.kernels)
        if self.device.endswith(EMULATED) and any(kernel.latency_ms is not None for kernel in self.kernels):
            raise ValueError("nothing is timed for an emulated device")
        return self


Entry = Annotated[
    DeviceEntry | WorkloadEntry | JobEntry | TrialEntry | ModelEntry, Field(discriminator="kind")
]


class LoadRequest(Input):
    """With `check`, the entries' scripts are checked and nothing is stored."""

    entries: list[Entry] = Field(max_length=limits.PAGE_SIZE)
    check: bool = False


class Loaded(Frozen):
    """How many of each were new."""

    workloads: int = 0
    jobs: int = 0
    trials: int = 0
    results: int = 0
    bests: int = 0
    withdrawals: int = 0
    models: int = 0

    def __add__(self, other: "Loaded") -> "Loaded":
        return Loaded(**{field: count + getattr(other, field) for field, count in self})
