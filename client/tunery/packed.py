"""A built result that takes its constant operands packed, and packs them."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import tirx

from tunery.kernel import Kernel, build, guarded
from tunery.result import Result
from tunery_backends.guard.entry import Guard
from tunery_backends.registry import backend_of
from tunery_backends.verified import Verified
from tunery_core.errors import BadInput
from tunery_core.ir import numpy_dtype
from tunery_core.packing import Pack, packs_of
from tunery_core.tensors import Array

_LAYOUT_NUMBERS = 65_521
_LINE_BYTES = 64


@dataclass(frozen=True)
class PackedArray:
    length: int
    dtype: str

    @classmethod
    def of(cls, pack: Pack) -> "PackedArray":
        """Unused elements at its end number the layout: a length survives copies, and the host sees it."""
        digest = hashlib.sha256(pack.function.script().encode()).digest()
        return cls(pack.length + 1 + int.from_bytes(digest) % _LAYOUT_NUMBERS, pack.dtype)

    def zeros(self) -> Array:
        """At the start of a cache line, so that no vector of a CPU's straddles two."""
        dtype = numpy_dtype(self.dtype)
        memory = np.zeros(self.length * dtype.itemsize + _LINE_BYTES, np.uint8)
        return memory[-memory.ctypes.data % _LINE_BYTES :][: self.length * dtype.itemsize].view(dtype)


class PackedKernel:
    """`packs` has, by position, the `length` and `dtype` of each array that it takes packed."""

    def __init__(self, result: Result) -> None:
        self.packs: dict[int, PackedArray] = {}
        self._packers: dict[int, Kernel] = {}
        verified = Verified.of(result, result.parameters)
        params, names = list(verified.guard.params), list(verified.names)
        self._positions = range(len(params))
        if not result.packing:
            self._kernel = build(result)
            return
        packs, packers = packs_of(verified.scheduled), []
        for pack in packs:
            array = self.packs[pack.position] = PackedArray.of(pack)
            packed = tirx.decl_buffer([array.length], array.dtype)
            packers.append(Guard([params[pack.position], packed], [1]))
            params[pack.position] = packed
            names[pack.position : pack.position + 1] = [
                f"{n}, as this kernel packs it" for n in names[pack.position :][:1]
            ]
        guard = replace(verified.guard, params=params)
        main, *packing = backend_of(result.target).running.load_packed(
            result, verified.scheduled, guard, packers
        )
        self._kernel = guarded(guard, main, names)
        for pack, own, execute in zip(packs, packers, packing, strict=True):
            self._packers[pack.position] = guarded(own, execute, ["array", "out"])

    def __call__(self, *arguments: Any) -> None:
        self._kernel(*arguments)

    def pack(self, position: int, array: Any, out: Any = None) -> Any:
        """What to pass for the parameter at `position`: `array` itself, if that needs no packing.

        Otherwise it is a new NumPy array, or `out`, which an array on a GPU needs.
        """
        if position not in self._positions:
            raise BadInput(f"the kernel has parameters 0 to {self._positions[-1]}, and none at {position!r}")
        if position not in self.packs:
            return array
        pack = self.packs[position]
        packed = pack.zeros() if out is None else out
        try:
            self._packers[position](array, packed)
        except BadInput as error:
            raise BadInput(f"packing parameter {position}: {error}") from None
        return packed
