"""The policy's estimate for the recipe in `streaming`."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from tunery_core.devices import Device
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import Operation
from tunery_rules.cpu import machine
from tunery_rules.cpu.machine import Work
from tunery_rules.cpu.stages import Stage, vector_axis
from tunery_rules.cpu.streaming import (
    Tiling,
    default_tiling,
    flat_run,
    is_transposing,
    ordered_reduction,
    stages_of,
)


def estimate_blocks(
    analysis: Analysis, device: Device, blocks: Sequence[Operation], tiling: Tiling, factor: float = 1
) -> float:
    total, exposed = 0.0, 0.1 if tiling.prefetch else 0.3
    for stage in stages_of(analysis, device, blocks, tiling):
        tasks = _tasks(stage, tiling)
        work = 8 * tasks * machine.OVERHEAD + _traffic(analysis, device, stage, tiling)
        work += sum(_arithmetic(device, block, tiling) for block in stage.blocks)
        total += machine.seconds(device, factor * work, tasks, tiling.parallel, exposed)
    return total


def estimate_rest(analysis: Analysis, device: Device, done: Collection[Any], inline_exp: bool) -> float:
    """For the blocks around a rule's own."""
    rest = [block for block in analysis.blocks if block not in done]
    return estimate_blocks(analysis, device, rest, default_tiling(device, rest, inline_exp))


def vector_length(block: Operation) -> int:
    """How many elements lie along the block's vectors."""
    along = vector_axis(block)
    if along is None:
        return 1
    if block.reduced and along.kind == "S":
        return along.extent
    run = flat_run(block, ordered_reduction(block) or block.spatial)
    return math.prod(iterator.extent for iterator in run) if along in run else along.extent


def _tasks(stage: Stage, tiling: Tiling) -> int:
    tasks = math.prod(stage.extents) * tiling.split_k
    if stage.tiled is None:
        return tasks
    length = vector_length(stage.blocks[0]) if len(stage.blocks) == 1 else stage.extents[stage.tiled]
    return max(1, tasks // length) * math.ceil(length / tiling.tile)


def _arithmetic(device: Device, block: Operation, tiling: Tiling) -> Work:
    along, length = vector_axis(block), vector_length(block)
    inlined, calls = machine.function_counts(block, tiling.inline_exp, along)
    operations = block.flops + len(block.reads) / 2 + 0.5 + inlined
    width = min(tiling.vector, machine.block_lanes(device, block), length)
    on_row = along is not None and along.kind == "R"
    step = min(length, tiling.vector * tiling.partials if on_row else tiling.vector)
    ragged = length % step / length
    per_element = operations / machine.VECTOR_OPERATIONS_PER_CYCLE * ((1 - ragged) / width + ragged)
    per_element *= 1 + 0.02 * (tiling.vector > width)
    if block.reduced:
        chains = tiling.partials if on_row else min(tiling.tile, length) / width
        latency = machine.CHAINS / machine.VECTOR_OPERATIONS_PER_CYCLE
        per_element = max(per_element, latency / (chains * width))
        per_element += (20 + 2 * tiling.partials) / length if on_row else 0.5 / width * (chains > 16)
    for read in block.reads:
        stride = read.step(along)
        if stride > 1:
            per_element += 0.4 if is_transposing(block) and tiling.rows > 1 else 1
        elif stride and stride * tiling.vector > 1 > stride:
            per_element += 0.1
    return block.count * (per_element * machine.ARITHMETIC + calls * machine.CALLS)


def _traffic(analysis: Analysis, device: Device, stage: Stage, tiling: Tiling) -> Work | int:
    own = (b for b in stage.blocks if not analysis.is_output(b))
    inside = {w.buffer for b in own if set(analysis.consumers(b)) <= stage.shared.keys() for w in b.stores}
    uses: dict[str, Work] = {}
    for block in stage.blocks:
        along = vector_axis(block)
        for use in (use for use in (*block.reads, *block.stores) if use.buffer not in inside):
            rereads = math.prod(i.extent for i in block.spatial if i not in use.strides and i != along)
            moved = machine.traffic(device, use.bytes, analysis.bytes)
            moved += machine.traffic(device, use.bytes * (rereads - 1), use.bytes)
            # Short runs defeat the prefetcher.
            if along is not None and along.kind == "S" and tiling.tile < vector_length(block):
                moved *= 1 + 256 / (tiling.tile * use.itemsize) if block.reduced or tiling.rows > 1 else 1
            if is_transposing(block) and use is block.dominant:
                held = tiling.rows * tiling.tile * 8 / device.l2_bytes
                moved *= 1 + 128 / (tiling.rows * use.itemsize) + held
            uses[use.buffer] = max(moved, uses.get(use.buffer, moved), key=sum)
    return sum(uses.values())
