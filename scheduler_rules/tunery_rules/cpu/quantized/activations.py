"""Lays a block of rows out for a quantised product, with what each row contributes to each group."""

import math
from dataclasses import dataclass

from tvm import tirx

from tunery_core.ir import constant, dtype_of, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.codes import Codes
from tunery_rules.cpu.quantized.layout import ROW_SUM, Layout, run, typed_point
from tunery_rules.cpu.tiled.product import Point
from tunery_rules.cpu.tiled.tile import pitch_of_rows
from tunery_rules.cpu.tiled.vectors import along, pieces
from tunery_rules.writing.code import Code, flattened, integer


@dataclass(frozen=True, eq=False)
class Rows:
    layout: Layout
    elements: Var
    pitch: int
    # One array for each of the layout's `row_values`.
    values: list[Var]

    def word(self, row: Expr, word: Expr, field: Expr) -> Expr:
        """What a field of the weights' word is multiplied by: a float, or an int32 of several integers."""
        count = 32 // self.layout.dot.element_bits
        at = row * self.pitch + word * self.layout.per_word + field * count
        loaded = tirx.BufferLoad(self.elements, [run(at, count)])
        return tirx.reinterpret("int32", loaded) if count > 1 else loaded

    def parts(self, row: Expr, group: Expr) -> list[tuple[Expr, Expr]]:
        pairs = zip(self.layout.row_values, self.values, strict=True)
        return [(value, array[row * self.layout.groups + group]) for value, array in pairs]


def pitch_of(layout: Layout) -> int:
    return pitch_of_rows(layout.groups * layout.words * layout.per_word, 512 // layout.dot.element_bits)


def pack_rows(
    code: Code, layout: Layout, batch: Point, first: Expr, count: Expr, last: Expr, most: int
) -> Rows:
    """`count` rows from the `first`, and at `most`. Those past the `last` repeat it."""
    dtype, pitch = f"int{layout.dot.element_bits}" if layout.a else "float32", pitch_of(layout)
    values = [code.array("shared", most * layout.groups, dtype_of(x), "global") for x in layout.row_values]
    rows = Rows(layout, code.array("rows", most * pitch, dtype, "global"), pitch, values)
    padded, total = layout.words * layout.per_word, code.array("row_sum", 1, "int32", "global")
    with code.loop("row", count) as row:
        point = {**batch, **typed_point(layout.product.m, code.simplify(tirx.min(first + row, last)))}
        with code.loop("group", layout.groups) as group:
            here, start = {**point, **layout.at_group(group)}, row * pitch + group * padded
            _copy_group(code, rows, here, start, layout.length_of(group))
            if ROW_SUM in set(scalars(layout.row_values)):
                code.store(total, 0, integer(0))
                with code.loop("k", padded) as place:
                    code.store(total, 0, total[0] + rows.elements[start + place].astype("int32"))
            for value, array in zip(layout.row_values, values, strict=True):
                code.store(array, row * layout.groups + group, substitute(value, {**here, ROW_SUM: total[0]}))
        if 1 < layout.fields < layout.per_word:
            _reorder(code, rows, row * pitch)
    return rows


def _copy_group(code: Code, rows: Rows, point: Point, start: Expr, length: Expr) -> None:
    layout, dtype, k = rows.layout, dtype_of(rows.elements), rows.layout.product.k
    a, padded = layout.product.a, layout.words * layout.per_word
    value = (a.code.astype("int32") - layout.a_bias).astype(dtype) if isinstance(a, Codes) else a
    if constant(length) != padded:
        with code.loop("k", padded - length) as place:
            code.store(rows.elements, start + length + place, tirx.const(0, dtype))
    extents = [*(axis.extent for axis in k[:-1]), length if len(k) == 1 else k[-1].extent]
    with code.nested("k", extents[:-1]) as outer:
        for inner in along(code, extents[-1], layout.dot.lanes * (2 if layout.a else 1)):
            places = {
                axis.var: at.astype(dtype_of(axis.var)) for axis, at in zip(k, [*outer, inner], strict=True)
            }
            at = start + flattened([*outer, inner], [axis.extent for axis in k])
            code.store(rows.elements, at, substitute(value, {**point, **places}))


def _reorder(code: Code, rows: Rows, start: Expr) -> None:
    """So that the activations of each field of a word lie together."""
    layout = rows.layout
    per_word, count = layout.per_word, layout.per_word // layout.fields
    within = [place % count * layout.fields + place // count for place in range(per_word)]
    for first, lanes in pieces(code, layout.groups * layout.words * per_word, math.lcm(per_word, 32)):
        place = [run(start + first, lanes)]
        picks = [at // per_word * per_word + within[at % per_word] for at in range(lanes)]
        code.store(rows.elements, place, tirx.Shuffle([tirx.BufferLoad(rows.elements, place)], picks))
