"""Convolutions that read their weights as narrow as they are stored.

They take and give channels first, and work with channels last, between transposes that `layouts` cancels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, te, tirx

from tunery_core.nodes import Expr
from tunery_models.lowering import TAKES_EPILOGUE
from tunery_models.quantized.matmuls import centred
from tunery_models.quantized.tensor import (
    Kernel,
    Place,
    Quantized,
    Value,
    compute,
    dtype_of_value,
    expression,
    extents,
    normal,
    reduction,
)


@dataclass(frozen=True)
class Geometry:
    strides: Sequence[int]
    dilations: Sequence[int]
    # The padding.
    before: Sequence[int]
    after: Sequence[int]
    groups: int


def of_integers(x: Quantized, weights: Quantized, geometry: Geometry) -> Expr:
    """The exact sums of the codes less their zero points, in int32. `x` has one zero point."""
    kernel, x, weights = Kernel(), x.transposed(_to_last(geometry)), _taps_first(weights)
    codes, zero = kernel.tensor(x.codes), kernel.zero(x, "int32")(())
    padded = _padded(codes, zero.astype(dtype_of_value(x.codes)), geometry)
    right = centred(kernel, weights)
    sums = _sums(padded, weights.shape, geometry, lambda code, at: (code.astype("int32") - zero) * right(at))
    return _channels_first(kernel.emit("integer_conv", TAKES_EPILOGUE, sums))


def by_weights(x: Value, weights: Quantized, geometry: Geometry) -> Expr:
    """In float32."""
    kernel, weights = Kernel(), _taps_first(weights)
    data = kernel.tensor(normal(relax.op.permute_dims(expression(x), _to_last(geometry))))
    padded, right = _padded(data, tirx.const(0, dtype_of_value(x)), geometry), kernel.dequantized(weights)
    sums = _sums(
        padded,
        weights.shape,
        geometry,
        lambda value, at: value.astype("float32") * right(*at).astype("float32"),
    )
    return _channels_first(kernel.emit("dequantized_conv", TAKES_EPILOGUE, sums))


def _padded(data: Any, filler: Expr, geometry: Geometry) -> Any:
    if not any((*geometry.before, *geometry.after)):
        return data
    batch, *sizes, channels = extents(data)
    edges = list(zip(sizes, geometry.before, geometry.after, strict=True))

    def element(*at: Expr) -> Expr:
        inside = [index - before for index, before in zip(at[1:-1], geometry.before, strict=True)]
        tests = [
            test
            for index, (size, before, after) in zip(at[1:-1], edges, strict=True)
            for test in [index >= before] * bool(before) + [index < before + size] * bool(after)
        ]
        return tirx.if_then_else(tirx.all(*tests), data(at[0], *inside, at[-1]), filler)

    return compute([batch, *map(sum, edges), channels], element, "padded")


def _sums(data: Any, filters: Sequence[int], geometry: Geometry, term: Callable[[Expr, Place], Expr]) -> Any:
    """`term` takes an element of `data`, and the place of its weight."""
    (batch, *sizes, channels), (*window, depth, outputs) = extents(data), filters
    if channels != depth * geometry.groups or outputs % geometry.groups:
        raise ValueError(f"its weights don't fit {channels} channels in {geometry.groups} groups")
    taps, k = [reduction(extent, f"tap{axis}") for axis, extent in enumerate(window)], reduction(depth, "k")
    steps = list(zip(geometry.strides, geometry.dilations, strict=True))

    def element(*at: Expr) -> Expr:
        read = [i * stride + tap * gap for i, tap, (stride, gap) in zip(at[1:-1], taps, steps, strict=True)]
        channel = k if geometry.groups == 1 else at[-1] // (outputs // geometry.groups) * depth + k
        return te.sum(term(data(at[0], *read, channel), [*taps, k, at[-1]]), [*taps, k])

    spans = zip(sizes, window, steps, strict=True)
    counts = [(size - (extent - 1) * gap - 1) // stride + 1 for size, extent, (stride, gap) in spans]
    return compute([batch, *counts, outputs], element, "sums")


def _to_last(geometry: Geometry) -> list[int]:
    return [0, *range(2, 2 + len(geometry.strides)), 1]


def _taps_first(weights: Quantized) -> Quantized:
    return weights.transposed([*range(2, len(weights.shape)), 1, 0])


def _channels_first(x: Expr) -> Expr:
    last = x.ty.ndim - 1
    return normal(relax.op.permute_dims(x, [0, last, *range(1, last)]))
