"""Gives a nest one loop for each axis of its rows, where it has split one for threads or fused several."""

import math
from collections.abc import Sequence

from tvm import ir, sym, tirx

from tunery_core.ir import (
    dtype_of,
    find,
    is_constant,
    relocated,
    rewrite,
    same,
    scalars,
    serial,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.loops import merged, without_spare_steps
from tunery_rules.analysis.polynomials import are_equal


def with_plain_indices(nest: Stmt, analyzer: sym.Analyzer) -> Stmt:
    """For serial loops from 0."""
    if not isinstance(nest, tirx.For):
        return nest
    nest = merged(nest) or _unfused(nest) or nest
    if isinstance(nest, tirx.For) and isinstance(nest.body, tirx.IfThenElse):
        return without_spare_steps(nest, analyzer) or nest
    return nest


def _unfused(loop: Stmt) -> Stmt | None:
    """Of one loop over all axes of the result but one, with indices that are cut from a flat offset."""
    stores = find(loop.body, tirx.BufferStore)
    if not stores or not find(list(stores[-1].indices), (tirx.FloorDiv, tirx.FloorMod)):
        return None
    shape = [extent.astype(dtype_of(loop.loop_var)) for extent in stores[-1].buffer.shape]
    return next(filter(None, (_along(loop, shape, axis) for axis in range(len(shape)))), None)


def _along(loop: Stmt, shape: Sequence[Expr], axis: int) -> Stmt | None:
    var, others = loop.loop_var, [*shape[:axis], *shape[axis + 1 :]]
    zero, one = (tirx.const(value, dtype_of(var)) for value in (0, 1))
    if not are_equal(loop.extent, math.prod(others, start=one)):
        return None
    places = [zero if is_constant(extent, 1) else tirx.Var("row", var.ty) for extent in others]
    before, after = _flat(places[:axis], others[:axis], zero), _flat(places[axis:], others[axis:], zero)
    inner = math.prod(others[axis:], start=one)
    steps = [zero, *(x.loop_var + offset for x in find(loop.body, tirx.For) for offset in (0, 1))]

    def part(node: Expr) -> Expr:
        if node.a.same_as(var) and are_equal(node.b, inner):
            return before if isinstance(node, tirx.FloorDiv) else after
        return node

    def plain(buffer: Var, indices: Sequence[Expr]) -> list[Expr]:
        if len(indices) == len(shape) and all(map(are_equal, buffer.shape, shape)):
            offset = substitute(rewrite(_offset(indices, shape), (tirx.FloorDiv, tirx.FloorMod), part), whole)
            for step in steps:
                if are_equal(offset, _flat(found := [*places[:axis], step, *places[axis:]], shape, zero)):
                    return found
        simplified = [analyzer.simplify(substitute(index, whole), steps=3) for index in indices]
        return list(indices) if find(simplified, (tirx.FloorDiv, tirx.FloorMod)) else simplified

    whole, analyzer = {var: before * inner + after}, sym.Analyzer()
    for own, extent in (
        *zip(places, others, strict=True),
        *((x.loop_var, x.extent) for x in find(loop.body, tirx.For)),
    ):
        if isinstance(own, ir.Var):
            analyzer.bind(own, ir.Range(tirx.const(0, dtype_of(own)), extent))
    body = relocated(loop.body, lambda buffer, indices: (buffer, plain(buffer, indices)))
    if var in set(scalars([list(store.indices) for store in find(body, tirx.BufferStore)])):
        return None
    body = substitute(body, whole)
    for place, extent in reversed(list(zip(places, others, strict=True))):
        body = serial(place, extent, body) if isinstance(place, ir.Var) else body
    return body


def _flat(places: Sequence[Expr], extents: Sequence[Expr], zero: Expr) -> Expr:
    for place, extent in zip(places, extents, strict=True):
        zero = zero * extent + place
    return zero


def _offset(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """`x // n * n + x % n` is `x`."""
    offset = indices[0]
    for index, extent in zip(indices[1:], shape[1:], strict=True):
        cut = isinstance(offset, tirx.FloorDiv) and isinstance(index, tirx.FloorMod)
        whole = cut and same([offset.a, offset.b], [index.a, index.b]) and are_equal(index.b, extent)
        offset = index.a if whole else offset * extent + index
    return offset
