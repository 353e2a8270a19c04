"""Runs kernels on this process's CPU, with a warm cache."""

import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tunery_core.errors import WrongResult
from tunery_core.tensors import Array, as_tensor

if TYPE_CHECKING:
    from tunery_core.packing import Pack

# NumPy's arrays begin this far into a cache line, and a kernel is timed as its callers will run it.
_LINE_BYTES, _OFFSET_BYTES = 64, 16
# Around each buffer. All bits set is a NaN, so a read beyond the end shows in the result too.
_GUARD_BYTES = 4096
_GUARD = 0xFF
# So long a call needs no run of its own to warm the cache, if another kernel has just used the same arrays.
_LONG_SECONDS = 0.005


@dataclass(frozen=True, eq=False)
class Prepacked:
    """The modules of a function that packs its parameters. `main` takes the packed arrays in their places."""

    main: Any
    packers: Mapping["Pack", Any]


def _guarded(shape: tuple[int, ...], dtype: Any, offset: int = _OFFSET_BYTES) -> Array:
    """Zeros. Their `base` holds the guards too."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * _GUARD_BYTES + _LINE_BYTES, np.uint8)
    start = _GUARD_BYTES + (offset - memory.ctypes.data) % _LINE_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


def _guards(array: Array) -> tuple[Array, Array]:
    memory: Any = array.base
    start = array.ctypes.data - memory.ctypes.data
    return memory[:start], memory[start + array.nbytes :]


def _check_guards(array: Array, name: str) -> None:
    if any((guard != _GUARD).any() for guard in _guards(array)):
        raise WrongResult(f"it wrote outside {name}")


class CpuRunner:
    # TVM puts a small "global" buffer on the stack, and a "local" one on the heap.
    register_scope = "global"
    in_place = True

    def __init__(self) -> None:
        self._own: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._copies: dict[tuple[Any, ...], Array] = {}
        self._tensors: list[Any] = []
        self._warm: Any = None

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """An array that `run` uses in place."""
        array = _guarded(shape, dtype)
        self._own[id(array)] = array
        return array

    def run(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        arrays = {(p, a.shape, a.dtype): a for p, a in enumerate(arguments) if isinstance(a, np.ndarray)}
        # Memory is used again, since touching new pages costs more than most kernels do.
        self._tensors = []
        self._copies = {key: copy for key, copy in self._copies.items() if key in arrays}
        after = list(arguments)
        for key, values in arrays.items():
            if id(values) not in self._own:
                if key not in self._copies:
                    self._copies[key] = _guarded(values.shape, values.dtype)
                after[key[0]] = self._copies[key]
                np.copyto(self._copies[key], values)
            for guard in _guards(after[key[0]]):
                guard.fill(_GUARD)
        self._tensors = [as_tensor(value) if isinstance(value, np.ndarray) else value for value in after]
        main, tensors = self._bound(module)
        main["main"](*tensors)
        self._warm = module
        for position, *_ in arrays:
            _check_guards(after[position], f"parameter {position}")
        return after

    def _bound(self, module: Any) -> tuple[Any, list[Any]]:
        """What is timed, and its arguments."""
        if not isinstance(module, Prepacked):
            return module, self._tensors
        tensors = list(self._tensors)
        for pack, packer in module.packers.items():
            # As `kernel.pack` aligns it. What the packer leaves unwritten must not matter.
            packed = _guarded((pack.length,), pack.dtype, 0)
            memory: Any = packed.base
            memory.fill(_GUARD)
            tensors[pack.position] = as_tensor(packed)
            packer["main"](self._tensors[pack.position], tensors[pack.position])
            _check_guards(packed, f"the packed form of parameter {pack.position}")
        return module.main, tensors

    def timer(self, module: Any) -> Callable[[int], float]:
        # Imported here, since this package must load on a GPU machine that has no TVM.
        import tvm

        timed, tensors = self._bound(module)
        main, fastest = timed["main"], math.inf

        def seconds_per_call(calls: int) -> float:
            nonlocal fastest
            # Packed arrays are each kernel's own.
            is_long = _LONG_SECONDS <= fastest < math.inf and not isinstance(module, Prepacked)
            warm, self._warm = self._warm is module, module
            if is_long or (warm and calls == 1):
                start = time.perf_counter()
                for _ in range(calls):
                    main(*tensors)
                seconds = (time.perf_counter() - start) / calls
            else:
                # TVM makes one more call first, which warms the cache.
                seconds = float(
                    timed.time_evaluator("main", tvm.cpu(), number=calls, repeat=1)(*tensors).mean
                )
            fastest = min(fastest, seconds)
            return seconds

        return seconds_per_call
