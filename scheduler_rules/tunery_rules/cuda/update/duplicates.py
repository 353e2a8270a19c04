"""Gives the iterations of a scatter that share a key to one thread, which runs them in the script's order.

Where each one overwrites the others, that thread runs only the last. A thread finds its duplicates by a
search through all keys, or in a list that is sorted by key and then by number. Atomics would be quicker, but
would make a sum differ from run to run.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_core.ir import constant, dtype_of, itemsize, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.updates.loops import workspace
from tunery_rules.analysis.updates.update import Update
from tunery_rules.cuda.update.threads import each_point, extent_of, in_memory_order
from tunery_rules.writing.code import Code, ceil_div, flattened, integer, product, unravel

# The keys of an iteration whose guard fails, and of one whose index is out of bounds.
_SKIPPED, _OUTSIDE = -2, -1
# A pass of the sort merges so many runs.
FAN_IN = 32

# Values of the independent loops.
Point = Mapping[Var, Expr]
# It writes the body for the iteration of this number.
Writer = Callable[[Expr], None]


def length_of(update: Update) -> Expr:
    """Iterations are numbered along the ordered loops."""
    return product([extent_of(loop) for loop in update.ordered])


def number_at(update: Update, point: Point) -> Expr:
    return flattened([point[x.loop_var] for x in update.ordered], [extent_of(x) for x in update.ordered])


def iteration(update: Update, number: Expr) -> dict[Var, Expr]:
    places = unravel(number, [extent_of(loop) for loop in update.ordered])
    return {loop.loop_var: place for loop, place in zip(update.ordered, places, strict=True)}


def holds(update: Update, value: Expr, otherwise: Expr) -> Expr:
    for guard in reversed(update.guards):
        value = tirx.if_then_else(guard, value, otherwise)
    return value


def _key(update: Update, point: Point, number: Expr) -> Expr:
    indices = [x if itemsize(x) >= 4 else x.astype("int32") for x, _ in update.key]
    extents = [extent for _, extent in update.key]
    ends = zip(indices, extents, strict=True)
    inside = tirx.all(
        *(tirx.And(x >= tirx.const(0, dtype_of(x)), x < n.astype(dtype_of(x))) for x, n in ends)
    )
    flat = flattened(*([x.astype("int32") for x in side] for side in (indices, extents)))
    key = holds(update, tirx.if_then_else(inside, flat, integer(_OUTSIDE)), integer(_SKIPPED))
    return substitute(key, {**point, **iteration(update, number)})


def _variable(code: Code, name: str, value: Expr) -> Expr:
    code.store(array := code.array(name, 1, dtype_of(value)), 0, value)
    return array[0]


def by_search(code: Code, update: Update, point: Point, write: Writer) -> None:
    own, length = number_at(update, point), length_of(update)
    key, others = _variable(code, "key", _key(update, point, own)), _variable(code, "others", integer(0))
    with code.when(key != _SKIPPED):
        # All threads of a warp ask for the same key at once.
        with code.loop("other", length) as other:
            meets = tirx.And(
                _key(update, point, other) == key, other > own if update.overwrites else other < own
            )
            code.store(others.source, 0, others | meets.astype("int32"))
        if update.overwrites:
            with code.when(tirx.Or(others == 0, key == _OUTSIDE)):
                write(own)
            return
        with (
            code.when(others == 0),
            code.loop("later", length - own) as later,
            code.when(_key(update, point, own + later) == key),
        ):
            write(own + later)


@dataclass(frozen=True, eq=False)
class SortedList:
    """For each point of the batch: `entries` has the keys in the high halves and the numbers in the low.

    `ranks` says where each number is among them.
    """

    update: Update
    entries: Var
    ranks: Var

    def write(self, code: Code, point: Point, write: Writer) -> None:
        own, length = number_at(self.update, point), length_of(self.update)
        rank = _variable(code, "rank", self.ranks[*_place(self.update, point, own)])

        def entry(at: Expr) -> Expr:
            return self.entries[*_place(self.update, point, at)]

        def shares_key(at: Expr) -> Expr:
            return tirx.if_then_else(tirx.And(at >= 0, at < length), _key_of(entry(at)) == key, False)

        key = _variable(code, "key", _key_of(entry(rank)))
        if self.update.overwrites:
            with (
                code.when(key != _SKIPPED),
                code.when(tirx.Or(tirx.Not(shares_key(rank + 1)), key == _OUTSIDE)),
            ):
                write(own)
            return
        with code.when(key != _SKIPPED), code.when(tirx.Not(shares_key(rank - 1))):
            last = _variable(code, "last", rank)
            with code.when(shares_key(rank + 1)):
                bits = (constant(length) or 2**30).bit_length()
                with code.loop("bit", bits) as bit:
                    step = integer(1 << bits - 1) >> bit
                    with code.when(step < length - last), code.when(shares_key(last + step)):
                        code.store(last.source, 0, last + step)
            number = _variable(code, "number", own)
            with code.loop("later", last - rank + 1) as later:
                with code.when(later > 0):
                    code.store(number.source, 0, _number_of(entry(rank + later)))
                write(number)


def _key_of(entry: Expr) -> Expr:
    return (entry >> tirx.const(32, "int64")).astype("int32")


def _number_of(entry: Expr) -> Expr:
    return (entry & tirx.const(2**31 - 1, "int64")).astype("int32")


def _loops(update: Update) -> list[Stmt]:
    own = [*update.batch, *update.ordered]
    return in_memory_order(update, [x for x in update.loops if any(x.same_as(other) for other in own)])


def _place(update: Update, point: Point, number: Expr) -> list[Expr]:
    """In a list, which has an axis for the batch and one for the numbers."""
    batch = flattened(
        [point[x.loop_var] for x in update.batch], [extent_of(x).astype("int64") for x in update.batch]
    )
    return [batch, number] if _runs_along_numbers(update) else [number, batch]


def _runs_along_numbers(update: Update) -> bool:
    return any(_loops(update)[-1].same_as(loop) for loop in update.ordered)


def passes_for(length: int) -> int:
    """The last pass merges however many runs there are, so any number of passes sorts any length."""
    return max(1, math.ceil(math.log(max(length, 2) / 4, FAN_IN) - 1e-9))


def sorted_list(update: Update, passes: int, threads: int) -> tuple[list[Stmt], SortedList]:
    """A merge sort, with a kernel for each pass. A thread finds its entry's place by searching each run."""
    sizes = [product([extent_of(loop).astype("int64") for loop in update.batch]), length_of(update)]
    shape = sizes if _runs_along_numbers(update) else sizes[::-1]
    lists = [workspace(f"entries{at}", shape, "int64") for at in range(min(passes, 2))]
    result = SortedList(update, lists[(passes - 1) % 2], workspace("ranks", shape, "int32"))
    kernels = []
    for at in range(passes):
        code, loops = Code({}), _loops(update)
        with each_point(code, update, [extent_of(loop) for loop in loops], threads) as places:
            point = {loop.loop_var: place for loop, place in zip(loops, places, strict=True)}
            entry = functools.partial(_entry, update, point, lists[(at - 1) % 2] if at else None)
            position, is_last = number_at(update, point), at == passes - 1
            own = _variable(code, "own", entry(position))
            rank = _rank(code, entry, own, position, length_of(update), FAN_IN**at, is_last)
            code.store(lists[at % 2], _place(update, point, rank), own)
            if is_last:
                code.store(result.ranks, _place(update, point, _number_of(own)), rank)
        kernels.append(code.kernel())
    return kernels, result


def _entry(update: Update, point: Point, entries: Var | None, position: Expr) -> Expr:
    if entries is not None:
        return tirx.BufferLoad(entries, _place(update, point, position))
    return _key(update, point, position).astype("int64") * tirx.const(2**32, "int64") + position.astype(
        "int64"
    )


def _rank(
    code: Code,
    entry: Callable[[Expr], Expr],
    own: Expr,
    position: Expr,
    length: Expr,
    run: int,
    is_last: bool,
) -> Expr:
    """Where its group of runs begins, plus the entries of those runs that are below its own."""
    first = integer(0) if is_last else position // (run * FAN_IN) * (run * FAN_IN)
    runs = ceil_div(length, run) if is_last else tirx.min(ceil_div(length - first, run), FAN_IN)
    rank = _variable(code, "rank", first)
    with code.loop("run", runs) as number:
        start = first + number * run
        if run == 1:
            code.store(rank.source, 0, rank + (entry(start) < own).astype("int32"))
            return rank
        count, below = tirx.min(length - start, run), _variable(code, "below", integer(0))
        for step in _halving(run):
            is_below = entry(start + tirx.min(below + step, count) - 1) < own
            code.store(below.source, 0, tirx.Select(is_below, tirx.min(below + step, count), below))
        code.store(rank.source, 0, rank + below)
    return rank


def _halving(run: int) -> Sequence[int]:
    return [run >> bit for bit in range(1, run.bit_length())] + [1]
