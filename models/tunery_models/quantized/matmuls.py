"""Matrix products that read their weights as narrow as they are stored. Operands have two axes or more."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import relax, te, tirx

from tunery_core.nodes import Expr
from tunery_models.lowering import TAKES_EPILOGUE
from tunery_models.quantized.rounding import by_blocks
from tunery_models.quantized.tensor import (
    Extent,
    Kernel,
    Place,
    Quantized,
    Value,
    broadcast_shape,
    code_in,
    compute,
    extents,
    is_long,
    normal,
    packed,
    reduction,
    same_shape,
)


def of_integers(a: Quantized, b: Quantized) -> Expr:
    """The exact sums of the codes less their zero points, in int32. The scales are left to the caller."""
    kernel = Kernel()
    left, right = centred(kernel, a), centred(kernel, b)
    if not same_shape(a.shape[-1:], b.shape[-2:-1]):
        raise ValueError(f"its operands have the shapes {a.shape} and {b.shape}")
    k = reduction(a.shape[-1], "k")

    def element(*at: Expr) -> Expr:
        *batch, row, column = at
        return te.sum(left([*_own(batch, a.shape), row, k]) * right([*_own(batch, b.shape), k, column]), k)

    shape = [*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]]
    return kernel.emit("integer_matmul", TAKES_EPILOGUE, compute(shape, element, "sums"))


def centred(kernel: Kernel, x: Quantized) -> Callable[[Place], Expr]:
    code, zero = kernel.codes(x), kernel.zero(x, "int32")
    return lambda at: code(at).astype("int32") - zero(at)


def by_weights(a: Value, weights: Quantized) -> Expr:
    """In float32. `weights` has a row for each column of the result, which may be longer than `a`'s."""
    kernel, given = Kernel(), extents(a)
    left, right, k = kernel.tensor(a), kernel.dequantized(weights), reduction(given[-1], "k")

    def element(*at: Expr) -> Expr:
        *batch, row, column = at
        x, y = left(*_own(batch, given), row, k), right(*_own(batch, weights.shape), column, k)
        return te.sum(x.astype("float32") * y.astype("float32"), k)

    shape = [*broadcast_shape(given[:-2], weights.shape[:-2]), given[-2], weights.shape[-2]]
    return kernel.emit("dequantized_matmul", TAKES_EPILOGUE, compute(shape, element, "sums"))


def of_rounded_blocks(a: Value, weights: Quantized) -> Expr:
    """The same for a matrix of weights, but each block of `a` is rounded to 8 bits, for integer sums."""
    (columns, length), size, each = weights.shape, weights.blocks[1], 8 // weights.bits
    rounded, kernel = by_blocks(a, size), Kernel()
    left, step = (kernel.tensor(normal(relax.TupleGetItem(rounded, n))) for n in range(2))
    stored = kernel.tensor(packed(weights.codes, weights.bits))
    scale, zero = (
        kernel.broadcast(weights.scale, (1, 1)),
        kernel.zero(replace(weights, blocks=(1, 1)), "int32"),
    )
    within, blocks = reduction(size, "k"), reduction(length // size, "block")

    def dot(*at: Expr) -> Expr:
        *row, column, block = at
        byte = stored(column, block * (size // each) + within.var // each)
        code = byte if each == 1 else code_in(byte, within.var, weights.bits)
        x = left(*row, block * size + within).astype("int32")
        return te.sum(x * (code.astype("int32") - zero([column, block])), within)

    shape = [*extents(a)[:-1], columns]
    dots = compute([*shape, length // size], dot, "dots")

    def element(*at: Expr) -> Expr:
        own = scale([at[-1], blocks]).astype("float32")
        return te.sum(dots(*at, blocks).astype("float32") * step(*at[:-1], blocks) * own, blocks)

    return kernel.emit("blockwise_matmul", TAKES_EPILOGUE, compute(shape, element, "sums"))


def _own(batch: Sequence[Expr], shape: Sequence[Extent]) -> list[Expr]:
    """An operand's batch indices."""
    own = zip(batch[len(batch) + 2 - len(shape) :], shape, strict=False)
    return [index if is_long(extent) else tirx.IntImm("int64", 0) for index, extent in own]
