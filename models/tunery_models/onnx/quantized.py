"""ONNX's quantised operators, and the products and gathers whose operands have just been dequantised."""

from dataclasses import replace

import numpy as np
from tvm import relax

from tunery_core.nodes import Expr
from tunery_models.onnx import windows
from tunery_models.onnx.operation import Converter, Operation, like
from tunery_models.onnx.quantized_operands import (
    Positions,
    along,
    dequantized,
    operand_at,
    rounds_activations,
    table_in_blocks,
    value_of,
    weights_in_blocks,
)
from tunery_models.quantized import convolutions, matmuls
from tunery_models.quantized.gathers import gathered
from tunery_models.quantized.rounding import as_operand, by_range, to_codes, to_floats
from tunery_models.quantized.tensor import Quantized, Value, dtype_of_value, extents, reshaped, same_shape

op = relax.op

# Of this many products of two bytes, each less its zero point, int32 holds the sum.
_MOST_TERMS = 2**31 // 255**2


def quantize(node: Operation) -> Expr:
    given, zero = node.attributes, value_of(node.operand(2))
    zero = np.zeros((), np.uint8) if zero is None else zero
    is_plain = not any(given.get(name) for name in ("block_size", "precision", "output_dtype"))
    if node.dtype != "float32" or not is_plain or dtype_of_value(zero) not in ("int8", "uint8"):
        return node.by_tvm(*node.operands)
    scale, zero = (
        along(x, given.get("axis", 1), node.data.ty.ndim) for x in (value_of(node.operands[1]), zero)
    )
    return to_codes(node.data / as_operand(scale), zero)


def dequantize(node: Operation) -> Expr:
    codes = dequantized([node.operand(position) for position in range(3)], node.attributes)
    return node.by_tvm(*node.operands) if codes is None else to_floats(codes)


def integer_matmul(node: Operation) -> Expr:
    a, b = _matrices(node, (0, None, 2), (1, None, 3))
    return _shaped(matmuls.of_integers(a, b), node.operands[0], node.operands[1])


def linear_matmul(node: Operation) -> Expr:
    a, b = _matrices(node, (0, 1, 2), (3, 4, 5))
    codes = _requantized(node, matmuls.of_integers(a, b), a.scale, b.scale)
    return _shaped(codes, node.operands[0], node.operands[3])


def _matrices(node: Operation, first: Positions, second: Positions) -> tuple[Quantized, Quantized]:
    """A vector of scales or zero points is for the first one's rows, or the second one's columns."""
    a, b = (operand_at(node, positions, axis) for positions, axis in ((first, -2), (second, -1)))
    return a.with_axis(0) if len(a.shape) == 1 else a, b.with_axis(1) if len(b.shape) == 1 else b


def _shaped(product: Expr, a: Expr, b: Expr) -> Expr:
    """Without the axis that made a matrix of a vector."""
    *batch, rows, columns = extents(product)
    return reshaped(product, [*batch, *[rows] * (a.ty.ndim > 1), *[columns] * (b.ty.ndim > 1)])


def _requantized(node: Operation, sums: Expr, first: Value, second: Value) -> Expr:
    """Its factor is rounded as ONNX Runtime rounds it, so the codes are the same."""
    scale, zero = (along(value_of(node.operands[n]), 0, sums.ty.ndim) for n in (6, 7))
    factor = as_operand(first) * as_operand(second) / as_operand(scale)
    return to_codes(op.astype(sums, "float32") * factor, zero)


def integer_convolution(node: Operation) -> Expr:
    x, weights = _images(node, (0, None, 2), (1, None, 3))
    return convolutions.of_integers(x, weights, _geometry(node, weights))


def linear_convolution(node: Operation) -> Expr:
    x, weights = _images(node, (0, 1, 2), (3, 4, 5))
    sums = _with_bias(node, convolutions.of_integers(x, weights, _geometry(node, weights)), node.operand(8))
    return _requantized(node, sums, x.scale, _by_channel(weights.scale))


def _images(node: Operation, first: Positions, second: Positions) -> tuple[Quantized, Quantized]:
    if not _is_uniform(x := operand_at(node, first, 0)):
        raise ValueError("its input must have one scale and one zero point")
    return x, operand_at(node, second, 0)


def _geometry(node: Operation, weights: Quantized) -> convolutions.Geometry:
    window = windows.Window(replace(node, attributes={**node.attributes, "kernel_shape": weights.shape[2:]}))
    groups = node.attributes.get("group", 1)
    return convolutions.Geometry(window.strides, window.dilations, window.before, window.after, groups)


def _by_channel(scale: Value) -> Value:
    """From the weights' first axis to the result's second."""
    return reshaped(scale, extents(scale)[:-1])


def _with_bias(node: Operation, sums: Expr, bias: Expr | None) -> Expr:
    if bias is None:
        return sums
    return node.emit(sums + op.astype(op.reshape(bias, [-1] + [1] * (sums.ty.ndim - 2)), sums.ty.dtype))


def matmul_in_blocks(node: Operation) -> Expr:
    weights, shape, zero = weights_in_blocks(node), extents(value_of(node.data)), node.known(3)
    if not same_shape(shape[-1:], [node.attributes["K"]]):
        raise ValueError(f"its input has the shape {shape}, and K is {node.attributes['K']}")
    rounds = rounds_activations(node.attributes, None if zero is None else zero.dtype.name)
    a = reshaped(node.data, [1] * (len(shape) < 2) + shape)
    sums = (matmuls.of_rounded_blocks if rounds else matmuls.by_weights)(a, weights)
    if (bias := node.operand(5)) is not None:
        sums = sums + op.astype(bias, "float32")
    return reshaped(node.emit(op.astype(sums, node.dtype)), [*shape[:-1], weights.shape[0]])


def gather_in_blocks(node: Operation) -> Expr:
    table = table_in_blocks(node)
    return gathered(table, node.operands[1], node.attributes.get("gather_axis", 0) % len(table.shape))


def matmul(node: Operation) -> Expr:
    a, b = node.quantized[:2]
    if b is None or min(node.data.ty.ndim, len(b.shape)) < 2 or (sums := _product(node.data, a, b)) is None:
        return node.by_tvm(*node.operands)
    return op.astype(sums, node.dtype)


def gemm(node: Operation) -> Expr:
    (a, b), data, given = node.quantized[:2], node.data, node.attributes
    if b is not None and given.get("transA"):
        a, data = a and a.transposed([1, 0]), node.emit(op.permute_dims(data))
    if b is None or (sums := _product(data, a, b.transposed([1, 0]) if given.get("transB") else b)) is None:
        return node.by_tvm(*node.operands)

    def scaled(x: Expr, name: str) -> Expr:
        return x if given.get(name, 1) == 1 else x * like(x, given[name])

    sums = scaled(sums, "alpha")
    if (bias := node.operand(2)) is not None:
        sums = sums + scaled(node.emit(op.astype(bias, "float32")), "beta")
    return op.astype(sums, node.dtype)


def _product(data: Expr, a: Quantized | None, b: Quantized) -> Expr | None:
    """In float32. None where the codes are of no use."""
    is_short = isinstance(b.shape[-2], int) and b.shape[-2] <= _MOST_TERMS
    if a and not a.varies_along(-1) and not b.varies_along(-2) and is_short:
        return _scaled(matmuls.of_integers(a, b), a.scale, b.scale)
    if not b.is_known or not same_shape(extents(value_of(data))[-1:], b.shape[-2:-1]):
        return None
    last = len(b.shape) - 1
    return matmuls.by_weights(data, b.transposed([*range(last - 1), last, last - 1]))


def _scaled(sums: Expr, first: Value, second: Value) -> Expr:
    factor = as_operand(first) * as_operand(second)
    return relax.BlockBuilder.current().emit(op.astype(sums, "float32") * factor)


def convolution(node: Operation) -> Expr:
    x, weights = node.quantized[:2]
    if weights is None or not weights.is_known:
        return windows.convolution(node)
    by_filter = not any(map(weights.varies_along, range(1, len(weights.shape))))
    if x and _is_uniform(x) and by_filter and np.prod(weights.shape[1:]) <= _MOST_TERMS:
        sums = convolutions.of_integers(x, weights, _geometry(node, weights))
        sums = _scaled(sums, x.scale, _by_channel(weights.scale))
    else:
        sums = convolutions.by_weights(value_of(node.data), weights, _geometry(node, weights))
    return op.astype(_with_bias(node, sums, node.operand(2)), node.dtype)


def _is_uniform(x: Quantized) -> bool:
    return not any(map(x.varies_along, range(len(x.shape))))


def gather(node: Operation) -> Expr:
    if (table := node.quantized[0]) is None or not table.is_known:
        return node.by_tvm(*node.operands)
    return gathered(table, node.operands[1], node.attributes.get("axis", 0) % len(table.shape))


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": lambda node: by_range(value_of(node.data)),
    "MatMulInteger": integer_matmul,
    "QLinearMatMul": linear_matmul,
    "ConvInteger": integer_convolution,
    "QLinearConv": linear_convolution,
    "MatMul": matmul,
    "Gemm": gemm,
    "Conv": convolution,
    "Gather": gather,
}
# Of the domain com.microsoft.
MICROSOFT: dict[str, Converter] = {
    "MatMulNBits": matmul_in_blocks,
    "GatherBlockQuantized": gather_in_blocks,
}
