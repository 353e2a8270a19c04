"""Matrix products and convolutions.

A transposed convolution is an ordinary one with channels for each phase of its stride. It then needs no rule
of its own, and its input gets no zeros between its elements.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunery_models.pytorch.loops.scalars import Scalar, wide
from tunery_models.pytorch.loops.sizes import Size, quotient, tidy
from tunery_models.pytorch.loops.values import (
    Kind,
    Like,
    Place,
    Read,
    Unsupported,
    Value,
    cast,
    folded,
    padded,
    pointwise,
    reshaped,
    stored,
)
from tunery_models.pytorch.operators.table import converts


def matmul(a: Value, b: Value, dtype: str) -> Value:
    """Their other axes are equal. It sums in `dtype`."""
    # Such as the last token's row. Apart, the product is one workload at every length.
    if _is_static(a) and not _is_static(_viewed(a)):
        a = stored(a)

    def term(read: Read, place: Place) -> Scalar:
        *batch, row, column, k = place
        return read(a, [*batch, row, k]).to(dtype) * read(b, [*batch, k, column]).to(dtype)

    return folded(
        Kind.MATMUL, "sum", Like((*a.shape[:-1], b.shape[-1]), dtype), a.shape[-1:], (a, a, b, b), term
    )


def _viewed(x: Value) -> Value:
    return _viewed(x.operands[0]) if x.kind is Kind.VIEW else x


def _is_static(x: Value) -> bool:
    return all(isinstance(extent, int) for extent in x.shape)


@converts("mm", "bmm", "_int_mm")
def _product(out: Like, a: Value, b: Value, *dtype: Any) -> Value:
    return cast(matmul(a, b, wide(out.dtype)), out.dtype)


@converts("addmm.default", "baddbmm.default")
def _with_addend(out: Like, addend: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    def element(product: Scalar, own: Scalar) -> Scalar:
        total = product if alpha == 1 else product * alpha
        # With a factor of 0, PyTorch ignores even a NaN.
        if beta != 0:
            total += own.widened() if beta == 1 else own.widened() * beta
        return total.to(out.dtype)

    return pointwise(element, matmul(a, b, wide(out.dtype)), addend)


def per_axis(given: Sequence[Size] | Size, rank: int) -> list[Size]:
    sizes = list(given) if isinstance(given, Sequence) else [given]
    return sizes * rank if len(sizes) == 1 else sizes


def with_margins(x: Value, before: Sequence[Size], reach: Sequence[Size], fill: Any) -> Value:
    """A window's operand, whose last axes are as long as the window reaches."""
    lead = x.rank - len(before)
    if any(n != 0 for n in before) or not all(map(_covers, x.shape[lead:], reach)):
        x = replace(padded(x, [*[0] * lead, *before], [*x.shape[:lead], *reach], fill), order=x.order)
    if not x.pads:
        return x
    return replace(x, kind=Kind.PADDING, operands=x.operands * 2, transparent=False, parts=None, stored=False)


def _covers(extent: Size, reach: Size) -> bool:
    return extent == reach or (isinstance(extent, int) and isinstance(reach, int) and extent > reach)


def reach_of(
    places: Sequence[Size], taps: Sequence[Size], strides: Sequence[Size], gaps: Sequence[Size]
) -> list[Size]:
    return [
        tidy((n - 1) * s + (k - 1) * d + 1) for n, k, s, d in zip(places, taps, strides, gaps, strict=True)
    ]


@converts("convolution")
def _convolution(
    out: Like,
    x: Value,
    weights: Value,
    bias: Value | None,
    strides: Any,
    margins: Any,
    gaps: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Value:
    if transposed:
        raise Unsupported("it is transposed")
    rank, dtype = x.rank - 2, wide(out.dtype)
    strides, margins, gaps = (per_axis(given, rank) for given in (strides, margins, gaps))
    x = with_margins(x, margins, [tidy(n + 2 * m) for n, m in zip(x.shape[2:], margins, strict=True)], 0)
    depth, members = weights.shape[1], quotient(weights.shape[0], groups) or weights.shape[0] // groups
    # The terms' loops are in the order in which an image with its channels last holds them.
    is_last = x.layout[-1] == 1 and depth != 1

    def term(read: Read, place: Place) -> Scalar:
        (image, output, *spots), terms = place[: rank + 2], place[rank + 2 :]
        channel, taps = (terms[-1], terms[:-1]) if is_last else (terms[0], terms[1:])
        window = [at * s + tap * d for at, tap, s, d in zip(spots, taps, strides, gaps, strict=True)]
        own = channel if groups == 1 else output // members * depth + channel
        return read(x, [image, own, *window]).to(dtype) * read(weights, [output, channel, *taps]).to(dtype)

    extents = [*weights.shape[2:], depth] if is_last else weights.shape[1:]
    sums = folded(Kind.CONVOLUTION, "sum", Like(out.shape, dtype), extents, (x, x, weights, weights), term)
    sums.order = x.order
    if bias is None:
        return cast(sums, out.dtype)
    return pointwise(
        lambda total, own: (total + own.to(dtype)).to(out.dtype),
        sums,
        reshaped(bias, (bias.size, *[1] * rank)),
    )
