"""The main loop in which every thread both copies and multiplies."""

from collections.abc import Sequence

from tunery_core.nodes import Expr, Var
from tunery_rules.cuda.staging import Copy
from tunery_rules.cuda.tensor.feeds import Feed, copy_now, halves_of, start_async, through_registers
from tunery_rules.cuda.tensor.place import Block
from tunery_rules.cuda.tensor.ptx import commit_copies, wait_for_copies
from tunery_rules.cuda.tensor.warpgroup import ptx
from tunery_rules.cuda.tensor.warpgroup.group import Group
from tunery_rules.cuda.tensor.warpgroup.maps import slab_of
from tunery_rules.cuda.tensor.warpgroup.turned import finish_turned, start_turned
from tunery_rules.writing.code import Code, integer


class _SlabFeed(Feed):
    def _indices(self, copy: Copy, round_: Expr) -> list[Expr]:
        stage, row, column = super()._indices(copy, round_)
        slab = slab_of(self.staged)
        return [stage, self._code.simplify(column // slab), row, column % slab]


class _TurnedFeed(Feed):
    def start(self, round_: Expr) -> Copy:
        return start_turned(self._code, self._place, self.side, self.half, round_)

    def finish(self, copy: Copy, round_: Expr) -> None:
        finish_turned(self._code, copy, self.staged, round_ % self.tile.stages, self.half * self.tile.reach)


def run_copied(code: Code, block: Block, staged: Sequence[Var], group: Group) -> None:
    """One barrier a round. It shows this round's stage, and frees that of two rounds ago: the last round's
    product is still running."""
    tiles = block.tiling.tiles
    feeds = [
        (_TurnedFeed if tiles[side].turned else _SlabFeed)(code, block, side, staged[side], None, half)
        for side, half in halves_of(tiles)
    ]
    ahead = block.tiling.hint.pipeline_stage - 2
    with code.unrolled("round", ahead) as round_:
        start_async(feeds, round_)
        code.add(commit_copies())
    copy_now(feeds, integer(0))
    group.clear()
    with code.loop("round", block.rounds) as round_:
        code.add(wait_for_copies(ahead - 1))
        code.add(ptx.fence_proxy())
        with through_registers(feeds, round_ + 1):
            code.barrier()
            with group.multiplying(round_):
                start_async(feeds, round_ + ahead)
                code.add(commit_copies())
        group.wait(1)
    group.wait(0)
    code.add(wait_for_copies(0))
    # Always true, but the assembler can't tell. Without a branch here it may take the epilogue's reads
    # for ones before the wait, and then serializes every wgmma.
    with code.when(group.is_consumer):
        group.finish(block)
