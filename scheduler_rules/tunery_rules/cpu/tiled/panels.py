"""The recipe for a matrix product, or a convolution whose channels lie along the vectors.

for each (batch, block of rows, block of columns), over the threads:
    for each step of k:
        pack the block of b as panels, one register tile wide
        for each tile of rows, which stays in the first cache while the panels stream past it:
            for each panel: accumulate in registers; after the last step, write out through the epilogue

Weights that are packed ahead are those blocks, one after another.

A gated product has panels and a register tile for each of its two sums, and writes out from both.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from tunery_core.ir import constant, loads, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.cpu.packing import Packer
from tunery_rules.cpu.tiled.blocks import (
    Block,
    PanelsHint,
    depth_of,
    feed_of_b,
    pack_panels,
    packed_ahead,
    place_of,
    steps_of,
)
from tunery_rules.cpu.tiled.product import Point, Tiled
from tunery_rules.cpu.tiled.tile import (
    Ahead,
    Depth,
    Span,
    Tasks,
    Tile,
    feed_of_a,
    row_point,
    rows_array,
    spans,
)
from tunery_rules.cpu.tiled.vectors import along
from tunery_rules.writing.code import ceil_div, extent_of, integer, point_of


def packs_b(found: Tiled, hint: PanelsHint) -> bool:
    """Of a gated product's two, one may have to be packed whatever the hint says."""
    return hint.packed[1] or not found.b_is_whole_vectors(hint.vectorize)


def write_panels(found: Tiled, hint: PanelsHint, params: Sequence[Var] = ()) -> tuple[Stmt, list[Packer]]:
    """With `params`, the weights are packed ahead."""
    packers, firsts = packed_ahead(found, hint, params) if params else ([], {})
    outer, (rows, columns) = (*found.batch, *found.n[:-1]), hint.step
    m, n = extent_of(found.m), found.n[-1].declared
    code = Tasks(extent_of(outer), ceil_div(n, hint.block[1]), ceil_div(m, hint.block[0]))
    flat, column_block, row_block = code.place
    batch = point_of(outer, flat)

    steps = steps_of(code, found, hint)
    carried = () if constant(steps) == 1 else found.sums
    sums = {own: code.array("sums", math.prod(hint.block), found.dtype, "global") for own in carried}
    with code.loop("step", steps) as step:
        depth = depth_of(code, found, hint, step)
        packed_a = rows_array(code, found, rows, depth, hint.vectorize) if hint.packed[0] else None
        packed_b = {
            own: Block(first.buffer, first.start + place_of(code, found, hint, batch, column_block, step))
            for own, first in firsts.items()
        }
        for own in (own for own in found.sums if packs_b(own, hint) and not firsts):
            panels = code.array("panels", hint.block[1] * depth.size, found.dtype, "global")
            packed_b[own] = Block(panels, integer(0))
            pack_panels(code, own, hint, batch, column_block, depth, packed_b[own])
        for down in spans(code, row_block, hint.tiles[0], m, rows):
            a = feed_of_a(code, found, batch, down, depth, packed_a, hint.vectorize)
            for across in spans(code, column_block, hint.tiles[1], n, columns):
                tiles: list[Tile] = []
                at = (down.number * hint.tiles[1] + across.number) * rows * columns
                for own in found.sums:
                    b = feed_of_b(own, hint, batch, across, depth, packed_b.get(own))
                    with code.apart():
                        tiles.append(
                            tile := Tile(code, own.reducer, down.width, across.width, hint.vectorize)
                        )
                        ahead = _ahead(
                            own, hint, batch, depth, down, across, packed_b[own] if firsts else None
                        )
                        tile.accumulate(depth.extents, a, b, ahead)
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
    return code.all(hint.parallel), packers


def _ahead(
    found: Tiled,
    hint: PanelsHint,
    batch: Point,
    depth: Depth,
    down: Span,
    across: Span,
    packed: Block | None,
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
        if packed:
            return packed.buffer[packed.start + hint.block[1] * depth.size + walked]
        first = depth.point([depth.length, *[integer(0)] * len(depth.axes[1:])])
        return substitute(loads(found.b)[0], {**batch, **first, found.n[-1].var: walked})

    return {"a": next_rows, "b": next_step if packed or found.b_is_one_run else None, None: None}[
        hint.prefetch
    ]
