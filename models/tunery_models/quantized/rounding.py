"""From floats to codes and back. Ties go to the even code."""

from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tunery_core.nodes import Expr
from tunery_models.lowering import INJECTIVE, OPAQUE
from tunery_models.quantized.tensor import (
    Kernel,
    Quantized,
    Value,
    compute,
    dtype_of_value,
    expression,
    extents,
    is_long,
    normal,
    reduction,
    reshaped,
)

op = relax.op

# To the largest value of a block, and the least such value that they can be divided by.
_STEPS = 127
_LEAST_PEAK = 2.0**-120


def to_codes(steps: Expr, zero: Value) -> Expr:
    """Of float32 values that are divided by their scale already. Its operators can all join an epilogue."""
    dtype, codes = dtype_of_value(zero), op.round(steps)
    if not _is_nothing(zero):
        codes = codes + as_operand(zero)
    return normal(op.astype(op.clip(codes, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)), dtype))


def to_floats(x: Quantized) -> Expr:
    if x.bits < 8 or max(x.blocks, default=1) > 1:
        kernel = Kernel()
        return kernel.emit("dequantize", INJECTIVE, kernel.dequantized(x))
    steps = op.astype(expression(x.codes), "float32")
    steps = steps if _is_nothing(x.zero) else steps - as_operand(x.zero)
    return normal(op.astype(steps * as_operand(x.scale), dtype_of_value(x.scale)))


def as_operand(x: Value) -> Expr:
    """A scale or a zero point, in float32.

    One number keeps an axis. TVM would write a scalar into the kernel, which no other layer could then share.
    """
    shape = extents(x)
    first = next((axis for axis, extent in enumerate(shape) if is_long(extent)), len(shape) - 1)
    x = reshaped(x, shape[first:])
    return expression(x.astype(np.float32)) if isinstance(x, np.ndarray) else normal(op.astype(x, "float32"))


def _is_nothing(zero: Value) -> bool:
    return isinstance(zero, np.ndarray) and not zero.any()


def by_range(x: Value) -> Expr:
    """Unsigned bytes that span the tensor's range and 0; with their scale and their zero point."""
    kernel, shape = Kernel(), extents(x)
    data = kernel.tensor(x)

    def extreme(reducer: Any, name: str) -> Any:
        axes = [reduction(extent, f"k{axis}") for axis, extent in enumerate(shape)]
        return compute([], lambda: reducer(data(*axes), axes) if axes else data(), name)

    least, most = extreme(te.min, "least"), extreme(te.max, "most")
    low, high = tirx.min(least(), _real(0)), tirx.max(most(), _real(0))
    scale = compute([], lambda: tirx.Select(high == low, _real(1), (high - low) / _real(255)), "scale")
    offset = compute([], lambda: te.round(_byte(-low / scale())), "offset")
    zero = compute([], lambda: offset().astype("uint8"), "zero")
    codes = compute(
        shape, lambda *at: _byte(te.round(data(*at) / scale()) + offset()).astype("uint8"), "codes"
    )
    return kernel.emit("dynamic_quantize", OPAQUE, codes, scale, zero)


def by_blocks(x: Value, size: int) -> Expr:
    """Signed bytes, and the step of each block of a row. Zeros fill a last block."""
    kernel, (*rows, length) = Kernel(), extents(x)
    data, count, k = kernel.tensor(x), -(-length // size), reduction(size, "k")

    def value(row: Any, column: Expr) -> Expr:
        given = data(*row, column).astype("float32")
        return tirx.if_then_else(column < length, given, _real(0)) if length % size else given

    def code(*at: Expr) -> Expr:
        return te.round(value(at[:-1], at[-1]) * inverse(*at[:-1], at[-1] // size)).astype("int8")

    shape = [*rows, count]
    peak = compute(shape, lambda *at: te.max(tirx.abs(value(at[:-1], at[-1] * size + k)), k), "peak")
    step = compute(shape, lambda *at: peak(*at) / _real(_STEPS), "step")
    inverse = compute(shape, lambda *at: _real(_STEPS) / tirx.max(peak(*at), _real(_LEAST_PEAK)), "inverse")
    return kernel.emit("quantize_blocks", OPAQUE, compute([*rows, count * size], code, "codes"), step)


def _byte(x: Expr) -> Expr:
    return tirx.max(tirx.min(x, _real(255)), _real(0))


def _real(value: float) -> Expr:
    return tirx.const(value, "float32")
