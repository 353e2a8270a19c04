"""A top-k, apart from how it is spelled."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tunery_core.halves import HALVES
from tunery_core.ir import dtype_of, replaced, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.rows import Rows
from tunery_rules.analysis.top_k.order import Order, Ties

MOST_PICKS = 256


@dataclass(frozen=True, eq=False)
class Keys:
    """What a row is ordered by: `value` at each `position` in `range(length)`."""

    rows: Rows
    value: Expr
    position: Var
    length: Expr

    @property
    def dtype(self) -> str:
        """In which they are compared and held."""
        own = dtype_of(self.value)
        return "float32" if own in HALVES else own if own.endswith(("32", "64")) else "int32"

    @property
    def stride(self) -> int:
        return self.rows.stride(self.value, self.position)

    def at(self, position: Expr) -> Expr:
        return substitute(self.value, {self.position: position.astype(dtype_of(self.position))})

    def iteration(self, loop: Stmt, value: Expr | None, position: Expr) -> Stmt:
        """Of a loop along the row. The key is read again unless its `value` is given."""
        body = loop.body
        if value is not None:
            body = replaced(body, self.at(loop.loop_var), value.astype(dtype_of(self.value)))
        return substitute(body, {loop.loop_var: position.astype(dtype_of(loop.loop_var))})


@dataclass(frozen=True, eq=False)
class TopK:
    """`finish` makes of the values and positions of the best keys what the row's own code would.

    That holds for a row without a NaN that passes `tests`. Any other must run its own code.
    """

    keys: Keys
    count: int
    order: Order
    ties: Ties
    finish: Callable[[Var, Var], Stmt]

    @property
    def greatest(self) -> bool:
        return self.order.sign > 0

    @property
    def picks(self) -> int:
        """How many to find. One more shows whether the last of the top k has an equal."""
        return self.count + (self.ties is None)

    def beats(self, one: Expr, other: Expr) -> Expr:
        return tirx.GT(one, other) if self.greatest else tirx.LT(one, other)

    def tests(self, values: Var, first: Expr | int = 0) -> list[Expr]:
        """Of the sorted `values`. Where `ties` is None, each must also beat the next."""
        best, last, dtype = values[first], values[first + self.count - 1], self.keys.dtype
        floors = (
            self.beats(last.astype(_kind(x, dtype)), _constant(x, dtype)) for x in sorted(self.order.floors)
        )
        ceilings = (
            self.beats(_constant(x, dtype), best.astype(_kind(x, dtype))) for x in sorted(self.order.ceilings)
        )
        return [*floors, *ceilings]


def _kind(value: float, dtype: str) -> str:
    """A script may compare its keys in a wider dtype."""
    if isinstance(value, float):
        return dtype if abs(value) == float("inf") or dtype == "float64" or _is_single(value) else "float64"
    return dtype if dtype == "uint64" or (dtype == "int32" and -(2**31) <= value < 2**31) else "int64"


def _is_single(value: float) -> bool:
    return abs(value) <= float(np.finfo("float32").max) and float(np.float32(value)) == value


def _constant(value: float, dtype: str) -> Expr:
    return tirx.const(value, _kind(value, dtype))
