"""Finds accesses outside their buffers, and the range in which an input that is an index must stay."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tunery_core.bounds.claims import Claim, claims_of, loops_of
from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.integers import Widener, int64, span_of
from tunery_core.errors import BadInput
from tunery_core.evaluate import Undecidable, evaluate, shape_of, size_of
from tunery_core.ir import Access, Loop, accesses, conjuncts, dtype_of, is_float, loads, substitute
from tunery_core.nodes import Expr, PrimFunc, Var

_SAMPLES = 1 << 16
# A claim that has no proof is tested at every point, so many at once and at most so many times.
_POINTS_AT_ONCE, _MOST_ROUNDS = 1 << 20, 64
_ADVICE = "An `if`, T.if_then_else or T.Select can guard it"


class Unproved(BadInput):
    """No point is known at which the access leaves its buffer."""


def check_bounds(func: PrimFunc, sizes: Mapping[Var, int]) -> None:
    """Refuses an access that sizes alone may put out of bounds, and a plain gather that leaves its table."""
    widen = Widener()
    for claim in unproved(claims_of(func, widen, DataFlow(func, sizes)), widen, sizes):
        check_every_point(claim, widen)
    index_ranges(func, sizes)


def unproved(claims: Sequence[Claim], widen: Widener, sizes: Mapping[Var, int]) -> list[Claim]:
    """As they are at these sizes."""
    values = {widen(symbol): int64(size) for symbol, size in sizes.items()}
    widen.unknowns = {unknown: substitute(value, values) for unknown, value in widen.unknowns.items()}
    return [claim for claim in (claim.at(values) for claim in claims) if not claim.always_holds({})]


def index_ranges(func: PrimFunc, sizes: Mapping[Var, int]) -> dict[Var, range]:
    """Per buffer of indices, values that keep the accesses inside. They are for making inputs."""
    found = accesses(func.body)
    ranges: dict[Var, range] = {}
    seen = set()
    stored = {access.buffer for access in found if access.value is not None}
    for access in found:
        for axis, size in enumerate(shape_of(access.buffer, sizes)):
            index = access.indices[axis]
            if (key := (index, size, access.guards)) in seen:
                continue
            seen.add(key)
            if data := loads([index, [[loop.start, loop.extent] for loop in loops_of(access, [index])]]):
                # Of any other access, only a call's own data can tell.
                is_gather = (
                    len(data) == 1
                    and not access.guards
                    and stored.isdisjoint([access.buffer, data[0].source])
                )
                with contextlib.suppress(Undecidable, *[BadInput] * (not is_gather)):
                    safe = _safe_range(access, axis, size, sizes, loops_of(access, [index, *access.guards]))
                    for load in data:
                        narrow(ranges, load.source, safe)
    # Indices that are first copied or cast come from the integers that they were made of.
    for store in reversed(found):
        if store.value is not None and store.buffer in ranges:
            for load in loads(store.value):
                if not is_float(dtype_of(load)):
                    narrow(ranges, load.source, ranges[store.buffer])
    return ranges


def narrow(ranges: dict[Var, range], buffer: Var, allowed: range) -> None:
    known = ranges.get(buffer, allowed)
    start = max(known.start, allowed.start)
    ranges[buffer] = range(start, max(start + 1, min(known.stop, allowed.stop)))


def check_every_point(claim: Claim, widen: Widener) -> None:
    access = claim.access
    with contextlib.suppress(Undecidable):
        box = [_values_of(loop.var, claim) for loop in claim.loops]
        points = math.prod(map(len, box))
        rounds = range(0, points if points < 2**62 else 0, _POINTS_AT_ONCE)
        # Where there are too many, the two ends may still show a point to name.
        for start in rounds if len(rounds) <= _MOST_ROUNDS else (rounds[0], rounds[-1]):
            _test_points(claim, widen, box, np.arange(start, min(start + _POINTS_AT_ONCE, points)))
        if points <= _POINTS_AT_ONCE * _MOST_ROUNDS:
            return
    raise Unproved(
        f"{access.buffer.name} may be {_deed(access)} out of bounds: its index on axis {claim.axis} can't be "
        f"proved to stay inside. {_ADVICE}",
        access.line,
    )


def _values_of(var: Var, claim: Claim) -> range:
    if (span := span_of(var, claim.spans, {})) is None:
        raise Undecidable
    return range(size_of(span[0], {}), size_of(span[1], {}) + 1)


def _test_points(claim: Claim, widen: Widener, box: list[range], numbers: Any) -> None:
    places = np.unravel_index(numbers, [len(side) for side in box]) if box else ()
    values = {loop.var: side.start + at for loop, side, at in zip(claim.loops, box, places, strict=True)}

    def value_of(expr: Expr) -> Any:
        return np.broadcast_to(evaluate(widen.computable(expr), values), numbers.shape)

    live = np.ones(numbers.shape, bool)
    for var, (first, last) in claim.spans.items():
        live &= (values[var] >= value_of(first)) & (values[var] <= value_of(last))
    for guard in claim.guards:
        live &= value_of(guard)
    found, (low, high) = value_of(claim.value)[live], (size_of(end, {}) for end in claim.ends)
    if not (outside := found[(found < low) | (found > high)]).size:
        return
    if claim.fault == "index":
        _refuse(claim.access, claim.axis, _telling(outside), high + 1)
    what = "divides by zero" if claim.fault == "division" else f"overflows int32 on its way, at {outside[0]}"
    raise BadInput(f"the index of {claim.access.buffer.name} on axis {claim.axis} {what}", claim.access.line)


def _safe_range(access: Access, axis: int, size: int, sizes: Mapping[Var, int], loops: list[Loop]) -> range:
    def stray(start: int, count: int) -> int | None:
        values = _sampled_index(access, axis, sizes, loops, range(start, start + count))
        outside = values[(values < 0) | (values >= size)]
        return _telling(outside) if outside.size else None

    # Lengths, and indices that count from 1, don't start at 0.
    start = max(0, -(stray(0, 1) or 0))
    if (index := stray(start, size)) is None:
        return range(start, start + size)
    if stray(start, 1) is not None:
        _refuse(access, axis, index, size)
    safe, unsafe = 1, size
    while unsafe - safe > 1:
        middle = (safe + unsafe) // 2
        safe, unsafe = (middle, unsafe) if stray(start, middle) is None else (safe, middle)
    return range(start, start + safe)


def _sampled_index(
    access: Access, axis: int, sizes: Mapping[Var, int], loops: list[Loop], allowed: range
) -> Any:
    """The index at the ends of its loops and of its data's range, and at random."""
    rng = np.random.default_rng(0)
    values: dict[Var, Any] = dict(sizes)
    data: dict[str, Any] = {}

    def draw(extent: Any) -> Any:
        near = np.minimum(rng.choice([0, 0, 0, 1, 2, 3], _SAMPLES), extent - 1)
        anywhere = (rng.random(_SAMPLES) * extent).astype(np.int64)
        return np.choose(rng.integers(0, 3, _SAMPLES), [near, extent - 1 - near, anywhere])

    def load(node: Expr) -> Any:
        if is_float(dtype_of(node)):
            raise Undecidable
        if (text := str(node)) not in data:
            data[text] = allowed.start + draw(len(allowed))
        return data[text]

    live = np.array(True)
    for loop in loops:
        start, extent = evaluate(loop.start, values, load), evaluate(loop.extent, values, load)
        values[loop.var] = start + draw(extent)
        live = live & (extent > 0)
    for guard in (part for whole in access.guards for part in conjuncts(whole)):
        # A guard that depends on data may hold.
        with contextlib.suppress(Undecidable):
            live = live & evaluate(guard, values, load)
    index, live = np.broadcast_arrays(evaluate(access.indices[axis], values, load), live)
    return index[live]


def _telling(outside: Any) -> int:
    return int(outside.min() if outside.min() < 0 else outside[0])


def _deed(access: Access) -> str:
    return "read" if access.value is None else "written"


def _refuse(access: Access, axis: int, index: int, size: int) -> NoReturn:
    raise BadInput(
        f"{access.buffer.name} is {_deed(access)} out of bounds: index {index} on axis {axis}, whose size is "
        f"{size}. {_ADVICE}",
        access.line,
    )
