"""Operators that only move elements."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils._sympy.functions import Max, Min

from tunery_models.pytorch.loops.indices import Datum, Index
from tunery_models.pytorch.loops.scalars import Scalar, below, call, guarded, position
from tunery_models.pytorch.loops.sizes import Size, at_least, tidy
from tunery_models.pytorch.loops.values import (
    Kind,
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


def replacing(place: Place, axis: int, *indices: Index) -> list[Index]:
    return [*place[:axis], *indices, *place[axis + 1 :]]


def start_of(start: Size | None, extent: Size) -> Size:
    """Where a slice begins: from the end if it is negative, and never outside."""
    start = start or 0
    if at_least(start, 0):
        return start if at_least(extent, start) else tidy(Min(start, extent))
    counted = start + extent if at_least(-1, start) else start + extent * Min(1, Max(0, -start))
    return tidy(
        counted if at_least(counted, 0) and at_least(extent, counted) else Min(Max(counted, 0), extent)
    )


@converts("alias", "detach", "lift_fresh", "lift_fresh_copy", "clone", "_conj", "prims.view_of")
def _same(out: Like, x: Value, **options: Any) -> Value:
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
    first = start_of(start, x.shape[axis])
    return view(x, out.shape, lambda place: replacing(place, axis, place[axis] * step + first))


@converts("select.int")
def _selected(out: Like, x: Value, axis: int, at: Size) -> Value:
    axis %= x.rank
    index = Index() + (
        at
        if at_least(at, 0)
        else tidy(at + x.shape[axis])
        if at_least(-1, at)
        else start_of(at, x.shape[axis])
    )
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


@converts("diagonal.default")
def _diagonal(out: Like, x: Value, offset: int, first: int, second: int) -> Value:
    def source(place: Place) -> Place:
        others = iter(place[:-1])
        own = {first % x.rank: place[-1] + max(-offset, 0), second % x.rank: place[-1] + max(offset, 0)}
        return [own[axis] if axis in own else next(others) for axis in range(x.rank)]

    return view(x, out.shape, source)


@converts("unfold")
def _unfolded(out: Like, x: Value, axis: int, size: Size, step: Size) -> Value:
    if not x.rank:
        return broadcast(x, out.shape)
    axis %= x.rank
    return view(x, out.shape, lambda at: replacing(at[:-1], axis, at[axis] * step + at[-1]), size != step)


@converts("as_strided")
def _strided(out: Like, x: Value, shape: Any, strides: Sequence[Size], offset: Size | None) -> Value:
    last = sum((n - 1) * step for n, step in zip(out.shape, strides, strict=True)) + (offset or 0)
    if x.kind in (Kind.GIVEN, Kind.VIEW, Kind.UPDATE) or not at_least(x.size - 1, last):
        raise Unsupported("it may reach memory outside its operand")
    flat = reshaped(permuted(x, x.layout), (x.size,))
    start = Index() + (offset or 0)
    return view(flat, out.shape, lambda at: [sum(map(Index.__mul__, at, strides), start)], repeats=True)


@converts("cat")
def _joined(out: Like, parts: Sequence[Value], axis: int) -> Value:
    """PyTorch passes over an empty vector, whatever the others' rank."""
    axis %= len(out.shape)
    parts = [cast(x, out.dtype) for x in parts if x.size != 0]
    if len(parts) < 2:
        return parts[0] if parts else full(out.shape, out.dtype, 0)
    if len(parts) > _MOST_PARTS:
        runs = (parts[at : at + _MOST_PARTS] for at in range(0, len(parts), _MOST_PARTS))
        shapes = (
            (run, (*out.shape[:axis], tidy(sum(x.shape[axis] for x in run)), *out.shape[axis + 1 :]))
            for run in runs
        )
        return _joined(
            out, [stored(_joined(Like(shape, out.dtype), run, axis)) for run, shape in shapes], axis
        )

    def element(read: Read, place: Place, first: int = 0) -> Scalar:
        x, rest = parts[first], replacing(place, axis, place[axis] - parts[first].shape[axis])
        inside = below(place[axis], Index() + x.shape[axis])
        if first == len(parts) - 1 or inside.number:
            return read(x, replacing(place, axis, Index()) if x.shape[axis] == 1 else place)
        if inside.number is not None:
            return element(read, rest, first + 1)
        own = read(x, replacing(place, axis, Index()) if x.shape[axis] == 1 else place)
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
