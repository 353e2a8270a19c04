"""What a worker asks of its child.

Each call says all that it needs, but for a caller's own inputs, which every new child is given first.
"""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ConfigDict, JsonValue

from tunery_backends.registry import BACKENDS
from tunery_core.devices import Device
from tunery_core.plans import Candidate, Plan, RuleInfo
from tunery_core.sandbox.calls import Call
from tunery_core.shapes import Sizes
from tunery_core.wire import Footprint, Frozen, Json, Result

# Any function can have inputs of a plain kind. A hazard is for the arithmetic that it concerns.
PlainKind = Literal["random", "integers", "negative", "positive", "fractional", "large", "tied"]
InputKind = PlainKind | Literal["nan", "cancelling", "reciprocal"]


class Nothing(Frozen):
    pass


class Subject(Frozen):
    """A workload at one shape, on one device. With `pack`, its hints may pack constant operands."""

    script: str
    sizes: Sizes
    device: Device
    pack: bool = False
    given_inputs: bool = False


class Case(Frozen):
    """One set of inputs. With `given`, the caller's own take the place of those that were generated."""

    kind: InputKind
    sizes: Sizes
    given: bool = False


class Given(Frozen):
    """The caller's own inputs, by position, as a file from `numpy.savez`."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    arrays: bytes


class Cases(Frozen):
    for_all: list[Case]
    for_finalists: list[Case]


class Kernel(Frozen):
    """A `draft` may be compiled from the schedule that printed its script, which saves parsing that."""

    script: str
    pass_config: Json
    draft: bool = False

    def as_draft(self, device: Device) -> "Kernel":
        return self.model_copy(update={"draft": BACKENDS[device.kind].on_host})


class Candidates(Frozen):
    ranked: list[Candidate]


class Hinted(Frozen):
    subject: Subject
    hint: Json


class Hints(Frozen):
    subject: Subject
    hints: list[Json]


class Scheduled(Frozen):
    """The kernel, or why the hint is invalid."""

    kernel: Kernel | None = None
    facts: JsonValue = None
    counts: list[Json] | None = None
    invalid: str | None = None


class Kernels(Frozen):
    subject: Subject
    kernels: list[Kernel]


class Footprints(Frozen):
    each: list[Footprint]


class Preparation(Frozen):
    subject: Subject
    case: Case


class Prepared(Frozen):
    """How long the reference and the comparison take, from which a kernel's time limit follows."""

    seconds: float


class Check(Frozen):
    """The answer is for the case that fares worst."""

    subject: Subject
    cases: list[Case]
    kernel: Kernel


class Verdict(Frozen):
    """What is `wrong`; or the share of the output that was compared; or why nothing could be."""

    wrong: str | None = None
    coverage: float | None = None
    why_unchecked: str | None = None


def weakest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: verdict.coverage or 0)


class Race(Kernels):
    """Times the kernels in turn, `rounds` times over; but only once if slower than `hopeless_ms`."""

    rounds: int
    round_ms: float
    hopeless_ms: float | None = None


class Timings(Frozen):
    milliseconds: list[list[float]]


class Artifacts(Frozen):
    outputs: list[int]
    trace: list[Any] | None
    packing: dict[int, str] | None


class Sources(Frozen):
    each: list[str]


class Library(Frozen):
    result: Result
    name: str
    parameters: tuple[str, ...]


class Archive(Frozen):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    zip: bytes


class Versions(Frozen):
    versions: dict[str, str]
    rules: list[RuleInfo]


PROBE = Call("probe", Device, Nothing)
VERSIONS = Call("versions", Nothing, Versions)
GIVE = Call("give", Given, Nothing)
PLAN = Call("plan", Subject, Plan)
ESTIMATE = Call("estimate", Hints, Candidates)
CASES = Call("cases", Subject, Cases)
PREPARE = Call("prepare", Preparation, Prepared)
SCHEDULE = Call("schedule", Hinted, Scheduled)
COMPILE_AHEAD = Call("compile_ahead", Hints, Nothing)
BUILD = Call("build", Kernels, Footprints)
CHECK = Call("check", Check, Verdict)
RACE = Call("race", Race, Timings)
ARTIFACTS = Call("artifacts", Hinted, Artifacts)
SOURCES = Call("sources", Kernels, Sources)
LIBRARY = Call("library", Library, Archive)
FORGET = Call("forget", Nothing, Nothing)
