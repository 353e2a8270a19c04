"""Gathers and scatters. An index that is out of range raises, by the checks that every kernel gets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tunery_models.pytorch.loops.indices import Datum, Index
from tunery_models.pytorch.loops.scalars import Scalar, all_of, below, between, guarded, select
from tunery_models.pytorch.loops.sizes import Shape, Size, count
from tunery_models.pytorch.loops.values import (
    Element,
    Kind,
    Like,
    Place,
    Read,
    Unsupported,
    Value,
    broadcast,
    cast,
    computed,
    copy,
    full,
    identity,
    permuted,
    pointwise,
    reshaped,
    stored,
)
from tunery_models.pytorch.operators.arithmetic import applied, where
from tunery_models.pytorch.operators.table import converts
from tunery_models.pytorch.operators.views import by_strides, first_of, on_diagonal, replacing

_REDUCERS = {"sum": "sum", "add": "sum", "prod": "prod", "multiply": "prod", "amax": "max", "amin": "min"}
Locate = Callable[[Read, Place], Place]


def _as_data(index: Value) -> Value:
    """Only an index that is loaded is checked as the kernel runs."""
    return index if index.parts is None else stored(index)


def _at(read: Read, index: Value, place: Place, extent: Size | None = None) -> Index:
    """With the axis's `extent`, a negative one counts from the end."""
    own = read(index, place).to("int64")
    return Index.of(Datum(own if extent is None else select((own < 0) & (own >= -extent), own + extent, own)))


def _with_an_axis(x: Value) -> Value:
    return x if x.rank else reshaped(x, (1,))


def _gathered(shape: Shape, x: Value, indices: Sequence[Value], source: Locate) -> Value:
    if x.size == 0 and count(shape) != 0:
        raise Unsupported("it picks from an empty tensor")
    table = stored(x)
    return computed(shape, x.dtype, (table, *indices), lambda read, at: read(table, source(read, at)))


@converts("index_select")
def _selected(out: Like, x: Value, axis: int, index: Value) -> Value:
    x, index = _with_an_axis(x), _as_data(_with_an_axis(index))
    axis %= x.rank
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])

    def source(read: Read, place: Place) -> Place:
        end = axis + index.rank
        return [*place[:axis], _at(read, index, place[axis:end]), *place[end:]]

    return reshaped(_gathered(shape, x, [index, index], source), out.shape)


@converts("embedding")
def _rows(out: Like, table: Value, index: Value, *for_gradients: Any) -> Value:
    return _selected(out, table, 0, index)


@converts("gather")
def _gather(out: Like, x: Value, axis: int, index: Value, **options: Any) -> Value:
    x, index = _with_an_axis(x), _as_data(_with_an_axis(index))
    axis %= x.rank
    picked = _gathered(index.shape, x, [index], lambda read, at: replacing(at, axis, _at(read, index, at)))
    return reshaped(picked, out.shape)


def _advanced(x: Value, given: Sequence[Value | None]) -> tuple[Shape, list[Value], Locate]:
    """Of `x[given]`: its shape, the indices, and where its elements are in `x`."""
    own = {axis: index for axis, index in enumerate(given) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in own.values()):
        raise Unsupported("a mask decides how many elements it takes")
    common = pointwise(lambda *indices: indices[0], *own.values()).shape
    indices = {axis: broadcast(_as_data(index), common) for axis, index in own.items()}
    others = [axis for axis in range(x.rank) if axis not in own]
    # The indices' axes take their place if they are neighbours, and otherwise come first.
    first = min(own) if max(own) - min(own) < len(own) else 0

    def source(read: Read, place: Place) -> Place:
        end = first + len(common)
        picks, rest = place[first:end], iter([*place[:first], *place[end:]])
        return [_at(read, indices[a], picks, x.shape[a]) if a in own else next(rest) for a in range(x.rank)]

    kept = [x.shape[axis] for axis in others]
    return (*kept[:first], *common, *kept[first:]), list(indices.values()), source


@converts("index.Tensor", "_unsafe_index.Tensor")
def _indexed(out: Like, x: Value, given: Sequence[Value | None]) -> Value:
    shape, indices, source = _advanced(x, given)
    return _gathered(shape, x, indices * (1 + (shape != indices[0].shape)), source)


def _updated(
    x: Value,
    extents: Shape,
    operands: Sequence[Value],
    target: Locate,
    element: Element,
    reducer: str | None = None,
) -> Value:
    if count(extents) == 0:
        return x
    if x.size == 0:
        raise Unsupported("it writes to an empty tensor")
    base = replace(copy(x, x.order), stored=True, parts=None)
    return Value(
        Kind.UPDATE, x.shape, x.dtype, (base, *operands), element, extents, reducer, target, order=x.order
    )


@converts("index_put", "_unsafe_index_put", "_index_put_impl")
def _put(out: Like, x: Value, given: Sequence[Value | None], new: Value, adds: bool, *unsafe: bool) -> Value:
    mask, new = given[-1], cast(new, x.dtype)
    if mask and mask.dtype == "bool" and not any(given[:-1]) and not adds:
        after = x.rank - mask.rank - len(given) + 1
        # Each element that the mask picks gets the same.
        if count(new.shape[: max(new.rank - after, 0)]) == 1:
            whole = reshaped(mask, (*mask.shape, *[1] * after))
            return where(out, whole, reshaped(new, new.shape[max(new.rank - after, 0) :]), x)
    shape, indices, target = _advanced(x, given)
    new = broadcast(reshaped(new, new.shape[max(new.rank - len(shape), 0) :]), shape)
    return _updated(
        x, shape, [*indices, *indices, new], target, lambda read, at: read(new, at), "sum" if adds else None
    )


def _along(out: Like, x: Value, axis: int, index: Value, new: Value, reducer: str | None) -> Value:
    """Whole slices go to the places that a vector names."""
    x, index, new = _with_an_axis(x), _as_data(_with_an_axis(index)), _with_an_axis(new)
    axis %= x.rank

    def target(read: Read, place: Place) -> Place:
        return replacing(place, axis, _at(read, index, [place[axis]]))

    return reshaped(
        _updated(x, new.shape, [index, index, new], target, lambda read, at: read(new, at), reducer),
        out.shape,
    )


@converts("index_copy")
def _index_copy(out: Like, x: Value, axis: int, index: Value, new: Value) -> Value:
    return _along(out, x, axis, index, new, None)


@converts("index_fill")
def _index_fill(out: Like, x: Value, axis: int, index: Value, fill: Any) -> Value:
    """Unlike its kin, it counts a negative index from the end."""
    x, new = _with_an_axis(x), fill if isinstance(fill, Value) else full((), x.dtype, fill)
    return reshaped(_put(out, x, [*[None] * (axis % x.rank), _with_an_axis(index)], new, False), out.shape)


@converts("index_add")
def _index_add(out: Like, x: Value, axis: int, index: Value, new: Value, alpha: Any = 1) -> Value:
    scaled = new if alpha == 1 else applied(Scalar.__mul__, new.dtype, Like(new.shape, new.dtype), new, alpha)
    return _along(out, x, axis, index, scaled, "sum")


@converts("scatter", "scatter_reduce")
def _scatter(
    out: Like,
    x: Value,
    axis: int,
    index: Value,
    new: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if reduce not in (None, *_REDUCERS):
        raise Unsupported(f"it reduces by {reduce}")
    x, index, reducer = _with_an_axis(x), _as_data(_with_an_axis(index)), _REDUCERS.get(reduce or "")
    axis %= x.rank
    values = _with_an_axis(new) if isinstance(new, Value) else full(index.shape, x.dtype, new)

    def target(read: Read, place: Place) -> Place:
        return replacing(place, axis, _at(read, index, place))

    if reducer and not include_self:
        x = _updated(x, index.shape, [index], target, lambda read, at: identity(reducer, x.dtype))
    return reshaped(
        _updated(x, index.shape, [index, values], target, lambda read, at: read(values, at), reducer),
        out.shape,
    )


@converts("scatter_add")
def _scatter_add(out: Like, x: Value, axis: int, index: Value, new: Value) -> Value:
    return _scatter(out, x, axis, index, new, "sum")


@converts("slice_scatter")
def _with_slice(
    out: Like, x: Value, new: Value, axis: int, start: Size | None, stop: Any = None, step: Size = 1
) -> Value:
    axis, new = axis % x.rank, cast(new, x.dtype)
    if new.shape == x.shape or new.size == 0:
        return x if new.size == 0 else new
    first = first_of(start, stop, step, x.shape[axis], new.shape[axis])
    if x.kind in (Kind.GIVEN, Kind.UPDATE) and x.recipe is None:
        # It may be a cache, which can then be written where it lies.
        return _with_part(x, new, lambda at: replacing(at, axis, at[axis] * step + first))

    def element(read: Read, place: Place) -> Scalar:
        own, rest = (place[axis] - first).divided(step)
        inside = all_of(between(0, own, new.shape[axis]), below(rest, Index() + 1))
        return guarded(inside, read(new, replacing(place, axis, own)), read(x, place))

    return computed(x.shape, x.dtype, (x, new), element)


@converts("select_scatter")
def _with_selection(out: Like, x: Value, new: Value, axis: int, at: Size) -> Value:
    axis %= x.rank
    part = reshaped(new, (*new.shape[:axis], 1, *new.shape[axis:]))
    return _with_slice(out, x, part, axis, at, at + 1)


@converts("diagonal_scatter")
def _with_diagonal(out: Like, x: Value, new: Value, *diagonal: int) -> Value:
    return _with_part(x, cast(new, x.dtype), on_diagonal(x.rank, *diagonal))


@converts("as_strided_scatter.default")
def _with_strided(
    out: Like, x: Value, new: Value, shape: Any, strides: Any, offset: Size, order: Sequence[int]
) -> Value:
    """Its last arguments are as those of `as_strided`."""
    lying = permuted(x, order)
    flat = _with_part(
        reshaped(lying, (x.size,)), cast(new, x.dtype), by_strides(x, new.shape, strides, offset)
    )
    return permuted(reshaped(flat, lying.shape), [order.index(axis) for axis in range(x.rank)])


def _with_part(x: Value, new: Value, target: Callable[[Place], Place]) -> Value:
    return _updated(x, new.shape, [new], lambda _, at: target(at), lambda read, at: read(new, at))
