"""Tensors that follow from their places alone."""

from typing import Any

from tunery_core.ir import is_float
from tunery_models.pytorch.loops.indices import Index
from tunery_models.pytorch.loops.scalars import Scalar, below, like, position, select
from tunery_models.pytorch.loops.values import Like, Place, Read, Value, broadcast, cast, computed, full
from tunery_models.pytorch.operators.table import converts


@converts("zeros", "zeros_like", "new_zeros", "zero")
@converts("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def _zeros(out: Like, *given: Any, **options: Any) -> Value:
    return full(out.shape, out.dtype, 0)


@converts("ones", "ones_like", "new_ones")
def _ones(out: Like, *given: Any, **options: Any) -> Value:
    return full(out.shape, out.dtype, 1)


@converts("full", "full_like", "new_full", "fill", "scalar_tensor")
def _filled(out: Like, *given: Any, **options: Any) -> Value:
    if isinstance(fill := given[-1], Value):
        return broadcast(cast(fill, out.dtype), out.shape)
    return full(out.shape, out.dtype, fill)


@converts("arange")
def _range(out: Like, *given: Any, **options: Any) -> Value:
    start, _, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]

    def element(read: Read, place: Place) -> Scalar:
        if isinstance(start, float | Scalar) or isinstance(step, float | Scalar):
            dtype = "float64" if is_float(out.dtype) else "int64"
            return (position(place[0]).to(dtype) * step + like(start, dtype)).to(out.dtype)
        return position(place[0] * step + start).to(out.dtype)

    return computed(out.shape, out.dtype, (), element)


@converts("prims.iota")
def _counting(out: Like, length: Any, *, start: Any, step: Any, **options: Any) -> Value:
    return _range(out, start, None, step)


@converts("tril")
def _lower_triangle(out: Like, x: Value, diagonal: Any) -> Value:
    return computed(
        x.shape, x.dtype, (x,), lambda read, at: select(below(at[-1], at[-2] + diagonal + 1), read(x, at), 0)
    )


@converts("triu")
def _upper_triangle(out: Like, x: Value, diagonal: Any) -> Value:
    return computed(
        x.shape, x.dtype, (x,), lambda read, at: select(below(at[-2] + diagonal - 1, at[-1]), read(x, at), 0)
    )


def band(out: Like, inside: Any, outside: Any, first: int | None, stop: int | None) -> Value:
    """Matrices that hold `inside` where `first <= column - row < stop`."""

    def element(read: Read, place: Place) -> Scalar:
        value, (row, column) = like(inside, out.dtype), (Index(), Index(), *place)[-2:]
        if first is not None:
            value = select(below(row + first - 1, column), value, outside)
        return value if stop is None else select(below(column, row + stop), value, outside)

    return computed(out.shape, out.dtype, (), element)
