"""How a quantised product's operands lie for its kernel, and the formulas of a group in those terms.

A panel of weights is a matrix of 32-bit words, one column for each of the output's. A word holds consecutive
codes from its lowest bits up, and each group begins a word. Masking a word gives a *field*: one code in each
of the instruction's elements. Activations are reordered to match.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from tunery_core.ir import constant, dtype_of, find, loads, replaced, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import Axes, size
from tunery_rules.analysis.codes import Codes
from tunery_rules.analysis.operation import distinct
from tunery_rules.analysis.quantized import CODE, Quantized
from tunery_rules.cpu.quantized.dots import Dot
from tunery_rules.writing.code import integer, point_of

# Over a group: the sum of a row's stored activations, and of a column's stored codes.
ROW_SUM, COLUMN_SUM = tirx.Var("row_sum", "int32"), tirx.Var("column_sum", "int32")
# How many terms the group has.
LENGTH = tirx.Var("length", "int32")


@dataclass(frozen=True, eq=False)
class Layout:
    product: Quantized
    # For float activations, only its lanes count.
    dot: Dot

    @property
    def a(self) -> Codes | None:
        return self.product.a if isinstance(self.product.a, Codes) else None

    @property
    def bits(self) -> int:
        return self.product.b.bits

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def fields(self) -> int:
        return self.dot.element_bits // self.bits

    @functools.cached_property
    def groups(self) -> int:
        return size(self.product.groups)

    @functools.cached_property
    def depth(self) -> int:
        """Of a whole group."""
        return size(self.product.k)

    @property
    def words(self) -> int:
        """Of a column, in one group."""
        return math.ceil(self.depth / self.per_word)

    @property
    def panel_rows(self) -> int:
        """The words of all groups, and then their sums, where those are needed."""
        return self.groups * (self.words + self.has_column_sums)

    @property
    def column(self) -> Var:
        return self.product.n[-1].var

    @property
    def outer(self) -> Axes:
        return *self.product.batch, *self.product.n[:-1]

    @property
    def b_bias(self) -> int:
        """A stored code is the script's, less this."""
        return self.product.b.low + 128 * self.dot.signed

    @property
    def a_bias(self) -> int:
        limit = 1 << self.dot.element_bits - 1
        return self.a.low + limit if self.a and not -limit <= self.a.low <= self.a.high < limit else 0

    @functools.cached_property
    def start(self) -> Expr:
        """What the stored operands' dot product lacks of the script's."""
        if self.a is None:
            return tirx.const(0, "float32")
        a, b = (
            _folded(x.offset + bias) for x, bias in ((self.a, self.a_bias), (self.product.b, self.b_bias))
        )
        terms = [b * (ROW_SUM if constant(a) == 0 else ROW_SUM + a * LENGTH)] * (constant(b) != 0)
        return functools.reduce(tirx.Add, terms + [a * COLUMN_SUM] * (constant(a) != 0) or [integer(0)])

    @functools.cached_property
    def has_column_sums(self) -> bool:
        return COLUMN_SUM in set(scalars(self.start))

    @functools.cached_property
    def formulas(self) -> list[Expr]:
        return [x for x in (self.start, self.product.scaled, self.product.weight) if x is not None]

    @functools.cached_property
    def row_values(self) -> list[Expr]:
        """The largest parts of the formulas that are worked out once for each row and group."""
        own = {ROW_SUM, *(axis.var for axis in self.product.m)}
        others = {self.column, self.product.dot, COLUMN_SUM, CODE}
        return largest(self.formulas, lambda used, x: bool(used & own) and not used & others)

    @functools.cached_property
    def column_values(self) -> list[Expr]:
        """The loads that are laid out as panels, with a row for each group if they differ by group."""
        others = {CODE, *(axis.var for axis in self.product.m)}
        return largest(
            self.formulas,
            lambda used, x: isinstance(x, ir.TensorLoad) and self.column in used and not used & others,
        )

    def rows_of(self, value: Expr) -> int:
        return self.groups if {axis.var for axis in self.product.groups} & set(scalars(value)) else 1

    def length_of(self, group: Expr) -> Expr:
        whole = (self.groups - 1) * self.depth + self.product.last
        return (
            integer(self.depth)
            if self.product.last == self.depth
            else tirx.min(self.depth, whole - group * self.depth)
        )

    def at_group(self, group: Expr) -> dict[Var, Expr]:
        return {**typed_point(self.product.groups, group), LENGTH: self.length_of(group)}


def run(start: Expr, count: int) -> Expr:
    """The index of so many neighbours."""
    return tirx.Ramp(start, tirx.const(1, dtype_of(start)), count) if count > 1 else start


def typed_point(axes: Axes, flat: Expr) -> dict[Var, Expr]:
    return {var: place.astype(dtype_of(var)) for var, place in point_of(axes, flat).items()}


def largest(formulas: Sequence[Expr], test: Callable[[set[Var], Expr], bool]) -> list[Expr]:
    """The outermost parts that pass a test of their variables and themselves; the largest first."""
    found: list[Expr] = []

    def visit(node: Expr) -> Any:
        if isinstance(node, Var) and tirx.is_buffer_var(node):
            return tvm_ffi.WalkResult.SKIP
        if not test(set(scalars(node)), node):
            return None
        found.append(node)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(list(formulas), (ir.Expr, visit), order="pre")
    return sorted(distinct(found), key=lambda part: -len(find(part, ir.Expr)))


def with_parts(formula: Expr, parts: Sequence[tuple[Expr, Expr]], point: dict[Var, Expr]) -> Expr:
    """With each part's stand-in, and the rest of it at the point."""
    names = {tirx.Var("part", part.ty): (part, value) for part, value in parts}
    for name, (part, _) in sorted(names.items(), key=lambda item: -len(find(item[1][0], ir.Expr))):
        formula = replaced(formula, part, name)
    return substitute(formula, point | {name: value for name, (_, value) in names.items()})


def _folded(offset: Expr) -> Expr:
    return offset if loads(offset) else sym.Analyzer().simplify(offset)
