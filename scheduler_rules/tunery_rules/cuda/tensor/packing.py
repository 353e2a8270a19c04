"""Operand transforms: a constant operand is laid out once, in the very order in which blocks read it."""

import functools
import math

from tvm import tirx

from tunery_core.ir import constant, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.cuda.fields import WORD_BITS
from tunery_rules.cuda.tensor.place import rounds_of
from tunery_rules.cuda.tensor.tiling import SQUARE, Blocking, Tile, Tiling
from tunery_rules.cuda.thread_slice import Span
from tunery_rules.hints import InvalidHint
from tunery_rules.writing.code import WARP, Code, extent_of, integer, unravel

_THREADS = 256


def packed_extents(tiling: Blocking, tile: Tile) -> list[int]:
    """Batches, tiles along the operand's own axes, tiles along k, and the rows and columns of one."""
    batches, length = (constant(extent_of(axes)) for axes in (tiling.product.gemm.batch, tile.operand.axes))
    rounds, name = constant(rounds_of(tiling)), tile.operand.dominant.buffer
    if batches is None or length is None or rounds is None:
        raise InvalidHint(f"{name} can't be packed: its size is symbolic")
    extents = [batches, math.ceil(length / tile.length), rounds * tiling.hint.split_k, tile.rows, tile.width]
    if math.prod(extents) >= 2**30:
        raise InvalidHint(f"{name} can't be packed: it would have 2^30 elements or more")
    return extents


def packed_buffer(tiling: Tiling, tile: Tile) -> Var:
    return tirx.decl_buffer([math.prod(packed_extents(tiling, tile))], tile.dtype, f"{tile.name}_packed")


def within_square(tile: Tile, matrix: Expr | int) -> tuple[Expr | int, Expr | int]:
    """A fragment is four matrices of 8 rows of 16 bytes. In which half of its rows, and of k, is one?"""
    return (matrix % 2, matrix // 2) if tile.name == "a" else (matrix // 2, matrix % 2)


def packer(code: Code, tiling: Tiling, tile: Tile, packed: Var) -> Stmt:
    """A kernel that fills `packed`, with zeros past the operand's edges."""
    gemm, grouped, extents = tiling.product.gemm, tiling.product.grouped, packed_extents(tiling, tile)
    count, per_word = math.prod(extents), tiling.depth // 8
    index = code.global_thread(count, _THREADS)
    outer, number, round_, row, column = unravel(index, extents)

    def value_at(own: Expr, k: Expr) -> Expr:
        starts = ((gemm.batch, outer), (tile.operand.axes, number * tile.length + own))
        value, inside = tile.operand.value.astype(tile.dtype), []
        for span in (
            Span(code, axes, at) for axes, at in (*starts, (gemm.k, round_ * tiling.hint.rstep + k))
        ):
            zeros = {span.chunk: integer(0), span.lane: integer(0)}
            value = substitute(substitute(substitute(value, span.places), span.numbers), zeros)
            inside += substitute(span.conditions, zeros)
        return tirx.if_then_else(functools.reduce(tirx.And, inside), value, tirx.const(0, tile.dtype))

    def in_fragments(lane: Expr, register: Expr, element: Expr) -> Expr:
        """`register` counts on through the steps of the row."""
        steps, square = unravel(row, [tile.rows, tile.length // SQUARE])
        step = steps * tile.steps_in_row + register // 4
        own_half, k_half = within_square(tile, register % 4)
        own = square * SQUARE + own_half * 8 + lane // 4
        return value_at(own, step * tiling.depth + (k_half * 4 + lane % 4) * per_word + element)

    with code.when(index < count):
        if grouped and tiling.product.unpacks(tile.side):
            # The fields of one register lie as far apart as its elements.
            bits, apart, word = grouped.codes.bits, WORD_BITS // per_word, code.array("word", 1, "uint32")
            lane, place = unravel(column, [WARP, tile.width // WARP])
            code.store(word, 0, tirx.const(0, "uint32"))
            with code.nested("field", [apart // bits, per_word]) as (register, element):
                field = in_fragments(lane, place * (apart // bits) + register, element)
                code.store(word, 0, word[0] | field << (register * bits + element * apart).astype("uint32"))
            code.store(packed, index, word[0])
        elif tile.transform == 2:
            code.store(packed, index, in_fragments(*unravel(column, [WARP, 4, per_word])))
        else:
            code.store(packed, index, value_at(row, column) if tile.k_major else value_at(column, row))
    return code.kernel()
