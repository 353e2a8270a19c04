"""The main loop: tiles arrive in shared memory some rounds ahead, and fragments one step ahead."""

import contextlib
from collections.abc import Sequence

from tunery_core.nodes import Expr
from tunery_rules.cuda.tensor import ptx
from tunery_rules.cuda.tensor.feeds import Feed, copy_now, start_async, through_registers
from tunery_rules.cuda.tensor.place import Place
from tunery_rules.cuda.tensor.warps import Mma, Wmma
from tunery_rules.writing.code import Code, integer


def run_pipeline(code: Code, place: Place, feeds: Sequence[Feed], warp: Mma | Wmma) -> None:
    """Afterwards the sums are complete, and shared memory is free."""
    tiling, (a, b), is_async = place.tiling, place.tiling.tiles, any(feed.tile.is_async for feed in feeds)
    totals = warp.totals if isinstance(warp, Mma) else None

    def start(round_: Expr) -> None:
        start_async(feeds, round_)
        if is_async:
            code.add(ptx.commit_copies())

    def wait(groups_left: int) -> None:
        if is_async:
            code.add(ptx.wait_for_copies(groups_left))
        code.barrier()

    def load(round_: Expr, step: Expr) -> None:
        for feed in (feed for feed in feeds if not feed.half and feed.tile.value is None):
            with code.unrolled("square", feed.tile.squares) as square:
                warp.load(feed, round_, step, square, step % tiling.slots * feed.tile.squares + square)
        if totals:
            totals.load(round_, step)

    def multiply(round_: Expr, step: Expr) -> None:
        with code.grid(i=a.squares, j=b.squares) as (i, j):
            slot = step % tiling.slots
            with totals.adding(round_, step, i, j) if totals else contextlib.nullcontext():
                warp.multiply(slot * a.squares + i, slot * b.squares + j, i * b.squares + j)

    with code.unrolled("square", a.squares * b.squares) as square:
        warp.clear(square)
    ahead, last = tiling.hint.pipeline_stage - 1, tiling.steps - 1
    if not ahead:
        with code.loop("round", place.rounds) as round_:
            start(round_)
            copy_now(feeds, round_)
            wait(0)
            with code.unrolled("step", tiling.steps) as step:
                load(round_, step)
                multiply(round_, step)
            code.barrier()
        return
    with code.unrolled("round", ahead) as round_:
        start(round_)
    copy_now(feeds, integer(0))
    wait(ahead - 1)
    load(integer(0), integer(0))
    with code.loop("round", place.rounds) as round_:
        with through_registers(feeds, round_ + 1):
            for number in range(last):
                load(round_, integer(number + 1))
                # Among the multiplies, which hide the work of addressing.
                if number == 0:
                    start(round_ + ahead)
                multiply(round_, integer(number))
            if last == 0:
                start(round_ + ahead)
            # After an odd number of steps, the last one's fragments are where the next round's go.
            if last % 2 == 0:
                multiply(round_, integer(last))
        # The round's one barrier shows the next stage to all warps, and frees this one.
        wait(ahead - 1)
        load(round_ + 1, integer(0))
        if last % 2:
            multiply(round_, integer(last))
    wait(0)
