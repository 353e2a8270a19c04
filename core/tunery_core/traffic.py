"""How many bytes of its parameters a function touches. One that reads a row of a table moves just that."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tunery_core.bounds.claims import loops_of
from tunery_core.evaluate import Undecidable, evaluate, shape_of, size_of
from tunery_core.ir import Access, Loop, accesses, dtype_of, numpy_dtype, roles, scalars
from tunery_core.nodes import PrimFunc, Var

# An index with more points than this is taken to reach another place at each.
_ENUMERATED = 1 << 16


class _Reach(NamedTuple):
    """Of one index. `places` are None where only their number is known."""

    size: int
    places: frozenset[int] | None = None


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
    reaches, apart = [], 0
    for access in own:
        reaches.append([_reach(access, axis, extent, sizes) for axis, extent in enumerate(shape)])
        box = math.prod(reach.size for reach in reaches[-1])
        if (count := min(box, _points(loops_of(access, list(access.indices)), sizes) or box)) == math.prod(
            shape
        ):
            return count
        apart += count
    spans = []
    for extent, along in zip(shape, zip(*reaches, strict=True), strict=False):
        known = frozenset[int]().union(*(reach.places or () for reach in along))
        spans.append(min(extent, len(known) + sum(reach.size for reach in along if reach.places is None)))
    return min(apart, math.prod(spans))


def _reach(access: Access, axis: int, extent: int, sizes: Mapping[Var, int]) -> _Reach:
    index = access.indices[axis]
    loops = loops_of(access, [index])
    if (points := _points(loops, sizes)) is None:
        return _Reach(extent)
    if points <= _ENUMERATED:
        with contextlib.suppress(Undecidable):
            steps = [size_of(loop.start, sizes) + np.arange(size_of(loop.extent, sizes)) for loop in loops]
            values = {**sizes, **dict(zip((loop.var for loop in loops), np.ix_(*steps), strict=True))}
            places = evaluate(index, values)
            for guard in access.guards:
                if values.keys() >= set(scalars(guard)):
                    with contextlib.suppress(Undecidable):
                        places = np.where(evaluate(guard, values), places, -1)
            inside = frozenset(np.extract((places >= 0) & (places < extent), places).tolist())
            return _Reach(len(inside), inside)
    return _Reach(min(extent, points))


def _points(loops: Sequence[Loop], sizes: Mapping[Var, int]) -> int | None:
    """None if a range depends on data, or on another loop."""
    try:
        return math.prod(max(size_of(loop.extent, sizes), 0) for loop in loops)
    except Undecidable:
        return None
