"""Pooling, in one to three dimensions, and its opposite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils._sympy.functions import FloorDiv

from tunery_models.pytorch.loops.indices import Index, raveled
from tunery_models.pytorch.loops.scalars import (
    Scalar,
    all_of,
    below,
    between,
    call,
    guarded,
    like,
    position,
    select,
    wide,
)
from tunery_models.pytorch.loops.sizes import Size, count, quotient
from tunery_models.pytorch.loops.values import (
    Kind,
    Like,
    Place,
    Read,
    Unsupported,
    Value,
    cast,
    computed,
    folded,
    identity,
    pointwise,
    reduced,
    view,
)
from tunery_models.pytorch.operators.products import per_axis, reach_of, with_margins
from tunery_models.pytorch.operators.reductions import mean
from tunery_models.pytorch.operators.table import converts

# Takes a reader, the result's place, an element in its window and that one's place along the pooled axes.
Term = Callable[[Read, Place, Scalar, Place], Scalar]
_NOWHERE = identity("min", "int32")


class _Window:
    """Of one size and stride throughout."""

    def __init__(
        self, out: Like, x: Value, rank: int, taps: Any, strides: Any, margins: Any, gaps: Any = 1
    ) -> None:
        self.out, self.x, self.lead = out, x, x.rank - rank
        self.taps, self.strides, self.margins, self.gaps = (
            per_axis(given, rank) for given in (taps, strides or taps, margins, gaps)
        )

    def pooled(self, reducer: str, dtype: str, fill: Any, term: Term, *others: Value) -> Value:
        reach = reach_of(self.out.shape[self.lead :], self.taps, self.strides, self.gaps)
        whole = with_margins(self.x, self.margins, reach, fill)

        def own(read: Read, place: Place) -> Scalar:
            at, taps = place[: self.x.rank], place[self.x.rank :]
            steps = zip(at[self.lead :], taps, self.strides, self.gaps, strict=True)
            spots = [index * stride + tap * gap for index, tap, stride, gap in steps]
            element = read(whole, [*at[: self.lead], *spots]).widened()
            return term(read, at, element, [i - n for i, n in zip(spots, self.margins, strict=True)])

        return folded(
            Kind.POOLING, reducer, Like(self.out.shape, dtype), self.taps, (whole, whole, *others * 2), own
        )

    def counts(self, with_margins: bool) -> Callable[[Place], Scalar]:
        def number(place: Place) -> Scalar:
            total = like(1, "int32")
            axes = self.x.shape[self.lead :], self.taps, self.strides, self.margins
            for at, extent, taps, stride, margin in zip(place[self.lead :], *axes, strict=True):
                start, edge = at * stride - margin, margin * with_margins
                if between(-edge, start, extent + edge - taps + 1).number:
                    is_known = total.number is not None and isinstance(taps, int)
                    total = like(total.number * taps, "int32") if is_known else total * taps
                else:
                    first = position(start, "int32")
                    total *= call("min", first + taps, extent + edge) - call("max", first, -edge)
            return total

        return number


class _AdaptiveWindow:
    """Each begins and ends where its share of the input does."""

    def __init__(self, out: Like, x: Value, rank: int) -> None:
        self.out, self.x, self.lead = out, x, x.rank - rank
        self._sizes = list(zip(x.shape[self.lead :], out.shape[self.lead :], strict=True))

    def _spans(self, place: Place) -> list[tuple[Index, Index]]:
        pairs = zip(place[self.lead :], self._sizes, strict=True)
        return [(at * n // m, (at * n + (n + m - 1)) // m) for at, (n, m) in pairs]

    def pooled(self, reducer: str, dtype: str, fill: Any, term: Term, *others: Value) -> Value:
        def own(read: Read, place: Place) -> Scalar:
            at, taps = place[: self.x.rank], place[self.x.rank :]
            spans = self._spans(at)
            spots = [start + tap for (start, _), tap in zip(spans, taps, strict=True)]
            inside = all_of(*(below(spot, stop) for spot, (_, stop) in zip(spots, spans, strict=True)))
            # This follows, but can be proved only of static sizes.
            for spot, (n, m) in zip(spots, self._sizes, strict=True):
                inside = inside if _are_static(n, m) else all_of(inside, below(spot, Index() + n))
            element = read(self.x, [*at[: self.lead], *spots]).widened()
            return guarded(inside, term(read, at, element, spots), identity(reducer, dtype))

        taps = [_widest(n, m) for n, m in self._sizes]
        return folded(
            Kind.POOLING, reducer, Like(self.out.shape, dtype), taps, (self.x, self.x, *others * 2), own
        )

    def counts(self, with_margins: bool) -> Callable[[Place], Scalar]:
        return lambda place: math.prod(
            (position(stop - start, "int32") for start, stop in self._spans(place)), start=like(1, "int32")
        )


def _are_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _widest(extent: Size, windows: Size) -> Size:
    if not _are_static(extent, windows):
        return FloorDiv(extent, windows) + 2
    return max(-(-(at + 1) * extent // windows) - at * extent // windows for at in range(windows))


def _adaptive(out: Like, x: Value, rank: int) -> _Window | _AdaptiveWindow:
    taps = [quotient(n, m) for n, m in zip(x.shape[-rank:], out.shape[-rank:], strict=True)]
    return _AdaptiveWindow(out, x, rank) if None in taps else _Window(out, x, rank, taps, taps, 0)


def _average(
    window: _Window | _AdaptiveWindow, with_margins: bool = True, divisor: Size | None = None
) -> Value:
    out, number = window.out, window.counts(with_margins)
    sums = window.pooled("sum", wide(out.dtype), 0, lambda read, at, element, spots: element)

    def element(read: Read, place: Place) -> Scalar:
        return (read(sums, place) / (divisor or number(place).to(sums.dtype))).to(out.dtype)

    return computed(out.shape, out.dtype, (sums,), element)


def _maximum(window: _Window | _AdaptiveWindow) -> list[Value]:
    """With the place of the first maximum, or of the last NaN."""
    x, dtype = window.x, wide(window.x.dtype)
    fill, extents = identity("max", x.dtype).number, x.shape[window.lead :]
    most = window.pooled("max", dtype, fill, lambda read, at, element, spots: element)

    def candidate(read: Read, at: Place, element: Scalar, spots: Place) -> Scalar:
        place = position(raveled(spots, extents), "int32")
        inside = all_of(*(between(0, spot, n) for spot, n in zip(spots, extents, strict=True)))
        return select(
            element.is_nan(), -1 - place, select(inside & element.equals(read(most, at)), place, _NOWHERE)
        )

    coded = window.pooled("min", "int32", fill, candidate, most)
    return [cast(most, x.dtype), pointwise(lambda code: call("max", code, -1 - code).to("int64"), coded)]


def _register(rank: int) -> None:
    @converts(f"max_pool{rank}d_with_indices")
    def maximum(outs: Sequence[Like], x: Value, *window: Any) -> list[Value]:
        return _maximum(_Window(outs[0], x, rank, *window[:4]))

    @converts(f"avg_pool{rank}d")
    def average(
        out: Like, x: Value, taps: Any, strides: Any, margins: Any, ceils: bool, *counting: Any
    ) -> Value:
        return _average(_Window(out, x, rank, taps, strides, margins), *counting)

    @converts(f"adaptive_max_pool{rank}d")
    def adaptive_maximum(outs: Sequence[Like], x: Value, shape: Any) -> list[Value]:
        values, places = _maximum(_adaptive(outs[0], x, rank))
        if count(shape) == 1:
            values = cast(reduced("max", cast(x, wide(x.dtype)), range(x.rank - rank, x.rank)), x.dtype)
        return [values, places]

    @converts(f"_adaptive_avg_pool{rank}d")
    def adaptive_average(out: Like, x: Value, shape: Any) -> Value:
        return mean(out, x, list(range(-rank, 0))) if count(shape) == 1 else _average(_adaptive(out, x, rank))


_register(2)
_register(3)


@converts(*(f"upsample_nearest{rank}d.default" for rank in (1, 2, 3)))
def _enlarged(out: Like, x: Value, shape: Any, *scales: float | None) -> Value:
    times = [quotient(m, n) for n, m in zip(x.shape[2:], out.shape[2:], strict=True)]
    if any(n is None or scale not in (None, n) for n, scale in zip(times, scales, strict=True)):
        raise Unsupported("its scale is not whole")
    return view(
        x, out.shape, lambda at: [*at[:2], *(i // n for i, n in zip(at[2:], times, strict=True))], True
    )
