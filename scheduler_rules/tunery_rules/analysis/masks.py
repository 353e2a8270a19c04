"""Which keys an attention's queries can see, as far as the arithmetic on indices tells."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, sym, tirx

from tunery_core.extremes import choice_of
from tunery_core.ir import constant, dtype_of, find, is_float, rewrite, same, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import Axes
from tunery_rules.analysis.access import Iterator as Axis
from tunery_rules.analysis.operation import distinct

# A score that is no higher than this hides its key.
HIDING = -1e3
# Adding an ordinary score to one below this leaves it as it is.
ABSORBING = -1e30
# In float32, exp gives 0 from here down.
VANISHING = -104.0

_ORDERS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_INDEX_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
_LOGICAL = {tirx.BitwiseAnd: tirx.And, tirx.BitwiseOr: tirx.Or}
_MOST_TESTS = 16
_FIRST, _LAST = tirx.Var("first", "int64"), tirx.Var("last", "int64")


@dataclass(frozen=True, eq=False)
class Limit:
    """The first key that a query sees, or the one after its last: the least and the most for some queries."""

    is_start: bool
    least: Expr
    most: Expr


@dataclass(frozen=True, eq=False)
class Mask:
    limits: tuple[Limit, ...]
    # The score of a key within the limits, and the highest that one outside them can have.
    within: Expr
    ceiling: float

    def seen(self, keys: Expr, first: Expr, last: Expr, by_all: bool) -> tuple[Expr, Expr]:
        """The range of keys that some of the queries see, or all of them. It may end before it starts.

        `first` and `last` are their places along the outermost axis of the rows.
        """
        places = {_FIRST: first.astype("int64"), _LAST: last.astype("int64")}
        start, stop = tirx.const(0, "int64"), keys.astype("int64")
        for limit in self.limits:
            place = substitute(limit.most if limit.is_start == by_all else limit.least, places)
            if limit.is_start:
                start = tirx.max(start, tirx.min(place, keys.astype("int64")))
            else:
                stop = tirx.min(stop, tirx.max(place, tirx.const(0, "int64")))
        return start.astype("int32"), stop.astype("int32")


def hiding_tests(score: Expr, key: Axis) -> list[tuple[Expr, bool, float]]:
    """Comparisons of the key's place, each with the outcome that hides the key, and the ceiling then."""
    tests = (test for test in find(score, _ORDERS) if not is_float(dtype_of(test.a)))
    placed = distinct([test for test in tests if key.var in set(scalars(test))])[:_MOST_TESTS]
    cases = ((test, outcome) for test in placed for outcome in (False, True))
    ceilings = ((*case, _ceiling(assuming(score, [case]))) for case in cases)
    return [found for found in ceilings if found[2] <= HIDING]


def mask_of(score: Expr, key: Axis, rows: Axes) -> Mask:
    limits, outcomes, ceiling = [], [], -math.inf
    for test, hides, own in hiding_tests(score, key):
        if limit := _limit(test, hides, key, rows):
            limits.append(limit)
            outcomes.append((test, not hides))
            ceiling = max(ceiling, own)
    return Mask(tuple(limits), assuming(score, outcomes), ceiling)


def assuming(expr: Expr, outcomes: Sequence[tuple[Expr, bool]]) -> Expr:
    """With these tests decided, and whatever follows from that alone."""

    def decided(node: Any) -> Expr:
        for test, outcome in outcomes:
            if type(node) is type(test) and same(node, test):
                return tirx.const(outcome, "bool")
        if type(node) in _LOGICAL and dtype_of(node) == "bool":
            node = _LOGICAL[type(node)](node.a, node.b)
        if choice := choice_of(node):
            known = constant(choice[0])
            return node if known is None else choice[1 if known else 2]
        if isinstance(node, tirx.And | tirx.Or):
            for one, other in ((node.a, node.b), (node.b, node.a)):
                if (known := constant(one)) is not None:
                    return other if bool(known) == isinstance(node, tirx.And) else one
        if isinstance(node, tirx.Add) and 0 in (sides := (_number(node.a), _number(node.b))):
            return node.a if sides[1] == 0 else node.b
        is_closed = not isinstance(node, tirx.IntImm | tirx.FloatImm) and not find(node, ir.Var)
        return sym.Analyzer().simplify(node) if is_closed else node

    return rewrite(expr, ir.Expr, decided)


def _number(expr: Expr) -> float | None:
    return float(expr.value) if isinstance(expr, tirx.FloatImm) else None


def _ceiling(score: Expr) -> float:
    """Infinite where there is none."""
    if isinstance(score, tirx.FloatImm):
        return math.inf if math.isnan(score.value) else float(score.value)
    if isinstance(score, tirx.Cast) and is_float(dtype_of(score.value)):
        return _ceiling(score.value) * (1 - 2**-7)
    if sides := (choice_of(score) or ())[1:] or ((score.a, score.b) if isinstance(score, tirx.Max) else ()):
        return max(map(_ceiling, sides))
    if isinstance(score, tirx.Add | tirx.Sub):
        least = min(_ceiling(score.a), _ceiling(score.b) if isinstance(score, tirx.Add) else math.inf)
        return least / 2 if least <= ABSORBING else math.inf
    if isinstance(score, tirx.Mul | tirx.Div):
        for value, factor in ((score.a, score.b), (score.b, score.a))[: 1 + isinstance(score, tirx.Mul)]:
            if 0 < (by := _number(factor) or 0) < math.inf:
                return _ceiling(value) * (by if isinstance(score, tirx.Mul) else 1 / by) * (1 - 2**-7)
    return math.inf


def _limit(test: Expr, hides: bool, key: Axis, rows: Axes) -> Limit | None:
    wide = {axis.var: tirx.Var(axis.var.name, "int64") for axis in (key, *rows)}
    opaque: dict[Var, Expr] = {}
    a, b = (_widened(side, wide, opaque) for side in (test.a, test.b))
    if not wide.keys().isdisjoint(scalars(list(opaque.values()))):
        return None
    less, strictly = (
        isinstance(test, tirx.LT | tirx.LE) != hides,
        isinstance(test, tirx.LT | tirx.GT) != hides,
    )
    # The key is seen where this is below 0.
    line = sym.detect_linear_equation((a - b if less else b - a) - int(not strictly), [wide[key.var]])
    if not line or not (step := constant(line[0])):
        return None
    place = line[1] // -step + 1 if step < 0 else (-line[1] - 1) // step + 1
    ranges = dict(_ranges(rows, wide))
    found = sym.Analyzer().int_set(sym.Analyzer().simplify(place), ranges)
    ends = [found.min_value, found.max_value]
    known = {_FIRST, _LAST, *opaque, *scalars([axis.declared for axis in rows])}
    return Limit(step < 0, *substitute(ends, opaque)) if known >= set(scalars(ends)) else None


def _ranges(rows: Axes, wide: Mapping[Var, Var]) -> Iterator[tuple[Var, Any]]:
    for position, axis in enumerate(rows):
        whole = tirx.const(0, "int64"), axis.declared.astype("int64") - 1
        yield wide[axis.var], sym.IntervalSet(*(whole if position else (_FIRST, _LAST)))


def _widened(index: Expr, wide: Mapping[Var, Var], opaque: dict[Var, Expr]) -> Expr:
    """In 64 bits and without casts. Any other part than plain arithmetic becomes a variable of `opaque`."""
    widened = functools.partial(_widened, wide=wide, opaque=opaque)
    if isinstance(index, tirx.IntImm):
        return tirx.const(index.value, "int64")
    if isinstance(index, ir.Var) and index in wide:
        return wide[index]
    if dtype_of(index) in ("int32", "int64"):
        if isinstance(index, _INDEX_ARITHMETIC):
            return type(index)(widened(index.a), widened(index.b))
        if isinstance(index, tirx.Cast) and dtype_of(index.value) == "int32":
            return widened(index.value)
    opaque[name := tirx.Var("part", "int64")] = index.astype("int64")
    return name
