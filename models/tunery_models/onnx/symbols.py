"""A model's symbolic dimensions, and the conditions on them that its module checks as it starts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, sym, tirx

from tunery_core.evaluate import size_of
from tunery_core.ir import same, scalars
from tunery_core.nodes import Expr, Var
from tunery_models.graph import assertion, extent_text

# A number or a truth value where it is known, and else an expression in the symbols.
Size = Any


class Symbols:
    """With `assuming`, what can't be proved but holds at every size that is tuned for becomes a guard."""

    def __init__(self, varying: Mapping[str, Sequence[int]], assuming: bool) -> None:
        self.by_name = {name: tirx.Var(name, "int64") for name in varying}
        self._assuming, self._analyzer = assuming, sym.Analyzer()
        self._tuned = {self.by_name[name]: sizes for name, sizes in varying.items()}
        # Whether `assuming` would have changed anything so far.
        self.could_assume = False
        self._guards: list[Expr] = [var >= 1 for var in self._tuned]
        for var in self._tuned:
            self._analyzer.bind(var, ir.Range(int64(1), int64(2**31)))

    def simplified(self, size: Size) -> Size:
        if not isinstance(size, ir.Expr):
            return size
        size = self._analyzer.simplify(size)
        return int(size.value) if isinstance(size, tirx.IntImm) else size

    def decide(self, condition: Size) -> bool | None:
        """None where it depends on the sizes."""
        if (proved := self._proved(condition)) is not None:
            return proved
        if len(seen := self._where_tuned(condition)) > 1:
            return None
        self.could_assume = True
        if not self._assuming:
            return None
        self._guard(condition if True in seen else tirx.Not(condition))
        return True in seen

    def require(self, condition: Size) -> None:
        """For what the model itself needs."""
        if self._proved(condition):
            return
        if not isinstance(condition, ir.Expr) or False in self._where_tuned(condition):
            raise ValueError(f"it needs {extent_text(condition)}, which a size to tune for breaks")
        self._guard(condition)

    def least(self, a: Size, b: Size) -> Size:
        smaller = self.decide(int64(a) <= int64(b))
        if smaller is None and self._proved(int64(b) <= int64(a)):
            return b
        return self.simplified(tirx.min(int64(a), int64(b))) if smaller is None else a if smaller else b

    def greatest(self, a: Size, b: Size) -> Size:
        larger = self.decide(int64(a) >= int64(b))
        if larger is None and self._proved(int64(b) >= int64(a)):
            return b
        return self.simplified(tirx.max(int64(a), int64(b))) if larger is None else a if larger else b

    def quotient(self, above: Sequence[Size], below: Sequence[Size]) -> Size:
        """Of two products, rounded down. TVM cancels few symbolic factors."""
        (top, kept), (bottom, left) = _factors(above), _factors(below)
        for factor in list(left):
            if (twin := next((n for n, other in enumerate(kept) if same(factor, other)), None)) is not None:
                del kept[twin]
                left = left[: (at := [same(factor, x) for x in left].index(True))] + left[at + 1 :]
        common = math.gcd(top, bottom)
        return self.simplified(
            math.prod(kept, start=top // common) // math.prod(left, start=bottom // common)
        )

    def assertions(self) -> list[Expr]:
        return [assertion(guard, f"the model needs {extent_text(guard)}") for guard in self._guards]

    def _guard(self, condition: Expr) -> None:
        if not any(same(condition, known) for known in self._guards):
            self._guards.append(condition)

    def _proved(self, condition: Size) -> bool | None:
        if not isinstance(condition, ir.Expr):
            return bool(condition)
        if self._analyzer.can_prove(condition):
            return True
        return False if self._analyzer.can_prove(tirx.Not(condition)) else None

    def _where_tuned(self, condition: Expr) -> set[bool]:
        points: list[dict[Var, int]] = [{}]
        for var in scalars(condition):
            if var not in self._tuned:
                # Data decides it.
                return {True, False}
            points = [point | {var: size} for point in points for size in self._tuned[var]]
        return {bool(size_of(condition, point)) for point in points}


def int64(size: Size) -> Expr:
    return size.astype("int64") if isinstance(size, ir.Expr) else tirx.IntImm("int64", int(size))


def _factors(sizes: Sequence[Size]) -> tuple[int, list[Expr]]:
    number, others, pending = 1, [], list(sizes)
    while pending:
        if isinstance(size := pending.pop(0), tirx.Mul):
            pending += [size.a, size.b]
        elif isinstance(size, int | tirx.IntImm):
            number *= int(size)
        else:
            others.append(size)
    return number, others
