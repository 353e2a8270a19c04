"""Takes `T.Let` out of expressions, so that nothing after the reader meets one."""

from collections.abc import Mapping, Sequence

from tvm import ir, s_tir, tirx

from tunery_core.ir import call_name, dtype_of, find, operands, rewritten, sequence, statements, substitute
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var

# A value of at most so many nodes is written out at each use.
INLINED_NODES = 200
_STATEMENTS = (tirx.BufferStore, tirx.Bind, tirx.IfThenElse, tirx.For, s_tir.SBlockRealize)


def without_let_expressions(func: PrimFunc) -> PrimFunc:
    """A large value gets a statement of its own, which works it out only where its expression would."""
    if not find(func.body, tirx.Let):
        return func
    func = rewritten(func, _STATEMENTS, _with_names_before)
    return rewritten(func, tirx.SeqStmt, lambda steps: sequence(statements(steps)))


def _with_names_before(stmt: Stmt) -> Stmt:
    names = _Names()

    def plain(expr: Expr, guard: Expr | None = None) -> Expr:
        return names.written_out(expr, {}, guard)

    if isinstance(stmt, tirx.BufferStore):
        stmt = tirx.BufferStore(stmt.buffer, plain(stmt.value), list(map(plain, stmt.indices)), stmt.span)
    elif isinstance(stmt, tirx.Bind):
        stmt = tirx.Bind(stmt.var, plain(stmt.value), stmt.span)
    elif isinstance(stmt, tirx.IfThenElse):
        stmt = tirx.IfThenElse(plain(stmt.condition), stmt.then_case, stmt.else_case, stmt.span)
    elif isinstance(stmt, tirx.For):
        rest = stmt.kind, stmt.body, stmt.thread_binding, stmt.annotations, stmt.step, stmt.span
        stmt = tirx.For(stmt.loop_var, plain(stmt.min), plain(stmt.extent), *rest)
    else:
        predicate = plain(stmt.predicate)
        values = [plain(value, predicate) for value in stmt.iter_values]
        stmt = s_tir.SBlockRealize(values, predicate, stmt.block, stmt.span)
    return sequence([*names.steps, stmt])


class _Names:
    def __init__(self) -> None:
        self.steps: list[Stmt] = []

    def written_out(self, root: Expr, values: Mapping[Var, Expr], guard: Expr | None) -> Expr:
        """`root` is worked out only where `guard` holds."""
        if not find(root, tirx.Let):
            return substitute(root, values)
        if isinstance(root, tirx.Let):
            value = self._short(self.written_out(root.value, values, guard), guard)
            return self.written_out(root.body, {**values, root.var: value}, guard)
        first, *others = parts = operands(root)
        chooses = isinstance(root, tirx.Select | tirx.And | tirx.Or) or call_name(root) == "if_then_else"
        if not (chooses and find(others, tirx.Let)):
            return _rebuilt(root, [self.written_out(part, values, guard) for part in parts])
        test = self._short(self.written_out(first, values, guard), guard)
        tests = [tirx.Not(test)] if isinstance(root, tirx.Or) else [test, tirx.Not(test)]
        arms = (
            self.written_out(arm, values, own if guard is None else tirx.And(guard, own))
            for arm, own in zip(others, tests, strict=False)
        )
        return _rebuilt(root, [test, *arms])

    def _short(self, value: Expr, guard: Expr | None) -> Expr:
        if len(find(value, ir.Expr)) <= INLINED_NODES:
            return value
        name = tirx.Var("named", dtype_of(value))
        if guard is not None:
            value = tirx.if_then_else(guard, value, tirx.const(0, dtype_of(value)))
        self.steps.append(tirx.Bind(name, value))
        return name


def _rebuilt(node: Expr, parts: Sequence[Expr]) -> Expr:
    if isinstance(node, ir.TensorLoad):
        return tirx.BufferLoad(node.source, parts)
    if isinstance(node, ir.Call):
        return tirx.call_intrin(dtype_of(node), node.op.name, *parts)
    return tirx.Cast(dtype_of(node), *parts) if isinstance(node, tirx.Cast) else type(node)(*parts)
