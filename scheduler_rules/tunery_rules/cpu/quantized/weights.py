"""Lays a quantised product's weights, scales and zero points out as panels, in a call or ahead of it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import ir, tirx

from tunery_core.evaluate import Undecidable, evaluate
from tunery_core.ir import constant, dtype_of, is_float, itemsize, loads, rewrite, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import size
from tunery_rules.analysis.codes import Codes
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.quantized import Quantized
from tunery_rules.cpu.packing import Packer, axes_of, constant_of, packed_buffer, transposed
from tunery_rules.cpu.quantized.layout import Layout, run, typed_point
from tunery_rules.cpu.tiled.product import Point
from tunery_rules.cpu.tiled.tile import Span, Tasks, spans
from tunery_rules.cpu.tiled.vectors import along, pieces
from tunery_rules.passes.prefetch import prefetched
from tunery_rules.writing.code import Code, extent_of, flattened, integer, point_of


@dataclass(frozen=True, eq=False)
class Panel:
    buffer: Var
    start: Expr
    columns: int

    def at(self, row: Expr | int, column: Expr | int) -> Expr:
        return self.start + row * self.columns + column


@dataclass(frozen=True, eq=False)
class Matrix:
    """The codes, or one of the layout's `column_values`."""

    value: Expr
    dtype: str
    rows: int
    fill: Callable[[Code, Point, Span, Panel], None]
    # The parameter that it can be packed from, ahead of the calls.
    param: Var | None


def matrices_of(analysis: Analysis, layout: Layout) -> list[Matrix]:
    """The codes come first."""
    found, values = layout.product, [layout.product.b.code, *layout.column_values]
    axes = found.batch + found.n + found.groups + found.k
    rest = [found.a.code if isinstance(found.a, Codes) else found.a, *layout.row_values]
    rest += [write.value for write in found.epilogue.values()]
    rest += [*found.reducer.scales, *(found.reducer.starts or ())]
    rest += [x for x in loads(layout.formulas) if not any(x.same_as(own) for own in loads(values))]
    matrices = []
    for at, value in enumerate(values):
        param = constant_of(analysis, value, axes, [*rest, *values[:at], *values[at + 1 :]])
        if at:
            fill = functools.partial(_fill_values, layout, value)
            matrices.append(Matrix(value, dtype_of(value), layout.rows_of(value), fill, param))
        else:
            matrices.append(
                Matrix(value, "uint32", layout.panel_rows, functools.partial(_fill_codes, layout), param)
            )
    return matrices


def packed_ahead(
    layout: Layout, matrix: Matrix, columns: int, parallel: bool
) -> tuple[Packer, Callable[[Point, Span], Panel]]:
    """And the way to a panel."""
    assert matrix.param is not None
    outer, n = axes_of(matrix.value, layout.outer), layout.product.n[-1].extent
    count, each = math.ceil(n / columns), matrix.rows * columns
    buffer = packed_buffer(matrix.param, size(outer) * count * each, matrix.dtype)

    def panel(point: Point, across: Span) -> Panel:
        places = [*(point[axis.var] for axis in outer), across.start // columns]
        return Panel(buffer, flattened(places, [*(axis.extent for axis in outer), count]) * each, columns)

    code = Tasks(extent_of(outer), integer(count))
    point = point_of(outer, code.place[0])
    for across in spans(code, code.place[1], 1, integer(n), columns):
        matrix.fill(code, point, across, panel(point, across))
    return Packer(matrix.param, code.as_loop(parallel)), panel


def lies_in_words(layout: Layout) -> bool:
    """Does each column's memory hold its codes as a panel's words do, but for the sign of a byte?"""
    found, (load, shift) = layout.product, _extraction(layout.product.b)
    if load is None or found.last % layout.per_word or layout.depth % layout.per_word:
        return False
    if layout.b_bias not in ((0, 128, -128) if layout.bits == 8 else (0,)):
        return False
    axes, count = found.groups + found.k, (layout.groups - 1) * layout.depth + found.last
    grid = np.unravel_index(np.arange(count), [axis.extent for axis in axes])
    places, shape = (
        {axis.var: own for axis, own in zip(axes, grid, strict=True)},
        list(map(constant, load.source.shape)),
    )
    try:
        bit = evaluate(shift, places)
        for at, index in enumerate(load.indices):
            if places.keys() & set(scalars(index)):
                stride = math.prod(extent or 0 for extent in shape[at + 1 :])
                bit = bit + evaluate(index, places) * stride * 8 * itemsize(load)
    except Undecidable:
        return False
    first = int(np.ravel(bit)[0])
    return first % (8 * itemsize(load)) == 0 and np.array_equal(bit - first, np.arange(count) * layout.bits)


def lies_along_k(found: Quantized) -> bool:
    """Are neighbouring columns' codes far apart?"""
    last = [load.indices[-1] for load in loads(found.b.code) if load.indices]
    return found.n[-1].var not in set(scalars(last))


def _extraction(codes: Codes) -> tuple[Expr | None, Expr]:
    """The load and the shift of `load >> shift & mask`, or of a whole byte."""

    def bare(expr: Expr) -> Expr:
        widens = isinstance(expr, tirx.Cast) and "int" in dtype_of(expr.value)
        return bare(expr.value) if widens and itemsize(expr) >= itemsize(expr.value) else expr

    code, shift, mask = codes.code, integer(0), (1 << codes.bits) - 1
    if isinstance(code, tirx.BitwiseAnd) and constant(code.b) == mask:
        code = bare(code.a)
        if isinstance(code, tirx.RShift):
            code, shift = bare(code.a), code.b
    elif itemsize(code) != 1 or codes.bits != 8:
        return None, shift
    plain = isinstance(code, ir.TensorLoad) and code.indices and itemsize(code) <= 4
    return code if plain else None, shift


def _pad(
    code: Code, across: Span, panel: Panel, rows: int, vector: int, filler: Callable[[Expr], Expr]
) -> None:
    """For the lanes past the last column. `filler` takes a row."""
    if constant(across.length) is None or across.width % vector:
        with code.loop("k", rows) as row:
            for column in along(code, math.ceil(across.width / vector) * vector, vector):
                code.store(panel.buffer, panel.at(row, column), filler(row).astype(dtype_of(panel.buffer)))


def _fill_values(layout: Layout, value: Expr, code: Code, point: Point, across: Span, panel: Panel) -> None:
    rows, vector, groups = layout.rows_of(value), layout.dot.lanes, layout.product.groups

    def element(column: Expr, group: Expr) -> Expr:
        return substitute(
            value, {**point, **typed_point(groups, group), layout.column: across.start + column}
        )

    def read(to: Var, at: Expr, column: Expr, group: Expr, count: int) -> None:
        with code.vectorized(count) as lane:
            code.store(to, at + lane, element(column, group + lane).astype(dtype_of(to)))

    def write(column: Expr, group: Expr, value: Expr) -> None:
        code.store(panel.buffer, panel.at(group, column), value.astype(dtype_of(panel.buffer)))

    # A zero could be a divisor, or lead outside a table.
    _pad(code, across, panel, rows, vector, lambda group: element(across.length - 1, group))
    if rows > 1 and len(groups) == 1 and layout.column not in set(scalars(value.indices[-1])):
        # TVM can't shuffle the narrow floats.
        wide = "float32" if is_float(dtype_of(value)) and itemsize(value) < 4 else dtype_of(value)
        transposed(code, (across.length, rows), vector, wide, read, write)
        return
    with code.loop("group", rows) as group:
        for column in along(code, across.length, vector):
            write(column, group, element(column, group))


def _fill_codes(layout: Layout, code: Code, point: Point, across: Span, panel: Panel) -> None:
    _pad(code, across, panel, layout.groups * layout.words, layout.dot.lanes, lambda _: integer(0))
    (_copy_words if lies_in_words(layout) else _gather_words)(layout, code, point, across, panel)
    if layout.has_column_sums:
        _sum_columns(layout, code, across, panel)


def _copy_words(layout: Layout, code: Code, point: Point, across: Span, panel: Panel) -> None:
    found, load = layout.product, _extraction(layout.product.b)[0]
    assert load is not None
    origin = {**point, **typed_point(found.groups + found.k, integer(0))}
    per_word, flips = 4 // itemsize(load), tirx.const(0x80808080 * bool(layout.b_bias), "uint32")

    def read(to: Var, at: Expr, column: Expr, word: Expr, count: int) -> None:
        def place(column: Expr) -> list[Expr]:
            *outer, last = substitute(list(load.indices), {**origin, layout.column: across.start + column})
            return [*outer, last + word * per_word]

        code.add(prefetched(load.source[*place(column + panel.columns)]))
        *outer, last = place(column)
        loaded = tirx.BufferLoad(load.source, [*outer, run(last, count * per_word)])
        code.store(to, [run(at, count)], tirx.reinterpret("uint32" + f"x{count}" * (count > 1), loaded))

    def write(column: Expr, word: Expr, value: Expr) -> None:
        code.store(panel.buffer, panel.at(word, column), value ^ flips if layout.b_bias else value)

    words = (layout.groups - 1) * layout.words + found.last // layout.per_word
    transposed(code, (across.length, words), layout.dot.lanes, "uint32", read, write)


def _gather_words(layout: Layout, code: Code, point: Point, across: Span, panel: Panel) -> None:
    """Code by code, in the order of their memory."""
    found, lanes = layout.product, 1 if lies_along_k(layout.product) else layout.dot.lanes
    mask, words = tirx.const((1 << layout.bits) - 1, "uint32"), code.array("words", lanes, "uint32", "global")
    value = (rewrite(found.b.code, tirx.Cast, _by_bits).astype("int32") - layout.b_bias).astype("uint32")

    def gather(group: Expr, word: Expr, first: Expr, count: int) -> None:
        with code.vectorized(count) as lane:
            code.store(words, lane, tirx.const(0, "uint32"))
        with code.unrolled("field", min(layout.per_word, layout.depth)) as field:
            place = word * layout.per_word + field
            here = {**point, **typed_point(found.groups, group), **typed_point(found.k, place)}
            with code.when(place < layout.length_of(group)), code.vectorized(count) as lane:
                own = substitute(value, {**here, layout.column: across.start + first + lane}) & mask
                code.store(words, lane, words[lane] | own << (field * layout.bits).astype("uint32"))
        with code.vectorized(count) as lane:
            code.store(panel.buffer, panel.at(group * layout.words + word, first + lane), words[lane])

    if lanes == 1:
        with code.nested("code", [across.length, layout.groups, layout.words]) as (column, group, word):
            gather(group, word, column, 1)
        return
    with code.nested("code", [layout.groups, layout.words]) as (group, word):
        for first, count in pieces(code, across.length, lanes):
            gather(group, word, first, count)


def _by_bits(cast: Expr) -> Expr:
    """TVM fails where its own loose bounds on a shift, such as `7 - k % 8`, are negative."""
    if loads(cast) or not (dtype_of(cast).startswith("uint") and dtype_of(cast.value).startswith("int")):
        return cast
    mask = tirx.const((1 << 8 * itemsize(cast)) - 1 if itemsize(cast) < 8 else -1, "int64")
    return (cast.value.astype("int64") & mask).astype(dtype_of(cast))


def _sum_columns(layout: Layout, code: Code, across: Span, panel: Panel) -> None:
    """By plain arithmetic, so that a packer runs on any CPU."""
    vector, bits = layout.dot.lanes, layout.bits
    sums, mask = code.array("sums", vector, "int32", "global"), (1 << bits) - 1
    with (
        code.loop("group", layout.groups) as group,
        code.loop("vector", math.ceil(across.width / vector)) as v,
    ):
        with code.vectorized(vector) as lane:
            code.store(sums, lane, integer(0))
        count = (layout.length_of(group) - 1) // layout.per_word + 1
        with (
            code.loop("word", count) as word,
            code.unrolled("field", layout.per_word) as field,
            code.vectorized(vector) as lane,
        ):
            words = panel.buffer[panel.at(group * layout.words + word, v * vector + lane)]
            own = words >> (field * bits).astype("uint32") & tirx.const(mask, "uint32")
            code.store(
                sums, lane, sums[lane] + (own.astype("int8") if layout.dot.signed else own).astype("int32")
            )
        with code.vectorized(vector) as lane:
            place = panel.at(layout.groups * layout.words + group, v * vector + lane)
            code.store(panel.buffer, place, sums[lane].astype("uint32"))
