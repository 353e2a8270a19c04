"""How many bytes of its parameters a function touches. One that reads a row of a table moves just that."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tvm import sym

from tunery_core.evaluate import Undecidable, evaluate, shape_of
from tunery_core.ir import Access, accesses, dtype_of, numpy_dtype, roles, scalars
from tunery_core.nodes import Expr, PrimFunc, Var
from tunery_core.tensors import Array

# An index with more points than this is taken to reach another place at each, within its bounds.
_ENUMERATED = 1 << 16


class _Bounds(NamedTuple):
    """Of an access's loops and indices, where its guards hold. They may be too wide."""

    loops: dict[Var, range]
    indices: list[range]

    def points(self, parts: Sequence[Expr]) -> int:
        return math.prod(own.stop - own.start for own in self.loops_in(parts).values())

    def loops_in(self, parts: Sequence[Expr]) -> dict[Var, range]:
        return {var: self.loops[var] for var in scalars(list(parts)) if var in self.loops}


class _Axis:
    """What the accesses reach along it, together."""

    def __init__(self, extent: int) -> None:
        self._places = np.empty(0, np.int64)
        self._unlisted, self._start, self._stop = 0, extent, 0

    def add(self, within: range, points: int, places: Array | None) -> int:
        """Returns how many places this one index reaches."""
        self._start, self._stop = min(self._start, within.start), max(self._stop, within.stop)
        if places is None:
            self._unlisted += (count := min(len(within), points))
            return count
        own = _distinct(places[(places >= within.start) & (places < within.stop)])
        self._places = _distinct(np.concatenate([self._places, own]))
        return len(own)

    @property
    def size(self) -> int:
        return max(0, min(self._stop - self._start, len(self._places) + self._unlisted))


def touched_bytes(func: PrimFunc, sizes: Mapping[Var, int]) -> int:
    """Each element once if it is read, and once if it is written. A gather is taken to repeat no row."""
    found, total = accesses(func.body), 0
    for buffers, stores in zip(roles(func), (False, True), strict=True):
        for param in buffers & set(func.params):
            own = [one for one in found if one.buffer.same_as(param) and (one.value is not None) == stores]
            total += _elements(own, shape_of(param, sizes), sizes) * numpy_dtype(dtype_of(param)).itemsize
    return total


def _elements(own: Sequence[Access], shape: Sequence[int], sizes: Mapping[Var, int]) -> int:
    """No more than the accesses have together, nor than the box that their indices span."""
    axes, apart = list(map(_Axis, shape)), 0
    for access in own:
        if (bounds := _bounds(access, shape, sizes)) is None:
            continue
        box = math.prod(
            axis.add(within, bounds.points([index]), _places(index, access.guards, bounds, sizes))
            for axis, index, within in zip(axes, access.indices, bounds.indices, strict=True)
        )
        if (count := min(box, bounds.points(access.indices))) == math.prod(shape):
            return count
        apart += count
    return min(apart, math.prod(axis.size for axis in axes))


def _bounds(access: Access, shape: Sequence[int], sizes: Mapping[Var, int]) -> _Bounds | None:
    """None if it never happens."""
    analyzer = sym.Analyzer()

    def values(expr: Expr) -> range:
        try:
            bound = analyzer.const_int_bound(expr)
        except RuntimeError:
            # It divides by a size that is 0.
            return range(-(2**62), 2**62)
        return range(bound.min_value, bound.max_value + 1)

    for symbol, size in sizes.items():
        analyzer.update(symbol, sym.ConstIntBound(size, size))
    for loop in access.loops:
        first, last = values(loop.start).start, values(loop.start + loop.extent).stop - 2
        if last < first:
            return None
        analyzer.update(loop.var, sym.ConstIntBound(first, last), override=True)
    with contextlib.ExitStack() as stack:
        for guard in access.guards:
            if _is_false(guard, sizes):
                return None
            stack.enter_context(analyzer.constraint_scope(guard))
        loops = {loop.var: values(loop.var) for loop in access.loops}
        if not all(loops.values()):
            return None
        each = zip(map(values, access.indices), shape, strict=True)
        return _Bounds(loops, [range(max(own.start, 0), min(own.stop, extent)) for own, extent in each])


def _is_false(guard: Expr, sizes: Mapping[Var, int]) -> bool:
    try:
        return not evaluate(guard, sizes)
    except Undecidable:
        return False


def _places(index: Expr, guards: Sequence[Expr], bounds: _Bounds, sizes: Mapping[Var, int]) -> Array | None:
    """Its value at each point, or -1 where a guard fails. None if they are too many, or come from data."""
    if bounds.points([index]) > _ENUMERATED:
        return None
    loops = bounds.loops_in([index])
    steps = np.ix_(*(np.arange(own.start, own.stop) for own in loops.values()))
    values = {**sizes, **dict(zip(loops, steps, strict=True))}
    try:
        places = evaluate(index, values)
    except Undecidable:
        return None
    for guard in guards:
        with contextlib.suppress(Undecidable):
            places = np.where(evaluate(guard, values), places, -1)
    return np.ravel(places)


def _distinct(places: Array) -> Array:
    """`np.unique` hashes, which is ten times as slow for what is nearly in order."""
    ordered = np.sort(places, kind="stable")
    return ordered[np.diff(ordered, prepend=-1) > 0]
