"""A result's functions, parsed. They come from a server, so each is screened first."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_backends.guard.entry import Definition, Guard
from tunery_backends.registry import backend_of
from tunery_core.coverage import why_a_plan
from tunery_core.errors import Error
from tunery_core.ir import find, roles
from tunery_core.nodes import PrimFunc
from tunery_core.script.parse import canonical_function, scheduled_function
from tunery_core.versions import tvm_version
from tunery_core.wire import Result


def check_buildable(result: Result) -> None:
    if result.verified_on is None:
        raise Error(
            f"result {result.id} is a plan, so it can't be built or saved; tune it on a GPU, or "
            f"emulate a smaller shape. It {why_a_plan(result)}"
        )
    if result.tvm_version != tvm_version():
        raise Error(
            f"result {result.id} was verified with TVM {result.tvm_version}, and this is {tvm_version()}"
        )
    if result.definition is None:
        raise Error(f"result {result.id} has no `definition` to check a call against; upgrade the server")


@dataclass(frozen=True, eq=False)
class Verified:
    definition: Definition
    # What the caller's script calls the parameters.
    names: list[str]

    @classmethod
    def of(cls, result: Result, names: Sequence[str] = ()) -> "Verified":
        check_buildable(result)
        assert result.definition is not None
        func, tuned = canonical_function(result.workload, result.definition), tuple(result.shape.values())
        return cls(
            Definition(func, scheduled_function(result), tuned, backend_of(result.target).kind), list(names)
        )

    @property
    def scheduled(self) -> PrimFunc:
        return self.definition.whole

    @property
    def threaded(self) -> bool:
        return any(loop.kind == tirx.ForKind.PARALLEL for loop in find(self.scheduled.body, tirx.For))

    @functools.cached_property
    def guard(self) -> Guard:
        params, stored = list(self.definition.func.params), roles(self.definition.func)[1]
        return Guard(params, [p for p, param in enumerate(params) if param in stored], self.definition)
