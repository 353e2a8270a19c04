"""Replaces calls of `exp`, `log` and their kin by arithmetic that vectorizes. LLVM calls libm per element."""

from typing import Any

from tvm import ir, tirx

from tunery_core.halves import HALVES, in_float32
from tunery_core.ir import call_name, dtype_of, find, rewrite, rewritten, sequence, statements
from tunery_core.nodes import Expr, PrimFunc, Stmt
from tunery_rules.passes.vector_math import INLINED
from tunery_rules.passes.widening import with_wide_calls

# A 16-bit value is not rounded on its way into these, or out of them.
_KEPT_WIDE = ("exp", "sigmoid", "erf", "tanh")


def has_exp(root: Any) -> bool:
    return any(_is_inlined(call) for call in find(root, ir.Call))


def inline_exp(func: PrimFunc) -> PrimFunc:
    func = rewritten(func, (tirx.BufferStore, tirx.Bind), _rewrite)
    return func.with_body(rewrite(func.body, tirx.SeqStmt, lambda parts: sequence(statements(parts))))


def _is_inlined(call: Expr) -> bool:
    return call_name(call) in INLINED and dtype_of(call) in ("float32", *HALVES)


def _with_roundings_kept(call: Expr) -> Expr:
    """The sine of a 16-bit product may be far from that of the product before it is rounded."""
    if not _is_inlined(call) or dtype_of(call) not in HALVES or call_name(call) in _KEPT_WIDE:
        return call
    return in_float32(call).astype(dtype_of(call))


def _with_guarded_arguments(guard: Expr) -> Expr:
    """The steps are computed ahead of the statement, so a function in an arm takes the arm's guard along."""
    if call_name(guard) != "if_then_else" or not has_exp(list(guard.args[1:])):
        return guard
    condition, yes, no = guard.args

    def within(arm: Expr, order: int) -> Expr:
        def guarded(argument: Expr) -> Expr:
            if isinstance(argument, tirx.FloatImm):
                return argument
            return tirx.if_then_else(condition, *(argument, tirx.FloatImm("float32", 1))[::order])

        def moved(call: Expr) -> Expr:
            if not _is_inlined(call):
                return call
            return tirx.call_intrin("float32", call.op.name, *map(guarded, call.args))

        return rewrite(arm, ir.Call, moved)

    return tirx.if_then_else(condition, within(yes, 1), within(no, -1))


def _rewrite(stmt: Stmt) -> Stmt:
    if not has_exp(stmt.value):
        return stmt
    steps: list[Stmt] = []

    def named(value: Expr) -> Expr:
        steps.append(tirx.Bind(tirx.Var("part", value.ty), value))
        return steps[-1].var

    def replace(call: Expr) -> Expr:
        return INLINED[str(call_name(call))].spell(*call.args, named) if _is_inlined(call) else call

    value = rewrite(stmt.value, ir.Call, _with_roundings_kept)
    value = rewrite(with_wide_calls(value, _is_inlined), ir.Call, _with_guarded_arguments)
    value = rewrite(value, ir.Call, replace)
    if isinstance(stmt, tirx.Bind):
        return tirx.SeqStmt([*steps, tirx.Bind(stmt.var, value)])
    return tirx.SeqStmt([*steps, tirx.BufferStore(stmt.buffer, value, stmt.indices)])
