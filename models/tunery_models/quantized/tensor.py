"""A tensor of integer codes, which stand for `(code - zero) * scale`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from tunery_core.ir import same, scalars, substitute
from tunery_core.nodes import Expr
from tunery_core.tensors import Array
from tunery_models.graph import constant, dimensions

# An array where it is known as the model is built, and else a Relax expression of a known shape.
Value = Any
# A number, or an expression in the model's symbolic dimensions.
Extent = Any
Place = Sequence[Expr]


@dataclass(frozen=True, eq=False)
class Quantized:
    """`scale` and `zero` have the codes' rank. Along an axis each has one element, or one for each block."""

    # Below 8 bits they are unsigned, and known. A kernel gets them packed along the last axis.
    codes: Value
    scale: Value
    zero: Value
    # For each axis, how many codes in a row share a scale.
    blocks: tuple[int, ...]
    bits: int = 8

    @property
    def shape(self) -> list[Extent]:
        return extents(self.codes)

    @property
    def is_known(self) -> bool:
        return isinstance(self.codes, np.ndarray)

    def varies_along(self, axis: int) -> bool:
        return is_long(extents(self.scale)[axis]) or is_long(extents(self.zero)[axis])

    def transposed(self, axes: Sequence[int]) -> "Quantized":
        def moved(x: Value) -> Value:
            return x.transpose(axes) if isinstance(x, np.ndarray) else normal(relax.op.permute_dims(x, axes))

        codes, scale, zero = map(moved, (self.codes, self.scale, self.zero))
        return Quantized(codes, scale, zero, tuple(self.blocks[axis] for axis in axes), self.bits)

    def with_axis(self, axis: int) -> "Quantized":
        """A new one, of one element."""
        codes, scale, zero = (
            reshaped(x, [*extents(x)[:axis], 1, *extents(x)[axis:]])
            for x in (self.codes, self.scale, self.zero)
        )
        blocks = (*self.blocks[:axis], 1, *self.blocks[axis:])
        return replace(self, codes=codes, scale=scale, zero=zero, blocks=blocks)


class Kernel:
    """Collects the operands of a tensor expression as that is written."""

    def __init__(self) -> None:
        self._arguments: list[Expr] = []
        self._parameters: list[Any] = []

    def tensor(self, x: Value) -> Any:
        self._arguments.append(expression(x))
        shape = _indices(extents(x))
        self._parameters.append(te.placeholder(shape, dtype_of_value(x), f"x{len(self._parameters)}"))
        return self._parameters[-1]

    def broadcast(self, x: Value, blocks: Sequence[int]) -> Callable[[Place], Expr]:
        """Reads a scale or a zero point at the place of a code."""
        axes = [axis for axis, extent in enumerate(extents(x)) if is_long(extent)]
        tensor = self.tensor(reshaped(x, [extents(x)[axis] for axis in axes]))
        return lambda at: tensor(
            *(at[axis] // blocks[axis] if blocks[axis] > 1 else at[axis] for axis in axes)
        )

    def codes(self, x: Quantized) -> Callable[[Place], Expr]:
        if x.bits == 8:
            whole = self.tensor(x.codes)
            return lambda at: whole(*at)
        stored = self.tensor(packed(x.codes, x.bits))
        return lambda at: code_in(stored(*at[:-1], at[-1] // (8 // x.bits)), at[-1], x.bits)

    def zero(self, x: Quantized, dtype: str) -> Callable[[Place], Expr]:
        """The usual ones are written out. Others are operands, so that layers share a kernel."""
        for usual in (0, 2 ** (x.bits - 1)) if isinstance(x.zero, np.ndarray) else ():
            if (x.zero == usual).all():
                return lambda at, usual=usual: tirx.const(usual, dtype)  # type: ignore[misc]
        read = self.broadcast(x.zero, x.blocks)
        return lambda at: read(at).astype(dtype)

    def dequantized(self, x: Quantized) -> Any:
        """In the dtype of its scale."""
        code, scale, zero = self.codes(x), self.broadcast(x.scale, x.blocks), self.zero(x, "float32")

        def element(*at: Expr) -> Expr:
            value = (code(at).astype("float32") - zero(at)) * scale(at).astype("float32")
            return value.astype(dtype_of_value(x.scale))

        return compute(x.shape, element, "dequantized")

    def emit(self, name: str, kind: int, *results: Any) -> Expr:
        builder = relax.BlockBuilder.current()
        sizes = [extent for tensor in (*self._parameters, *results) for extent in tensor.shape]
        # A symbol that is no dimension by itself, as in `batch * tokens`, is passed too.
        passed = [var for var in scalars(sizes) if not any(var.same_as(extent) for extent in sizes)]
        func = te.create_prim_func([*self._parameters, *passed, *results], index_dtype_override="int64")
        if own := {var: tirx.Var(var.name, var.ty) for var in scalars(sizes)}:
            func = substitute(func, own)
        callee = builder.add_func(func.without_attr("global_symbol").with_attr("op_pattern", kind), name)
        types = [relax.TensorType(list(result.shape), result.dtype) for result in results]
        arguments = [*self._arguments, *passed]
        return builder.emit(relax.call_tir(callee, arguments, types if len(types) > 1 else types[0]))


def compute(shape: Sequence[Extent], element: Callable[..., Expr], name: str) -> Any:
    return te.compute(_indices(shape), element, name=name)


def reduction(extent: Extent, name: str) -> Any:
    return te.reduce_axis(tuple(_indices([0, extent])), name)


def _indices(shape: Sequence[Extent]) -> list[Expr]:
    return [n if isinstance(n, ir.Expr) else tirx.IntImm("int64", int(n)) for n in shape]


def code_in(byte: Expr, position: Expr, bits: int) -> Expr:
    """The first code of a byte is in its lowest bits."""
    shift = (position % (8 // bits) * bits).astype("uint8")
    return (byte >> shift) & tirx.const(2**bits - 1, "uint8")


def packed(codes: Array, bits: int) -> Array:
    each = 8 // bits
    whole = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)])
    return np.asarray(sum(whole[..., n::each] << np.uint8(n * bits) for n in range(each)), np.uint8)


def unpacked(stored: Array, bits: int) -> Array:
    codes = stored[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return codes.reshape(*stored.shape[:-1], -1)


def extents(x: Value) -> list[Extent]:
    """Of a tensor expression too."""
    shape = x.shape if isinstance(x, np.ndarray | te.Tensor) else dimensions(x) or ()
    return [int(extent) if isinstance(extent, tirx.IntImm) else extent for extent in shape]


def is_long(extent: Extent) -> bool:
    """Whether it is not broadcast."""
    return isinstance(extent, ir.Expr) or extent > 1


def same_shape(first: Sequence[Extent], second: Sequence[Extent]) -> bool:
    return same(_indices(first), _indices(second))


def broadcast_shape(first: Sequence[Extent], second: Sequence[Extent]) -> list[Extent]:
    shape = []
    for a, b in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        if not any(same_shape([x], [y]) for x, y in ((a, b), (a, 1), (b, 1))):
            raise ValueError(f"the shapes {list(first)} and {list(second)} don't broadcast")
        shape.append(b if same_shape([a], [1]) else a)
    return shape[::-1]


def dtype_of_value(x: Value) -> str:
    return x.dtype.name if isinstance(x, np.ndarray) else str(x.ty.dtype)


def reshaped(x: Value, shape: Sequence[Extent]) -> Value:
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    return x if same_shape(extents(x), shape) else normal(relax.op.reshape(x, list(shape)))


def expression(x: Value) -> Expr:
    return constant(x, x.dtype.name) if isinstance(x, np.ndarray) else x


def normal(x: Expr) -> Expr:
    return relax.BlockBuilder.current().emit(x)
