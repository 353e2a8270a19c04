"""A result's machine code, as a library on disk that later processes load again."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tunery.pytorch import store
from tunery_backends.calling import nearest
from tunery_backends.guard.arguments import size_places
from tunery_backends.guard.entry import Guard
from tunery_backends.registry import backend_of
from tunery_backends.verified import Verified
from tunery_core.errors import Error
from tunery_core.nodes import PrimFunc
from tunery_core.packing import packs_of, without_packers
from tunery_core.wire import Result
from tunery_models.lowering import last_line

Function = Callable[..., Any]


@dataclass(frozen=True)
class Packer:
    # Takes the weights, and a vector of this length and dtype to fill.
    run: Function
    length: int
    dtype: str


@dataclass(frozen=True)
class Loaded:
    run: Function
    # By the position of each parameter that it takes packed.
    packers: Mapping[int, Packer]


def load(results: Sequence[Result]) -> Loaded:
    """Of one function. With several, each call runs the one that was tuned for the nearest sizes."""
    each = {tuple(result.shape.values()): _Library(result) for result in results}
    first, *others = each.values()
    if others:
        return Loaded(nearest({tuned: own.function("main") for tuned, own in each.items()}, first.places), {})
    packers = {at: Packer(first.function(at), *packed) for at, packed in first.packed.items()}
    return Loaded(first.function("main"), packers)


class _Library:
    def __init__(self, result: Result) -> None:
        self._result = result
        self._key = result.script, result.definition, result.target, result.pass_config, result.shape
        self.places, self.packed = store.remembered(store.path_for(*self._key, suffix=".pickle"), self._facts)

    def function(self, name: str | int) -> Function:
        """`main`, or the packer of the parameter at a position."""
        path, shipping = (
            store.path_for(*self._key, name, suffix=".so"),
            backend_of(self._result.target).shipping,
        )
        try:
            if not path.exists():
                with store.writing(path) as draft:
                    func, guard = self._functions[name]
                    shipping.write_library(self._result, func, replace(guard, any_byte=True), draft)
            if path not in _LOADED:
                _LOADED[path] = shipping.load_library(path, _pytorchs_own())
        except (RuntimeError, OSError) as error:
            path.unlink(missing_ok=True)
            raise Error(
                f"its library can't be built, which takes a C compiler: {last_line(error)}"
            ) from error
        return _LOADED[path]["main"]

    @functools.cached_property
    def _verified(self) -> Verified:
        return Verified.of(self._result)

    def _facts(self) -> tuple[list[tuple[int, int | None]], dict[int, tuple[int, str]]]:
        packed = {pack.position: (pack.length, pack.dtype) for pack in packs_of(self._verified.scheduled)}
        return list(size_places(self._verified.guard.params).values()), packed

    @functools.cached_property
    def _functions(self) -> dict[str | int, tuple[PrimFunc, Guard]]:
        func, guard = self._verified.scheduled, self._verified.guard
        if not (packs := packs_of(func)):
            return {"main": (func, guard)}
        main = without_packers(func, packs)
        packers = {pack.position: (pack.function, Guard(list(pack.function.params), [1])) for pack in packs}
        return {"main": (main, Guard(list(main.params), guard.written)), **packers}  # type: ignore[dict-item]


_LOADED: dict[Any, Any] = {}


@functools.cache
def _pytorchs_own() -> Any:
    """A symbol that is looked up here is found in whichever OpenMP runtime PyTorch has loaded."""
    return ctypes.CDLL(torch._C.__file__)
