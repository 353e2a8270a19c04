"""Respells a loop's updates of its accumulators in the forms that the recogniser of reductions knows."""

from collections.abc import Sequence

from tvm import tirx

from tunery_core.extremes import beats, choice_of, is_nan
from tunery_core.ir import dtype_of, is_float, same, scalars
from tunery_core.nodes import Expr, Var


def as_reductions(
    totals: Sequence[Var], starts: Sequence[Expr], values: Sequence[Expr], steps: Sequence[Var]
) -> list[Expr]:
    """`values` are what one iteration of the loops over `steps` makes of the `totals`."""
    if len(totals) == 1:
        return [_combined(totals[0], values[0])]
    for key, place in ((0, 1), (1, 0)) if len(totals) == 2 and len(steps) == 1 else ():
        found, choice = _extreme(totals[key], values[key]), choice_of(values[key])
        if not (found and found[2] and choice and _counts_up(starts[place])):
            continue
        step = steps[0].astype(dtype_of(totals[place]))
        if same(list(choice_of(values[place]) or ()), [choice[0], step, totals[place]]):
            # An argmax that keeps the first of equals. Said so, its terms may come in any order.
            term = _without_nan(*found[:2])
            keeps = beats(totals[key], term, found[1], totals[place] < step)
            picks = {key: term, place: step}
            return [tirx.Select(keeps, totals[at], picks[at]) for at in (0, 1)]
    return list(values)


def _counts_up(start: Expr) -> bool:
    return isinstance(start, tirx.IntImm) and start.value <= 0 and dtype_of(start) in ("int32", "int64")


def _combined(total: Var, value: Expr) -> Expr:
    """As `total + term`, or its kin, if it is one."""
    if found := _extreme(total, value):
        return (tirx.Max if found[1] else tirx.Min)(total, _without_nan(*found[:2]))
    # Two terms in one iteration. In float16 their own sum may overflow, where the total does not.
    if isinstance(value, tirx.Add) and dtype_of(total) != "float16" and _is_free_of(total, value.b):
        first = _combined(total, value.a)
        if isinstance(first, tirx.Add) and (term := _term(total, first)) is not None:
            return total + (term + value.b)
    if (choice := choice_of(value)) is None or not _is_free_of(total, choice[0]):
        return value
    arms = [_combined(total, arm) for arm in choice[1:]]
    kinds = {type(arm) for arm in arms if not arm.same_as(total)}
    if len(kinds) != 1 or (identity := _identity(kind := kinds.pop(), dtype_of(total))) is None:
        return value
    terms = [identity if arm.same_as(total) else _term(total, arm) for arm in arms]
    return value if any(term is None for term in terms) else kind(total, tirx.if_then_else(choice[0], *terms))


def only_adds(total: Var, value: Expr) -> bool:
    return isinstance(value, tirx.Add | tirx.Sub) and _term(total, value) is not None


def _term(total: Var, value: Expr) -> Expr | None:
    orders = [(value.a, value.b), *([] if isinstance(value, tirx.Sub) else [(value.b, value.a)])]
    return next((term for own, term in orders if own.same_as(total) and _is_free_of(total, term)), None)


def _identity(kind: type, dtype: str) -> Expr | None:
    if dtype in ("bool", "uint64") or dtype.startswith("float8"):
        return None
    if kind in (tirx.Max, tirx.Min):
        if is_float(dtype):
            return tirx.FloatImm(dtype, float("-inf" if kind is tirx.Max else "inf"))
        return (tirx.min_value if kind is tirx.Max else tirx.max_value)(dtype)
    return tirx.const(0, dtype) if kind in (tirx.Add, tirx.Sub) else None


def _extreme(total: Var, value: Expr) -> tuple[Expr, bool, bool] | None:
    """Of `if term > total: total = term`: the term, whether the greater is kept, and whether a tie loses."""
    if (choice := choice_of(value)) is None or _identity(tirx.Max, dtype_of(total)) is None:
        return None
    test, term, otherwise = choice
    if not (isinstance(test, tirx.GT | tirx.GE | tirx.LT | tirx.LE) and otherwise.same_as(total)):
        return None
    high, low = (test.a, test.b) if isinstance(test, tirx.GT | tirx.GE) else (test.b, test.a)
    for greatest, sides in ((True, [high, low]), (False, [low, high])):
        if same(sides, [term, total]) and _is_free_of(total, term):
            return term, greatest, isinstance(test, tirx.GT | tirx.LT)
    return None


def _without_nan(term: Expr, greatest: bool) -> Expr:
    """A comparison passes over a NaN, which would win a maximum."""
    if not is_float(dtype := dtype_of(term)):
        return term
    return tirx.Select(is_nan(term), _identity(tirx.Max if greatest else tirx.Min, dtype), term)


def _is_free_of(total: Var, expr: Expr | list[Expr]) -> bool:
    return total not in set(scalars(expr))
