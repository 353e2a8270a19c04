"""Reads the codes, scales and zero points of ONNX's quantised operators."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from tvm import ir

from tunery_models.graph import dimensions
from tunery_models.onnx.operation import Operation
from tunery_models.quantized.tensor import (
    Quantized,
    Value,
    dtype_of_value,
    extents,
    is_long,
    reshaped,
    same_shape,
    unpacked,
)

# Among a node's operands: of codes, their scale and their zero point.
Positions = tuple[int, int | None, int]

_CODES = re.compile("u?int[248]")


def value_of(x: Any) -> Value:
    """Raises if its shape is not known."""
    if isinstance(x, ir.GenericConst):
        return x.value.numpy()
    if x is not None and not _has_shape(x):
        raise ValueError("the shape of an operand is known only once the model runs")
    return x


def _has_shape(x: Value) -> bool:
    return isinstance(x, np.ndarray) or (isinstance(x, ir.Expr) and dimensions(x) is not None)


def dequantized(operands: Sequence[Any], attributes: Mapping[str, Any]) -> Quantized | None:
    """From the three operands of a DequantizeLinear. None unless its codes are bytes or less."""
    if (
        not _has_shape(operands[0])
        or not _CODES.fullmatch(dtype_of_value(operands[0]))
        or attributes.get("output_dtype")
    ):
        return None
    codes, scale, zero = map(value_of, operands)
    rank = len(extents(codes))
    axis, size = attributes.get("axis", 1) % max(rank, 1), attributes.get("block_size", 0)
    if not size:
        return _of_codes(codes, along(scale, axis, rank), along(zero, axis, rank))
    return _of_codes(codes, scale, zero, tuple(size if n == axis else 1 for n in range(rank)))


def operand_at(node: Operation, positions: Positions, axis: int) -> Quantized:
    codes, scale, zero = (None if n is None else value_of(node.operand(n)) for n in positions)
    rank = len(extents(codes))
    return _of_codes(codes, along(scale, axis, rank), along(zero, axis, rank))


def _of_codes(
    codes: Value, scale: Value | None, zero: Value | None, blocks: tuple[int, ...] = ()
) -> Quantized:
    """A scale or a zero point has the rank of the codes, or is left out."""
    shape, dtype = extents(codes), dtype_of_value(codes)
    scale = np.ones([1] * len(shape), np.float32) if scale is None else scale
    zero = np.zeros([1] * len(shape), dtype) if zero is None else zero
    blocks, limits = blocks or (1,) * len(shape), ml_dtypes.iinfo(dtype)
    if limits.bits < 8:
        if not isinstance(codes, np.ndarray) or not isinstance(zero, np.ndarray):
            raise ValueError(f"its {dtype} values must be constants")
        codes, zero = ((x.astype(np.int8) - limits.min).astype(np.uint8) for x in (codes, zero))
    return _checked(Quantized(codes, scale, zero, blocks, min(limits.bits, 8)))


def _checked(x: Quantized) -> Quantized:
    counts = [
        -(-extent // size) if size > 1 else extent for extent, size in zip(x.shape, x.blocks, strict=True)
    ]
    for name, own in (("scales", extents(x.scale)), ("zero points", extents(x.zero))):
        fits = (
            same_shape([n], [1]) or same_shape([n], [count]) for n, count in zip(own, counts, strict=False)
        )
        if len(own) != len(counts) or not all(fits):
            raise ValueError(f"its {name} have the shape {own}, where its codes need {counts}")
    return x


def along(x: Value | None, axis: int, rank: int) -> Value | None:
    """One number, or a vector that lies along `axis`; or else a tensor that broadcasts."""
    if x is None:
        return None
    shape = extents(x)
    if len(shape) > 1 and any(map(is_long, shape)):
        return reshaped(x, [1] * (rank - len(shape)) + shape)
    return reshaped(x, [math.prod(shape) if n == axis % rank else 1 for n in range(rank)])


def weights_in_blocks(node: Operation) -> Quantized:
    """Of a MatMulNBits: a row for each column of the result, in whole blocks."""
    given = node.attributes
    bits, size, columns = given.get("bits", 4), given["block_size"], given["N"]
    count, stored, zero, groups = -(-given["K"] // size), node.known(1), node.known(3), node.known(4)
    if bits not in (2, 4, 8):
        raise ValueError(f"its weights have {bits} bits, and not 2, 4 or 8")
    if stored is None or stored.size * 8 != columns * count * size * bits or given.get("weight_prepacked"):
        raise ValueError(f"its weights are not {columns} rows of {count} blocks of {size} codes")
    if groups is not None and not np.array_equal(groups, np.arange(len(groups)) // size):
        raise ValueError("its g_idx reorders the blocks")
    if zero is None:
        zero = np.full((1, 1), 2 ** (bits - 1), np.uint8)
    else:
        zero = zero.reshape(columns, -1)
        zero = unpacked(zero, bits)[:, :count] if zero.dtype == np.uint8 else zero
    codes, scale = unpacked(stored.reshape(columns, -1), bits), value_of(node.operands[2])
    return _checked(Quantized(codes, reshaped(scale, [columns, count]), zero, (1, size), bits))


def table_in_blocks(node: Operation) -> Quantized:
    """Of a GatherBlockQuantized."""
    codes, scale, zero = (value_of(node.operand(position)) for position in (0, 2, 3))
    if not isinstance(codes, np.ndarray) or not _CODES.fullmatch(codes.dtype.name):
        raise ValueError("its table must be a constant, of integers")
    axis, size = node.attributes.get("quantize_axis", 1) % codes.ndim, node.attributes.get("block_size", 128)
    blocks = tuple(size if n == axis else 1 for n in range(codes.ndim))
    if codes.dtype != np.uint8:
        return _of_codes(codes, scale, zero, blocks)
    bits = node.attributes.get("bits", 4)
    usual = np.full([1] * codes.ndim, 2 ** (bits - 1), np.uint8)
    zero = usual if zero is None else unpacked(zero, bits)[..., : extents(scale)[-1]]
    return _checked(Quantized(unpacked(codes, bits), scale, zero, blocks, bits))


def rounds_activations(attributes: Mapping[str, Any], zero_dtype: str | None) -> bool:
    """Whether a MatMulNBits does, to 8 bits. It may at level 4, and ONNX Runtime does in these cases."""
    has_kernel = attributes.get("bits", 4) != 2 or 32 <= attributes["block_size"] <= 128
    return attributes.get("accuracy_level") == 4 and zero_dtype in (None, "uint8") and has_kernel
