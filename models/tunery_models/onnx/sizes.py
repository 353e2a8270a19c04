"""The small tensors in which an export computes shapes, worked out as expressions of symbolic dimensions."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper
from tvm import ir, te, tirx

from tunery_core.nodes import Expr
from tunery_core.tensors import Array
from tunery_models.graph import dimensions
from tunery_models.onnx.graphs import Node, attributes_of
from tunery_models.onnx.runtime import Runtime
from tunery_models.onnx.symbols import Size, Symbols, int64

# A longer tensor is data.
_LONGEST = 64
_INTEGERS = ("int32", "int64")
# These only move the elements of their first operand, or Concat those of all.
_MOVES = (
    "Identity",
    "Gather",
    "Slice",
    "Squeeze",
    "Unsqueeze",
    "Concat",
    "Reshape",
    "Flatten",
    "Split",
    "Expand",
)
_COMPARISONS = {
    "Equal": tirx.EQ,
    "Less": tirx.LT,
    "LessOrEqual": tirx.LE,
    "Greater": tirx.GT,
    "GreaterOrEqual": tirx.GE,
}


@dataclass(frozen=True, eq=False)
class SizeArray:
    """Integers, of which some are symbolic."""

    # Of objects.
    values: Array
    dtype: np.dtype[Any]

    def as_tensor(self, builder: Any) -> Expr:
        shape = self.values.shape

        def compute(*values: Expr) -> Any:
            def element(*place: Expr) -> Expr:
                flat = functools.reduce(
                    lambda at, pair: at * pair[1] + pair[0], zip(place, shape, strict=True), 0
                )
                chosen = values[-1]
                for number in reversed(range(len(values) - 1)):
                    chosen = tirx.Select(flat == number, values[number], chosen)
                return chosen.astype(self.dtype.name)

            return te.compute(list(map(int64, shape)), element, name="sizes")

        return builder.emit_te(compute, *map(int64, self.values.flat), primfunc_name_hint="sizes")


class _Unknown(Exception):
    """It is left to the model to work out as it runs."""


def listed(value: Any) -> list[Size] | None:
    """The elements of an array or a SizeArray."""
    if isinstance(value, SizeArray):
        return list(value.values.flat)
    return value.ravel().tolist() if isinstance(value, np.ndarray) else None


def extents_of(value: Any) -> list[Size] | None:
    if isinstance(value, SizeArray | np.ndarray):
        return list(_objects(value).shape if isinstance(value, SizeArray) else value.shape)
    extents = dimensions(value) if isinstance(value, ir.Expr) else None
    return None if extents is None else [int(n) if isinstance(n, tirx.IntImm) else n for n in extents]


def worked_out(
    node: Node, scope: Mapping[str, Any], symbols: Symbols, runtime: Runtime
) -> dict[str, Any] | None:
    """The results of a node that needs only shapes. Those without a symbol are arrays."""
    op, given = node.op_type, attributes_of(node)
    operands = [scope[name] for name in node.input if name]
    if op in ("Shape", "Size") and (extents := extents_of(operands[0])) is not None:
        cut = extents[given.get("start") : given.get("end")]
        shape, sizes = ((), [math.prod(extents)]) if op == "Size" else ((len(cut),), cut)
        return {node.output[0]: _array(sizes, shape, np.dtype("int64"), symbols)}
    if not any(isinstance(x, SizeArray) for x in operands) or not all(map(_is_small, operands)):
        return None
    if op in _MOVES:
        return _moved(node, scope, symbols, runtime)
    dtype = helper.tensor_dtype_to_np_dtype(given["to"]) if op == "Cast" else operands[-1].dtype
    if dtype.name not in _INTEGERS:
        return None
    if (
        op == "ReduceProd"
        and len(extents_of(operands[0]) or ()) == 1
        and not given.get("noop_with_empty_axes")
    ):
        product = math.prod(operands[0].values.flat)
        return {
            node.output[0]: _array([product], (1,) * given.get("keepdims", 1), operands[0].dtype, symbols)
        }
    if (function := _function(op, symbols)) is None:
        return None
    arrays = np.broadcast_arrays(*map(_objects, operands))
    try:
        results = [function(*elements) for elements in zip(*(x.flat for x in arrays), strict=True)]
    except _Unknown:
        return None
    dtype = np.dtype(bool) if op in _COMPARISONS else dtype
    return {node.output[0]: _array(results, arrays[0].shape, dtype, symbols)}


def _function(op: str, symbols: Symbols) -> Callable[..., Size] | None:
    def decided(condition: Size) -> bool:
        if (holds := symbols.decide(condition)) is None:
            raise _Unknown
        return holds

    def of_counts(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
        """ONNX rounds a quotient toward zero, and TVM down."""

        def checked(a: Size, b: Size) -> Size:
            if not (decided(int64(a) >= 0) and decided(int64(b) > 0)):
                raise _Unknown
            return function(a, b)

        return checked

    if op in _COMPARISONS:
        return lambda a, b: decided(_COMPARISONS[op](int64(a), int64(b)))
    functions: dict[str, Callable[..., Size]] = {
        "Add": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Neg": operator.neg,
        "Cast": lambda a: a,
        "Abs": lambda a: symbols.greatest(a, -a),
        "Div": of_counts(lambda a, b: symbols.quotient([a], [b])),
        "Mod": of_counts(operator.mod),
        "Min": lambda *sizes: functools.reduce(symbols.least, sizes),
        "Max": lambda *sizes: functools.reduce(symbols.greatest, sizes),
        "Where": lambda test, a, b: a if test else b,
    }
    return functions.get(op)


def _moved(node: Node, scope: Mapping[str, Any], symbols: Symbols, runtime: Runtime) -> dict[str, Any] | None:
    """ONNX Runtime moves the elements' numbers in their place."""
    moving = list(node.input if node.op_type == "Concat" else node.input[:1])
    if any(isinstance(scope[name], SizeArray) for name in node.input[len(moving) :] if name):
        return None
    table: list[Size] = []
    numbered = {name: scope[name] for name in node.input if name}
    for name in moving:
        values = _objects(scope[name])
        numbered[name] = np.asarray(len(table) + np.arange(values.size).reshape(values.shape), np.int64)
        table.extend(values.flat)
    return {
        name: _array([table[number] for number in x.flat], x.shape, scope[moving[0]].dtype, symbols)
        for name, x in runtime.run(node, numbered).items()
    }


def _is_small(value: Any) -> bool:
    return isinstance(value, SizeArray | np.ndarray) and math.prod(extents_of(value) or ()) <= _LONGEST


def _objects(value: SizeArray | Array) -> Array:
    return value.values if isinstance(value, SizeArray) else value.astype(object)


def _array(
    sizes: list[Size], shape: tuple[int, ...], dtype: np.dtype[Any], symbols: Symbols
) -> SizeArray | Array:
    sizes = [symbols.simplified(size) for size in sizes]
    if not any(isinstance(size, ir.Expr) for size in sizes):
        return np.array(sizes, dtype).reshape(shape)
    values = np.empty(len(sizes), object)
    for number, size in enumerate(sizes):
        values[number] = size
    return SizeArray(values.reshape(shape), dtype)
