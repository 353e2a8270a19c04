"""The main loop in which one more warp, the producer, has TMA fill the stages, and the others only multiply.

Each stage has two mbarriers. It is full once its bytes have landed, and empty once every warp has read it.
Turns count on from tile to tile, so the producer loads the next tile during this one's epilogue.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_core.nodes import Expr, Var
from tunery_rules.cuda.tensor.feeds import halves_of
from tunery_rules.cuda.tensor.place import Block, block_at, named, output_tiles
from tunery_rules.cuda.tensor.ptx import pointer
from tunery_rules.cuda.tensor.warpgroup import ptx
from tunery_rules.cuda.tensor.warpgroup.group import Group
from tunery_rules.cuda.tensor.warpgroup.policy import PRODUCER_REGISTERS
from tunery_rules.cuda.tensor.warpgroup.tiling import MBARRIER_BYTES, GroupTiling
from tunery_rules.writing.code import WARP, Code, ceil_div, unravel


@dataclass(frozen=True, eq=False)
class Specialized:
    """The block takes tile `first`, and if there is a `stride`, goes on by that."""

    code: Code
    tiling: GroupTiling
    pool: Var
    maps: Sequence[Var]
    first: Expr
    stride: int | None
    part: Expr
    thread: Expr

    def run(self, group: Group, raised: int | None) -> None:
        """`raised` is how many registers a thread that multiplies is to have, by those of the producer."""
        code, tiling = self.code, self.tiling
        produces = tirx.EQ(self.thread, tiling.threads)
        with code.when(produces):
            for tensor_map in self.maps:
                code.add(ptx.prefetch(tensor_map))
            with code.unrolled("stage", tiling.hint.pipeline_stage) as stage:
                code.add(ptx.init_mbarrier(self._full(stage), 1))
                code.add(ptx.init_mbarrier(self._empty(stage), tiling.threads // WARP))
            code.add(ptx.fence_inits())
            code.add(ptx.fence_proxy())
        code.barrier()
        with code.when(group.is_consumer):
            if raised:
                code.add(ptx.set_registers("inc", raised))
            with self._tiles() as (block, start):
                self._consume(block, start, group)
        with code.otherwise():
            if raised:
                code.add(ptx.set_registers("dec", PRODUCER_REGISTERS))
            with code.when(produces), self._tiles() as (block, start):
                self._produce(block, start)

    def _produce(self, block: Block, start: Expr) -> None:
        code, tiling, hint = self.code, self.tiling, self.tiling.hint
        batch = unravel(block.batch_number, [axis.declared for axis in tiling.product.gemm.batch])[::-1]
        with code.loop("round", block.rounds) as round_:
            turn, k = start + round_, (block.part * block.rounds + round_) * hint.rstep
            code.add(ptx.wait_for_phase(self._empty(turn), (turn // hint.pipeline_stage + 1) % 2))
            code.add(ptx.expect_bytes(self._full(turn), tiling.tile_bytes // hint.pipeline_stage))
            for (side, half), tensor_map in zip(halves_of(tiling.tiles), self.maps, strict=True):
                tile = tiling.tiles[side]
                own, slabs = (
                    block.numbers[side] * tile.reach,
                    (tile.width if tile.k_major else tile.reach) // tiling.slab,
                )
                row, column = (own, k) if tile.k_major else (k, own)
                first = tiling.start(side, turn) + half * tile.reach * (
                    tiling.slab if tile.k_major else tile.rows
                )
                with code.unrolled("slab", slabs) as slab:
                    target = pointer(self.pool, first + slab * tile.rows * tiling.slab)
                    corner = [column + slab * tiling.slab, row, *batch]
                    code.add(ptx.copy_box(target, tensor_map, self._full(turn), corner))

    def _consume(self, block: Block, start: Expr, group: Group) -> None:
        code, leads = self.code, tirx.EQ(self.thread % WARP, 0)
        # How many rounds' products are still running at the end of one.
        lag = int(not self.tiling.promotes)
        group.clear()
        with code.loop("round", block.rounds) as round_:
            turn = start + round_
            code.add(ptx.wait_for_phase(self._full(turn), turn // self.tiling.hint.pipeline_stage % 2))
            group.multiply(turn)
            group.wait(1)
            with code.when(*[round_ > 0] * lag, leads):
                code.add(ptx.arrive(self._empty(turn - lag)))
        group.wait(0)
        if self.stride and lag:
            with code.when(leads):
                code.add(ptx.arrive(self._empty(start + block.rounds - 1)))
        group.finish(block)

    @contextlib.contextmanager
    def _tiles(self) -> Iterator[tuple[Block, Expr]]:
        """Each of the block's tiles, and its first turn."""
        code, stride, total = self.code, self.stride or 0, output_tiles(self.code, self.tiling)
        with code.loop("tile", ceil_div(total - self.first, stride) if stride else 1) as tile:
            block = block_at(code, self.tiling, self.first + tile * stride, self.part, self.thread)
            yield named(code, block), tile * block.rounds

    def _full(self, turn: Expr) -> Expr:
        return self._mbarrier(turn % self.tiling.hint.pipeline_stage * 2)

    def _empty(self, turn: Expr) -> Expr:
        return self._mbarrier(turn % self.tiling.hint.pipeline_stage * 2 + 1)

    def _mbarrier(self, number: Expr) -> Expr:
        size = self.tiling.itemsize
        return pointer(self.pool, self.tiling.tile_bytes // size + number * (MBARRIER_BYTES // size))
