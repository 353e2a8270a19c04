"""Recognises a nest that updates buffers: by a scatter, in place, under a condition, or over segments."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tvm import ir, sym, tirx

from tunery_core.evaluate import Undecidable, size_of
from tunery_core.ir import (
    Access,
    accesses,
    constant,
    dtype_of,
    find,
    loads,
    relocated,
    rewrite,
    same,
    scalars,
    sequence,
    sources,
    statements,
    stored_in,
    substitute,
    top_level,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.loops import defined_in, outer_loops, with_inlined_names, within
from tunery_rules.analysis.operation import remembered
from tunery_rules.analysis.polynomials import step_of
from tunery_rules.analysis.updates.fission import by_buffer, by_statement
from tunery_rules.analysis.updates.loops import allocated_in, heads_of, reshaped
from tunery_rules.analysis.updates.separation import is_independent, uses_of
from tunery_rules.passes.compaction import plain_nests

# What an estimate takes for the length of a loop that data decides.
SEGMENT_STEPS = 32
# Neighbouring iterations are at most so many elements apart, as in RoPE's pairs.
WIDEST_STEP = 4
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)


@dataclass(frozen=True, eq=False)
class Update:
    """For each point of the `loops`: if the `guards` hold, which are tested in turn, the `body` runs.

    Iterations may run in any order, unless they differ only in the `ordered` loops and have the same `key`.
    """

    # Of these only the variables and the extents count. They start from 0.
    loops: tuple[Stmt, ...]
    guards: tuple[Expr, ...]
    body: Stmt
    ordered: tuple[Stmt, ...] = ()
    # Indices of what is written, each with its axis's extent. Nothing in the nest changes them or the guards.
    key: tuple[tuple[Expr, Expr], ...] = ()
    # Of the iterations that share a key, the last one leaves nothing of the others.
    overwrites: bool = False
    # Where a nest was cut into several updates only to free the loops inside it: that nest.
    together: "Update | None" = None

    @property
    def independent(self) -> list[Stmt]:
        return [loop for loop in self.loops if not any(loop.same_as(other) for other in self.ordered)]

    @property
    def batch(self) -> list[Stmt]:
        """The independent loops on which the key or the guards depend."""
        used = set(scalars([*self.guards, *(index for index, _ in self.key)]))
        return [loop for loop in self.independent if loop.loop_var in used]

    @property
    def guarded(self) -> Stmt:
        return under(self.guards, self.body)

    @functools.cached_property
    def columns(self) -> Stmt | None:
        """The independent loop along which memory is contiguous."""
        inner = find(self.body, tirx.For)
        found = [a for a in accesses(self.guarded) if a.indices and a.buffer not in allocated_in(self.body)]
        in_turn = {loop.loop_var for loop in (*self.ordered, *inner)}
        for loop in reversed(self.independent):
            var = loop.loop_var
            steps = (step_of(a.indices[-1], var) or 0 for a in found if a.value is not None)
            across = (a.indices[-1] for a in found if var in set(scalars(list(a.indices[:-1]))))
            if var in set(scalars([heads_of(x) for x in inner])) or in_turn.intersection(
                scalars(list(across))
            ):
                continue
            if any(0 < step <= WIDEST_STEP for step in steps):
                return loop
        return None

    @functools.cached_property
    def serial(self) -> "Update":
        """With its ordered loops inside the body."""
        if not self.ordered:
            return self
        return Update(
            tuple(self.independent), (), _with_accumulators(within(self.ordered, self.guarded), self)
        )


def under(guards: tuple[Expr, ...], body: Stmt) -> Stmt:
    for guard in reversed(guards):
        body = tirx.IfThenElse(guard, body, None)
    return body


def count_of(extents: list[Expr], sizes: Mapping[Var, int]) -> int:
    """The steps of nested loops, for an estimate."""

    def steps(extent: Expr) -> int:
        try:
            return max(1, size_of(extent, sizes))
        except Undecidable:
            return SEGMENT_STEPS

    return math.prod(map(steps, extents))


@remembered
def updates_of(analysis: Analysis) -> list[Update] | str:
    """What the function does, in turn; or why it is none of these kinds."""
    if not analysis.no_normal_form and all(block.irregular is None for block in analysis.blocks):
        return "no block scatters, stores under a condition, updates several places or sums a segment"
    if analysis.no_normal_form and sum(bool(stored_in(nest)) for nest in top_level(analysis.func)) > 1:
        return "it takes one loop nest at a time"
    found = []
    for nest in map(reshaped, plain_nests(analysis.func)):
        whole = _update_of(nest)
        is_good = isinstance(whole, Update) and (not whole.ordered or whole.key or whole.overwrites)
        if not is_good and (parts := _each(by_buffer(nest))):
            rows = _rows_of(nest)
            found += [
                replace(part, together=None if any(x.ordered for x in parts) else rows) for part in parts
            ]
        elif not is_good and (parts := _each(by_statement(nest))) and any(map(_scatters, parts)):
            found += parts
        elif isinstance(whole, str):
            return whole
        else:
            found.append(whole)
    return [update if update.key or update.overwrites else update.serial for update in found]


def _scatters(update: Update) -> bool:
    return bool(update.ordered or loads([list(x.indices) for x in find(update.body, tirx.BufferStore)]))


def _each(nests: list[Stmt]) -> list[Update]:
    """All of them, or none."""
    found = [update for nest in nests if isinstance(update := _update_of(reshaped(nest)), Update)]
    return found if len(found) == len(nests) else []


def _rows_of(nest: Stmt) -> Update | None:
    """The nest as it stands, if its outer loops are independent."""
    (loops, body), uses = outer_loops(nest), uses_of(nest, ())
    return Update(tuple(loops), (), body) if all(is_independent(x, nest, uses) for x in loops) else None


def _update_of(nest: Stmt) -> Update | str:
    nest = _with_scalars(nest)
    (loops, body), private = outer_loops(nest), allocated_in(nest)
    if arrays := [buffer for buffer in private if constant(math.prod(buffer.shape)) != 1]:
        return f"each iteration has an array of its own, {min(array.name for array in arrays)}"
    local, written = defined_in(nest), stored_in(nest)
    if any(not loads(heads_of(loop)) for loop in find(body, tirx.For)):
        return "a loop inside an iteration is neither a segment, whose ends data gives, nor independent"
    if not written.isdisjoint(sources([heads_of(loop) for loop in find(body, tirx.For)])):
        return "it changes the ends of one of its own loops"
    guards: list[Expr] = []
    while (guard := _guard_of(body)) is not None and written.isdisjoint(sources(guard)):
        guards.append(guard)
        body = sequence([part.then_case for part in statements(body)])
    uses = uses_of(nest, private)
    ordered = [loop for loop in loops if not is_independent(loop, nest, uses)]
    update = Update(tuple(loops), tuple(guards), body, tuple(ordered))
    update = replace(update, body=_with_accumulators(body, update))
    if not ordered:
        return update

    own, steps = uses_of(body, private), {loop.loop_var for loop in ordered}
    inner = local - {loop.loop_var for loop in loops}
    key = _key(update, own, written | inner)
    places = [index for found in own.values() for use in found for index in use.indices]
    overwrites = all(use.value is not None and _is_certain(use) for found in own.values() for use in found)
    moving = (x for x in places if (steps | inner | written).intersection([*scalars(x), *sources(x)]))
    overwrites &= all(any(same(index, known) for known, _ in key) for index in moving)
    if loads([index for index, _ in key]) or (update.independent and (key or loads(places))):
        overwrites &= bool(key or guards)
        return replace(update, key=_without_columns(key, update), overwrites=overwrites)
    stays = not loads(places) and (steps | inner).isdisjoint(scalars(places))
    if stays and (last := _as_last_store(update)) is not None:
        return last
    if update.independent and ((stays and loads(guards)) or find(body, tirx.For)):
        return update
    return "a loop's iterations depend on each other, and neither through a scatter nor under a condition"


def _as_last_store(update: Update) -> Update | None:
    """Each way through its tests must store nothing, or all that any way does. It reads none of that."""
    body, written = with_inlined_names(update.body), stored_in(update.body)
    places = [[store.buffer, *store.indices] for store in find(body, tirx.BufferStore)]

    def stores(stmt: Stmt | None) -> Expr | None:
        if stmt is None or not stored_in(stmt):
            return tirx.const(False)
        if isinstance(stmt, tirx.IfThenElse):
            yes, no = stores(stmt.then_case), stores(stmt.else_case)
            return None if yes is None or no is None else tirx.if_then_else(stmt.condition, yes, no)
        if not all(isinstance(step, tirx.Bind | tirx.BufferStore) for step in statements(stmt)):
            return None
        own = [[store.buffer, *store.indices] for store in find(stmt, tirx.BufferStore)]
        return tirx.const(True) if all(any(same(place, x) for x in own) for place in places) else None

    if not written.isdisjoint(sources(body)) or (test := stores(body)) is None:
        return None
    guards = (*update.guards, *[test] * (constant(test) is None))
    return replace(update, guards=guards, overwrites=True) if loads(list(guards)) else None


def _guard_of(body: Stmt) -> Expr | None:
    """The condition that each of its statements is under."""
    parts = statements(body)
    if not all(isinstance(part, tirx.IfThenElse) and part.else_case is None for part in parts):
        return None
    return parts[0].condition if all(same(part.condition, parts[0].condition) for part in parts) else None


def _is_certain(use: Access) -> bool:
    return not use.guards and not use.loops


def is_inside(buffer: Var, indices: list[Expr], loops: tuple[Stmt, ...]) -> bool:
    """Plainly, at every point of the loops."""
    extents, analyzer = {loop.loop_var: loop.extent for loop in loops}, sym.Analyzer()
    for var, extent in extents.items():
        analyzer.bind(var, ir.Range(0, max(2, constant(extent) or 2**31 - 1)))

    def inside(index: Expr, size: Expr) -> bool:
        if isinstance(index, Var) and same(extents.get(index), size):
            return True
        bound = analyzer.const_int_bound(index)
        is_plain = not find(index, (ir.TensorLoad, tirx.Cast))
        return is_plain and bound.min_value >= 0 and bound.max_value < (constant(size) or 0)

    return all(map(inside, indices, buffer.shape))


def _key(update: Update, uses: dict[Var, list[Access]], varying: set[Var]) -> list[tuple[Expr, Expr]]:
    """The indices that every access to every written buffer has, and that are safe to work out early."""
    steps = {loop.loop_var for loop in update.ordered}
    certain = [index for use in accesses(update.body) if _is_certain(use) for index in use.indices]

    def is_usable(index: Expr) -> bool:
        if not varying.isdisjoint([*scalars(index), *sources(index)]) or steps.isdisjoint(scalars(index)):
            return False
        divisors = [x.b for x in find(index, DIVISIONS)]
        safe = not loads(divisors) and all(
            is_inside(x.source, list(x.indices), update.loops) for x in loads(index)
        )
        return safe or any(same(index, other) for other in certain)

    first, *others = (
        [
            (index, extent)
            for axis, (index, extent) in enumerate(zip(found[0].indices, buffer.shape, strict=True))
            if all(same(use.indices[axis], index) for use in found) and is_usable(index)
        ]
        for buffer, found in uses.items()
    )
    return [own for own in first if all(any(same(own[0], index) for index, _ in other) for other in others)]


def _without_columns(key: list[tuple[Expr, Expr]], update: Update) -> tuple[tuple[Expr, Expr], ...]:
    """Of `rows[t] * 64 + d`, the rows alone say which iterations meet."""
    indices, guarded = [index for index, _ in key], set(scalars(list(update.guards)))
    free = (loop.loop_var for loop in update.independent if loop.loop_var not in guarded)
    zeros = {var: tirx.const(0) for var in free if all(step_of(x, var) is not None for x in indices)}
    return tuple((substitute(index, zeros), extent) for index, extent in key)


def _with_scalars(nest: Stmt) -> Stmt:
    """An iteration's own array is one value, if the iteration uses just one of its elements."""
    _, body = outer_loops(nest)
    varying = defined_in(body)
    for array, found in uses_of(body, ()).items():
        place = list(found[0].indices)
        fixed = not loads(place) and varying.isdisjoint(scalars(place))
        if array in allocated_in(body) and fixed and all(same(list(use.indices), place) for use in found):
            cell = tirx.decl_buffer([1], dtype_of(array), array.name)
            nest = redirected(nest, array, cell)
            nest = rewrite(nest, tirx.AllocBuffer, functools.partial(_reallocated, array=array, cell=cell))
    return nest


def _reallocated(allocation: Stmt, array: Var, cell: Var) -> Stmt:
    return tirx.AllocBuffer(cell) if allocation.buffer.same_as(array) else allocation


def redirected(body: Stmt, buffer: Var, array: Var, place: Expr | int = 0) -> Stmt:
    """With one element of the array for every element of the buffer."""
    at = tirx.const(place) if isinstance(place, int) else place
    return relocated(body, lambda x, indices: (array, [at]) if x.same_as(buffer) else (x, indices))


def _rounded(store: Stmt) -> Stmt:
    """On a CPU, TVM holds a variable of bfloat16 as a float32, which only a cast rounds."""
    if dtype_of(store.buffer) != "bfloat16" or isinstance(store.value, tirx.Cast | tirx.FloatImm):
        return store
    return tirx.BufferStore(store.buffer, store.value.astype("float32").astype("bfloat16"), store.indices)


def _with_accumulators(body: Stmt, update: Update) -> Stmt:
    """An element that an inner loop keeps updating is held in a register meanwhile."""
    varying = defined_in(body) | stored_in(body)
    for buffer, found in uses_of(body, allocated_in(body)).items():
        place = list(found[0].indices)
        stays = all(same(list(use.indices), place) for use in found)
        if not stays or not any(use.loops and use.value is None for use in found):
            continue
        safe = any(map(_is_certain, found)) or is_inside(buffer, place, update.loops)
        if safe and varying.isdisjoint([*scalars(place), *sources(place)]):
            cell = tirx.decl_buffer([1], dtype_of(buffer), f"{buffer.name}_held")
            is_set = found[0].value is not None and _is_certain(found[0])
            start = [] if is_set else [tirx.BufferStore(cell, tirx.BufferLoad(buffer, place), [0])]
            steps = statements(redirected(rewrite(body, tirx.BufferStore, _rounded), buffer, cell))
            body = sequence(
                [tirx.AllocBuffer(cell), *start, *steps, tirx.BufferStore(buffer, cell[0], place)]
            )
    return body
