"""Gives a nest one loop for each axis of its rows, where it has split one for threads or fused several."""

import math
from collections import Counter
from collections.abc import Sequence

from tvm import ir, sym, tirx

from tunery_core.ir import constant, dtype_of, find, is_constant, replaced, rewrite, same, scalars, substitute
from tunery_core.nodes import Expr, Stmt, Var

# The factor of each product of variables. Whatever is no sum or product counts as a variable, by its text.
_Polynomial = dict[tuple[str, ...], int]


def with_plain_indices(nest: Stmt, analyzer: sym.Analyzer) -> Stmt:
    """For serial loops from 0."""
    if not isinstance(nest, tirx.For):
        return nest
    return next(filter(None, (way(nest, analyzer) for way in (_joined, _unfused))), nest)


def are_equal(one: Expr, other: Expr) -> bool:
    """As sums of products, which TVM's simplifier doesn't multiply out."""
    return not _polynomial(tirx.Sub(one.astype("int64"), other.astype("int64")))


def _polynomial(expr: Expr) -> _Polynomial:
    found = Counter[tuple[str, ...]]()
    if isinstance(expr, tirx.Cast) and dtype_of(expr) == "int64" and dtype_of(expr.value) == "int32":
        return _polynomial(expr.value)
    if isinstance(expr, tirx.IntImm):
        found[()] = expr.value
    elif isinstance(expr, tirx.Add | tirx.Sub):
        found.update(_polynomial(expr.a))
        (found.update if isinstance(expr, tirx.Add) else found.subtract)(_polynomial(expr.b))
    elif isinstance(expr, tirx.Mul):
        right = _polynomial(expr.b)
        for names, factor in _polynomial(expr.a).items():
            found.update({tuple(sorted(names + others)): factor * own for others, own in right.items()})
    else:
        found[(f"{expr}{[hash(var) for var in scalars(expr)]}",)] = 1
    return {names: factor for names, factor in found.items() if factor}


def _loop(var: Var, extent: Expr, body: Stmt) -> Stmt:
    return tirx.For(
        var, tirx.const(0, dtype_of(var)), extent.astype(dtype_of(var)), tirx.ForKind.SERIAL, body
    )


def _joined(outer: Stmt, analyzer: sym.Analyzer) -> Stmt | None:
    """Of `for block, thread: if block * threads + thread < rows`."""
    var, extent, body = outer.loop_var, outer.extent, outer.body
    if isinstance(inner := body, tirx.For) and constant(inner.extent):
        var = tirx.Var("row", var.ty)
        whole = replaced(inner.body, outer.loop_var * inner.extent + inner.loop_var, var)
        if not {outer.loop_var, inner.loop_var} & set(scalars(whole)):
            extent, body = extent * inner.extent, whole
    if isinstance(body, tirx.IfThenElse) and body.else_case is None:
        test = body.condition
        if isinstance(test, tirx.LT) and test.a.same_as(var) and analyzer.can_prove(test.b <= extent):
            return _loop(var, test.b, body.then_case) if var not in set(scalars(test.b)) else None
    return None if body.same_as(outer.body) else _loop(var, extent, body)


def _unfused(loop: Stmt, analyzer: sym.Analyzer) -> Stmt | None:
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
    body = rewrite(loop.body, ir.TensorLoad, lambda x: tirx.BufferLoad(x.source, plain(x.source, x.indices)))
    body = rewrite(
        body, tirx.BufferStore, lambda x: tirx.BufferStore(x.buffer, x.value, plain(x.buffer, x.indices))
    )
    if var in set(scalars([list(store.indices) for store in find(body, tirx.BufferStore)])):
        return None
    body = substitute(body, whole)
    for place, extent in reversed(list(zip(places, others, strict=True))):
        body = _loop(place, extent, body) if isinstance(place, ir.Var) else body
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
