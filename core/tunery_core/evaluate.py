"""Evaluates index arithmetic with NumPy, at one point or at many."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tvm import ir, tirx

from tunery_core.ir import call_name, dtype_of, is_float, numpy_dtype
from tunery_core.nodes import Expr, Var


class Undecidable(Exception):
    """The value depends on data, or on an operation that is not evaluated here."""


def _divide(a: Any, b: Any) -> Any:
    return a / b if np.result_type(a, b).kind == "f" else (a - np.fmod(a, b)) // b


_BINARY: dict[Any, Callable[[Any, Any], Any]] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.Div: _divide,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LShift: np.left_shift,
    tirx.RShift: np.right_shift,
    tirx.BitwiseAnd: np.bitwise_and,
    tirx.BitwiseOr: np.bitwise_or,
    tirx.BitwiseXor: np.bitwise_xor,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
_CALLS: dict[str | None, Callable[..., Any]] = {
    "if_then_else": np.where,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "nearbyint": np.rint,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "isnan": np.isnan,
    "tvm_thread_invariant": np.asarray,
}


def _no_data(load: Expr) -> Any:
    raise Undecidable


def evaluate(expr: Expr, values: Mapping[Var, Any], load: Callable[[Expr], Any] = _no_data) -> Any:
    def typed(value: Any, node: Expr) -> Any:
        dtype = dtype_of(node)
        if dtype.startswith(("bfloat16", "float8")):
            raise Undecidable
        return np.asarray(value).astype(dtype if is_float(dtype) or dtype == "bool" else np.int64)

    def visit(node: Expr) -> Any:
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return typed(node.value, node)
        if isinstance(node, ir.Var) and node in values:
            return values[node]
        if type(node) in _BINARY:
            return _BINARY[type(node)](visit(node.a), visit(node.b))
        if isinstance(node, tirx.Not):
            return np.logical_not(visit(node.a))
        if isinstance(node, tirx.BitwiseNot):
            return np.invert(visit(node.a))
        if isinstance(node, tirx.Cast):
            return typed(visit(node.value), node)
        if isinstance(node, tirx.Select):
            return np.where(visit(node.condition), visit(node.true_value), visit(node.false_value))
        if isinstance(node, ir.TensorLoad):
            return load(node)
        if call_name(node) in _CALLS:
            return _CALLS[call_name(node)](*map(visit, node.args))
        raise Undecidable

    with np.errstate(all="ignore"):
        return visit(expr)


def size_of(expr: Expr, sizes: Mapping[Var, int]) -> int:
    return int(expr.value if isinstance(expr, tirx.IntImm) else evaluate(expr, sizes))


def shape_of(buffer: Var, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(size_of(extent, sizes) for extent in buffer.shape)


def bytes_of(buffer: Var, sizes: Mapping[Var, int]) -> int:
    return math.prod(shape_of(buffer, sizes)) * numpy_dtype(dtype_of(buffer)).itemsize
