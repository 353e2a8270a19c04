"""Reductions along either axis, with their producers and epilogues in the same loop.

Along a row, vectors of partial results are accumulated and then folded. Across rows, a tile of results
is accumulated at once. Chained reductions, such as softmax, finish one row before they begin the next.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

from pydantic import StrictBool
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_rules.analysis.access import size
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.normal_form import is_factorable
from tunery_rules.cpu import machine
from tunery_rules.cpu.hints import StreamingHint, exp_choices, prefetch_choices, tile_choices
from tunery_rules.cpu.stages import vector_axis
from tunery_rules.cpu.streaming import Tiling, schedule_blocks
from tunery_rules.cpu.streaming_cost import estimate_blocks, vector_length
from tunery_rules.cpu.wide_sums import summing_in_float32
from tunery_rules.hints import Extent, InvalidHint, NotApplicable, Rule, require_normal_form, schedule_of
from tunery_rules.passes.ordered_ties import blocks_with_ties, ordered_ties

# What an argmax loses by comparing indices for every element.
_COMPARING_INDICES = 1.3


class ReductionHint(StreamingHint):
    """Sums, products, maxima, argmax, GEMV and pooling, along either axis.

    Blocks that share rows, as in a softmax or a norm, run in one loop over them.
    """

    # Where the reduced axis is contiguous: vectors of partial results.
    step: Literal[1, 2, 4, 8] | None = None
    # Where a spatial axis is contiguous: results that are accumulated at once.
    block: Extent | None = None
    # Cut the reduction into parts, for threads to share where the results are too few.
    split_k: Extent = 1
    # An argmax or argmin breaks ties by the order of its elements, and compares indices only as it merges
    # partial results.
    ordered_ties: StrictBool | None = None

    def tiling(self) -> Tiling:
        shape = self.vectorize, self.step or 1, self.block or Tiling.tile, self.vectorize, self.split_k
        return Tiling(*shape, self.parallel, bool(self.prefetch), self.inline_exp)


def propose(analysis: Analysis, device: Device) -> Iterator[ReductionHint]:
    require_normal_form(analysis)
    reductions = [block for block in analysis.blocks if block.reduced]
    if not reductions:
        raise NotApplicable("the function has no reduction")
    main = max(reductions, key=lambda block: block.count)
    kinds = {block: along.kind for block in reductions if (along := vector_axis(block))}
    across = [vector_length(block) for block, kind in kinds.items() if kind == "S"]
    native = machine.block_lanes(device, main)
    packed = {index.factor for read in main.reads for index in read.indices if index.kind == "quotient"}
    vectors = {native * 2, native, native // 2, native // 4} | (packed & {2, 4, 8})
    vectors = {vector for vector in vectors if 1 <= vector <= vector_length(main)} or {1}
    few_results = math.prod(i.extent for i in main.spatial if i != vector_axis(main)) < 4 * device.threads
    for vector, parallel in itertools.product(vectors, machine.thread_choices(device)):
        steps = [step for step in (1, 2, 4, 8) if step == 1 or step * vector <= vector_length(main)]
        yield from ReductionHint.each(
            vectorize=[vector],
            parallel=[parallel],
            inline_exp=exp_choices(analysis),
            prefetch=prefetch_choices(analysis, device, vector_length(main)),
            ordered_ties=[True, None] if blocks_with_ties(analysis.func) else [None],
            step=steps if "R" in kinds.values() else [None],
            block=tile_choices(max(across), vector, smallest=native) if across else [None],
            split_k=[1, device.threads] if parallel and few_results and is_factorable(main) else [1],
        )


def estimate(analysis: Analysis, device: Device, hint: ReductionHint) -> float:
    parts, tiling = hint.split_k, hint.tiling()
    for block in (block for block in analysis.blocks if block.reduced and parts > 1):
        if parts > (length := size(block.reduced)) // 2:
            raise InvalidHint(f"split_k is {parts}, but block {block.name} reduces only {length} elements")
        # TVM's `rfactor` loses the bounds test of the tile.
        along = vector_axis(block)
        if along and along.kind == "S" and (along.symbolic or along.extent % min(tiling.tile, along.extent)):
            raise InvalidHint(f"split_k needs a block that divides the results of block {block.name}")
    ties = any(b.reduced and len(b.writes) > 1 for b in analysis.blocks) and blocks_with_ties(analysis.func)
    if hint.ordered_ties and not ties:
        raise InvalidHint("ordered_ties needs an argmax or an argmin along one axis")
    factor = _COMPARING_INDICES if ties and not hint.ordered_ties else 1
    return estimate_blocks(analysis, device, analysis.blocks, tiling, factor)


def schedule(analysis: Analysis, device: Device, hint: ReductionHint) -> Schedule:
    sch = analysis.normal_form()
    schedule_blocks(sch, analysis, device, analysis.blocks, hint.tiling())
    func = ordered_ties(sch.mod["main"], analysis.func) if hint.ordered_ties else sch.mod["main"]
    return schedule_of(hint.finish_streams(func, analysis), sch)


RULE = summing_in_float32(Rule("cpu_reduction", "cpu", ReductionHint, propose, estimate, schedule))
