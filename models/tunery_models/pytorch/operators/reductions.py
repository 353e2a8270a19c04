"""Reductions, and the norms and softmaxes that are made of them. 16-bit floats are summed in float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tunery_core.ir import is_float
from tunery_models.pytorch.loops.indices import raveled
from tunery_models.pytorch.loops.scalars import Scalar, call, like, position, select, wide
from tunery_models.pytorch.loops.sizes import count, quotient
from tunery_models.pytorch.loops.values import (
    Like,
    Value,
    cast,
    computed,
    identity,
    permuted,
    pointwise,
    reduced,
    reshaped,
)
from tunery_models.pytorch.operators.arithmetic import absolute, power
from tunery_models.pytorch.operators.table import converts

Axes = Sequence[int] | int | None
# The error of a float32 sum grows with its length, unless it is added up pairwise, as PyTorch's is.
_MOST_FLOAT32_TERMS = 2**16
_SHORTEST_PART, _LONGEST_PART = 2**9, 2**13


def _axes(x: Value, given: Axes) -> list[int]:
    """None and no axes both mean all."""
    given = [given] if isinstance(given, int) else given
    return sorted({axis % x.rank for axis in given}) if given and x.rank else list(range(x.rank))


def widened(x: Value) -> Value:
    return cast(x, wide(x.dtype))


def finished(x: Value, out: Like) -> Value:
    return reshaped(cast(x, out.dtype), out.shape)


def summed(x: Value, axes: Sequence[int]) -> Value:
    """One that may be long is added up in parts or in float64, so that no schedule loses digits."""
    terms = count(x.shape[axis] for axis in axes)
    if x.dtype != "float32" or (isinstance(terms, int) and terms <= _MOST_FLOAT32_TERMS):
        return reduced("sum", x, axes)
    # Parts cost a kernel, which would keep a norm from reading its rows again while they are in the cache.
    if isinstance(terms, int) and terms == x.size and (parts := _in_parts(x)):
        total = reduced("sum", cast(parts, "float64"), range(parts.rank))
        return reshaped(cast(total, "float32"), [1] * x.rank)
    return cast(reduced("sum", cast(x, "float64"), axes), "float32")


def _in_parts(x: Value) -> Value | None:
    """The sums of runs of neighbours in memory, if its sizes have a divisor that suits."""
    lying = permuted(x, x.layout)
    axis = max(at for at in range(x.rank) if count(lying.shape[at:]) > _LONGEST_PART)
    extent, inner = lying.shape[axis], lying.shape[axis + 1 :]
    run = max(n for n in range(1, _LONGEST_PART // count(inner) + 1) if extent % n == 0)
    if run * count(inner) < _SHORTEST_PART:
        return None
    runs = reshaped(lying, (*lying.shape[:axis], extent // run, run, *inner))
    return reduced("sum", runs, range(axis + 1, runs.rank))


def _reduction(reducer: str) -> Callable[..., Value]:
    def convert(out: Like, x: Value, axes: Axes = None, keeps: bool = False, **options: Any) -> Value:
        terms, own = widened(cast(x, out.dtype)), reducer
        if terms.dtype == "bool":
            terms, own = cast(terms, "uint8"), {"sum": "max", "prod": "min"}.get(reducer, reducer)
        axes = _axes(x, axes)
        return finished(summed(terms, axes) if own == "sum" else reduced(own, terms, axes), out)

    return convert


converts("sum", "prims.sum")(_reduction("sum"))
converts("prod")(_reduction("prod"))
converts("amax", "max.default", "prims.amax")(_reduction("max"))
converts("amin", "min.default", "prims.amin")(_reduction("min"))


def _truth(reducer: str) -> Callable[..., Value]:
    def convert(out: Like, x: Value, axes: Axes = None, keeps: bool = False) -> Value:
        flags = pointwise(lambda x: x.to("bool").to("int32"), x)
        extreme = flags if axes == [] else reduced(reducer, flags, _axes(x, axes))
        return finished(pointwise(lambda flag: flag > 0, extreme), out)

    return convert


converts("any")(_truth("max"))
converts("all")(_truth("min"))


def _mean(x: Value, axes: Sequence[int], fewer: Any = 0) -> Value:
    terms = count(x.shape[axis] for axis in axes)

    def element(total: Scalar) -> Scalar:
        return total / (call("max", like(terms, total.dtype) - fewer, 0) if fewer else terms)

    return pointwise(element, summed(x, axes))


@converts("mean")
def mean(out: Like, x: Value, axes: Axes = None, keeps: bool = False, **options: Any) -> Value:
    return finished(_mean(widened(cast(x, out.dtype)), _axes(x, axes)), out)


def _moments(x: Value, axes: Sequence[int], correction: Any = 0) -> tuple[Value, Value]:
    """The mean and the variance, in two passes."""
    middle = _mean(x := widened(x), axes)
    return middle, _mean(
        pointwise(lambda x, middle: (x - middle) * (x - middle), x, middle), axes, correction
    )


@converts("var_mean.correction")
def _variance_and_mean(
    outs: Sequence[Like], x: Value, axes: Axes, correction: Any = None, **options: Any
) -> list[Value]:
    middle, variance = _moments(x, _axes(x, axes), 1 if correction is None else correction)
    return [finished(variance, outs[0]), finished(middle, outs[1])]


@converts("var.correction")
def _variance(out: Like, x: Value, axes: Axes, **options: Any) -> Value:
    return _variance_and_mean([out, out], x, axes, **options)[0]


@converts("linalg_vector_norm")
def _norm(out: Like, x: Value, order: float, axes: Axes, keeps: bool, **options: Any) -> Value:
    x, axes = widened(cast(x, out.dtype)), _axes(x, axes)
    if math.isinf(order):
        return finished(reduced("max" if order > 0 else "min", pointwise(absolute, x), axes), out)
    if order == 0:
        return finished(summed(pointwise(lambda x: x.differs(0).to(x.dtype), x), axes), out)
    terms = pointwise(lambda x: power(x if order == 2 else absolute(x), like(order, x.dtype)), x)
    return finished(pointwise(lambda x: power(x, like(1 / order, x.dtype)), summed(terms, axes)), out)


def _extreme_and_place(reducer: str) -> Callable[..., list[Value]]:
    def convert(outs: Sequence[Like], x: Value, axis: int | None, keeps: bool) -> list[Value]:
        """The first place that holds the extreme, or a NaN."""
        x, axes = cast(x, "uint8" if x.dtype == "bool" else wide(x.dtype)), _axes(x, axis)
        extreme, extents = reduced(reducer, x, axes), [x.shape[a] for a in axes]
        places = computed(
            x.shape, "int32", (), lambda _, at: position(raveled([at[a] for a in axes], extents), "int32")
        )

        def candidate(own: Scalar, best: Scalar, place: Scalar) -> Scalar:
            wins = own.equals(best) | own.is_nan() if is_float(own.dtype) else own.equals(best)
            return select(wins, place, identity("min", "int32"))

        first = reduced("min", pointwise(candidate, x, extreme, places), axes)
        return [finished(extreme, outs[0]), finished(first, outs[1])]

    return convert


for _reducer in ("max", "min"):
    converts(f"{_reducer}.dim")(_both := _extreme_and_place(_reducer))
    converts(f"arg{_reducer}")(lambda out, *given, both=_both: both([out, out], *given)[1])


def softmax(x: Value, axes: Sequence[int]) -> Value:
    powers = pointwise(lambda x, most: call("exp", x - most), x, reduced("max", x, axes))
    return pointwise(lambda power, total: power / total, powers, reduced("sum", powers, axes))


def safe_softmax(x: Value, axes: Sequence[int]) -> Value:
    """A row that is hidden throughout gets zeros."""
    shown = reduced("max", pointwise(lambda x: (~x.equals(-math.inf)).to("int32"), x), axes)
    return pointwise(lambda shown, weight: select(shown > 0, weight, 0), shown, softmax(x, axes))


@converts("_softmax")
def _softmax(out: Like, x: Value, axis: int, half_to_float: bool) -> Value:
    return cast(softmax(widened(x), _axes(x, axis)), out.dtype)


@converts("_safe_softmax")
def _safe_softmax(out: Like, x: Value, axis: int, dtype: Any) -> Value:
    return cast(safe_softmax(widened(cast(x, out.dtype)), _axes(x, axis)), out.dtype)


@converts("_log_softmax")
def _log_softmax(out: Like, x: Value, axis: int, half_to_float: bool) -> Value:
    most = reduced("max", x := widened(x), axes := _axes(x, axis))
    total = reduced("sum", pointwise(lambda x, most: call("exp", x - most), x, most), axes)
    logarithm = pointwise(lambda total: call("log", total), total)
    return cast(pointwise(lambda x, most, logarithm: x - most - logarithm, x, most, logarithm), out.dtype)


def _normalised(
    outs: Sequence[Like],
    x: Value,
    axes: Sequence[int],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
) -> list[Value]:
    middle, variance = _moments(x, axes)
    scale = pointwise(lambda variance: 1 / call("sqrt", variance + epsilon), variance)
    result = pointwise(lambda x, middle, scale: (x - middle) * scale, widened(x), middle, scale)
    for operand, join in ((weight, Scalar.__mul__), (bias, Scalar.__add__)):
        result = result if operand is None else pointwise(join, result, cast(operand, result.dtype))
    return list(map(finished, (result, middle, scale), outs))


@converts("native_layer_norm")
def _layer_norm(outs: Sequence[Like], x: Value, shape: Sequence[Any], *rest: Any) -> list[Value]:
    return _normalised(outs, x, range(x.rank - len(shape), x.rank), *rest)


@converts("native_group_norm")
def _group_norm(outs: Sequence[Like], x: Value, weight: Any, bias: Any, *given: Any) -> list[Value]:
    *_, groups, epsilon = given
    channels = (groups, quotient(x.shape[1], groups) or x.shape[1] // groups)
    own = [y and reshaped(y, (*channels, *[1] * (x.rank - 2))) for y in (weight, bias)]
    grouped = reshaped(x, (x.shape[0], *channels, *x.shape[2:]))
    return _normalised(outs, grouped, range(2, x.rank + 1), own[0], own[1], epsilon)
