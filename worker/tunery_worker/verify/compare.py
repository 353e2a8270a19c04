"""Compares an output with the reference, and says what is wrong in words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tunery_core.errors import WrongResult
from tunery_core.tensors import Array

# Small enough for the temporaries to stay in cache.
_CHUNK = 1 << 15


@dataclass(frozen=True)
class Expected:
    """`bound` is None for an exact match. Where it is not finite, correct kernels may differ freely."""

    values: Array
    bound: Array | None

    def part(self, index: tuple[Any, ...]) -> "Expected":
        return Expected(self.values[index], None if self.bound is None else self.bound[index])

    @property
    def decided(self) -> float:
        """The share of elements on which a kernel can be judged."""
        if self.bound is None:
            return 1.0
        # A NaN is required where it is certain, but any kernel might give it.
        values, bound = self.values.reshape(-1), self.bound.reshape(-1)
        parts = (slice(start, start + _CHUNK) for start in range(0, values.size, _CHUNK))
        judged = sum(np.count_nonzero(np.isfinite(bound[p]) & (values[p] == values[p])) for p in parts)
        return int(judged) / max(values.size, 1)


def same_bits(a: Array, b: Array) -> bool:
    kind = np.uint64 if a.nbytes % 8 == 0 else np.uint8
    return bool(
        np.array_equal(a.reshape(-1).view(np.uint8).view(kind), b.reshape(-1).view(np.uint8).view(kind))
    )


def fingerprint(array: Array) -> bytes:
    """128 bits, at the speed of memory: it reads one array where a comparison reads two or three."""
    # Imported here, since only the CPU's checks use it, and a GPU machine may lack it.
    import xxhash

    return xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)


def compare(name: str, got: Array, expected: Expected, before: Array, origin: Sequence[int] = ()) -> None:
    """`before` is what the buffer held when the kernel began. All three are its part from `origin` on."""
    flat, wanted = got.ravel(), expected.values.ravel()
    bound = None if expected.bound is None else expected.bound.ravel()
    count, first = 0, 0
    for start in range(0, flat.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        if bound is not None and _plainly_within(flat[part], wanted[part], bound[part]):
            continue
        if not same_bits(flat[part], wanted[part]):
            wrong = _mismatches(flat[part], wanted[part], None if bound is None else bound[part])
            first = first if count else start + int(wrong.argmax())
            count += int(wrong.sum())
    if not count:
        return
    place = element(name, np.add(np.unravel_index(first, got.shape), origin or 0))
    one = slice(first, first + 1)
    if same_bits(flat[one], before.ravel()[one]):
        fault = f"{place} was never written"
    else:
        allowed = f" ± {bound[first]:.2g}" if bound is not None and bound[first] else " exactly"
        allowed = allowed if wanted[first] == wanted[first] else ""
        fault = f"{place} is {flat[first]!s}, expected {wanted[first]!s}{allowed}"
    raise WrongResult(f"{fault} ({count} of {flat.size} elements are wrong)")


def element(name: str, index: Iterable[Any]) -> str:
    return f"{name}[{', '.join(map(str, index))}]"


def _plainly_within(got: Array, wanted: Array, bound: Array) -> bool:
    """The usual case in three passes. Whatever else may be right is for `_mismatches` to say."""
    if got.dtype not in (np.float32, np.float64):
        return False
    with np.errstate(all="ignore"):
        distance = got - wanted
        return bool((np.abs(distance, out=distance) <= bound).all())


def _mismatches(got: Array, wanted: Array, bound: Array | None) -> Array:
    if got.dtype.kind == "b":
        got, wanted = got.view(np.uint8), wanted.view(np.uint8)
    if got.dtype.kind in "iu":
        equal = got == wanted
    else:
        largest = float(ml_dtypes.finfo(got.dtype).max)
        wide = np.float64 if got.dtype == np.float64 else np.float32
        got, wanted = got.astype(wide, copy=False), wanted.astype(wide, copy=False)
        equal = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        if bound is not None:
            # The last rounding may overflow where the bound reaches past the largest number.
            with np.errstate(all="ignore"):
                equal |= np.isinf(got) & (np.sign(got) * wanted - largest + bound > 0)
    if bound is None:
        return ~equal
    with np.errstate(all="ignore"):
        distance = np.maximum(got, wanted) - np.minimum(got, wanted)
        return ~(equal | ((distance <= bound) & (distance > 0)) | ~np.isfinite(bound))
