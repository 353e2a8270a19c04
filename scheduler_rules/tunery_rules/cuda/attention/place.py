"""Where a block works: its batch, its tile of queries, and the tiles of keys that those can see."""

import math
from dataclasses import dataclass

from tvm import tirx

from tunery_core.bounds.data import CLAMPED
from tunery_core.devices import Gpu
from tunery_core.ir import constant, itemsize, loads, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.attention import Attention
from tunery_rules.cuda.tensor.hints import Rasterization
from tunery_rules.cuda.tensor.place import walk
from tunery_rules.cuda.tensor.ptx import function
from tunery_rules.cuda.thread_slice import Span
from tunery_rules.writing.attention import seen_keys
from tunery_rules.writing.code import Code, ceil_div, extent_of, integer, point_of

_WIDEST_PANEL = 64


@dataclass(frozen=True, eq=False)
class KeyTiles:
    """The tiles that some of a block's queries see: at least one. All of them see the keys of `clear`."""

    length: int
    first: Expr
    count: Expr
    clear: tuple[Expr, Expr]

    def is_clear(self, tile: Expr) -> Expr:
        return tirx.And(self.clear[0] <= tile * self.length, (tile + 1) * self.length <= self.clear[1])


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
    keys = _key_tiles(code, attention, point_of(attention.batch, batch), number, block)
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


def _key_tiles(
    code: Code, attention: Attention, batch: dict[Var, Expr], number: Expr, block: tuple[int, int]
) -> KeyTiles:
    """For tile `number` of the queries."""
    keys, length = attention.key.declared, block[1]
    tiles = code.simplify(ceil_div(keys, length))
    if not attention.mask.limits:
        return KeyTiles(length, integer(0), tiles, (integer(0), keys))
    start, stop = substitute(seen_keys(attention, number, block[0], by_all=False), batch)
    first = code.named("first", _clamped(tirx.min(start // length, tiles - 1)), tiles)
    count = code.named("count", _clamped(tirx.max((stop - 1) // length - first, 0)), tiles) + 1
    ends = substitute(seen_keys(attention, number, block[0], by_all=True), batch)
    start, stop = (code.named("end", end, keys + 1) for end in ends)
    return KeyTiles(length, first, count, (start, stop))


def _clamped(place: Expr) -> Expr:
    """A place among the keys needs no check of its own, even if it comes from a length in the data."""
    return (
        function(f"{CLAMPED}(int place)", "return place;", place, returns="int32") if loads(place) else place
    )
