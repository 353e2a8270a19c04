"""Moves an update's loop over its columns inside the tests and the loops that all columns share."""

from collections.abc import Callable, Iterator

from tvm import tirx

from tunery_core.ir import dtype_of, find, rewrite, scalars, sequence, statements, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.loops import defined_in
from tunery_rules.analysis.updates.loops import allocated_in, bodies_of, heads_of, with_bodies
from tunery_rules.analysis.updates.update import redirected


def has_state(body: Stmt) -> bool:
    """Must each column keep a value while the others run?"""
    return bool(find(body, (tirx.For, tirx.AllocBuffer)))


def with_arrays(body: Stmt, lane: Var, array: Callable[[str, str], Var]) -> Stmt:
    """Each value that a column keeps is element `lane` of an array. `array` takes a name and a dtype."""
    for cell in allocated_in(body):
        body = redirected(body, cell, array(cell.name, dtype_of(cell)), lane)
    body = rewrite(body, tirx.AllocBuffer, lambda _: tirx.Evaluate(0))
    around = [steps for steps in find(body, tirx.SeqStmt) if find(steps, tirx.For)]
    outliving = {s.var for steps in around for s in steps.seq if isinstance(s, tirx.Bind)}
    arrays: dict[Var, Var] = {}
    for bind in find(body, tirx.Bind):
        if bind.var in outliving and bind.var in _varying(body, lane):
            arrays[bind.var] = array(bind.var.name, dtype_of(bind.var))

    def stored(bind: Stmt) -> Stmt:
        return tirx.BufferStore(arrays[bind.var], bind.value, [lane]) if bind.var in arrays else bind

    values: dict[Var, Expr] = {var: own[lane] for var, own in arrays.items()}
    return substitute(rewrite(body, tirx.Bind, stored), values)


def spread(body: Stmt, lane: Var, run: Callable[[Stmt], Stmt]) -> Stmt:
    """`run` gives the statement that does a stretch of the body for every value of `lane`."""
    varying = _varying(body, lane)

    def in_turn(steps: list[Stmt]) -> Iterator[Stmt]:
        pending: list[Stmt] = []
        for step in steps:
            shared = not isinstance(step, tirx.BufferStore) and varying.isdisjoint(scalars(heads_of(step)))
            # What no column changes may be worked out early: it reads nothing that is written.
            if shared and isinstance(step, tirx.Bind):
                yield step
            elif not shared or any(isinstance(earlier, tirx.Bind) for earlier in pending):
                pending.append(step)
            else:
                yield from [run(sequence(pending))] if pending else []
                yield with_bodies(step, [whole(part) for part in bodies_of(step)])
                pending = []
        yield from [run(sequence(pending))] if pending else []

    def whole(stmt: Stmt) -> Stmt:
        return sequence(list(in_turn([s for s in statements(stmt) if not _is_empty(s)])))

    return whole(body)


def _is_empty(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, tirx.IntImm)


def _varying(body: Stmt, lane: Var) -> set[Var]:
    found = {lane}
    for bind in find(body, tirx.Bind):
        if found.intersection(scalars(bind.value)):
            found.add(bind.var)
    return found


def with_own_names(stmt: Stmt) -> Stmt:
    """For a copy of a statement: a function may define each variable only once."""
    return substitute(stmt, {var: tirx.Var(var.name, var.ty) for var in defined_in(stmt)})
