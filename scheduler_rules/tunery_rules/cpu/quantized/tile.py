"""A quantised product's register tile: weights are unpacked as they are used, and scaled group by group."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from tunery_core.ir import constant, dtype_of, loads, same, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.quantized import CODE
from tunery_rules.cpu.quantized.activations import Rows
from tunery_rules.cpu.quantized.dots import MOST_NARROW_STEPS
from tunery_rules.cpu.quantized.layout import COLUMN_SUM, Layout, largest, run, typed_point, with_parts
from tunery_rules.cpu.quantized.weights import Panel, field_of
from tunery_rules.cpu.tiled.product import Point
from tunery_rules.cpu.tiled.tile import Span
from tunery_rules.passes.prefetch import prefetched
from tunery_rules.writing.code import Code, integer


@dataclass(frozen=True, eq=False)
class Table:
    """`part` of the weight's formula, for every code, in one register."""

    part: Expr
    values: Var
    intrinsic: str


def table_part(layout: Layout) -> Expr | None:
    """The largest float32 in the weight that depends on nothing but the code."""
    if layout.product.weight is None:
        return None
    parts = largest(
        [layout.product.weight],
        lambda used, x: used == {CODE} and isinstance(x.ty, ir.PrimType) and dtype_of(x) == "float32",
    )
    return next(iter(parts), None)


def write_table(code: Code, layout: Layout, part: Expr, intrinsic: str) -> Table:
    values, codes = code.array("table", layout.dot.lanes, "float32"), layout.product.b
    for lane in range(layout.dot.lanes):
        own = min(codes.low + lane % (1 << layout.bits), codes.high)
        code.store(values, lane, substitute(part, {CODE: integer(own)}))
    return Table(part, values, intrinsic)


@dataclass(frozen=True, eq=False)
class Operands:
    rows: Rows
    # The codes, and then the layout's `column_values`.
    panels: Sequence[Panel]
    table: Table | None
    batch: Point


class QuantizedTile:
    def __init__(self, code: Code, operands: Operands, down: Span, across: Span, height: int) -> None:
        """`height` is that of a whole tile."""
        self._code, self._operands, self._layout = code, operands, operands.rows.layout
        self._down, self._across, self._first_row = down, across, down.number * height
        self._dot, self._lanes = self._layout.dot, self._layout.dot.lanes
        self._vectors = math.ceil(across.width / self._lanes)
        self._totals = self._array("totals", self._layout.product.reducer.dtypes[0])

    def total(self, row: Expr, column: Expr) -> Expr:
        return self._totals[row * self._vectors * self._lanes + column]

    def accumulate(self, prefetch: int | None) -> None:
        """`prefetch` is how many words ahead the codes are asked for."""
        code, layout, found = self._code, self._layout, self._layout.product
        with self._each() as (_, _, own):
            code.store(self._totals, own, found.reducer.identities[0])
        whole = layout.groups - (found.last < layout.depth)
        with code.loop("group", whole) as group:
            self._take_group(group, layout.depth, prefetch)
        if whole < layout.groups:
            self._take_group(integer(whole), found.last, None)

    def _take_group(self, group: Expr, length: int, prefetch: int | None) -> None:
        code, layout, found = self._code, self._layout, self._layout.product
        direct = layout.a is None and same(found.scaled, found.dot)
        dots = self._totals if direct else self._array("dots", dtype_of(found.dot))
        if not direct:
            with self._each() as (row, column, own):
                code.store(dots, own, self._at(layout.start, row, column, group))
        # LLVM would regroup a longer run of integer additions, and spill.
        burst = 1 if self._dot.element_bits == 16 else max(1, MOST_NARROW_STEPS // max(2, layout.fields))
        words, rest = divmod(length, layout.per_word)
        if words >= burst:
            with code.loop("burst", words // burst) as number:
                self._take_words(dots, group, number * burst, burst, layout.fields, prefetch)
        if words % burst:
            self._take_words(dots, group, integer(words - words % burst), words % burst, layout.fields, None)
        if rest:
            self._take_words(dots, group, integer(words), 1, min(rest, layout.fields), None)
        if not direct:
            with self._each() as (row, column, own):
                scaled = self._at(found.scaled, row, column, group, {found.dot: dots[own]})
                code.store(self._totals, own, self._totals[own] + scaled)

    def _take_words(
        self, dots: Var, group: Expr, first: Expr, count: int, fields: int, prefetch: int | None
    ) -> None:
        code, layout, lanes, panel = self._code, self._layout, self._lanes, self._operands.panels[0]
        sums = self._array("pairs", "int32") if self._dot.narrow else dots
        if self._dot.narrow:
            with self._each() as (_, _, own):
                code.store(sums, own, integer(0))
        weights = code.array("weights", self._vectors * lanes, "uint32" if layout.a else "float32")
        start = group * layout.words + first
        if prefetch:
            with code.unrolled("line", math.ceil(count * panel.columns / 16)) as line:
                code.add(prefetched(panel.buffer[panel.at(start, prefetch + 16 * line)]))
        with code.grid(word=count, field=fields) as (word, field):
            with code.unrolled("vector", self._vectors) as vector:
                self._unpack(weights, group, start + word, vector, field)
            with code.grid(row=self._down.width, vector=self._vectors) as (row, vector):
                place = [run((row * self._vectors + vector) * lanes, lanes)]
                a = self._operands.rows.word(self._first_row + row, start + word, field)
                total, b = (
                    tirx.BufferLoad(sums, place),
                    tirx.BufferLoad(weights, [run(vector * lanes, lanes)]),
                )
                code.store(
                    sums,
                    place,
                    self._dot.step(total, b, a) if layout.a else total + tirx.Broadcast(a, lanes) * b,
                )
        if self._dot.narrow:
            with code.unrolled("vector", self._down.width * self._vectors) as vector:
                place = [run(vector * lanes, lanes)]
                code.store(
                    dots,
                    place,
                    tirx.BufferLoad(dots, place) + self._dot.widened(tirx.BufferLoad(sums, place)),
                )

    def _unpack(self, weights: Var, group: Expr, word: Expr, vector: Expr, field: Expr) -> None:
        code, layout, lanes, table = self._code, self._layout, self._lanes, self._operands.table
        panel, own, whole = self._operands.panels[0], [run(vector * lanes, lanes)], [run(integer(0), lanes)]
        codes = field_of(layout, panel, word, vector, field)
        if layout.product.weight is None:
            code.store(weights, own, codes)
            return
        fields, parts = code.array("codes", lanes, "uint32"), []
        code.store(fields, whole, codes)
        if table:
            index = tirx.reinterpret(f"int32x{lanes}", field_of(layout, panel, word, vector, field, False))
            values = tirx.BufferLoad(table.values, whole)
            code.store(
                weights, own, tirx.call_llvm_pure_intrin(f"float32x{lanes}", table.intrinsic, values, index)
            )
        with code.vectorized(lanes) as lane:
            column, low, high = vector * lanes + lane, layout.product.b.low, layout.product.b.high
            parts += [(table.part, weights[column])] if table else []
            value = fields[lane].astype("int32") + low
            # That a code lies within its table must show to the checks of indices.
            value = tirx.max(tirx.min(value, high), low) if _looks_up(layout.product.weight) else value
            code.store(
                weights,
                column,
                self._at(layout.product.weight, integer(0), column, group, {CODE: value}, parts),
            )

    def _at(
        self,
        formula: Expr,
        row: Expr,
        column: Expr,
        group: Expr,
        values: Point | None = None,
        others: Sequence[tuple[Expr, Expr]] = (),
    ) -> Expr:
        layout, (codes, *panels), across, down = self._layout, self._operands.panels, self._across, self._down
        parts = [*others, *self._operands.rows.parts(self._first_row + row, group)]
        for value, panel in zip(layout.column_values, panels, strict=True):
            parts.append((value, panel.buffer[panel.at(group if layout.rows_of(value) > 1 else 0, column)]))
        # For what is read where it lies.
        inside = (
            column
            if constant(across.length) == self._vectors * self._lanes
            else tirx.min(column, across.length - 1)
        )
        point = {**self._operands.batch, **layout.at_group(group), layout.column: across.start + inside}
        point |= typed_point(layout.product.m, down.start + tirx.min(row, down.length - 1))
        point[COLUMN_SUM] = codes.buffer[codes.at(layout.groups * layout.words + group, column)].astype(
            "int32"
        )
        return with_parts(formula, parts, {**point, **(values or {})})

    def _array(self, name: str, dtype: str) -> Var:
        return self._code.array(name, self._down.width * self._vectors * self._lanes, dtype)

    @contextlib.contextmanager
    def _each(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        with (
            self._code.grid(row=self._down.width, vector=self._vectors) as (row, vector),
            self._code.vectorized(self._lanes) as lane,
        ):
            column = vector * self._lanes + lane
            yield row, column, row * self._vectors * self._lanes + column


def _looks_up(weight: Expr) -> bool:
    return any(CODE in set(scalars(load)) for load in loads(weight))
