"""Each element counts those that beat it, and stores itself if they are fewer than k."""

from tvm import ir, tirx

from tunery_core.ir import (
    accesses,
    conjuncts,
    constant,
    dtype_of,
    same,
    sequence,
    serial,
    sources,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.rows import Unrecognised, steps_of
from tunery_rules.analysis.top_k.interpreter import Interpreter
from tunery_rules.analysis.top_k.order import Count, Element, Ties
from tunery_rules.analysis.top_k.selection import MOST_PICKS, Keys, TopK

# What an equal adds to the count, where it lies before the element and where it lies after.
_TIES: dict[tuple[int | None, ...], Ties] = {(1, 0): "first", (0, 1): "last", (0, 0): None, (1, 1): None}


def is_along(stmt: Stmt, keys: Keys) -> bool:
    return isinstance(stmt, tirx.For) and same(stmt.extent, keys.length)


def by_ranks(keys: Keys, greatest: bool) -> TopK:
    before, loop, after = _outer_loop(keys)
    *setting, counting, storing = steps_of(loop.body) if len(steps_of(loop.body)) > 2 else [loop] * 2
    if (
        counting is loop
        or not is_along(counting, keys)
        or not all(isinstance(x, tirx.BufferStore) for x in setting)
    ):
        raise Unrecognised("an element doesn't count along the row and then store itself")
    counter, count, stores = _limited(storing)
    scratch, own, results = set(keys.rows.scratch), stored_in(setting), stored_in(stores)
    uses = [use for use in accesses(loop) if use.buffer in own]
    in_one_place = all(same(x.indices, y.indices) for x in uses for y in uses if x.buffer.same_as(y.buffer))
    by_rank = all(
        any(same(_bare(x), counter) for x in use.indices) for use in accesses(stores) if use.value is not None
    )
    is_apart = own <= scratch and not (
        sources([setting, after]) & own or sources([loop, keys.value]) & results or own & results
    )
    if not (in_one_place and by_rank and is_apart and stored_in(counting) == {counter.source} <= own):
        raise Unrecognised("an element does more than store at the place of its rank")
    if not sources(keys.value).isdisjoint(stored_in(keys.rows.body)):
        raise Unrecognised("it changes what its keys are worked out from")
    machine = Interpreter(keys.rows, keys.value, keys.position, greatest)
    machine.place(loop.loop_var, element := Element("own", 0, kind="winner", position=0))
    machine.statement(sequence(setting))()
    cell, visit = machine.cell(counter.source, list(counter.indices))(), machine.visitor(counting)
    start, machine.cells[cell] = machine.read(cell), Count(0)

    def added(other: Element) -> int | None:
        found = machine.undo(visit(other))
        return (
            value.more
            if set(found) <= {cell} and isinstance(value := found.get(cell, Count(0)), Count)
            else None
        )

    better, equal, worse = (
        tuple(added(Element("other", level, kind="winner", position=side)) for side in (-1, 1))
        for level in (1, 0, -1)
    )
    is_plain = not machine.order.floors and not machine.order.ceilings and type(start) is int
    if not is_plain or (better, worse, added(element)) != ((1, 1), (0, 0), -start) or equal not in _TIES:
        raise Unrecognised("what an element counts is not its rank")

    def finish(values: Var, positions: Var) -> Stmt:
        rank = tirx.Var("rank", "int32")
        ranked = tirx.BufferStore(counter.source, rank.astype(dtype_of(counter)), counter.indices)
        body = serial(loop.loop_var, loop.extent, sequence([*setting, ranked, stores]))
        return sequence(
            [
                *before,
                serial(rank, tirx.const(count), keys.iteration(body, values[rank], positions[rank])),
                *after,
            ]
        )

    return TopK(keys, count, machine.order, _TIES[equal], finish)


def _outer_loop(keys: Keys) -> tuple[list[Stmt], Stmt, list[Stmt]]:
    """With the next loop in it, if that takes the ranks from an array."""
    parts = steps_of(keys.rows.body)
    at = next(
        (n for n, x in enumerate(parts) if isinstance(x, tirx.For) and x.loop_var.same_as(keys.position)),
        None,
    )
    if at is None:
        raise Unrecognised("an element doesn't count along the row and then store itself")
    loop, after = parts[at], parts[at + 1 :]
    stores = (use for use in accesses(loop) if use.value is not None)
    if after and is_along(after[0], keys) and all(same(list(x.indices), [loop.loop_var]) for x in stores):
        second = substitute(after[0].body, {after[0].loop_var: loop.loop_var})
        loop, after = serial(loop.loop_var, loop.extent, sequence([loop.body, second])), after[1:]
    return parts[:at], loop, after


def _limited(stmt: Stmt) -> tuple[Expr, int, Stmt]:
    """The counter, k, and what is done for a rank below k."""
    loop, branch = (stmt, stmt.body) if isinstance(stmt, tirx.For) else (None, stmt)
    if isinstance(branch, tirx.IfThenElse) and branch.else_case is None:
        for test in conjuncts(branch.condition):
            sides = (
                [_bare(test.a), _bare(test.b)]
                if isinstance(test, tirx.EQ | tirx.LT | tirx.LE | tirx.GT | tirx.GE)
                else []
            )
            for at, counter in enumerate(sides):
                if not isinstance(counter, ir.TensorLoad) or dtype_of(counter) not in ("int32", "int64"):
                    continue
                limit, count, done = sides[1 - at], None, branch
                if loop is not None and isinstance(test, tirx.EQ) and limit.same_as(loop.loop_var):
                    count, done = (
                        constant(loop.extent),
                        substitute(branch, {loop.loop_var: counter.astype(dtype_of(limit))}),
                    )
                elif loop is None and isinstance(test, (tirx.GT | tirx.GE) if at else (tirx.LT | tirx.LE)):
                    count = (
                        limit.value + isinstance(test, tirx.LE | tirx.GE)
                        if isinstance(limit, tirx.IntImm)
                        else None
                    )
                if count is not None and 0 < count <= MOST_PICKS:
                    return counter, count, done
    raise Unrecognised(f"its stores are not for ranks below a constant of {MOST_PICKS} or less")


def _bare(index: Expr) -> Expr:
    return index.value if isinstance(index, tirx.Cast) and dtype_of(index) in ("int32", "int64") else index
