"""Rows of a quantised table, of which only those that are picked become floats."""

from tvm import relax

from tunery_core.nodes import Expr
from tunery_models.lowering import INJECTIVE
from tunery_models.quantized.rounding import to_floats
from tunery_models.quantized.tensor import (
    Kernel,
    Quantized,
    Value,
    code_in,
    compute,
    expression,
    extents,
    normal,
    packed,
    reshaped,
)


def gathered(table: Quantized, indices: Expr, axis: int) -> Expr:
    last = len(table.shape) - 1
    if table.blocks[axis] > 1 or (table.bits < 8 and axis == last):
        return normal(relax.op.take(to_floats(table), indices, axis))

    def picked(x: Value) -> Value:
        shape = extents(x)
        if shape[axis] < table.shape[axis]:
            return reshaped(x, [*shape[:axis], *[1] * indices.ty.ndim, *shape[axis + 1 :]])
        return normal(relax.op.take(expression(x), indices, axis))

    codes = picked(table.codes if table.bits == 8 else packed(table.codes, table.bits))
    if table.bits < 8:
        codes = _as_bytes(codes, table.shape[last], table.bits)
    blocks = (*table.blocks[:axis], *[1] * indices.ty.ndim, *table.blocks[axis + 1 :])
    return to_floats(Quantized(codes, picked(table.scale), picked(table.zero), blocks))


def _as_bytes(stored: Expr, length: int, bits: int) -> Expr:
    kernel = Kernel()
    data = kernel.tensor(stored)

    def element(*at: Expr) -> Expr:
        return code_in(data(*at[:-1], at[-1] // (8 // bits)), at[-1], bits)

    return kernel.emit("unpack", INJECTIVE, compute([*extents(stored)[:-1], length], element, "unpacked"))
