"""Operators that TVM has right for ordinary numbers, and wrong for very small, infinite or masked ones."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from tunery_core.ir import is_float
from tunery_core.nodes import Expr
from tunery_models.graph import dimensions, elementwise, op_name
from tunery_models.onnx.operation import Converter, Operation, like

op = relax.op


def is_infinite(node: Operation) -> Expr:
    positive, negative = (node.attributes.get(f"detect_{side}", 1) for side in ("positive", "negative"))
    if positive == negative:
        return op.isinf(node.data) if positive else op.zeros_like(node.data, "bool")
    return op.equal(node.data, like(node.data, np.inf if positive else -np.inf))


def extreme(node: Operation, sign: int) -> Expr:
    given = node.known(1)
    listed = node.attributes.get("axes", []) if given is None else given.ravel().tolist()
    if not listed and node.attributes.get("noop_with_empty_axes"):
        return node.data
    if not is_float(node.dtype) or dimensions(node.data) is None:
        return node.by_tvm(*node.operands)
    return _extreme(node, node.data, listed, sign, bool(node.attributes.get("keepdims", 1)))


def _extreme(node: Operation, x: Expr, listed: Sequence[int], sign: int, keeps: bool) -> Expr:
    """TVM starts a maximum from the least finite number, which is wrong for a row that is wholly masked."""
    rank = x.ty.ndim
    axes = sorted({int(axis) % rank for axis in listed or range(rank)})
    name, combine = ("max", tirx.max) if sign > 0 else ("min", tirx.min)
    reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda kind: tirx.const(-sign * np.inf, kind), name)

    def compute(data: Any) -> Any:
        over = {axis: te.reduce_axis((0, data.shape[axis]), f"k{axis}") for axis in axes}
        kept = [axis for axis in range(rank) if keeps or axis not in over]

        def element(*place: Expr) -> Expr:
            at = dict(zip(kept, place, strict=True)) | over
            return reducer(data[tuple(at[axis] for axis in range(rank))], axis=list(over.values()))

        return te.compute([1 if axis in over else data.shape[axis] for axis in kept], element, name=name)

    return node.builder.emit_te(compute, x, primfunc_name_hint=name) if axes else x


def softmax(node: Operation) -> Expr:
    """In float16 by the steps of its definition, of which only the sum is wider."""
    if node.dtype != "float16" or node.opset < 13:
        return node.by_tvm(node.data)
    axis = node.attributes.get("axis", -1)
    powers = node.emit(op.exp(node.data - op.max(node.data, axis, keepdims=True)))
    return powers / op.sum(powers, axis, keepdims=True)


def log_softmax(node: Operation) -> Expr:
    if node.opset < 13:
        return node.by_tvm(node.data)
    x = node.widened(node.data)
    largest, rest = _log_of_sum(node, x, [node.attributes.get("axis", -1)])
    return op.astype(x - largest - rest, node.dtype)


def logarithm(node: Operation) -> Expr:
    """Of a sum of exponentials, as in a log-softmax that is spelled out, it is taken as in that."""
    total = _producer(node, node.data, "sum")
    if total is None or not total.attrs.keepdims or (powers := _producer(node, total.args[0], "exp")) is None:
        return op.log(node.data)
    largest, rest = _log_of_sum(node, node.widened(powers.args[0]), list(total.attrs.axis or ()))
    return op.astype(largest + rest, node.dtype)


def _producer(node: Operation, x: Expr, operator: str) -> Expr | None:
    call = node.builder.lookup_binding(x) if isinstance(x, ir.Var) else None
    return call if op_name(call) == operator else None


def _log_of_sum(node: Operation, x: Expr, axes: Sequence[int]) -> tuple[Expr, Expr]:
    """In two terms. The largest power is left out of the sum, where it would swallow a small remainder."""
    largest = _extreme(node, x, axes, 1, keeps=True)
    is_largest = node.emit(op.equal(x, largest))
    parts = op.where(is_largest, like(x, 0), op.exp(x - largest)), op.astype(is_largest, x.ty.dtype)
    smaller, ties = (op.sum(part, list(axes) or None, keepdims=True) for part in parts)
    return largest, elementwise(node.builder, node.emit(smaller + (ties - like(x, 1))), tirx.log1p, "log1p")


def softplus(node: Operation) -> Expr:
    """TVM adds 1 before the logarithm, which loses the digits of a small result."""

    def function(x: Expr) -> Expr:
        return tirx.max(x, tirx.const(0, x.ty.dtype)) + tirx.log1p(tirx.exp(-tirx.abs(x)))

    return op.astype(elementwise(node.builder, node.widened(node.data), function, "softplus"), node.dtype)


def power(node: Operation) -> Expr:
    """The exponent may have a dtype of its own."""
    base, exponent = node.operands
    if not is_float(node.dtype):
        raise ValueError("it has no powers of integers")
    return op.power(base, exponent if exponent.ty.dtype == base.ty.dtype else op.astype(exponent, node.dtype))


def remainder(node: Operation) -> Expr:
    """With the divisor's sign. By way of the quotient, as TVM has it, an infinite divisor gives NaN."""
    if node.attributes.get("fmod") or not is_float(node.dtype):
        return node.by_tvm(*node.operands)
    divisor, zero = node.operands[1], like(node.data, 0)
    rest = node.emit(op.mod(node.data, divisor))
    opposed = op.logical_xor(op.less(rest, zero), op.less(divisor, zero))
    return op.where(op.logical_and(op.not_equal(rest, zero), opposed), rest + divisor, rest)


def bit_shift(node: Operation) -> Expr:
    """By the dtype's width or more, or by a negative count, every bit goes out. A CPU wraps the count."""
    x, count = node.operands
    last = like(x, 8 * np.dtype(node.dtype).itemsize - 1)
    is_inside = node.emit(op.logical_and(op.greater_equal(count, like(x, 0)), op.less_equal(count, last)))
    shifted = node.emit(node.by_tvm(x, node.emit(op.where(is_inside, count, last))))
    keeps_sign = node.attributes["direction"] == "RIGHT" and node.dtype.startswith("int")
    return shifted if keeps_sign else op.where(is_inside, shifted, like(x, 0))


CONVERTERS: dict[str, Converter] = {
    "IsInf": is_infinite,
    "ReduceMax": functools.partial(extreme, sign=1),
    "ReduceMin": functools.partial(extreme, sign=-1),
    "Softmax": softmax,
    "LogSoftmax": log_softmax,
    "Log": logarithm,
    "Log1p": lambda node: op.astype(
        elementwise(node.builder, node.widened(node.data), tirx.log1p, "log1p"), node.dtype
    ),
    "Softplus": softplus,
    "Pow": power,
    "Mod": remainder,
    "BitShift": bit_shift,
}
