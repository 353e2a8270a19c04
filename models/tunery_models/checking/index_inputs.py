"""Finds the inputs of a lowered model that end up as indices."""

from collections.abc import Iterator
from typing import Any

from tvm import ir, relax, tirx

from tunery_core.bounds.data import DataFlow
from tunery_core.evaluate import Undecidable
from tunery_core.ir import accesses, find, loads
from tunery_core.nodes import Expr
from tunery_models.checking.inputs import Sizes, extent_of
from tunery_models.graph import Module, bindings, dimensions, op_name


def index_limits(lowered: Module, entry: str, sizes: Sizes) -> dict[int, int]:
    """By an input's position, the shortest axis that it indexes, by itself or by way of other integers."""
    func = lowered[entry]
    limits: dict[Expr, int] = {}

    def limit(value: Expr, extent: int) -> None:
        for var in find(value, ir.Var):
            if _holds_integers(var.ty):
                limits[var] = min(extent, limits.get(var, extent))

    for binding in reversed(bindings(func)):
        if binding.var in limits:
            limit(binding.value, limits[binding.var])
        if op_name(binding.value) in ("call_tir", "call_tir_inplace"):
            for index, extent in _indices(lowered[binding.value.args[0]], binding.value, sizes):
                limit(index, extent)
    return {position: limits[param] for position, param in enumerate(func.params) if param in limits}


def _indices(kernel: Any, call: Expr, sizes: Sizes) -> Iterator[tuple[Expr, int]]:
    operands = list(call.args[1].fields)
    if not isinstance(kernel, tirx.PrimFunc) or not any(_holds_integers(x.ty) for x in operands):
        return
    flow = DataFlow(kernel)
    shapes = dict(zip(kernel.params, map(dimensions, operands), strict=False))
    for access in accesses(kernel.body):
        for index, extent in zip(
            access.indices, shapes.get(access.buffer) or access.buffer.shape, strict=True
        ):
            if loads(index):
                try:
                    size = extent_of(extent, sizes)
                except (KeyError, Undecidable):
                    continue
                yield from ((operands[n], size) for n in flow.arguments_behind(index) if n < len(operands))


def _holds_integers(kind: Any) -> bool:
    if isinstance(kind, relax.TupleType):
        return any(map(_holds_integers, kind.fields))
    return isinstance(kind, relax.TensorType) and "int" in str(kind.dtype)
