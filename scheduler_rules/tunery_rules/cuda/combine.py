"""Merges the partial results of the threads that share a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tunery_core.ir import dtype_of
from tunery_core.nodes import Expr
from tunery_rules.analysis.reducers import Reducer
from tunery_rules.cuda.thread_slice import ThreadSlice
from tunery_rules.writing.code import WARP, Code


@dataclass(frozen=True, eq=False)
class ThreadGroup:
    """`size` threads share rows, and a block has `count` such groups.

    If `adjacent`, a group's threads are neighbours; otherwise neighbours belong to different groups.
    """

    size: int
    count: int
    adjacent: bool
    # The thread's place in its group, and the group's number.
    place: tuple[Expr, ...] = ()

    @property
    def in_warp(self) -> int:
        return min(self.size, WARP if self.adjacent else max(1, WARP // self.count))

    @property
    def warps(self) -> int:
        return self.size // self.in_warp

    def bound(self, code: Code) -> "ThreadGroup":
        near, far = ("threadIdx.x", "threadIdx.y") if self.adjacent else ("threadIdx.y", "threadIdx.x")
        return replace(self, place=(code.bind(near, self.size), code.bind(far, self.count)))


def combine(
    code: Code,
    rows: ThreadSlice,
    reducer: Reducer,
    partials: Sequence[Expr],
    group: ThreadGroup,
    *receivers: Expr,
) -> None:
    """Leaves the row's result in `partials`, at least for the threads for which `receivers` hold."""
    others = [code.array("other", 1, dtype)[0] for dtype in reducer.dtypes]
    if group.in_warp > 1:
        with rows.each(inside=False) as at, code.unrolled("level", group.in_warp.bit_length() - 1) as level:
            distance = (1 if group.adjacent else group.count) << level
            rows.assign(others, [exchanged(partial, distance) for partial in partials], at)
            rows.merge(reducer.merge, partials, others, at)
    if group.warps == 1:
        return
    size, slot = partials[0].source.shape[0] * group.warps * group.count, partials[0].indices[0]
    exchanges, (member, number) = (
        [code.array("exchange", [size], x, "shared") for x in reducer.dtypes],
        group.place,
    )

    def cells(warp: Expr | int) -> list[Expr]:
        return [exchange[(slot * group.warps + warp) * group.count + number] for exchange in exchanges]

    with code.when(tirx.EQ(member % group.in_warp, 0)):
        rows.set(cells(member // group.in_warp), partials, inside=False)
    code.barrier()
    with code.when(*receivers), rows.each(inside=False) as at:
        rows.assign(partials, cells(0), at)
        with code.unrolled("warp", group.warps - 1) as warp:
            rows.merge(reducer.merge, partials, cells(warp + 1), at)


def exchanged(value: Expr, distance: Expr) -> Expr:
    lanes = tirx.const(2**WARP - 1, "uint32")
    return tirx.call_intrin(dtype_of(value), "tirx.tvm_warp_shuffle_xor", lanes, value, distance, WARP, WARP)
