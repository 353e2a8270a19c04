"""Steps on loops that every CPU rule takes."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.bounds.integers import COMPARISONS
from tunery_core.ir import accesses, constant, find, loads, scalars
from tunery_rules.passes.split_edges import PARTITION_HINT

LoopRV = Any
BlockRV = Any

# The side of a square that is transposed in registers. TVM keeps a buffer on the stack only below 1 KiB.
SQUARE = 8


def fixed_extent(sch: Schedule, loop: LoopRV) -> int | None:
    """None where it is symbolic."""
    return constant(sch.get(loop).extent)


def fuse(sch: Schedule, loops: Sequence[LoopRV]) -> LoopRV:
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def cut(sch: Schedule, loop: LoopRV, tile: int) -> list[LoopRV]:
    return sch.split(loop, [None, min(tile, fixed_extent(sch, loop) or tile)])


def read_position(sch: Schedule, block: BlockRV, buffer: str) -> int:
    return [region.source.name for region in sch.get(block).reads].index(buffer)


def is_guarded(sch: Schedule, loop: LoopRV) -> bool:
    """Does a test under the loop depend on it?"""
    stmt = sch.get(loop)
    return any(stmt.loop_var in set(scalars(list(access.guards))) for access in accesses(stmt))


def peel_edge(sch: Schedule, loop: LoopRV) -> None:
    """Confines a bounds test to the loop's ragged end. The test must depend on no outer loop."""
    stmt = sch.get(loop)
    inside = {own.loop_var for own in find(stmt, tirx.For)}
    values = [access.value for access in accesses(stmt) if access.value is not None]
    tests = (set(scalars(test)) for test in find(values, COMPARISONS) if not loads(test))
    # TVM would also cut the loop at a triangle's edge, even where that lies outside it.
    if not any(stmt.loop_var in used and used - inside for used in tests):
        sch.annotate(loop, PARTITION_HINT, 1)


def vectorize(sch: Schedule, loop: LoopRV, width: int, unroll: bool = False) -> None:
    """Runs an innermost loop `width` elements at a time. Tests that are left go to `split_edges`."""
    extent = fixed_extent(sch, loop)
    # TVM takes a branch lane by lane, where a named vector would be undefined.
    branches = all(find(sch.get(loop), kind) for kind in (tirx.Bind, tirx.IfThenElse))
    if width == 1 or extent == 1 or branches:
        return
    width, guarded = min(width, extent or width), is_guarded(sch, loop)
    outer, inner = sch.split(loop, [None, width])
    sch.vectorize(inner)
    if extent is not None and extent % width == 0:
        if unroll:
            sch.unroll(outer)
    elif extent is not None and not guarded:
        peel_edge(sch, outer)
