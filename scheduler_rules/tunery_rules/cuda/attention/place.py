"""Where a block works: its batch, its tile of queries, and the tiles of keys that those can see."""

import math
from dataclasses import dataclass

from tvm import tirx

from tunery_core.devices import Gpu
from tunery_core.ir import constant, itemsize, loads
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.attention import Attention
from tunery_rules.cuda.tensor.hints import Rasterization
from tunery_rules.cuda.tensor.place import walk
from tunery_rules.cuda.thread_slice import Span
from tunery_rules.writing.attention import KeyTiles, key_tiles
from tunery_rules.writing.code import Code, ceil_div, extent_of, integer, point_of

_WIDEST_PANEL = 64


@dataclass(frozen=True, eq=False)
class Place:
    attention: Attention
    # Its queries and keys.
    block: tuple[int, int]
    batch_number: Expr
    batch: Span
    # Of its tile of queries.
    number: Expr
    keys: KeyTiles

    @property
    def first_row(self) -> Expr:
        return self.number * self.block[0]

    @property
    def is_from_data(self) -> bool:
        """Does its range of keys depend on the call's data?"""
        return any(loads([limit.least, limit.most]) for limit in self.attention.mask.limits)

    def point(self, row: Expr) -> dict[Var, Expr]:
        """Of one of the block's rows. Those past the end repeat the last."""
        attention, last = self.attention, extent_of(self.attention.rows) - 1
        rows = point_of(attention.rows, tirx.min(self.first_row + row, last))
        return point_of(attention.batch, self.batch_number) | rows


def query_tiles(code: Code, attention: Attention, rows: int) -> Expr:
    """How many there are, in all batches."""
    return code.simplify(extent_of(attention.batch) * ceil_div(extent_of(attention.rows), rows))


def tile_at(code: Code, attention: Attention, gpu: Gpu, rows: int, tile: Expr) -> tuple[Expr, Expr]:
    """The batch and the number of a tile of queries.

    Under a causal mask the last queries take longest, so they go first: for as many batches at a time as
    have their keys and values in L2.
    """
    counts = [
        code.simplify(x) for x in (extent_of(attention.batch), ceil_div(extent_of(attention.rows), rows))
    ]
    batches, _, keys, depth, width = attention.extents
    fitting = gpu.l2_bytes // 2 // max(1, keys * (depth + width) * itemsize(attention.k))
    panel = math.ceil(batches / math.ceil(batches / max(1, min(fitting, _WIDEST_PANEL))))
    order = Rasterization(order="row", panel=panel) if panel > 1 and attention.mask.limits else None
    batch, number = walk(code, tile, counts, order)
    return code.named("batch", batch, counts[0]), code.named("queries", counts[1] - 1 - number, counts[1])


def place_at(code: Code, attention: Attention, block: tuple[int, int], batch: Expr, number: Expr) -> Place:
    keys = key_tiles(code, attention, point_of(attention.batch, batch), number, block)
    return Place(attention, block, batch, Span(code, attention.batch, batch), number, keys)


def bind_place(
    code: Code, attention: Attention, gpu: Gpu, block: tuple[int, int], parts: int
) -> tuple[Place, Expr, Expr, Expr]:
    """With the block's part of a split, and that part's first tile of keys and their count."""
    tile = code.bind("blockIdx.x", query_tiles(code, attention, block[0]))
    place = place_at(code, attention, block, *tile_at(code, attention, gpu, block[0], tile))
    if parts == 1:
        return place, integer(0), place.keys.first, place.keys.count
    part, most = code.bind("blockIdx.y", parts), ceil_div(attention.key.declared, block[1]) + 1
    start, stop = (place.keys.count * number // parts for number in (part, part + 1))
    first = code.named("own_first", place.keys.first + start, most)
    count = code.simplify(stop - start)
    return place, part, first, count if constant(count) else code.named("own_count", count, most)
