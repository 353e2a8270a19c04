"""What the API asks of its child process, which has TVM so that the API need not."""

from tunery_backends.targets import Wanted
from tunery_core.devices import Device
from tunery_core.plans import Explanation, RuleInfo
from tunery_core.sandbox.calls import Call
from tunery_core.script.source import Prepared
from tunery_core.shapes import Sizes
from tunery_core.wire import Frozen, Json, Target, Workload


class Script(Frozen):
    source: Prepared
    shape: dict[str, int]
    spare_names: bool


class Reading(Frozen):
    workload: Workload
    sizes: Sizes


class OnDevice(Reading):
    device: Device
    pack: bool


class Parameter(Frozen):
    dtype: str
    # None for a scalar, which has a `size` if it is a symbolic dimension.
    shape: tuple[int, ...] | None
    size: int | None
    read: bool
    written: bool
    # Of an array of indices: the start and the stop of the values that are safe.
    allowed: tuple[int, int] | None = None


class Profile(Frozen):
    """An analysis with no plan: `explanation` has no hints."""

    explanation: Explanation
    parameters: list[Parameter]


class Hints(Frozen):
    hints: list[Json]
    # The rules of other packages that workers have. The server need not have them.
    plugins: list[RuleInfo]


class Completed(Frozen):
    hints: list[Json]
    # Whether any of them wants an operand packed.
    packs: bool


class Nothing(Frozen):
    pass


class Rules(Frozen):
    rules: list[RuleInfo]


class NamedTarget(Frozen):
    target: Target


class Described(Frozen):
    wanted: Wanted | None


READ = Call("read", Script, Reading)
EXPLAIN = Call("explain", OnDevice, Explanation)
PROFILE = Call("profile", OnDevice, Profile)
COMPLETE_HINTS = Call("complete_hints", Hints, Completed)
RULES = Call("rules", Nothing, Rules)
DESCRIBE_TARGET = Call("describe_target", NamedTarget, Described)
