"""From the sums in fragments, through whatever follows the product, to global memory."""

import math

from tunery_core.ir import itemsize
from tunery_core.nodes import Var
from tunery_rules.cuda.rows import Rows
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.tensor.place import Place
from tunery_rules.cuda.tensor.tiling import SQUARE
from tunery_rules.cuda.tensor.warps import Mma, Wmma
from tunery_rules.cuda.thread_slice import Span
from tunery_rules.cuda.tiles import Side, spread
from tunery_rules.writing.code import VECTOR_BYTES, Code


def through_shared(code: Code, place: Place, stage: Stage, warp: Mma | Wmma, out_tile: Var) -> None:
    """A fragment scatters a row over many lanes. From `out_tile`, rows are written in wide pieces."""
    tiling, (a, b) = place.tiling, place.tiling.tiles
    lanes, dtype = tiling.out_lanes, stage.reducer.dtypes[0]
    width = math.gcd(lanes, VECTOR_BYTES // itemsize(out_tile))
    with code.unrolled("i", a.squares) as i:
        with code.unrolled("j", b.squares) as j:
            warp.store(i * b.squares + j, out_tile, place.group, place.warps[0] * SQUARE, place.square(1, j))
        code.barrier()
        lines = Side(a.operand.axes, place.numbers[0] * a.squares + i, a.warps * SQUARE)
        columns = Side(b.operand.axes, place.numbers[1], b.reach)
        points = spread(code, place.thread, tiling.threads, lines, columns, lanes)
        rows = Rows(code, stage, place.batch, *points.spans)
        totals = []
        for half in range(stage.sums):
            parts = [rows.slice.registers("part", tiling.accumulator) for _ in range(tiling.out_tile[0])]
            for group, part in enumerate(parts):
                with rows.slice.chunks() as at, rows.slice.words(lanes, width) as lane:
                    value = out_tile[group, points.line, points.column + half * b.reach]
                    code.store(part.source, at(part.indices[0], lane), at(value, lane))
            totals.append(sum((part.astype(dtype) for part in parts[1:]), parts[0].astype(dtype)))
        rows.finish(stage, *totals)
        with code.when(i < a.squares - 1):
            code.barrier()


def from_registers(code: Code, place: Place, stage: Stage, warp: Mma) -> None:
    (a, b), lanes = place.tiling.tiles, place.tiling.out_lanes
    squares = b.squares // stage.sums
    with code.grid(i=a.squares, j=squares, piece=2 // lanes) as (i, j, piece):
        row = place.numbers[0] * a.length + place.square(0, i) + place.lane // 4
        column = place.numbers[1] * b.reach + place.square(1, j) + place.lane % 4 * 2
        lines = Span(code, a.operand.axes, row, 8, 2)
        columns = Span(code, b.operand.axes, column // lanes + piece, 8 // lanes, 2, lanes)
        own = (i * b.squares + half * squares + j for half in range(stage.sums))
        totals = (warp.total(square, lines.chunk, columns.chunk, piece + columns.lane) for square in own)
        Rows(code, stage, place.batch, lines, columns).finish(stage, *totals)
