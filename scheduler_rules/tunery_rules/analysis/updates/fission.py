"""Cuts a nest into several that run in turn, and compute the same."""

from tvm import ir, tirx

from tunery_core.ir import find, scalars, sources, statements, stored_in
from tunery_core.nodes import Stmt, Var
from tunery_rules.analysis.loops import outer_loops, within
from tunery_rules.analysis.updates.loops import allocated_in, bodies_of, heads_of, with_bodies
from tunery_rules.analysis.updates.separation import is_independent, uses_of


def by_statement(nest: Stmt) -> list[Stmt]:
    """A nest for each statement inside its outer loops, if those are independent; or none."""
    loops, body = outer_loops(nest)
    steps, uses = statements(body), uses_of(nest, ())
    if (
        len(steps) < 2
        or not all(map(stored_in, steps))
        or not all(is_independent(x, nest, uses) for x in loops)
    ):
        return []
    return [within(loops, step) for step in steps]


def by_buffer(nest: Stmt) -> list[Stmt]:
    """A nest for each buffer that it writes, in an order that keeps the result; or none."""
    written = stored_in(nest)
    if len(written) < 2 or allocated_in(nest):
        return []
    slices = {buffer: _slice(nest, buffer, set()) for buffer in written}
    needs = {buffer: sources(slices[buffer]).intersection(written) - {buffer} for buffer in written}
    order = sorted(written, key=lambda buffer: -len(needs[buffer]))
    for at, buffer in enumerate(order):
        if not all(x in set(order[at:]) and _is_read_before_written(nest, x) for x in needs[buffer]):
            return []
    return [slices[buffer] for buffer in order]


def _slice(stmt: Stmt, buffer: Var, needed: set[Var]) -> Stmt:
    """Its stores to the buffer, and the names that they need. It goes backwards, and adds to `needed`."""
    if isinstance(stmt, tirx.Bind) and stmt.var in needed:
        needed.update(scalars(stmt.value))
        return stmt
    if buffer not in stored_in(stmt):
        return tirx.Evaluate(0)
    inner = [_slice(part, buffer, needed) for part in reversed(bodies_of(stmt))][::-1]
    needed.update(scalars(heads_of(stmt) if inner else stmt))
    is_sequence = isinstance(stmt, tirx.SeqStmt)
    if isinstance(inner[-1] if inner else None, tirx.Evaluate) and isinstance(stmt, tirx.IfThenElse):
        inner.pop()
    return with_bodies(
        stmt, [part for part in inner if not (is_sequence and isinstance(part, tirx.Evaluate))]
    )


def _is_read_before_written(nest: Stmt, buffer: Var) -> bool:
    """Does every load of it see the value from before the nest?"""
    (loops, body), uses = outer_loops(nest), {buffer: uses_of(nest, ())[buffer]}
    nodes = find(body, (ir.TensorLoad, tirx.BufferStore))
    own = [x for x in nodes if buffer.same_as(x.source if isinstance(x, ir.TensorLoad) else x.buffer)]
    stores = [isinstance(node, tirx.BufferStore) for node in own]
    repeated = any(buffer in stored_in(loop) for loop in find(body, tirx.For))
    return stores == sorted(stores) and not repeated and all(is_independent(x, nest, uses) for x in loops)
