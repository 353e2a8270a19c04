"""Moves a CPU's checks out of loops that don't change them. In a register tile they outweigh the work."""

from collections.abc import Callable, Sequence

from tvm import ir, tirx

from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.integers import DIVISIONS
from tunery_core.bounds.stops import in_turn
from tunery_core.ir import call_name, find, loads, rewrite, same, scalars, statements, substitute
from tunery_core.nodes import Expr, Stmt

# Whether it fails, and the marker that says so.
Check = tuple[Expr, Stmt]

_MARKER = "tunery_fault"
# A loop of at most so many steps is passed by checking each of them.
_FEW_STEPS, _MOST_CHECKS = 16, 64


def marker(number: int, figures: Sequence[Expr]) -> Stmt:
    """Stands for the statements that will note a fault."""
    return tirx.Evaluate(tirx.call_extern("void", _MARKER, number, *figures))


def marked(stmt: Stmt) -> tuple[int, list[Expr]] | None:
    if not isinstance(stmt, tirx.Evaluate) or call_name(stmt.value) != "call_extern":
        return None
    name, *arguments = stmt.value.args
    return (arguments[0].value, arguments[1:]) if name.value == _MARKER else None


def unless_any(checks: Sequence[Check], stmt: Stmt) -> Stmt:
    for fails, note in reversed(checks):
        stmt = tirx.IfThenElse(fails, note, stmt)
    return stmt


def unswitched(loop: Stmt, flow: DataFlow) -> Stmt:
    """An innermost loop that chooses by a scalar parameter, once for each way. Its checks can then move."""
    if loop.kind != tirx.ForKind.SERIAL or not all(
        isinstance(s, tirx.BufferStore) for s in statements(loop.body)
    ):
        return loop
    tests = (call.args[0] for call in find(loop.body, ir.Call) if call_name(call) == "if_then_else")
    fixed = (t for t in tests if flow.is_data(t) and not loads(t) and loop.loop_var not in set(scalars(t)))
    if (test := next((t for t in fixed if not find(t, DIVISIONS)), None)) is None:
        return loop

    def taking(arm: int) -> Stmt:
        def chosen(call: Expr) -> Expr:
            return call.args[arm] if call_name(call) == "if_then_else" and same(call.args[0], test) else call

        step = tirx.Var(loop.loop_var.name, loop.loop_var.ty)
        body = substitute(rewrite(loop.body, ir.Call, chosen), {loop.loop_var: step})
        return tirx.For(step, loop.min, loop.extent, loop.kind, body, None, loop.annotations)

    return tirx.IfThenElse(test, taking(1), taking(2))


def with_checks_before(loop: Stmt, flow: DataFlow) -> Stmt:
    inner = {
        *(bind.var for bind in find(loop.body, tirx.Bind)),
        *(f.loop_var for f in find(loop.body, tirx.For)),
    }
    stored = {flow.whole(store.buffer) for store in find(loop.body, tirx.BufferStore)}
    steps = loop.extent.value if isinstance(loop.extent, tirx.IntImm) else None

    def varies(check: Check) -> bool:
        return loop.loop_var in set(scalars(check))

    def can_move(check: Check) -> bool:
        fixed = inner.isdisjoint(scalars(check)) and all(
            flow.whole(x.source) not in stored for x in loads(check)
        )
        return fixed and (not varies(check) or (steps is not None and steps <= _FEW_STEPS))

    found, body = _taken_out(loop.body, can_move)
    checks: list[Check] = []
    for check in found:
        for step in range(steps or 0) if varies(check) else [0]:
            at = {loop.loop_var: loop.min + step}
            fails, note = substitute(check[0], at), substitute(check[1], at)
            fails = tirx.if_then_else(loop.extent > 0, fails, tirx.const(False, "bool"))
            checks += [] if any(same(fails, known) for known, _ in checks) else [(fails, note)]
    if not checks or len(checks) > _MOST_CHECKS:
        return loop
    return unless_any(
        checks, tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, None, loop.annotations)
    )


def _taken_out(stmt: Stmt, can_move: Callable[[Check], bool]) -> tuple[list[Check], Stmt]:
    """Only those that every step makes."""
    if isinstance(stmt, tirx.SeqStmt):
        parts = [_taken_out(part, can_move) for part in stmt.seq]
        return [check for checks, _ in parts for check in checks], in_turn(*(part for _, part in parts))
    if (
        isinstance(stmt, tirx.IfThenElse)
        and marked(stmt.then_case)
        and can_move((stmt.condition, stmt.then_case))
    ):
        later, rest = _taken_out(stmt.else_case, can_move)
        return [(stmt.condition, stmt.then_case), *later], rest
    return [], stmt
