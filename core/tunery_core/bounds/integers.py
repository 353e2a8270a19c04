"""Index arithmetic as it would be without overflow, and what TVM's analyzer can tell of that."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import overload

from tvm import ir, sym, tirx

from tunery_core.ir import call_name, dtype_of, find, rewrite, scalars, substitute
from tunery_core.nodes import Expr, Var

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
# Both ends belong to it.
Span = tuple[Expr, Expr]

SUMS_AND_PRODUCTS = (tirx.Add, tirx.Sub, tirx.Mul)
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
# It is counted in steps, so a proof doesn't depend on the machine's speed.
_PROOF_STEPS = 2_000_000


def int64(value: int) -> Expr:
    return tirx.const(value, "int64")


class Widener:
    """Restates expressions in int64, over variables of its own."""

    def __init__(self) -> None:
        self.variables: dict[Var, Var] = {}
        # The int32 operands that must not overflow for the restated expressions to be the original ones.
        self.operands: list[Expr] = []
        # What stands in an expression for a value that is no integer arithmetic, such as a rounded float.
        self.unknowns: dict[Var, Expr] = {}

    @overload
    def __call__(self, expr: Var) -> Var: ...
    @overload
    def __call__(self, expr: Expr) -> Expr: ...
    def __call__(self, expr: Expr) -> Expr:
        """An int32 sum or product may wrap on its way, as long as the restated result fits."""
        if dtype_of(expr) == "bool":
            return self._condition(expr)
        if isinstance(expr, tirx.IntImm) and (dtype_of(expr) != "uint64" or 0 <= expr.value < 2**63):
            return int64(expr.value)
        if isinstance(expr, ir.Var) and "int" in dtype_of(expr):
            return self.variables.setdefault(expr, tirx.Var(expr.name, "int64"))
        if dtype_of(expr) not in ("int32", "int64"):
            return self._unknown(expr)
        if isinstance(expr, SUMS_AND_PRODUCTS):
            return type(expr)(self(expr.a), self(expr.b))
        if isinstance(expr, tirx.Cast) and dtype_of(expr.value) in ("int32", "int64"):
            return self.exact(expr.value)
        if isinstance(expr, tirx.Select):
            return tirx.Select(self(expr.condition), self(expr.true_value), self(expr.false_value))
        if call_name(expr) == "if_then_else":
            return tirx.Select(*map(self, expr.args))
        if isinstance(expr, tirx.BitwiseNot):
            return int64(-1) - self(expr.a)
        if (power := _with_a_power_of_two(expr, self)) is not None:
            return power
        if isinstance(expr, (*DIVISIONS, tirx.Min, tirx.Max)):
            return type(expr)(self.exact(expr.a), self.exact(expr.b))
        return self._unknown(expr)

    def exact(self, expr: Expr) -> Expr:
        wide = self(expr)
        if dtype_of(expr) == "int32" and not isinstance(wide, ir.Var | tirx.IntImm):
            self.operands.append(wide)
        return wide

    def computable(self, expr: Expr) -> Expr:
        """With its unknowns written out, and with no division by zero."""

        def safe(node: Expr) -> Expr:
            if isinstance(node.b, tirx.IntImm) or "int" not in dtype_of(node):
                return node
            zero, one = (tirx.const(value, dtype_of(node)) for value in (0, 1))
            return type(node)(node.a, tirx.Select(node.b == zero, one, node.b))

        return rewrite(substitute(expr, self.unknowns), DIVISIONS, safe)

    def _condition(self, expr: Expr) -> Expr:
        if isinstance(expr, tirx.IntImm):
            return expr
        if isinstance(expr, tirx.And | tirx.Or):
            return type(expr)(self(expr.a), self(expr.b))
        if isinstance(expr, tirx.Not):
            return tirx.Not(self(expr.a))
        if isinstance(expr, COMPARISONS) and dtype_of(expr.a) in ("int32", "int64"):
            return type(expr)(self.exact(expr.a), self.exact(expr.b))
        return self._unknown(expr) != int64(0)

    def _unknown(self, expr: Expr) -> Expr:
        own = {v: tirx.Cast(dtype_of(v), self(v)) for v in scalars(expr) if "int" in dtype_of(v)}
        unknown = tirx.Var("unknown", "int64")
        self.unknowns[unknown] = tirx.Cast("int64", substitute(expr, own))
        return unknown


def _with_a_power_of_two(expr: Expr, widen: Widener) -> Expr | None:
    """Shifts and masks as arithmetic. The low bits of a sum or a product are right even if it wraps."""
    if not isinstance(getattr(expr, "b", None), tirx.IntImm) or (amount := expr.b.value) < 0:
        return None
    if isinstance(expr, tirx.FloorMod) and amount.bit_count() == 1:
        return tirx.FloorMod(widen(expr.a), int64(amount))
    if isinstance(expr, tirx.BitwiseAnd) and (amount + 1).bit_count() == 1 and amount < 2**62:
        return tirx.FloorMod(widen(expr.a), int64(amount + 1))
    if isinstance(expr, tirx.RShift) and amount < 31:
        return tirx.FloorDiv(widen.exact(expr.a), int64(1 << amount))
    if isinstance(expr, tirx.LShift) and amount < 31:
        return tirx.Mul(widen(expr.a), int64(1 << amount))
    return None


def _analyzer(sizes: Mapping[Var, tuple[int, int]]) -> sym.Analyzer:
    analyzer = sym.Analyzer()
    for size, (least, most) in sizes.items():
        analyzer.update(size, sym.ConstIntBound(least, most))
    return analyzer


def span_of(value: Expr, spans: Mapping[Var, Span], sizes: Mapping[Var, tuple[int, int]]) -> Span | None:
    """In terms of `sizes`, which have the bounds given. It may be too wide, and is never too narrow."""
    found = _analyzer(sizes).int_set(value, {var: sym.IntervalSet(*span) for var, span in spans.items()})
    if found.is_everything() or found.is_nothing():
        return None
    ends = found.min_value, found.max_value
    # An infinite end is a variable too. An unknown differs from point to point, so it may not cancel out.
    used = scalars([ends, value, [spans[var] for var in scalars(value) if var in spans]])
    return ends if all(v in sizes or v in spans for v in used) and set(scalars(ends)) <= set(sizes) else None


def proves(goal: Expr, facts: Iterable[Expr], sizes: Mapping[Var, tuple[int, int]]) -> bool:
    analyzer = _analyzer(sizes)
    analyzer.set_z3_rlimit(_PROOF_STEPS)
    with contextlib.ExitStack() as known:
        for fact in facts:
            known.enter_context(analyzer.constraint_scope(fact))
        return bool(analyzer.can_prove(goal, sym.ProofStrength.SYMBOLIC_BOUND))


def steps_fit(values: Sequence[Expr]) -> list[Expr]:
    """That int32 holds each step of the values. None overflows while those before it hold."""
    steps = find(list(values), (*SUMS_AND_PRODUCTS, ir.Var))
    return [tirx.And(step >= int64(INT32_MIN), step <= int64(INT32_MAX)) for step in steps]
