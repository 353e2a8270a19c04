"""Functions without a reduction: vectors along the output's rows, and square tiles for a transpose."""

import itertools
from collections.abc import Iterator

from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_rules.analysis.function import Analysis
from tunery_rules.cpu import machine
from tunery_rules.cpu.hints import StreamingHint, exp_choices, prefetch_choices, tile_choices
from tunery_rules.cpu.loops import SQUARE
from tunery_rules.cpu.streaming import Tiling, is_transposing, schedule_blocks
from tunery_rules.cpu.streaming_cost import estimate_blocks, vector_length
from tunery_rules.hints import Extent, NotApplicable, Rule, require_normal_form, schedule_of


class ElementwiseHint(StreamingHint):
    """Functions with no reduction. A transpose goes through square tiles."""

    # A tile's rows, which matter to a transpose alone, and its length along the vectors.
    block: tuple[Extent, Extent]

    def tiling(self) -> Tiling:
        (rows, tile), ahead = self.block, bool(self.prefetch)
        return Tiling(self.vectorize, 1, tile, rows, 1, self.parallel, ahead, self.inline_exp)


def propose(analysis: Analysis, device: Device) -> Iterator[ElementwiseHint]:
    require_normal_form(analysis)
    if reductions := [block.name for block in analysis.blocks if block.reduced]:
        raise NotApplicable(f"block {reductions[0]} is a reduction")
    main = max(analysis.blocks, key=lambda block: block.count)
    native, length = machine.block_lanes(device, main), vector_length(main)
    across = [b.contiguous.extent for b in analysis.blocks if is_transposing(b) and b.contiguous]
    widest = min(length, min(native, SQUARE) if across else 2 * native)
    for vector in {v for v in (native * 2, native, native // 2, native // 4) if 1 <= v <= widest} or {1}:
        if across:
            tiles = itertools.product(*(tile_choices(n, vector, 8, 256) for n in (max(across), length)))
        else:
            tiles = itertools.product([1], tile_choices(length, vector, smallest=2048))
        yield from ElementwiseHint.each(
            vectorize=[vector],
            block=tiles,
            parallel=machine.thread_choices(device),
            inline_exp=exp_choices(analysis),
            prefetch=[None] if across else prefetch_choices(analysis, device, 0),
        )


def estimate(analysis: Analysis, device: Device, hint: ElementwiseHint) -> float:
    return estimate_blocks(analysis, device, analysis.blocks, hint.tiling())


def schedule(analysis: Analysis, device: Device, hint: ElementwiseHint) -> Schedule:
    sch = analysis.normal_form()
    schedule_blocks(sch, analysis, device, analysis.blocks, hint.tiling())
    return schedule_of(hint.finish_streams(sch.mod["main"], analysis), sch)


RULE = Rule("cpu_elementwise", "cpu", ElementwiseHint, propose, estimate, schedule)
