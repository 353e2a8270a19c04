"""Finds what a reduction's own loops can compute: operands on their way in, and results on their way out."""

from typing import TYPE_CHECKING

from tunery_core.ir import same, sources, substitute
from tunery_rules.analysis.access import counterparts
from tunery_rules.analysis.inlining import can_inline
from tunery_rules.analysis.operation import Operation, Write

if TYPE_CHECKING:
    from tunery_rules.analysis.function import Analysis


def private_producers(analysis: "Analysis", reduction: Operation) -> list[Operation]:
    """Those that only its terms need, and that call no library function."""
    started = sources([write.start for write in reduction.writes])
    own = (p for p in analysis.producers(reduction) if not analysis.is_output(p))
    own = (p for p in own if analysis.consumers(p) == [reduction])
    return [p for p in own if can_inline(p) and not (p.functions or p.written & started)]


def prologue_of(analysis: "Analysis", reduction: Operation) -> list[Operation]:
    """Of those, the recomputable ones that follow from no other that it reads."""
    cheap = (p for p in private_producers(analysis, reduction) if p.name in analysis.recomputable)
    others = analysis.producers(reduction)
    return [p for p in cheap if not any(first.reduced or first in others for first in analysis.producers(p))]


def epilogue_of(analysis: "Analysis", reduction: Operation, most: int = 16) -> dict[Operation, Write]:
    """The operations that follow it element by element, each with its write over the reduction's axes.

    Only the last one's result is needed elsewhere.
    """
    return _following(analysis, reduction, {reduction: reduction.writes[0]}, most)


def joint_epilogue(
    analysis: "Analysis", first: Operation, second: Operation, aligned: Operation, most: int
) -> dict[Operation, Write]:
    """The same for two that run in the place of `second`. `aligned` is that one, over the axes of `first`."""
    return _following(analysis, first, {first: first.writes[0], second: aligned.writes[0]}, most)


def _following(
    analysis: "Analysis", reduction: Operation, sums: dict[Operation, Write], most: int
) -> dict[Operation, Write]:
    chain, closed, runs_at = dict(sums), len(sums), max(map(analysis.position.__getitem__, sums))
    waiting = {block for total in sums for block in analysis.consumers(total)}
    while waiting and len(chain) < len(sums) + most and not any(map(analysis.is_output, chain)):
        block = min(waiting, key=analysis.position.__getitem__)
        # What else it reads must be ready when the reduction runs.
        late = (p for p in analysis.producers(block) if analysis.position[p] > runs_at)
        if not chain.keys() >= set(late) or (write := _over(reduction, block, list(chain.values()))) is None:
            break
        chain[block] = write
        waiting.remove(block)
        closed = closed if waiting else len(chain)
        waiting.update(analysis.consumers(block))
    return dict(list(chain.items())[len(sums) : closed])


def _over(reduction: Operation, block: Operation, known: list[Write]) -> Write | None:
    if block.reduced or block.irregular is not None or len(block.writes) != 1 or block.in_place:
        return None
    places = {write.buffer: list(write.indices) for write in known}
    uses = [load for load in block.loads if load.source in places]
    pairs = counterparts(uses[0].indices, block.spatial, places[uses[0].source], reduction.spatial)
    axes = {own.var: theirs.var for own, theirs in pairs.items()}
    in_step = all(same(substitute(list(load.indices), axes), places[load.source]) for load in uses)
    if not (in_step and len(axes) == len(block.spatial) == len(reduction.spatial)):
        return None
    return block.changed(lambda expr: substitute(expr, axes)).writes[0]
