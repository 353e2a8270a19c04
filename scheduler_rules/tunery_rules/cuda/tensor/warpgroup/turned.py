"""Transposes an 8-bit operand on its way to shared memory: `wgmma` reads such tiles only along k.

A thread loads a word from each of 16 lines, and stores each of those four columns as one chunk.
"""

import math

from tunery_core.ir import substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.cuda.staging import Copy, CopyCost, zero_filled
from tunery_rules.cuda.tensor.place import Block
from tunery_rules.cuda.tensor.tiling import Blocking, Tile
from tunery_rules.cuda.tensor.warpgroup.maps import ROW_BYTES
from tunery_rules.cuda.thread_slice import Span
from tunery_rules.cuda.tiles import Spread
from tunery_rules.writing.code import VECTOR_BYTES, Code, integer, unravel

WORD_BYTES = 4


def start_turned(code: Code, block: Block, side: int, half: int, round_: Expr) -> Copy:
    """Into registers. Past the block's last round it reads nothing."""
    tiling = block.tiling
    tile, rstep = tiling.tiles[side], tiling.hint.rstep
    across, count = _shares(tiling, tile)
    # Eight threads store four chunks in each of two rows, which the swizzle puts in different banks.
    # A warp loads 32 bytes of a line.
    far, deep, near, chunk, pair = unravel(block.thread, [across // 8, rstep // VECTOR_BYTES // 4, 4, 4, 2])
    x, y = far * 8 + near * 2 + pair, (deep * 4 + chunk) * VECTOR_BYTES
    k = Span(code, tiling.product.gemm.k, (block.part * block.rounds + round_) * rstep + y, 1, VECTOR_BYTES)
    words = tile.reach // tile.lanes
    own = Span(code, tile.operand.axes, block.numbers[side] * words + x, across, count, tile.lanes)
    word = own.chunk * across + x
    own.conditions.append(word < words)
    points = Spread(
        (k.only(round_ < block.rounds), own), y + k.chunk, word * tile.lanes + own.lane, word < words
    )
    return Copy(code, tile.operands[half].value.astype(tile.dtype), block.batch, points).start()


def finish_turned(code: Code, copy: Copy, staged: Var, stage: Expr, first_row: int) -> None:
    points, held = copy.spread, zero_filled(code, copy.slice, copy.value)
    k, own = points.spans
    with code.grid(word=own.count, column=own.lanes) as (word, column):
        line = code.array("line", VECTOR_BYTES, str(staged.dtype))
        at = {span.chunk: integer(0) for span in copy.slice.spans} | {own.chunk: word, own.lane: column}
        with code.unrolled("byte", VECTOR_BYTES) as byte:
            code.store(line, byte, substitute(held, at | {k.chunk: byte}))
        row, start = substitute([first_row + points.column, points.line], at)
        with code.when(substitute(points.busy, at)), code.vectorized(VECTOR_BYTES) as byte:
            slab, place = (code.simplify(part) for part in (start // ROW_BYTES, start % ROW_BYTES))
            code.store(staged, [stage, slab, row, place + byte], line[byte])


def turned_cost(tiling: Blocking, tile: Tile) -> CopyCost:
    loads = len(tile.operands) * _shares(tiling, tile)[1] * VECTOR_BYTES
    each = len(tile.operand.reads) + tile.lanes * tile.operand.instructions
    # A load has an address of its own, and each of its bytes is moved once.
    instructions = loads * (each + 1 + 6 * (len(tiling.product.gemm.k) - 1) + tile.lanes)
    # The assembler takes the words apart early, so their bytes take registers too.
    return CopyCost(instructions, loads * (1 + tile.lanes // 2) + 8, tile.rows * tile.width)


def _shares(tiling: Blocking, tile: Tile) -> tuple[int, int]:
    """The threads that lie along the operand's own axes, and the words of a line that each takes."""
    across = tiling.threads // (tiling.hint.rstep // VECTOR_BYTES)
    return across, math.ceil(tile.reach // tile.lanes / across)
