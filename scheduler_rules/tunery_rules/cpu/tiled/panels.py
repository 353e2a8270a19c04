"""The recipe for a matrix product, or a convolution whose channels lie along the vectors.

for each (batch, block of rows, block of columns), over the threads:
    for each step of k:
        pack the block of b as panels, one register tile wide
        for each tile of rows, which stays in the first cache while the panels stream past it:
            for each panel: accumulate in registers; after the last step, write out through the epilogue

A gated product has panels and a register tile for each of its two sums, and writes out from both.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from tvm import tirx

from tunery_core.ir import constant, loads, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.access import Axes, size
from tunery_rules.cpu.hints import PackingHint
from tunery_rules.cpu.tiled.product import Point, Tiled
from tunery_rules.cpu.tiled.tile import (
    Ahead,
    Depth,
    Feed,
    Span,
    Tasks,
    Tile,
    feed_of_a,
    row_point,
    rows_array,
    spans,
)
from tunery_rules.cpu.tiled.vectors import along, pieces, transpose
from tunery_rules.writing.code import Code, ceil_div, extent_of, integer, point_of


class PanelsHint(PackingHint):
    cached_tensors: tuple[Literal["a", "b"], ...] = ("b",)
    # The operand whose next part is fetched during the arithmetic.
    prefetch: Literal["a", "b"] | None = None


def cut_of(k: Axes, rstep: int) -> tuple[int, int]:
    """Which axis of k is cut into steps, and how many of its places one step takes."""
    position = len(k) - 1
    while position and not k[position].symbolic and size(k[position:]) <= rstep:
        position -= 1
    most = rstep // size(k[position + 1 :])
    return position, most if k[position].symbolic else min(most, k[position].extent)


def packs_b(found: Tiled, hint: PanelsHint) -> bool:
    """Of a gated product's two, one may have to be packed whatever the hint says."""
    return hint.packed[1] or not found.b_is_whole_vectors(hint.vectorize)


def write_panels(found: Tiled, hint: PanelsHint) -> Stmt:
    outer, (rows, columns) = (*found.batch, *found.n[:-1]), hint.step
    m, n = extent_of(found.m), found.n[-1].declared
    code = Tasks(extent_of(outer), ceil_div(n, hint.block[1]), ceil_div(m, hint.block[0]))
    flat, column_block, row_block = code.place
    batch = point_of(outer, flat)

    position, most = cut_of(found.k, hint.rstep)
    cut = found.k[position].declared
    parts = code.simplify(ceil_div(cut, most))
    steps = code.simplify(extent_of(found.k[:position]) * parts)
    carried = () if constant(steps) == 1 else found.sums
    sums = {own: code.array("sums", math.prod(hint.block), found.dtype, "global") for own in carried}
    with code.loop("step", steps) as step:
        start = code.simplify(step % parts * most)
        length = code.simplify(tirx.min(most, cut - start))
        depth = Depth(point_of(found.k[:position], step // parts), found.k[position:], start, length, most)
        packed_a = rows_array(code, found, rows, depth, hint.vectorize) if hint.packed[0] else None
        packed_b: dict[Tiled, Var] = {}
        for own in (own for own in found.sums if packs_b(own, hint)):
            packed_b[own] = code.array("panels", hint.block[1] * depth.size, found.dtype, "global")
            _pack_panels(code, own, hint, batch, column_block, depth, packed_b[own])
        for down in spans(code, row_block, hint.tiles[0], m, rows):
            a = feed_of_a(code, found, batch, down, depth, packed_a, hint.vectorize)
            for across in spans(code, column_block, hint.tiles[1], n, columns):
                tiles: list[Tile] = []
                at = (down.number * hint.tiles[1] + across.number) * rows * columns
                for own in found.sums:
                    b = _feed_of_b(own, hint, batch, across, depth, packed_b.get(own))
                    with code.apart():
                        tiles.append(
                            tile := Tile(code, own.reducer, down.width, across.width, hint.vectorize)
                        )
                        tile.accumulate(depth.extents, a, b, _ahead(own, hint, batch, depth, down, across))
                        if sums:
                            with code.when(step > 0):
                                tile.add(sums[own], at, columns)
                            with code.when(step < steps - 1):
                                tile.store(sums[own], at, columns)
                with code.when(tirx.EQ(step, steps - 1)), code.loop("row", down.length) as row:
                    point = {**batch, **row_point(found, down, row)}
                    for column in along(code, across.length, hint.vectorize):
                        point[found.n[-1].var] = across.start + column
                        code.add(found.written(point, *(tile.total(row, column) for tile in tiles)))
    return code.all(hint.parallel)


def _ahead(
    found: Tiled, hint: PanelsHint, batch: Point, depth: Depth, down: Span, across: Span
) -> Ahead | None:
    """The tiles take turns to walk through what is needed next, so that memory works while the core does."""

    def next_rows(places: Sequence[Expr]) -> Expr:
        share = math.ceil(hint.step[0] / hint.tiles[1])
        first = {**batch, **point_of(found.m, down.start), **depth.point([integer(0)])}
        row = hint.step[0] + across.number * share + places[0] % share
        first |= {found.m[-1].var: first[found.m[-1].var] + row, found.k[0].var: depth.start + places[0]}
        return substitute(loads(found.a)[0], first)

    def next_step(places: Sequence[Expr]) -> Expr:
        share = math.ceil(hint.block[1] / math.prod(hint.tiles))
        walked = ((down.number * hint.tiles[1] + across.number) * depth.size + depth.flat(places)) * share
        first = depth.point([depth.length, *[integer(0)] * len(depth.axes[1:])])
        return substitute(loads(found.b)[0], {**batch, **first, found.n[-1].var: walked})

    return {"a": next_rows, "b": next_step if found.b_is_one_run else None, None: None}[hint.prefetch]


def _element(found: Tiled, batch: Point, depth: Depth, column: Expr, places: Sequence[Expr]) -> Expr:
    return substitute(found.b, {**batch, found.n[-1].var: column, **depth.point(places)})


def _feed_of_b(
    found: Tiled, hint: PanelsHint, batch: Point, across: Span, depth: Depth, packed: Var | None
) -> Feed:
    if packed is None:
        return lambda column, places: _element(found, batch, depth, across.start + column, places)
    return lambda column, places: packed[_packed_at(hint, across, depth, column, places)]


def _packed_at(hint: PanelsHint, across: Span, depth: Depth, column: Expr, places: Sequence[Expr]) -> Expr:
    return (across.number * depth.size + depth.flat(places)) * hint.step[1] + column


def _pack_panels(
    code: Code, found: Tiled, hint: PanelsHint, batch: Point, block: Expr, depth: Depth, packed: Var
) -> None:
    vector, columns, zero = hint.vectorize, hint.step[1], tirx.const(0, found.dtype)

    def panels() -> Iterator[Span]:
        return spans(code, block, hint.tiles[1], found.n[-1].declared, columns)

    def copy(across: Span, column: Expr, places: Sequence[Expr]) -> None:
        value = _element(found, batch, depth, across.start + column, places)
        code.store(packed, _packed_at(hint, across, depth, column, places), value)

    def clear_edge(across: Span, places: Sequence[Expr]) -> None:
        """What is left in scratch memory may be subnormal, and slow to multiply."""
        if constant(across.length) is None or across.width % vector:
            for column in along(code, math.ceil(across.width / vector) * vector, vector):
                code.store(packed, _packed_at(hint, across, depth, column, places), zero)

    if vector == 1 or not found.lies_along_k:
        with code.nested("k", depth.extents) as places:
            for across in panels():
                clear_edge(across, places)
                for column in along(code, across.length, vector):
                    copy(across, column, places)
        return
    for across in panels():
        with code.nested("k", depth.extents) as places:
            clear_edge(across, places)
        for first, count in pieces(code, across.length, vector):
            with code.nested("k", depth.extents[:-1]) as outer:
                for start, deep in pieces(code, depth.extents[-1], vector):
                    if min(count, deep) < vector:
                        with code.loop("column", count) as column, code.loop("k", deep) as place:
                            copy(across, first + column, [*outer, start + place])
                        continue
                    square = code.array("square", vector * vector, found.dtype)
                    with code.unrolled("column", vector) as column, code.vectorized(vector) as lane:
                        source = across.start + first + column, [*outer, start + lane]
                        code.store(square, column * vector + lane, _element(found, batch, depth, *source))
                    transpose(code, square, vector)
                    with code.unrolled("k", vector) as place, code.vectorized(vector) as lane:
                        at = _packed_at(hint, across, depth, first + lane, [*outer, start + place])
                        code.store(packed, at, square[place * vector + lane])
