"""Recognises the weights of a softmax, however they are spelled."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tvm import ir, tirx

from tunery_core.evaluate import evaluate
from tunery_core.extremes import choice_of
from tunery_core.ir import call_name, dtype_of, find, is_float, loads, replaced, same, scalars
from tunery_core.nodes import Expr
from tunery_rules.analysis.masks import assuming
from tunery_rules.analysis.operation import distinct
from tunery_rules.analysis.reducers import Reducer

# For a load of a reduction along the whole row: its reducer, with the term at the key at hand.
AlongRow = Callable[[Expr], Reducer | None]
_LOWEST = -3.4028234663852886e38


@dataclass(frozen=True, eq=False)
class Softmax:
    """Each weight is `exp(score - maximum)`, over the sum of those if it is `normalised`."""

    score: Expr
    # What the maximum starts from. It is finite.
    floor: float
    power: Expr
    normalised: bool
    # A row's weights are 0 instead: if all its scores are minus infinity, or wherever they would be NaN.
    zeroed: Literal["masked", "nan"] | None

    def is_sum(self, load: Expr, along_row: AlongRow) -> bool:
        """Is it the sum of a row's powers?"""
        reducer = along_row(load)
        is_plain_sum = reducer is not None and reducer.name == "sum" and not reducer.starts
        return reducer is not None and is_plain_sum and same(uncast(reducer.terms[0]), self.power)


def uncast(value: Expr) -> Expr:
    """Without the casts from one float to another, which at most round it."""
    idle = isinstance(value, tirx.Cast) and is_float(dtype_of(value)) and is_float(dtype_of(value.value))
    return uncast(value.value) if idle else value


def softmax_of(weight: Expr, along_row: AlongRow) -> Softmax | None:
    outer, shown, weight = unless_zero(uncast(weight))
    power, divisor = _quotient(weight)
    inner, kept, exp = unless_zero(power)
    shifted = uncast(exp.args[0]) if call_name(exp) == "exp" else None
    if not isinstance(shifted, tirx.Sub) or (maximum := along_row(uncast(shifted.b))) is None:
        return None
    score, floor = uncast(shifted.a), maximum.identities[0]
    is_maximum = maximum.name == "max" and not maximum.starts and same(uncast(maximum.terms[0]), score)
    if not is_maximum or not isinstance(start := _constant(floor), float) or not start < math.inf:
        return None
    zeroed = None if outer is None else _zeroing(outer, shown, weight, score, along_row)
    if (outer is not None and not zeroed) or (divisor is None and not (outer is None and inner is None)):
        return None
    if inner is not None:
        # TVM's causal attention masks the powers, and takes the maximum with zeros for masked scores.
        if loads(inner) or loads(assuming(score, [(inner, not kept)])):
            return None
        arms = assuming(score, [(inner, kept)]), tirx.FloatImm(dtype_of(score), -math.inf)
        score = tirx.Select(inner, *(arms if kept else arms[::-1]))
    found = Softmax(score, max(start, _LOWEST), power, divisor is not None, zeroed)
    return found if divisor is None or found.is_sum(divisor, along_row) else None


def _constant(value: Expr) -> float | None:
    return float(value.value) if isinstance(value := uncast(value), tirx.FloatImm) else None


def unless_zero(value: Expr) -> tuple[Expr | None, bool, Expr]:
    """If it is 0 under some condition: that condition, its other outcome, and the value then."""
    if choice := choice_of(value):
        for outcome, own, other in ((True, choice[1], choice[2]), (False, choice[2], choice[1])):
            if _constant(other) == 0:
                return choice[0], outcome, uncast(own)
    return None, True, value


def _quotient(value: Expr) -> tuple[Expr, Expr | None]:
    if isinstance(value, tirx.Div):
        return uncast(value.a), uncast(value.b)
    if isinstance(value, tirx.Mul):
        for power, inverse in ((value.a, uncast(value.b)), (value.b, uncast(value.a))):
            if isinstance(inverse, tirx.Div) and _constant(inverse.a) == 1:
                return uncast(power), uncast(inverse.b)
    return value, None


def _zeroing(
    condition: Expr, shown: bool, weight: Expr, score: Expr, along_row: AlongRow
) -> Literal["masked", "nan"] | None:
    """The condition is known by what it gives in each case."""
    flag = tirx.Var("flag", "bool")

    def outcomes(expr: Expr) -> list[bool] | None:
        closed = not loads(expr) and same(scalars(expr), [flag])
        return [bool(evaluate(expr, {flag: case})) for case in (False, True)] if closed else None

    nans = [call for call in find(condition, ir.Call) if call_name(call) == "isnan"]
    tested = [(x, x.args[0]) for x in nans] + [(x, x.a) for x in find(condition, tirx.NE) if same(x.a, x.b)]
    for test, value in tested:
        if same(uncast(value), weight) and outcomes(replaced(condition, test, flag)) == [shown, not shown]:
            return "nan"
    read = distinct(loads(condition))
    if len(read) != 1 or (reducer := along_row(read[0])) is None or reducer.name not in ("max", "min"):
        return None
    term = reducer.terms[0]
    for test in find(term, (tirx.EQ, tirx.NE)):
        if same(uncast(test.a), score) and _constant(test.b) == -math.inf:
            term = replaced(term, test, flag if isinstance(test, tirx.EQ) else tirx.Not(flag))

    def row(*terms: Expr) -> list[bool] | None:
        total = list(reducer.identities)
        for one in terms:
            total = reducer.merge(total, [one])
        return outcomes(replaced(condition, read[0], reducer.finished(total)[0].astype(dtype_of(read[0]))))

    beside_masked = row(replaced(term, flag, tirx.const(True)), term)
    return "masked" if row(term) == beside_masked == [shown, not shown] else None
