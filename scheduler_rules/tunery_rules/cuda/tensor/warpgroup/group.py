"""A warpgroup's sums: it clears them, adds a stage's product to them, and takes them through the epilogue.

Each warp has 16 of every 64 rows. Of those, lane `i` holds row `i // 4` and the eighth after it; and of every
8 columns, pair `i % 4`.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tunery_core.gpus import PROMOTION_INTERVAL
from tunery_core.ir import dtype_of, is_float, itemsize
from tunery_core.nodes import Expr, Var
from tunery_rules.cuda.rows import Rows
from tunery_rules.cuda.tensor.kernel import own_stage
from tunery_rules.cuda.tensor.place import Block
from tunery_rules.cuda.tensor.ptx import pointer
from tunery_rules.cuda.tensor.warpgroup import ptx
from tunery_rules.cuda.tensor.warpgroup.maps import ROW_BYTES, slab_of
from tunery_rules.cuda.tensor.warpgroup.tiling import DEPTH_BYTES, GROUP, ROWS, GroupTiling
from tunery_rules.cuda.thread_slice import Span
from tunery_rules.writing.code import VECTOR_BYTES, WARP, Code, integer, unravel


class Group:
    """`pool` has the operands' tiles, each by stage, slab, row and column. `number` is this warpgroup's."""

    def __init__(self, code: Code, tiling: GroupTiling, pool: Var, thread: Expr) -> None:
        self._code, self._tiling, self._pool, self._thread = code, tiling, pool, thread
        self._sums = code.array(
            "sums", tiling.sums, "float32" if is_float(tiling.tiles[0].dtype) else "int32"
        )
        self._bands, self._columns = tiling.hint.warpgroup[0] // ROWS, tiling.hint.warpgroup[1]
        self.number = code.array("group", 1, "int32")[0]
        code.store(self.number.source, 0, ptx.uniform(thread // GROUP))
        self.is_consumer = self.number < tiling.groups

    def clear(self) -> None:
        with self._code.unrolled("sum", self._tiling.sums) as position:
            self._code.store(self._sums, position, tirx.const(0, dtype_of(self._sums)))
        self._hold()

    def multiply(self, turn: Expr) -> None:
        """Starts on the stage of this turn, as one group of instructions. With promotion, it also ends."""
        code, tiling = self._code, self._tiling
        if tiling.promotes:
            self._promote(turn)
            return
        code.add(ptx.fence_sums())
        with code.grid(step=tiling.hint.rstep // tiling.shape[2], band=self._bands) as (step, band):
            self._start(pointer(self._sums, band * (self._columns // 2)), turn, band, step)
        code.add(ptx.commit_products())

    @contextlib.contextmanager
    def multiplying(self, turn: Expr) -> Iterator[None]:
        """What is written inside comes before any wait for the product."""
        if not self._tiling.promotes:
            self.multiply(turn)
        yield
        if self._tiling.promotes:
            self.multiply(turn)

    def wait(self, groups_left: int) -> None:
        if self._tiling.promotes:
            return
        self._code.add(ptx.wait_for_products(groups_left))
        if not groups_left:
            self._hold()

    def finish(self, block: Block) -> None:
        code, tiling, (a, b), lanes = self._code, self._tiling, self._tiling.tiles, self._tiling.out_lanes
        stage, pairs = own_stage(tiling, block.part), max(1, lanes // 2)
        thread = self._thread % tiling.threads
        down, across, warp, line, quarter = unravel(thread, [a.warps, b.warps, GROUP // WARP, 8, 4])
        reach = self._columns // stage.sums
        with code.grid(band=self._bands, run=reach // 8 // pairs) as (band, run):
            first = band * (self._columns // 2) + run * 4 * pairs
            starts = (first + half * reach // 2 for half in range(stage.sums))
            halves = [neighbours(code, self._sums, start, pairs, quarter) for start in starts]
            row = block.numbers[0] * a.length + (down * self._bands + band) * ROWS + warp * 16 + line
            column = block.numbers[1] * b.reach + across * reach + run * 8 * pairs
            column += quarter % pairs * 8 + quarter // pairs * pairs * 2
            with code.unrolled("piece", 2 * pairs // lanes) as piece:
                lines = Span(code, a.operand.axes, row, 8, 2)
                columns = Span(code, b.operand.axes, code.simplify(column // lanes) + piece, lanes=lanes)
                place = piece + columns.lane
                totals = (values[place // 2 * 4 + lines.chunk * 2 + place % 2] for values in halves)
                Rows(code, stage, block.batch, lines, columns).finish(stage, *totals)

    def _promote(self, turn: Expr) -> None:
        """While one warpgroup adds its partial sums into float32, another has the tensor cores."""
        code, tiling, count = self._code, self._tiling, self._tiling.partial_sums
        partial, steps = code.array("partial_sums", count, "float32"), PROMOTION_INTERVAL // tiling.shape[2]
        with code.grid(interval=tiling.hint.rstep // PROMOTION_INTERVAL, band=self._bands) as (
            interval,
            band,
        ):
            code.add(ptx.fence_sums())
            for step in range(steps):
                self._start(pointer(partial, integer(0)), turn, band, interval * steps + step, adds=step > 0)
            code.add(ptx.commit_products())
            code.add(ptx.wait_for_products(0))
            hold(code, partial)
            with code.unrolled("sum", count) as position:
                place = band * count + position
                code.store(self._sums, place, self._sums[place] + partial[position])
                # Or the addition may sink below the next wgmma, which would need other registers.
                code.add(ptx.hold(pointer(self._sums, place), "float32"))

    def _start(self, sums: Expr, turn: Expr, band: Expr, step: Expr, adds: bool = True) -> None:
        tiles = self._tiling.tiles
        a, b = self._descriptor(0, turn, band * ROWS, step), self._descriptor(1, turn, integer(0), step)
        dtypes, transposed = [tile.dtype for tile in tiles], [not tile.k_major for tile in tiles]
        self._code.add(ptx.multiply(self._tiling.shape, dtypes, transposed, sums, a, b, adds))

    def _descriptor(self, side: int, turn: Expr, own: Expr, step: Expr) -> Expr:
        tile = self._tiling.tiles[side]
        number = self.number % tile.warps if side else self.number // self._tiling.tiles[1].warps
        first = number * self._tiling.hint.warpgroup[side] if tile.warps > 1 else integer(0)
        slabs = Slabs(self._pool, self._tiling.start(side, turn), tile.rows, tile.k_major)
        return slabs.descriptor(self._code, first, own, step)

    def _hold(self) -> None:
        hold(self._code, self._sums)


@dataclass(frozen=True, eq=False)
class Slabs:
    """An operand's tile in shared memory, from element `start` of the pool: slabs of so many `rows`."""

    pool: Var
    start: Expr
    rows: int
    k_major: bool

    def descriptor(self, code: Code, first: Expr, own: Expr, step: Expr) -> Expr:
        """At `first + own` along the operand's own axis, and at this step along k."""
        slab, size = slab_of(self.pool), itemsize(self.pool)

        def offset(own: Expr, k: Expr) -> Expr:
            row, column = (own, k) if self.k_major else (k, own)
            return code.simplify((column // slab * self.rows + row) * slab + column % slab)

        # Along k one instruction stays within a slab, and the leading offset is not read.
        leading = VECTOR_BYTES if self.k_major else self.rows * ROW_BYTES
        further = offset(own, step * (DEPTH_BYTES // size)) // (VECTOR_BYTES // size)
        tile = pointer(self.pool, self.start + offset(first, integer(0)))
        return ptx.descriptor(tile, leading, 8 * ROW_BYTES) + further.astype("uint64")


def hold(code: Code, sums: Var) -> None:
    with code.unrolled("sum", int(sums.shape[0])) as position:
        code.add(ptx.hold(pointer(sums, position), dtype_of(sums)))


def neighbours(code: Code, sums: Var, first: Expr, pairs: int, quarter: Expr) -> Var:
    """So many of the thread's pairs in each of its two rows, traded so that they lie side by side."""
    values = code.array("values", 4 * pairs, dtype_of(sums))
    with code.unrolled("value", 4 * pairs) as value:
        code.store(values, value, sums[first + value])
    for distance in (distance for distance in (1, 2) if distance < pairs):
        with code.unrolled("value", 2 * pairs) as value:
            low = value // (4 * distance) * 8 * distance + value % (4 * distance)
            places = pointer(values, low), pointer(values, low + 4 * distance)
            code.add(ptx.trade(*places, quarter // distance % 2 > 0, distance, dtype_of(sums)))
    return values
