"""The recipe for a quantised product.

for each (batch, block of columns, block of rows), over the threads:
    pack the rows
    for each panel of weights, packed here or ahead:
        for each tile of rows: take every group in registers, and write out through the epilogue
"""

from collections.abc import Sequence

from tvm import tirx

from tunery_core.ir import constant, substitute
from tunery_core.nodes import Stmt
from tunery_rules.cpu.hints import WeightsHint
from tunery_rules.cpu.packing import Packer
from tunery_rules.cpu.quantized.activations import pack_rows
from tunery_rules.cpu.quantized.layout import Layout, typed_point
from tunery_rules.cpu.quantized.tile import Operands, QuantizedTile, table_part, write_table
from tunery_rules.cpu.quantized.weights import Matrix, Panel, packed_ahead
from tunery_rules.cpu.tiled.tile import Tasks, spans
from tunery_rules.cpu.tiled.vectors import along
from tunery_rules.hints import Extent
from tunery_rules.writing.code import ceil_div, extent_of, integer, point_of
from tunery_rules.writing.epilogue import written_through


class QuantizedHint(WeightsHint):
    """Quantised products. The weights are unpacked in registers, and `vectorize` counts 32-bit lanes.

    Integers are multiplied by `vpdpbusd` with VNNI, by `pmaddubsw` or `pmaddwd` on other x86, and by `sdot`
    where an Arm has it. None can saturate. A result that uses VNNI or `sdot` says so in its target's `mattr`,
    and its loader refuses a CPU without it.

    Without `weight_transform`, each call lays the weights out again. That is fast where a column's codes lie
    together, the first in the lowest bits, or where the columns are contiguous. Pack any other order.
    """

    # How many bytes ahead packed weights are prefetched.
    prefetch: Extent | None = None


def write_quantized(
    layout: Layout, matrices: Sequence[Matrix], hint: QuantizedHint, permutation: str | None
) -> tuple[Stmt, list[Packer]]:
    found, (height, columns) = layout.product, hint.step
    m, n = extent_of(found.m), found.n[-1].declared
    constants = [matrix for matrix in matrices if hint.packs and matrix.param is not None]
    ahead = {matrix: packed_ahead(layout, matrix, columns, hint.parallel) for matrix in constants}

    code = Tasks(extent_of(layout.outer), ceil_div(n, hint.block[1]), ceil_div(m, hint.block[0]))
    flat, column_block, row_block = code.place
    batch, first, part = point_of(layout.outer, flat), row_block * hint.block[0], table_part(layout)
    table = write_table(code, layout, part, permutation) if permutation and part is not None else None
    # A last tile of unknown height is computed whole.
    computed = m if constant(code.simplify(m)) else ceil_div(m, height) * height
    rows = pack_rows(
        code, layout, batch, first, tirx.min(hint.block[0], computed - first), m - 1, hint.block[0]
    )
    scratch = {
        matrix: Panel(code.array("panel", matrix.rows * columns, matrix.dtype, "global"), integer(0), columns)
        for matrix in matrices
        if matrix not in ahead
    }
    for across in spans(code, column_block, hint.block[1] // columns, n, columns):
        for matrix, panel in scratch.items():
            matrix.fill(code, batch, across, panel)
        panels = [scratch.get(matrix) or ahead[matrix][1](batch, across) for matrix in matrices]
        for down in spans(code, row_block, hint.block[0] // height, m, height):
            tile = QuantizedTile(code, Operands(rows, panels, table, batch), down, across, height)
            tile.accumulate(hint.prefetch and hint.prefetch // 4)
            with code.loop("row", down.length) as row:
                point = {**batch, **typed_point(found.m, down.start + row)}
                for column in along(code, across.length, hint.vectorize):
                    result = {found.block: found.reducer.finished([tile.total(row, column)])[0]}
                    point[layout.column] = across.start + column
                    code.add(substitute(written_through(found.epilogue, result), point))
    return code.all(hint.parallel), [packer for packer, _ in ahead.values()]
