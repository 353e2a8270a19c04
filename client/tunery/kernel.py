"""A built result: its native checks, then its function."""

from collections.abc import Callable, Sequence

from tunery import calling
from tunery.executors import Executor, executor_for
from tunery.guard.arguments import size_places
from tunery.guard.entry import Guard
from tunery.result import Result
from tunery.verified import Verified
from tunery_core.errors import BadInput

Kernel = Callable[..., None]


def build(result: Result) -> Kernel:
    verified = Verified.of(result)
    return guarded(verified.guard, executor_for(result, verified), verified.names, verified.threaded)


def build_set(results: Sequence[Result]) -> Kernel:
    places = size_places(Verified.of(results[0]).guard.params)
    return calling.nearest({tuple(r.shape.values()): build(r) for r in results}, list(places.values()))


def guarded(guard: Guard, execute: Executor, names: Sequence[str], threaded: bool = False) -> Kernel:
    kernel = calling.checked(execute.run, names, guard.written, threaded, lambda _, cause: BadInput(cause))
    # It owns the code that runs.
    vars(kernel)["executor"] = execute
    return kernel
