"""Operators that only move elements."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils._sympy.functions import Max, Min

from tunery_models.pytorch.loops.indices import Datum, Index
from tunery_models.pytorch.loops.scalars import Scalar, below, call, guarded, position
from tunery_models.pytorch.loops.sizes import Size, at_least, tidy
from tunery_models.pytorch.loops.values import (
    Like,
    Place,
    Read,
    Unsupported,
    Value,
    broadcast,
    cast,
    computed,
    full,
    padded,
    permuted,
    reshaped,
    stored,
    view,
)
from tunery_models.pytorch.operators.table import converts

# A kernel joins at most so many tensors.
_MOST_PARTS = 16
_ENDLESS = 2**63 - 1


def replacing(place: Place, axis: int, *indices: Index) -> list[Index]:
    return [*place[:axis], *indices, *place[axis + 1 :]]


def start_of(start: Size | None, extent: Size) -> Size:
    """Where a slice that has elements begins: from the end if it is negative, and never before the first."""
    start = start or 0
    if at_least(start, 0):
        return start
    counted = _from_the_start(start, extent)
    return counted if at_least(counted, 0) else tidy(Max(counted, 0))


def _from_the_start(index: Size, extent: Size) -> Size:
    if at_least(index, 0):
        return index
    return tidy(index + extent * (1 if at_least(-1, index) else Min(1, Max(0, -index))))


def first_of(start: Size | None, stop: Size | None, step: Size, extent: Size, length: Size) -> Size:
    """As `start_of`. The length that PyTorch has worked out may tell it more simply."""
    reaches_the_end = stop is None or (isinstance(stop, int) and stop >= _ENDLESS)
    is_plain = at_least(start or 0, 0)
    return (
        tidy(extent - length) if reaches_the_end and step == 1 and not is_plain else start_of(start, extent)
    )


@converts("alias", "detach", "lift_fresh", "lift_fresh_copy", "clone", "_conj", "prims.view_of")
@converts("prims.clone", "prims.copy_strided")
def _same(out: Like, x: Value, *strides: Any, **options: Any) -> Value:
    return x


@converts("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
@converts("prims.squeeze", "prims.split_dim", "prims.collapse_view", "prims.reshape")
def _reshaped(out: Like, x: Value, *given: Any) -> Value:
    return full(out.shape, out.dtype, 0) if x.size == 0 else reshaped(x, out.shape)


@converts("expand")
def _expanded(out: Like, x: Value, shape: Any, **options: Any) -> Value:
    return broadcast(x, out.shape)


@converts("prims.broadcast_in_dim")
def _spread(out: Like, x: Value, shape: Any, axes: Sequence[int]) -> Value:
    own = dict(zip(axes, x.shape, strict=True))
    return broadcast(reshaped(x, [own.get(axis, 1) for axis in range(len(out.shape))]), out.shape)


@converts("permute", "prims.transpose")
def _permuted(out: Like, x: Value, axes: Sequence[int]) -> Value:
    return permuted(x, axes)


@converts("transpose.int", "t")
def _transposed(out: Like, x: Value, first: int = 0, second: int = -1) -> Value:
    if x.rank < 2:
        return x
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return permuted(x, axes)


@converts("slice.Tensor")
def sliced(out: Like, x: Value, axis: int, start: Size | None, stop: Any = None, step: Size = 1) -> Value:
    axis %= x.rank
    if out.shape == x.shape:
        return x
    first = first_of(start, stop, step, x.shape[axis], out.shape[axis])
    return view(x, out.shape, lambda place: replacing(place, axis, place[axis] * step + first))


@converts("select.int")
def _selected(out: Like, x: Value, axis: int, at: Size) -> Value:
    axis %= x.rank
    index = Index() + _from_the_start(at, x.shape[axis])
    return view(x, out.shape, lambda place: [*place[:axis], index, *place[axis:]])


@converts("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(outs: Sequence[Like], x: Value, sizes: Any, axis: int) -> list[Value]:
    axis %= x.rank

    def part(out: Like, start: Size) -> Value:
        return view(x, out.shape, lambda place: replacing(place, axis, place[axis] + start))

    return list(map(part, outs, itertools.accumulate((out.shape[axis] for out in outs), initial=0)))


@converts("unbind.int")
def _unbound(outs: Sequence[Like], x: Value, axis: int) -> list[Value]:
    return [_selected(out, x, axis, at) for at, out in enumerate(outs)]


@converts("flip", "prims.rev")
def _flipped(out: Like, x: Value, axes: Sequence[int]) -> Value:
    turned = {axis % max(x.rank, 1) for axis in axes}
    return view(
        x, x.shape, lambda at: [i * -1 + (x.shape[a] - 1) if a in turned else i for a, i in enumerate(at)]
    )


@converts("repeat")
def _repeated(out: Like, x: Value, times: Any) -> Value:
    def source(place: Place) -> Place:
        return [index % extent for index, extent in zip(place[len(place) - x.rank :], x.shape, strict=True)]

    return view(x, out.shape, source, repeats=True)


def on_diagonal(rank: int, offset: int, first: int, second: int) -> Callable[[Place], Place]:
    def source(place: Place) -> Place:
        others = iter(place[:-1])
        own = {first % rank: place[-1] + max(-offset, 0), second % rank: place[-1] + max(offset, 0)}
        return [own[axis] if axis in own else next(others) for axis in range(rank)]

    return source


@converts("diagonal.default")
def _diagonal(out: Like, x: Value, *diagonal: int) -> Value:
    return view(x, out.shape, on_diagonal(x.rank, *diagonal))


@converts("unfold")
def _unfolded(out: Like, x: Value, axis: int, size: Size, step: Size) -> Value:
    if not x.rank:
        return broadcast(x, out.shape)
    axis %= x.rank
    return view(x, out.shape, lambda at: replacing(at[:-1], axis, at[axis] * step + at[-1]), size != step)


def by_strides(
    x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size
) -> Callable[[Place], Place]:
    """Places in the memory of `x`, as a vector."""
    last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + offset
    if not (at_least(offset, 0) and at_least(x.size - 1, last)):
        raise Unsupported("it may reach memory outside its operand")
    return lambda place: [sum(map(Index.__mul__, place, strides), Index() + offset)]


@converts("as_strided.default")
def _strided(out: Like, x: Value, shape: Any, strides: Any, offset: Size, order: Sequence[int]) -> Value:
    """The importer adds the `order` of the axes of `x` in PyTorch's memory, and counts `offset` from `x`."""
    flat = reshaped(permuted(x, order), (x.size,))
    return view(flat, out.shape, by_strides(x, out.shape, strides, offset), repeats=True)


@converts("cat")
def _joined(out: Like, parts: Sequence[Value], axis: int) -> Value:
    """PyTorch passes over an empty vector, whatever the others' rank."""
    axis %= len(out.shape)
    parts = [cast(x, out.dtype) for x in parts if x.size != 0]
    if len(parts) < 2:
        return parts[0] if parts else full(out.shape, out.dtype, 0)
    if len(parts) > _MOST_PARTS:
        runs = []
        for run in (parts[at : at + _MOST_PARTS] for at in range(0, len(parts), _MOST_PARTS)):
            shape = (*out.shape[:axis], tidy(sum(x.shape[axis] for x in run)), *out.shape[axis + 1 :])
            runs.append(stored(_joined(Like(shape, out.dtype), run, axis)))
        return _joined(out, runs, axis)

    def element(read: Read, place: Place, first: int = 0) -> Scalar:
        x, rest = parts[first], replacing(place, axis, place[axis] - parts[first].shape[axis])
        inside = below(place[axis], Index() + x.shape[axis])
        if inside.number is False and first < len(parts) - 1:
            return element(read, rest, first + 1)
        own = read(x, replacing(place, axis, Index()) if x.shape[axis] == 1 else place)
        if inside.number or first == len(parts) - 1:
            return own
        return guarded(inside, own, element(read, rest, first + 1))

    return computed(out.shape, out.dtype, parts, element)


@converts("constant_pad_nd")
def _padded(out: Like, x: Value, widths: Sequence[Size], fill: Any) -> Value:
    return padded(x, _before(x, widths), out.shape, fill) if any(n != 0 for n in widths) else x


def _before(x: Value, widths: Sequence[Size]) -> list[Size]:
    """PyTorch gives both sides' widths, from the last axis back."""
    return [0] * (x.rank - len(widths) // 2) + list(widths[-2::-2])


def _edged(inside: Callable[[Scalar, Size], Scalar]) -> Callable[..., Value]:
    def convert(out: Like, x: Value, widths: Sequence[Size]) -> Value:
        whole, before = stored(x), _before(x, widths)

        def source(place: Place) -> Place:
            return [
                index if (skip, n) == (0, m) else Index.of(Datum(inside(position(index - skip), n - 1)))
                for index, skip, n, m in zip(place, before, x.shape, out.shape, strict=True)
            ]

        return computed(out.shape, out.dtype, (whole,), lambda read, place: read(whole, source(place)))

    return convert


def _mirrored(at: Scalar, last: Size) -> Scalar:
    return call("min", call("max", at, -at), -at + tidy(2 * last))


for _rank in (1, 2, 3):
    converts(f"reflection_pad{_rank}d")(_edged(_mirrored))
    converts(f"replication_pad{_rank}d")(_edged(lambda at, last: call("min", call("max", at, 0), last)))
