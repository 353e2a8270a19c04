"""One ONNX node, as a converter sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, relax, tirx

from tunery_core.halves import HALVES
from tunery_core.ir import find
from tunery_core.nodes import Expr
from tunery_core.tensors import Array
from tunery_models.graph import constant, dimensions
from tunery_models.quantized.tensor import Quantized


@dataclass(frozen=True, eq=False)
class Operation:
    builder: Any
    # Expressions, with None for one that is left out. A constant of under 8 bits stays an array.
    operands: Sequence[Any]
    # For each operand that a DequantizeLinear has made, what that was given.
    quantized: Sequence[Quantized | None]
    attributes: Mapping[str, Any]
    # How many results it has, up to the last that is named.
    results: int
    opset: int
    # TVM's converter, for other operands and some other attributes. None drops an attribute.
    by_tvm: Callable[..., Expr]

    @property
    def data(self) -> Expr:
        return self.operands[0]

    @property
    def dtype(self) -> str:
        return str(self.data.ty.dtype)

    def operand(self, position: int) -> Expr | None:
        return self.operands[position] if position < len(self.operands) else None

    def known(self, position: int) -> Array | None:
        """The value of an operand that must be a constant. None if it is left out or empty."""
        if (operand := self.operand(position)) is None or shape_of(operand) == [0]:
            return None
        if not isinstance(operand, ir.GenericConst):
            raise ValueError(f"its operand {position} is known only once the model runs")
        return np.asarray(operand.value.numpy())

    def emit(self, value: Expr) -> Expr:
        return self.builder.emit(value)

    def widened(self, x: Expr) -> Expr:
        return self.emit(relax.op.astype(x, "float32")) if str(x.ty.dtype) in HALVES else x


# Returns the result, or a list of them.
Converter = Callable[[Operation], Any]


def has_fixed_shape(value: Expr) -> bool:
    extents = dimensions(value)
    return extents is not None and not find(extents, ir.Var)


def shape_of(x: Expr, first: int = 0) -> list[int]:
    """From the axis `first` on. Those before it may be symbolic."""
    extents = dimensions(x)
    if extents is None or not all(isinstance(extent, tirx.IntImm) for extent in extents[first:]):
        raise ValueError("the shape of an operand is known only once the model runs")
    return [int(extent) for extent in extents[first:]]


def like(x: Expr, value: Any) -> Expr:
    dtype = str(x.ty.dtype)
    return constant(np.asarray(value).astype(dtype), dtype)


def unless(condition: Expr, result: Expr) -> Expr:
    """`result`, but the model raises if `condition` holds anywhere: as a bad index, on any device."""
    index = relax.op.max(relax.op.astype(condition, "int64"))
    return relax.op.take(relax.op.expand_dims(result, 0), index, 0)
