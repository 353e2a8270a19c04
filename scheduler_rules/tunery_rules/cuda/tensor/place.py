"""Where a thread works: its block's tile of the output, its part of the reduction, its warp and its lane."""

import math
from dataclasses import dataclass, replace

from tvm import tirx

from tunery_core.ir import constant
from tunery_core.nodes import Expr
from tunery_rules.cuda.tensor.hints import Rasterization
from tunery_rules.cuda.tensor.tiling import SQUARE, Blocking, Tiling
from tunery_rules.cuda.thread_slice import Span
from tunery_rules.writing.code import WARP, Code, ceil_div, extent_of, integer, product, unravel


@dataclass(frozen=True, eq=False)
class Block:
    """Pairs are for the output's rows and its columns."""

    tiling: Blocking
    batch_number: Expr
    batch: Span
    numbers: tuple[Expr, Expr]
    # The block's part of the reduction has this many stages' worth.
    part: Expr
    rounds: Expr
    thread: Expr


@dataclass(frozen=True, eq=False)
class Place(Block):
    tiling: Tiling
    lane: Expr
    warps: tuple[Expr, Expr]
    group: Expr

    def square(self, side: int, number: Expr) -> Expr:
        """Where in the block's tile one of this warp's squares begins. Warps take squares in turn."""
        return (number * self.tiling.tiles[side].warps + self.warps[side]) * SQUARE

    def step(self, number: Expr) -> Expr:
        """Which of a stage's steps is this warp's step `number`. Groups of warps take runs in turn."""
        run = self.tiling.run or 1
        return (number // run * self.tiling.hint.block_reduction_depth + self.group) * run + number % run


def rounds_of(tiling: Blocking) -> Expr:
    return ceil_div(extent_of(tiling.product.gemm.k), tiling.hint.rstep * tiling.hint.split_k)


def output_tiles(code: Code, tiling: Blocking) -> Expr:
    """How many there are, in all batches."""
    return extent_of(tiling.product.gemm.batch) * math.prod(_counts(code, tiling))


def bind_part(code: Code, tiling: Blocking) -> Expr:
    return code.bind("blockIdx.y", tiling.hint.split_k) if tiling.hint.split_k > 1 else integer(0)


def block_at(code: Code, tiling: Blocking, tile: Expr, part: Expr, thread: Expr) -> Block:
    """`tile` counts through the output's tiles in the order in which they are taken."""
    batch, counts = tiling.product.gemm.batch, _counts(code, tiling)
    outer, number = unravel(tile, [extent_of(batch), product(counts)])
    numbers = walk(code, code.simplify(number), counts, tiling.hint.rasterization)
    rounds = code.simplify(rounds_of(tiling))
    return Block(tiling, outer, Span(code, batch, outer), numbers, part, rounds, thread)


def named(code: Code, block: Block) -> Block:
    """With its place worked out here and once, and known to lie within the output."""
    batch, counts = block.tiling.product.gemm.batch, _counts(code, block.tiling)
    outer = code.named("batch", block.batch_number, extent_of(batch))
    row, column = map(code.named, ("row", "column"), block.numbers, counts)
    return replace(block, batch_number=outer, batch=Span(code, batch, outer), numbers=(row, column))


def bind_place(code: Code, tiling: Tiling) -> Place:
    tile, part = code.bind("blockIdx.x", output_tiles(code, tiling)), bind_part(code, tiling)
    thread, (a, b) = code.bind("threadIdx.x", tiling.threads), tiling.tiles
    group, row, column, lane = unravel(thread, [tiling.hint.block_reduction_depth, a.warps, b.warps, WARP])
    block = block_at(code, tiling, tile, part, thread)
    return Place(**vars(block), lane=lane, warps=(row, column), group=group)


def _counts(code: Code, tiling: Blocking) -> list[Expr]:
    return [code.simplify(ceil_div(extent_of(tile.operand.axes), tile.reach)) for tile in tiling.tiles]


def walk(code: Code, number: Expr, counts: list[Expr], order: Rasterization | None) -> tuple[Expr, Expr]:
    if order is None:
        return number // counts[1], number % counts[1]
    across, along = counts if order.order == "row" else counts[::-1]
    first, within = number // (order.panel * along) * order.panel, number % (order.panel * along)
    if constant(code.simplify(across % order.panel)) == 0:
        pair = first + within % order.panel, within // order.panel
    else:
        # The last panel is narrower.
        width = tirx.min(across - first, order.panel)
        pair = first + tirx.truncmod(within, width), tirx.truncdiv(within, width)
    return pair if order.order == "row" else (pair[1], pair[0])
