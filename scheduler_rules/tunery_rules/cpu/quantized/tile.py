"""A quantised product's register tile: weights are unpacked as they are used, and scaled group by group."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from tunery_core.ir import constant, dtype_of, loads, same, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.quantized import CODE
from tunery_rules.cpu.quantized.activations import Rows
from tunery_rules.cpu.quantized.dots import MOST_NARROW_STEPS, fenced
from tunery_rules.cpu.quantized.layout import COLUMN_SUM, Layout, largest, run, typed_point, with_parts
from tunery_rules.cpu.quantized.weights import Panel
from tunery_rules.cpu.tiled.product import Point
from tunery_rules.cpu.tiled.tile import Span
from tunery_rules.passes.prefetch import prefetched
from tunery_rules.writing.code import Code, integer

# TVM puts an array on the stack, from where LLVM takes it into registers, only in this scope and below 1 KiB.
_STACK = "global"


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
    lanes = layout.dot.lanes
    values, fields = code.array("table", lanes, "float32", _STACK), code.array("all", lanes, "int32", _STACK)
    with code.vectorized(lanes) as lane:
        code.store(fields, lane, lane % (1 << layout.bits))
    # Given constants, TVM would refuse `0u - 8u`, or a division by a code that the data never holds.
    with code.vectorized(lanes) as lane:
        code.store(values, lane, substitute(part, {CODE: _code_of(layout, fields[lane])}))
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
        length = down.width * self._vectors * self._lanes
        self._results = code.array("results", length, self._layout.product.reducer.dtypes[0])

    def total(self, row: Expr, column: Expr) -> Expr:
        return self._results[row * self._vectors * self._lanes + column]

    def accumulate(self, prefetch: int | None) -> None:
        """`prefetch` is how many words ahead the codes are asked for."""
        code, layout, found = self._code, self._layout, self._layout.product
        totals = self._registers("totals", dtype_of(self._results))
        for row, column in self._elements():
            code.store(totals[row], column, found.reducer.identities[0])
        whole = layout.groups - (found.last < layout.depth)
        with code.loop("group", whole) as group:
            self._take_group(totals, group, layout.depth, prefetch)
        if whole < layout.groups:
            self._take_group(totals, integer(whole), found.last, None)
        for row, column in self._elements():
            code.store(self._results, row * self._vectors * self._lanes + column, totals[row][column])

    def _take_group(self, totals: Sequence[Var], group: Expr, length: int, prefetch: int | None) -> None:
        code, layout, found = self._code, self._layout, self._layout.product
        direct = layout.a is None and same(found.scaled, found.dot)
        dots = totals if direct else self._registers("dots", dtype_of(found.dot))
        for row, column in () if direct else self._elements():
            code.store(dots[row], column, self._at(layout.start, integer(row), column, group))
        burst = 1 if self._dot.element_bits == 16 else max(1, MOST_NARROW_STEPS // max(2, layout.fields))
        words, rest = divmod(length, layout.per_word)
        if words >= burst:
            with code.loop("burst", words // burst) as number:
                self._take_words(dots, group, number * burst, burst, layout.fields, prefetch)
        if words % burst:
            self._take_words(dots, group, integer(words - words % burst), words % burst, layout.fields, None)
        if rest:
            self._take_words(dots, group, integer(words), 1, min(rest, layout.fields), None)
        for row, column in () if direct else self._elements():
            scaled = self._at(found.scaled, integer(row), column, group, {found.dot: dots[row][column]})
            code.store(totals[row], column, totals[row][column] + scaled)

    def _take_words(
        self, dots: Sequence[Var], group: Expr, first: Expr, count: int, fields: int, prefetch: int | None
    ) -> None:
        code, layout, dot, panel = self._code, self._layout, self._dot, self._operands.panels[0]
        sums = self._registers("pairs", "int32") if dot.narrow else dots
        for row, column in self._elements() if dot.narrow else ():
            code.store(sums[row], column, integer(0))
        weights = code.array(
            "weights", self._vectors * dot.lanes, "uint32" if layout.a else "float32", _STACK
        )
        start = group * layout.words + first
        if prefetch:
            with code.unrolled("line", math.ceil(count * panel.columns / 16)) as line:
                code.add(prefetched(panel.buffer[panel.at(start, prefetch + 16 * line)]))
        rolled = dot.narrow and self._down.width > 1 and count > 1
        words = code.loop("word", _unknown(count)) if rolled else code.unrolled("word", count)
        with words as word, code.unrolled("field", fields) as field:
            with code.unrolled("vector", self._vectors) as vector:
                self._unpack(weights, group, start + word, vector, field)
            for row, place in self._whole_vectors():
                a = self._operands.rows.word(self._first_row + row, start + word, field)
                total, b = tirx.BufferLoad(sums[row], place), tirx.BufferLoad(weights, place)
                total = dot.step(total, b, a) if layout.a else total + tirx.Broadcast(a, dot.lanes) * b
                code.store(sums[row], place, total)
        for row, place in self._whole_vectors() if dot.narrow else ():
            wide = dot.widened(tirx.BufferLoad(sums[row], place))
            code.store(dots[row], place, tirx.BufferLoad(dots[row], place) + wide)

    def _unpack(self, weights: Var, group: Expr, word: Expr, vector: Expr, field: Expr) -> None:
        code, layout, lanes, table = self._code, self._layout, self._lanes, self._operands.table
        panel, own, whole = self._operands.panels[0], [run(vector * lanes, lanes)], [run(integer(0), lanes)]
        codes = _field_of(layout, panel, word, vector, field)
        if layout.product.weight is None:
            code.store(weights, own, codes)
            return
        fields, parts = code.array("codes", lanes, "uint32", _STACK), []
        code.store(fields, whole, codes)
        if table:
            index = tirx.reinterpret(f"int32x{lanes}", _field_of(layout, panel, word, vector, field, False))
            values = tirx.BufferLoad(table.values, whole)
            code.store(
                weights, own, tirx.call_llvm_pure_intrin(f"float32x{lanes}", table.intrinsic, values, index)
            )
        with code.vectorized(lanes) as lane:
            column, value = vector * lanes + lane, _code_of(layout, fields[lane])
            parts += [(table.part, weights[column])] if table else []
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

    def _registers(self, name: str, dtype: str) -> list[Var]:
        """An array for each row."""
        return [
            self._code.array(name, self._vectors * self._lanes, dtype, _STACK)
            for _ in range(self._down.width)
        ]

    def _elements(self) -> Iterator[tuple[int, Expr]]:
        for row in range(self._down.width):
            with (
                self._code.unrolled("vector", self._vectors) as vector,
                self._code.vectorized(self._lanes) as lane,
            ):
                yield row, vector * self._lanes + lane

    def _whole_vectors(self) -> Iterator[tuple[int, list[Expr]]]:
        for row in range(self._down.width):
            with self._code.unrolled("vector", self._vectors) as vector:
                yield row, [run(vector * self._lanes, self._lanes)]


def _field_of(
    layout: Layout, panel: Panel, row: Expr, vector: Expr, field: Expr, masked: bool = True
) -> Expr:
    """Of one vector of a panel's words."""
    lanes = layout.dot.lanes
    words = tirx.BufferLoad(panel.buffer, [run(panel.at(row, vector * lanes), lanes)])
    if layout.fields == 1:
        return words
    shifted = words >> tirx.Broadcast((field * layout.bits).astype("uint32"), lanes)
    mask = tirx.const(
        sum((1 << layout.bits) - 1 << bit for bit in range(0, 32, layout.dot.element_bits)), "uint32"
    )
    return shifted & tirx.Broadcast(mask, lanes) if masked else shifted


def _unknown(count: int) -> Expr:
    """To LLVM, which would unroll the loop, take its sums one after another, and spill their operands."""
    return fenced(tirx.const(count, "float32")).astype("int32")


def _code_of(layout: Layout, field: Expr) -> Expr:
    """That it lies within any table that it looks up must show to the checks of indices."""
    codes, value = layout.product.b, field.astype("int32") + layout.product.b.low
    looks_up = any(CODE in set(scalars(load)) for load in loads(layout.formulas))
    return tirx.max(tirx.min(value, codes.high), codes.low) if looks_up else value
