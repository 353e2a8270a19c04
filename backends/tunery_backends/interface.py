"""What a back end is. The tuner, `build()`, a saved kernel and a whole model all compile through it.

A server imports this without TVM or NumPy, so each part that needs them is loaded when it is first used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tunery_core.cost import CostModel
from tunery_core.devices import Device
from tunery_core.wire import Footprint, Json, Result

if TYPE_CHECKING:
    from tunery_backends.guard.entry import Guard
    from tunery_backends.verified import Verified
    from tunery_core.nodes import PrimFunc, Var
    from tunery_core.tensors import Argument, Array

# An attribute of a function in a model: it has its mends and index checks.
MENDED = "tunery.mended"
# Or a library that is linked into a program could have its kernel called by another one's `main`.
LINK_OPTIONS = ["-Wl,-Bsymbolic"]


class Runner(Protocol):
    """Puts arrays on a device, and runs and times a module there."""

    # The storage scope in which TVM lets a small buffer live in registers.
    register_scope: str
    # Does it run on the very arrays that `zeros` made? It runs on copies of any others.
    in_place: bool

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def run(self, module: Any, arguments: Sequence[Argument]) -> list[Argument]:
        """Returns every argument as the kernel left it, valid until the next call."""

    def timer(self, module: Any) -> Callable[[int], float]:
        """For the arguments of the last `run`: a function from a number of calls to seconds per call."""


class Executor(Protocol):
    """Calling `run` checks a caller's arguments, and then runs the function."""

    @property
    def run(self) -> Callable[..., Any]: ...


class Compiler(Protocol):
    # The options of TVM's passes that its kernels are compiled with. A result keeps them.
    PASS_CONFIG: Json
    # In TVMScript, a loop of `{length}` steps that run at once.
    PARALLEL_LOOP: str

    def lowered(
        self, func: PrimFunc, target: Json, pass_config: Json, emulated: bool = False
    ) -> Callable[[], Any]:
        """What is left to do to get a module. Threads may do that at once."""

    def source_of(self, module: Any) -> str: ...

    def footprint(self, module: Any, func: PrimFunc, sizes: Mapping[Var, int]) -> Footprint: ...

    def stock_tvm_miscompiles(self, func: PrimFunc) -> bool: ...

    def stock_target(self, device: Device, target: Json) -> Json:
        """With whatever MetaSchedule needs beyond a result's own `target`."""


class Running(Protocol):
    # After one of these, the process can't use the device again.
    FATAL: tuple[type[Exception], ...]

    def runner(self) -> Runner: ...

    def load(self, result: Result, verified: Verified) -> Executor: ...

    def load_packed(
        self, result: Result, func: PrimFunc, guard: Guard, packers: Sequence[Guard]
    ) -> list[Executor]:
        """The function without its packers, and then each of those."""


class Shipping(Protocol):
    def write_library(self, result: Result, func: PrimFunc, guard: Guard, path: Path) -> str:
        """`func` is the result's, or a part of that. Returns the generated source."""

    def load_library(self, path: Path, openmp: Any) -> Any:
        """A TVM module. Any threads that it needs are those of the C library `openmp`, if that has some."""

    def machine_check(self, target: Json, refusal: str) -> str:
        """Python for a loader. It imports `load_module`, and refuses a machine that can't run the library."""


class Models(Protocol):
    def for_model(self, func: PrimFunc, result: Result) -> PrimFunc:
        """A result's function, as TVM's own build must be given it."""

    def build_options(self, func: PrimFunc, result: Result) -> object:
        """Results can share a function only where these are equal."""

    def among_others(self, func: PrimFunc, results: Sequence[Result], in_model: bool) -> PrimFunc:
        """So that TVM's own build compiles this function as a trial would, and its neighbours as before."""

    def wrap_build(self) -> None:
        """From now on, TVM's build in this process heeds what `among_others` and `marked` say."""

    def unscheduled(self, func: PrimFunc) -> PrimFunc:
        """The same for a function that has no result."""

    def marked(self, mod: Any, target: Json | None) -> Any:
        """So that TVM's own build compiles all of a Relax module as a trial would."""

    def where_to_run(self, target: Any, functions: Iterable[Any] = ()) -> tuple[Any, Any] | None:
        """The TVM target and device on which this machine runs `functions` that were tuned for `target`."""

    def export(self, tuned: Any, path: Path) -> str:
        """Returns the generated source."""


class DeviceBackend(Protocol):
    """Its rules are `tunery_rules.registry`'s for its `kind`."""

    # As a Device names it, and as a TVM target does.
    kind: str
    target_kind: str
    # Of generated source: how a file's name ends, and what Pygments calls its language.
    suffix: str
    language: str
    # Do its kernels run on the host's cores? Then other programs disturb timings, and a script is its code.
    on_host: bool

    def cards(self) -> dict[str, Device]:
        """By uuid, this machine's devices that a worker takes for itself."""

    def why_no_card(self) -> str: ...

    def why_cards_are_unusable(self) -> str | None:
        """Where there are cards that should work, and don't."""

    def why_no_emulation(self) -> str | None: ...

    def versions(self, card: str | None) -> dict[str, str]:
        """Of its own tools, as a worker here would use them."""

    @property
    def costs(self) -> type[CostModel]: ...
    @property
    def compiler(self) -> Compiler: ...
    @property
    def running(self) -> Running: ...
    @property
    def shipping(self) -> Shipping: ...
    @property
    def models(self) -> Models: ...
