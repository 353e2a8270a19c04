"""Moves the 16-byte chunks within each row of a shared tile, so that a column of them spans every bank.

The rule does this itself, and not by TVM's `InjectPermutedLayout`: one rewrite of a whole buffer can't be
one-sided, and takes 8-bit tiles. On 16-bit tiles the two are equal.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tvm import ir, s_tir, sym, tirx

from tunery_core.ir import call_name, dtype_of, find, itemsize, rewrite
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_rules.hints import InvalidHint
from tunery_rules.passes.compaction import compacted, pointee

CHUNK_BYTES = 16
# One word of each of the 32 banks.
_LINE_BYTES = 128
_WMMA = ("tvm_load_matrix_sync", "tvm_store_matrix_sync")


class LayoutError(InvalidHint):
    """A tile can't be permuted in this way. The message names it, and says why."""


def permuted_chunk(row: Any, chunk: Any, row_bytes: int) -> Any:
    """Where a chunk of a row goes. For numbers, arrays and TIR expressions alike."""
    if row_bytes % _LINE_BYTES == 0:
        return chunk // 8 * 8 + (chunk % 8 ^ row % 8)
    # Every second row already begins half a line further on.
    return chunk // 4 * 4 + (chunk % 4 ^ row % 8 // 2)


def check_tile(name: str, rows: int, row_bytes: int, padding_bytes: int = 0) -> None:
    if padding_bytes:
        raise LayoutError(f"{name} can't be both permuted and padded: the permutation assumes no padding")
    if row_bytes % (_LINE_BYTES // 2):
        raise LayoutError(
            f"{name} can't be permuted: its rows are {row_bytes} B, which is no multiple of 64 B; pad it"
        )
    if row_bytes % _LINE_BYTES and rows % 2:
        raise LayoutError(f"{name} can't be permuted: rows of {row_bytes} B go in pairs, and it has {rows}")


def conflict_ways(row_bytes: int, padding_bytes: int = 0, permuted: bool = False) -> int:
    """The turns that shared memory needs to give one chunk from each of 8 rows, as `ldmatrix` asks."""

    def banks(chunk: int) -> Iterator[int]:
        for row in range(8):
            moved = permuted_chunk(row, chunk, row_bytes) if permuted else chunk
            yield (row * (row_bytes + padding_bytes) + moved * CHUNK_BYTES) % _LINE_BYTES // CHUNK_BYTES

    columns = [list(banks(chunk)) for chunk in range(min(8, row_bytes // CHUNK_BYTES))]
    return max(column.count(bank) for column in columns for bank in column)


def permute_tiles(body: Stmt, tiles: Collection[Var]) -> Stmt:
    """Rewrites every load, store and `address_of` of the tiles, of any element size.

    Their last two dimensions are rows and columns. One access must stay within one chunk.
    """
    for tile in tiles:
        _check_buffer(tile, body)
    for call in find(body, ir.Call):
        if call_name(call) == "buffer_data" and (tile := call.args[0]) in set(tiles):
            raise LayoutError(f"{tile.name} can't be permuted: it is reached by pointer, and not by index")
    analyzer = sym.Analyzer()
    for loop in find(body, tirx.For):
        if isinstance(loop.extent, tirx.IntImm) and loop.extent.value > 1:
            analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent), True)

    def moved(tile: Var, indices: Sequence[Expr]) -> list[Expr]:
        *outer, row, column = indices
        per_chunk = CHUNK_BYTES // itemsize(tile)
        # Apart, so that the lanes of a vector are still seen to be consecutive.
        chunk, within = (
            analyzer.simplify(part, steps=3) for part in (column // per_chunk, column % per_chunk)
        )
        place = permuted_chunk(row, chunk, int(tile.shape[-1]) * itemsize(tile))
        return [*outer, row, analyzer.simplify(place, steps=3) * per_chunk + within]

    def change(node: Any) -> Any:
        if isinstance(node, tirx.BufferStore):
            tile = node.buffer
            return tirx.BufferStore(tile, node.value, moved(tile, node.indices)) if tile in chosen else node
        tile = node.source
        return tirx.BufferLoad(tile, moved(tile, node.indices)) if tile in chosen else node

    chosen = set(tiles)
    return rewrite(body, (tirx.BufferStore, ir.TensorLoad), change) if chosen else body


def check_annotations(func: PrimFunc) -> None:
    """Refuses each use of the block annotation "permuted_layout" that TVM's own pass would get wrong."""
    if not any(map(_is_annotated, find(func.body, s_tir.SBlock))):
        return
    body = compacted(func).body
    marked = [block.body for block in find(body, s_tir.SBlock) if _is_annotated(block)]
    unmarked = rewrite(
        body, s_tir.SBlockRealize, lambda node: tirx.Evaluate(0) if _is_annotated(node.block) else node
    )
    for tile in _shared_buffers(marked):
        _check_buffer(tile, body)
        if tile in set(_shared_buffers(unmarked)):
            raise LayoutError(f"{tile.name} is permuted on one side only: annotate every block that uses it")
        # TVM's pass assumes 8 elements to a chunk.
        if itemsize(tile) != 2:
            raise LayoutError(
                f"{tile.name} holds {dtype_of(tile)}, and TVM permutes only 16-bit tiles rightly"
            )
        if (width := int(tile.shape[-1])) % 64 and width != 32:
            raise LayoutError(f"{tile.name} is {width} wide, and TVM permutes only 32 and multiples of 64")


def _is_annotated(block: Stmt) -> bool:
    mark = block.annotations.get("permuted_layout", 0)
    return bool(getattr(mark, "value", mark))


def _shared_buffers(root: Any) -> list[Var]:
    used = [store.buffer for store in find(root, tirx.BufferStore)]
    used += [load.source for load in find(root, ir.TensorLoad)]
    used += [buffer for call in find(root, ir.Call) if (buffer := pointee(call)) is not None]
    return [buffer for buffer in dict.fromkeys(used) if buffer.scope().startswith("shared")]


def _check_buffer(tile: Var, body: Stmt) -> None:
    for call in find(body, ir.Call):
        if call_name(call) in _WMMA and tile.same_as(pointee(call.args[5])):
            raise LayoutError(f"{tile.name} can't be permuted: WMMA reads and writes whole rows in order")
    if len(tile.shape) < 2 or not all(isinstance(extent, tirx.IntImm) for extent in tile.shape):
        raise LayoutError(f"{tile.name} can't be permuted: it needs rows and columns of a fixed number")
    *outer, width = map(int, tile.shape)
    pitch = int(tile.strides[-2]) if len(tile.strides) else width
    check_tile(tile.name, math.prod(outer[-1:]), width * itemsize(tile), (pitch - width) * itemsize(tile))
