"""A loop nest as runs of straight-line code, each with the loops and the conditions around it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import s_tir, sym, tirx

from tunery_core.errors import Error
from tunery_core.ir import (
    Access,
    accesses,
    dtype_of,
    find,
    is_constant,
    loads,
    scalars,
    sequence,
    slope,
    sources,
    statements,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var


class NotFlat(Error):
    """The nest stays as it is written."""


@dataclass(frozen=True, eq=False)
class Loop:
    """It counts from 0."""

    var: Var
    extent: Expr


@dataclass(frozen=True, eq=False)
class Run:
    """Stores, names and allocations, and `if`s of those."""

    name: str
    loops: tuple[Loop, ...]
    guards: tuple[Expr, ...]
    body: tuple[Stmt, ...]
    # Of a `T.init`: the reduction's loops that it has yet to move out of.
    ahead_of: frozenset[Var] = frozenset()

    @functools.cached_property
    def stores(self) -> list[Stmt]:
        return find(list(self.body), tirx.BufferStore)

    @functools.cached_property
    def uses(self) -> list[Access]:
        return accesses(sequence(self.body))


def runs_of(nests: Sequence[Stmt]) -> list[Run]:
    """In the order of the text. Raises NotFlat."""
    return [run for nest in nests for run in _runs(nest, Run("loop", (), (), ()))]


def _is_straight(stmt: Stmt) -> bool:
    return not find(stmt, (tirx.For, s_tir.SBlock))


def _runs(body: Stmt, around: Run) -> Iterator[Run]:
    for straight, group in itertools.groupby(statements(body), _is_straight):
        if straight:
            yield replace(around, body=tuple(group))
            continue
        for stmt in group:
            if isinstance(stmt, tirx.For):
                yield from _in_loop(stmt, around)
            elif isinstance(stmt, s_tir.SBlockRealize):
                yield from _in_block(stmt, around)
            elif isinstance(stmt, tirx.IfThenElse):
                yield from _in_branches(stmt.condition, stmt.then_case, stmt.else_case, around)
            else:
                raise NotFlat


def _in_branches(condition: Expr, yes: Stmt, no: Stmt | None, around: Run) -> Iterator[Run]:
    # The branches may overwrite what the condition reads.
    held = tirx.Var("holds", "bool")
    yield replace(around, body=(tirx.Bind(held, condition),))
    for guard, branch in ((held, yes), (tirx.Not(held), no)):
        if branch is not None:
            yield from _runs(branch, replace(around, guards=(*around.guards, guard)))


def _in_block(realize: Stmt, around: Run) -> Iterator[Run]:
    block, named = realize.block, replace(around, name=str(realize.block.name_hint))
    if loads(list(realize.iter_values)):
        raise NotFlat
    pairs = list(zip(block.iter_vars, realize.iter_values, strict=True))
    values = {axis.var: value.astype(dtype_of(axis.var)) for axis, value in pairs}
    body = substitute(sequence([*map(tirx.AllocBuffer, block.alloc_buffers), block.body]), values)
    if not is_constant(realize.predicate, 1):
        if block.init is not None:
            raise NotFlat
        yield from _in_branches(realize.predicate, body, None, named)
        return
    if block.init is not None:
        if not set(block.alloc_buffers).isdisjoint(access.buffer for access in accesses(block.init)):
            raise NotFlat
        reduced = [_loops_of(axis, value, around) for axis, value in pairs if axis.iter_type == 2]
        ahead_of = around.ahead_of.union(*reduced)
        yield from _runs(substitute(block.init, values), replace(named, ahead_of=ahead_of))
    yield from _runs(body, named)


def _loops_of(axis: tirx.IterVar, value: Expr, around: Run) -> list[Var]:
    """Those that move a reduction's iterator, which is at its start just when they all are."""
    used = [loop.var for loop in around.loops if loop.var in set(scalars(value))]
    first = substitute(value, {var: tirx.const(0, dtype_of(var)) for var in used})
    if not sym.Analyzer().can_prove_equal(first, axis.dom.min) or any(
        (slope(value, x) or 0) < 1 for x in used
    ):
        raise NotFlat
    return used


def _in_loop(loop: Stmt, around: Run) -> Iterator[Run]:
    bounds = [loop.min, loop.extent]
    if loads(bounds) or {outer.var for outer in around.loops} & set(scalars(bounds)):
        raise NotFlat
    if is_constant(loop.extent, 1):
        yield from _runs(substitute(loop.body, {loop.loop_var: loop.min}), around)
        return
    own = Loop(tirx.Var(loop.loop_var.name, loop.loop_var.ty), loop.extent)
    body = substitute(loop.body, {loop.loop_var: own.var + loop.min})
    inside = list(_runs(body, replace(around, loops=(*around.loops, own), ahead_of=frozenset())))
    ahead = [*_starts_before(own, inside), *(run for run in inside if not run.ahead_of)]
    yield from (replace(run, ahead_of=run.ahead_of | around.ahead_of) for run in ahead)


def _starts_before(loop: Loop, inside: Sequence[Run]) -> Iterator[Run]:
    """Moves each `T.init` ahead of the loop: out of it, or into a copy of it."""
    copy = replace(loop, var=tirx.Var(loop.var.name, loop.var.ty))
    staying = [run for run in inside if not run.ahead_of]
    for position, run in enumerate(inside):
        if not run.ahead_of:
            continue
        stored = {store.buffer for store in run.stores}
        earlier = (
            access.buffer for other in inside[:position] if not other.ahead_of for access in other.uses
        )
        changing = {store.buffer for other in staying for store in other.stores}
        if not stored.isdisjoint(earlier) or sources(list(run.body)) & changing:
            raise NotFlat
        if loop.var in run.ahead_of:
            loops, place = [x for x in run.loops if x is not loop], tirx.const(0, dtype_of(loop.var))
        else:
            uses = [access for other in inside for access in other.uses if access.buffer in stored]
            if not all(separates(loop, uses[0].indices, use.indices) for use in uses):
                raise NotFlat
            loops, place = [copy if x is loop else x for x in run.loops], copy.var
        body = tuple(substitute(list(run.body), {loop.var: place}))
        yield replace(run, loops=tuple(loops), body=body, ahead_of=run.ahead_of - {loop.var})


def separates(loop: Loop, one: Sequence[Expr], other: Sequence[Expr]) -> bool:
    """Can the two places be one element only within one iteration of the loop?"""
    return any(a.same_as(loop.var) and b.same_as(loop.var) for a, b in zip(one, other, strict=False))
