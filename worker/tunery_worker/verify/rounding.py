"""How far two correct kernels may differ on an expression: a running error bound, as IR.

Each operation adds its own rounding to what its operands bring. A sum therefore gets a bound that grows
with its length and its dtype, and with the data, and arithmetic on small integers gets a bound of zero.
A NaN with a finite bound is certain: it comes from the data, and from no rounding or overflow.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import ir, tirx

from tunery_core.extremes import is_nan
from tunery_core.gpus import PROMOTION_INTERVAL
from tunery_core.ir import call_name, dtype_of, is_float, numpy_dtype
from tunery_core.nodes import Expr, Stmt, Var
from tunery_core.script.allowlist import FLOAT8
from tunery_rules.analysis.masks import ABSORBING

# Library functions are not correctly rounded.
_FUNCTION_ULPS = 4
# Tensor cores cut fp8 products, and their sum, to 13 bits past the largest one's first. So a large term can
# cost that much of itself for each other term of its partial sum, and twice for each of 8 steps.
_SHORT_SUM_UNITS = 2**13
_SHORT_SUM_LOSS = (PROMOTION_INTERVAL + 16) / _SHORT_SUM_UNITS
_EXACT_CALLS = ("fabs", "floor", "ceil", "trunc", "round", "nearbyint", "copysign")
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)


@dataclass(frozen=True, eq=False)
class Bounded:
    """`error` is None where every kernel must get the very same value. For a bool, any error is doubt."""

    value: Expr
    error: Expr | None = None


class Bounds:
    """Works out errors as `dtype`, in scalars of the storage `scope`.

    `steps` gathers the statements that its results depend on. Where kernels `skip_hidden` keys, a NaN that
    meets a mask or a weight of zero is not certain.
    """

    def __init__(
        self,
        dtype: str,
        scope: str,
        known: Mapping[Var, Bounded],
        load: Callable[[Expr], Bounded],
        skip_hidden: bool = False,
    ) -> None:
        self.dtype = dtype
        self._skip_hidden = skip_hidden
        self._scope = scope
        self.steps: list[Stmt] = []
        self._known = known
        self._load = load
        self._accumulation: Expr | None = None
        self._terms = 1
        self._short_term: int | None = None

    def of_accumulation(self, expr: Expr, terms: int = 1, short_term: int | None = None) -> Bounded:
        """For `total + term`, which a kernel may do in any order. The term is the sum of so many `terms`.

        `short_term` says which operand is a product of 8-bit floats that tensor cores may sum.
        """
        self._accumulation, self._terms, self._short_term = expr, terms, short_term
        return self.of(expr)

    def of(self, expr: Expr) -> Bounded:
        if isinstance(expr, ir.Var):
            return self._known.get(expr, Bounded(expr))
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return Bounded(expr)
        if isinstance(expr, ir.TensorLoad):
            found = self._load(expr)
        elif call_name(expr) == "if_then_else":
            found = self._guarded(expr)
        else:
            operands, rebuild = _take_apart(expr)
            parts = [self.of(operand) for operand in operands]
            value = self._bind(rebuild(*(part.value for part in parts)))
            found = Bounded(value, self._error(expr, value, parts, rebuild))
        return Bounded(self._bind(found.value), None if found.error is None else self._bind(found.error))

    def constant(self, value: float) -> Expr:
        return tirx.FloatImm(self.dtype, float(value))

    def _bind(self, value: Expr) -> Expr:
        if isinstance(value, ir.Var | tirx.IntImm | tirx.FloatImm):
            return value
        cell = self._cell(dtype_of(value))
        self.steps.append(tirx.BufferStore(cell, value, [0]))
        return cell[0]

    def _cell(self, dtype: str) -> Var:
        # Not a Bind: TVM's simplifier looks through those, and takes minutes over a layer norm's.
        cell = tirx.decl_buffer((1,), dtype, "bound", scope=self._scope)
        self.steps.append(tirx.AllocBuffer(cell))
        return cell

    def _error(
        self, expr: Expr, value: Expr, parts: list[Bounded], rebuild: Callable[..., Expr]
    ) -> Expr | None:
        dtype, name = dtype_of(expr), call_name(expr)
        exact = all(part.error is None for part in parts)
        rounds = is_float(dtype) and (
            isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div)
            or (name is not None and name not in (*_EXACT_CALLS, "reinterpret"))
        )
        float_to_integer = isinstance(expr, tirx.Cast) and is_float(dtype_of(expr.value)) and "int" in dtype
        if exact and not rounds and not float_to_integer:
            return None
        if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
            error = self._arithmetic(expr, value, *parts)
            return (
                self._where(self._is_hidden_nan(expr, value, parts), np.inf, error)
                if rounds and self._skip_hidden
                else error
            )
        if isinstance(expr, tirx.Min | tirx.Max):
            return self._extreme(value, *parts)
        if isinstance(expr, tirx.Select):
            return self._selected(*parts)
        if dtype == "bool":
            return self._doubt(expr, parts)
        if isinstance(expr, tirx.Cast):
            return self._cast(value, parts[0])
        if not is_float(dtype) or name == "reinterpret":
            return self._where(self._is_zero(self._total(parts)), 0, np.inf)
        ulps = _FUNCTION_ULPS if name else 1
        moved = self._perturbed(parts, rebuild)
        return moved + self._rounding(dtype, ulps * self._size(value)) if rounds else moved

    def _arithmetic(self, expr: Expr, value: Expr, a: Bounded, b: Bounded) -> Expr:
        if isinstance(expr, tirx.Mul):
            size = self._size(value)
            carried = self.constant(0)
            for one, other in ((a, b), (b, a)):
                if one.error is not None:
                    carried += one.error * (self._size(other.value) + self._total([other]))
        else:
            # Not the size of the result: in another order, terms that cancel here may not.
            size, carried = self._bind(self._size(a.value) + self._size(b.value)), self._total([a, b])
        if not is_float(dtype := dtype_of(expr)):
            return carried
        # A quarter of the range leaves room for the partial sums of another order.
        limits = ml_dtypes.finfo(numpy_dtype(dtype))
        brought = self._bind(self._total([a, b]))
        whole = tirx.all(
            size <= self.constant(2.0 ** (limits.nmant - 1)),
            self._is_zero(brought),
            *(tirx.floor(self._wide(part.value)) == self._wide(part.value) for part in (a, b)),
        )
        accumulates = self._accumulation is not None and expr.same_as(self._accumulation)
        # In the script, each of the terms is rounded into the total on its own.
        rounded = (
            self._size(a.value) * self.constant(self._terms) if accumulates and self._terms > 1 else size
        )
        if accumulates and self._short_term is not None:
            term = self._size((a, b)[self._short_term].value)
            whole = tirx.all(whole, term <= self.constant(_SHORT_SUM_UNITS / PROMOTION_INTERVAL))
            # Terms that were exact so far may still crowd out those that follow.
            carried += self._where(self._is_zero(brought), size, term) * self.constant(_SHORT_SUM_LOSS)
        error = self._where(whole, 0, carried + self._rounding(dtype, rounded))
        if accumulates and dtype == "float16":
            # Any other order has a wider accumulator, so only the script's own running sum can overflow.
            return self._where(self._size(value) > self.constant(0.75 * float(limits.max)), np.inf, error)
        if accumulates:
            return self._where(size > self.constant(float(limits.max) / 4), np.inf, error)
        # An infinity that comes from an infinite operand, as in a mask, is certain. An overflow is not.
        masked = tirx.all(
            tirx.any(self._is_infinite(a.value), self._is_infinite(b.value)), brought < self.constant(np.inf)
        )
        return self._where(self._is_infinite(value), self._where(masked, 0, np.inf), error)

    def _is_hidden_nan(self, expr: Expr, value: Expr, parts: list[Bounded]) -> Expr:
        sides = [self._wide(part.value) for part in parts]
        hides = (
            self._is_zero(x) if isinstance(expr, tirx.Mul) else x <= self.constant(ABSORBING) for x in sides
        )
        return tirx.all(is_nan(self._wide(value)), tirx.any(*hides))

    def _extreme(self, value: Expr, a: Bounded, b: Bounded) -> Expr:
        """The loser's error counts as far as it reaches past the winner."""
        both = self._bind(self._total([a, b]))
        reaches = [
            self._total([part])
            - self._where(
                tirx.EQ(part.value, value), 0, self._size(self._wide(value) - self._wide(part.value))
            )
            for part in (a, b)
        ]
        return self._where(both < self.constant(np.inf), tirx.Max(*reaches), both)

    def _selected(self, condition: Bounded, yes: Bounded, no: Bounded) -> Expr:
        taken = self._where(condition.value, self._total([yes]), self._total([no]))
        if condition.error is None:
            return taken
        either = tirx.abs(self._wide(yes.value) - self._wide(no.value)) + self._total([yes, no])
        return self._where(self._is_zero(condition.error), taken, either)

    def _guarded(self, expr: Expr) -> Bounded:
        """The arm that is not taken must not be evaluated."""
        condition = self.of(expr.args[0])
        value, error = self._cell(dtype_of(expr)), self._cell(self.dtype)
        arms, exact = [], condition.error is None
        for operand in expr.args[1:]:
            inner = Bounds(self.dtype, self._scope, self._known, self._load, self._skip_hidden)
            arm = inner.of(operand)
            stores = [
                tirx.BufferStore(value, arm.value, [0]),
                tirx.BufferStore(error, self._total([arm]), [0]),
            ]
            arms.append(tirx.SeqStmt([*inner.steps, *stores]))
            exact &= arm.error is None
        self.steps.append(tirx.IfThenElse(condition.value, *arms))
        if exact:
            return Bounded(value[0])
        return Bounded(value[0], self._where(self._is_zero(self._total([condition])), error[0], np.inf))

    def _doubt(self, expr: Expr, parts: list[Bounded]) -> Expr:
        certain = self._is_zero(self._total(parts))
        if call_name(expr) == "isnan":
            certain = self._total(parts) < self.constant(np.inf)
        elif isinstance(expr, _COMPARISONS):
            gap = tirx.abs(self._wide(parts[0].value) - self._wide(parts[1].value))
            nans = (self._is_certain_nan(part) for part in parts if is_float(dtype_of(part.value)))
            certain = tirx.any(certain, gap > self._total(parts), *nans)
        elif isinstance(expr, tirx.And | tirx.Or):
            decisive = (part.value if isinstance(expr, tirx.Or) else tirx.Not(part.value) for part in parts)
            certain = tirx.any(
                certain,
                *(tirx.all(d, self._is_zero(self._total([p]))) for d, p in zip(decisive, parts, strict=True)),
            )
        return self._where(certain, 0, 1)

    def _cast(self, value: Expr, part: Bounded) -> Expr:
        source, dtype, error = dtype_of(part.value), dtype_of(value), self._total([part])
        if dtype in FLOAT8:
            # A step is too wide to grant everywhere. An overflow on either side gives no number.
            moved = self._bind(self._perturbed([part], lambda x: self._wide(x.astype(dtype))))
            return self._where(is_nan(moved), np.inf, moved)
        if _narrows(source, dtype):
            return self._where(self._is_zero(error), 0, error + self._rounding(dtype, self._size(value)))
        if is_float(source) and not is_float(dtype):
            limits, wide = np.iinfo(dtype), self._wide(part.value)
            fits = tirx.all(
                wide - error > self.constant(limits.min - 1), wide + error < self.constant(limits.max + 1)
            )
            return self._where(fits, self._perturbed([part], tirx.trunc), np.inf)
        return error

    def _perturbed(self, parts: Sequence[Bounded], function: Callable[..., Expr]) -> Expr:
        """How far the function moves when each operand is off by its error, either way."""
        point = [self._wide(part.value) for part in parts]
        total = self.constant(0)
        nans = [self._is_certain_nan(part) for part in parts]
        for position, part in enumerate(parts):
            if part.error is None:
                continue
            # An error of less than one step of the dtype would be lost in the addition.
            step = self._bind(tirx.Max(part.error, self._rounding(self.dtype, self._size(part.value))))
            moves = [
                tirx.abs(function(*point[:position], moved, *point[position + 1 :]) - function(*point))
                for moved in (point[position] - step, point[position] + step)
            ]
            total += self._where(
                tirx.any(self._is_zero(part.error), *nans),
                0,
                self._where(part.error < self.constant(np.inf), moves[0] + moves[1], np.inf),
            )
        return total

    def _rounding(self, dtype: str, size: Expr) -> Expr:
        """Half a step for the candidate and half for the reference, and what underflow loses."""
        limits = ml_dtypes.finfo(numpy_dtype(dtype))
        least = limits.smallest_subnormal if dtype == "float16" else limits.smallest_normal
        return size * self.constant(float(limits.eps)) + self.constant(float(least))

    def _total(self, parts: Sequence[Bounded]) -> Expr:
        errors = [part.error for part in parts if part.error is not None]
        return sum(errors[1:], errors[0]) if errors else self.constant(0)

    def _wide(self, value: Expr) -> Expr:
        return value.astype(self.dtype)

    def _size(self, value: Expr) -> Expr:
        """Zero for a NaN, which would otherwise make its bound one too."""
        size = tirx.abs(self._wide(value))
        return tirx.Select(size > self.constant(0), size, self.constant(0))

    def _is_certain_nan(self, part: Bounded) -> Expr:
        return tirx.all(is_nan(self._wide(part.value)), self._total([part]) < self.constant(np.inf))

    def _is_infinite(self, value: Expr) -> Expr:
        return tirx.EQ(self._size(value), self.constant(np.inf))

    def _is_zero(self, error: Expr) -> Expr:
        return tirx.EQ(error, self.constant(0))

    def _where(self, condition: Expr, yes: Expr | float, no: Expr | float) -> Expr:
        return tirx.Select(
            condition, *(self.constant(x) if isinstance(x, int | float) else x for x in (yes, no))
        )


def _narrows(source: str, dtype: str) -> bool:
    floats = is_float(source) and is_float(dtype) and source != dtype
    return floats and numpy_dtype(dtype).itemsize <= numpy_dtype(source).itemsize


def _take_apart(expr: Expr) -> tuple[list[Expr], Callable[..., Expr]]:
    """The operands, and a function that applies the same operation to others."""
    if isinstance(expr, tirx.Cast):
        return [expr.value], lambda value: tirx.Cast(dtype_of(expr), value)
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value], tirx.Select
    if isinstance(expr, tirx.Not | tirx.BitwiseNot):
        return [expr.a], type(expr)
    if not isinstance(expr, ir.Call):
        return [expr.a, expr.b], type(expr)
    keeps_dtype = call_name(expr) != "reinterpret" and dtype_of(expr) == dtype_of(expr.args[0])

    def call(*operands: Expr) -> Expr:
        return tirx.call_intrin(dtype_of(operands[0] if keeps_dtype else expr), expr.op.name, *operands)

    return list(expr.args), call
