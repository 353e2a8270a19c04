"""Recognises a product, however its term is spelled, by the axes that each part of the term uses."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import ir, tirx
from tvm_ffi import structural_hash

from tunery_core.ir import (
    call_name,
    dtype_of,
    find,
    is_float,
    itemsize,
    loads,
    numpy_dtype,
    replaced,
    same,
    scalars,
)
from tunery_core.nodes import Expr
from tunery_rules.analysis.access import Access, Axes, dominant, in_memory_order, size
from tunery_rules.analysis.operation import Operation, distinct, instructions, remembered
from tunery_rules.analysis.reducers import Reducer, reducer_of


@dataclass(frozen=True, eq=False)
class Operand:
    """A matrix that may be worked out on the way: padded, gathered or dequantised."""

    value: Expr
    # Its own spatial axes: the product's m, or its n.
    axes: Axes
    reads: tuple[Access, ...]
    # Is it contiguous along k, and not along its own axes?
    along_k: bool

    @property
    def dominant(self) -> Access:
        return dominant(self.reads)

    @functools.cached_property
    def instructions(self) -> int:
        return instructions([self.value])


@dataclass(frozen=True, eq=False)
class Product:
    """`out[batch, m, n] += term(a[batch, m, k], b[batch, k, n])`. Each letter is any number of axes.

    The output's innermost axis outside `batch` is among `n`. In a GEMV, `m` is empty.
    """

    batch: Axes
    k: Axes
    a: Operand
    b: Operand
    # With the term in `a` and `b`, and with whatever has moved out of the sum as its `scales`.
    reducer: Reducer
    # Is the term `a * b` in the accumulator's dtype, but for roundings that may be left out?
    multiplies: bool

    @property
    def m(self) -> Axes:
        return self.a.axes

    @property
    def n(self) -> Axes:
        return self.b.axes

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.a, self.b

    @property
    def is_matrix(self) -> bool:
        return bool(self.m)

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(max(1, size(axes)) for axes in (self.batch, self.m, self.n, self.k))

    def term_of(self, a: Expr, b: Expr) -> Expr:
        return replaced(replaced(self.reducer.terms[0], self.a.value, a), self.b.value, b)


def output_order(operation: Operation) -> Axes:
    """The spatial axes, with the output's contiguous one last."""
    return tuple(sorted(operation.spatial, key=lambda axis: -operation.stores[0].step(axis)))


def narrowest(value: Expr) -> Expr:
    """Without the casts that only widen it."""
    widens = isinstance(value, tirx.Cast) and holds(dtype_of(value), dtype_of(value.value))
    return narrowest(value.value) if widens else value


def holds(wide: str, narrow: str) -> bool:
    # NumPy would let an 8-bit float hold any byte, and no 16-bit float hold an 8-bit one.
    if wide.startswith("float8"):
        return narrow in (wide, "bool")
    if narrow.startswith("float8"):
        return is_float(wide)
    return bool(np.can_cast(numpy_dtype(narrow), numpy_dtype(wide)))


@remembered
def product_of(operation: Operation) -> Product | None:
    reducer = reducer_of(operation)
    if reducer is None or reducer.name != "sum":
        return None
    found = list(_Term(operation, reducer).readings())
    matrices = (product for product in found if product.is_matrix)
    return next(matrices, None) or next((product for product in found if product.multiplies), None)


def matrix_product_of(operation: Operation) -> Product | None:
    return product if (product := product_of(operation)) and product.is_matrix else None


class _Term:
    def __init__(self, operation: Operation, reducer: Reducer) -> None:
        self._operation, self._reducer, self._spatial = operation, reducer, output_order(operation)
        (self._term,), (self._dtype,) = reducer.terms, reducer.dtypes

    def readings(self) -> Iterator[Product]:
        """The ways to take it apart, the best first."""
        factors, written = self._factors(self._term), self._without_casts(self._term)
        varying = [factor for factor in factors if self._varies(factor)]
        scale = [factor for factor in factors if not self._varies(factor)]
        # Only so do narrow operands stay narrow.
        if scale and len(varying) == 2 and all(itemsize(narrowest(x)) <= 2 for x in varying):
            yield from self._regrouped(varying, scale)
        if isinstance(written, tirx.Mul) and self._is_exact(written):
            yield from self._product(written.a, written.b, self._reducer)
        yield from self._regrouped(factors, [])
        yield from self._regrouped(varying, scale) if scale and varying else ()
        yield from self._combination()

    def _regrouped(self, factors: Sequence[Expr], scale: Sequence[Expr]) -> Iterator[Product]:
        """As two operands, with the `scale` outside the sum."""
        spans = dict.fromkeys(map(self._axes, factors))
        widest = [span for span in spans if not any(span < other for other in spans)]
        # Whatever both may have goes to the operand along the output's rows, which is packed anyway.
        own = max(widest, key=lambda span: [axis in span for axis in reversed(self._spatial)])
        is_own = operator.le if len(widest) > 1 else operator.eq
        a, b = ([f for f in factors if is_own(self._axes(f), own) == side] for side in (False, True))
        # The total takes its scales one by one, unless the script multiplies those by each other first.
        in_turn = all(self._stays_in_range([*factors, *scale[:n]]) for n in range(len(scale)))
        steps = [[factor] for factor in scale] if in_turn else [scale]
        if a and all(map(self._stays_in_range, (a, b, factors, *steps))):
            left, right, *scales = (_times(part, self._dtype) for part in (a, b, *steps))
            reducer = replace(self._reducer, terms=(left * right,), scales=tuple(scales))
            yield from (p for p in self._product(left, right, reducer) if p.is_matrix or not scale)

    def _stays_in_range(self, factors: Sequence[Expr]) -> bool:
        """Two floats of any size may overflow or vanish together, so only the script may pair them."""

        def wild(found: Sequence[Expr]) -> list[int]:
            return sorted(structural_hash(x) for x in found if is_float(self._dtype) and not _is_moderate(x))

        paired = (wild(self._factors(node)) for node in find(self._term, tirx.Mul))
        return len(wild(factors)) < 2 or wild(factors) in paired

    def _combination(self) -> Iterator[Product]:
        """Any function of two matrices, such as their distance."""
        parts: list[Expr] = []
        # Parents come last.
        for node in reversed(find(self._term, ir.Expr)):
            is_part = loads(node) and len(self._axes(node)) < len(self._spatial)
            if is_part and not any(same(node, inner) for part in parts for inner in find(part, type(node))):
                parts.append(node)
        rest = functools.reduce(lambda term, x: replaced(term, x, tirx.Var("x", x.ty)), parts, self._term)
        conditional = any(call_name(call) == "if_then_else" for call in find(rest, ir.Call))
        placed = set(scalars(rest)) & {axis.var for axis in self._operation.iterators}
        if len(parts) == 2 and not (conditional or loads(rest) or placed):
            yield from self._product(parts[0], parts[1], self._reducer, multiplies=False)

    def _product(self, a: Expr, b: Expr, reducer: Reducer, multiplies: bool = True) -> Iterator[Product]:
        operation, apart = self._operation, self._axes(a) ^ self._axes(b)
        if not (apart and loads(a) and loads(b)):
            return
        last, operands = [axis for axis in self._spatial if axis in apart][-1], []
        for value in sorted((a, b), key=lambda value: last in self._axes(value)):
            reads = tuple(operation.describe(load.source, load.indices) for load in distinct(loads(value)))
            own = tuple(axis for axis in self._spatial if axis in apart & self._axes(value))
            operands.append(Operand(value, own, reads, dominant(reads).contiguous in operation.reduced))
        k = in_memory_order(operation.reduced, next((x for x in operands if x.along_k), operands[0]).dominant)
        batch = tuple(axis for axis in self._spatial if axis not in apart)
        yield Product(batch, k, operands[0], operands[1], reducer, multiplies)

    def _factors(self, expr: Expr) -> list[Expr]:
        """A cast around a part that lacks an axis stays: it marks an operand's own dtype."""
        node = self._without_casts(expr) if self._axes(expr) == self._axes(self._term) else expr
        if not self._is_exact(node):
            return [expr]
        if isinstance(node, tirx.Mul):
            return self._factors(node.a) + self._factors(node.b)
        divisor = node.b.value if isinstance(node, tirx.Div) and isinstance(node.b, tirx.FloatImm) else 0
        if 1e-30 < abs(divisor) < 1e30:
            return [*self._factors(node.a), tirx.const(1 / divisor, self._dtype)]
        negates = isinstance(node, tirx.Sub) and same(node.a, tirx.const(0, dtype_of(node)))
        if negates and not self._dtype.startswith("uint"):
            return [*self._factors(node.b), tirx.const(-1, self._dtype)]
        return [expr]

    def _without_casts(self, expr: Expr) -> Expr:
        idle = isinstance(expr, tirx.Cast) and self._is_exact(expr)
        return self._without_casts(expr.value) if idle else expr

    def _is_exact(self, node: Expr) -> bool:
        """May the accumulator's dtype stand in for its own? Integers wrap alike, unless cut short."""
        dtype = dtype_of(node)
        if is_float(self._dtype):
            # A product of two bytes doesn't wrap in 32 bits.
            if isinstance(node, tirx.Mul) and dtype == "int32":
                return all(itemsize(narrowest(side)) == 1 for side in (node.a, node.b))
            return is_float(dtype) and itemsize(dtype) <= itemsize(self._dtype)
        return "int" in dtype and itemsize(dtype) >= itemsize(self._operation.writes[0].buffer)

    def _axes(self, expr: Expr) -> frozenset[object]:
        used = set(scalars(expr))
        return frozenset(axis for axis in self._spatial if axis.var in used)

    def _varies(self, expr: Expr) -> bool:
        return not {axis.var for axis in self._operation.reduced}.isdisjoint(scalars(expr))


def _times(factors: Sequence[Expr], dtype: str) -> Expr:
    def converted(factor: Expr) -> Expr:
        if isinstance(factor, tirx.IntImm) and not is_float(dtype):
            return tirx.const(np.array(factor.value).astype(dtype).item(), dtype)
        return (factor if is_float(dtype_of(factor)) or not is_float(dtype) else narrowest(factor)).astype(
            dtype
        )

    return functools.reduce(tirx.Mul, map(converted, factors))


def _is_moderate(value: Expr) -> bool:
    """Is it 0, or within about 2^32 of 1?"""
    if isinstance(value, tirx.FloatImm):
        return bool(2**-16 <= abs(value.value) <= 2**16)
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Cast) and dtype_of(value) != "float16":
        return all(map(_is_moderate, [value.value] if isinstance(value, tirx.Cast) else [value.a, value.b]))
    return dtype_of(value) == "float16" or (not is_float(dtype_of(value)) and itemsize(value) <= 4)
