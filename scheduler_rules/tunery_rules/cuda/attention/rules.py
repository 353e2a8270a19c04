"""The three attention rules: the hints that each proposes, and what its kernel does."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tvm.s_tir import Schedule

from tunery_core.cuda.cost import GpuCosts, Kernel, TensorKernel
from tunery_core.devices import Device
from tunery_core.ir import itemsize
from tunery_core.nodes import Stmt, Var
from tunery_rules.analysis.attention import Attention
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import instructions
from tunery_rules.cuda import cost
from tunery_rules.cuda.attention import mma, plain, wgmma
from tunery_rules.cuda.attention.hints import AttentionHint, MmaHint, PlainHint, WgmmaHint
from tunery_rules.cuda.attention.merge import merge_seconds
from tunery_rules.cuda.attention.operands import matrices_of
from tunery_rules.hints import InvalidHint, Rule, RuleHint, schedule_of
from tunery_rules.writing.attention import mean_tiles, only_attention
from tunery_rules.writing.code import WARP, function_of

# For one score: its maximum, its power, their sum and its rounding.
_SOFTMAX_INSTRUCTIONS = 7
# Whatever its tile, a round of `wgmma` takes about as long as so many barriers more.
_GROUP_WAITS = 8
# With `mma.sync`, none of a warp's own products runs while it waits for a power.
_EXPOSED_POWER = 4


def _splits(attention: Attention, device: Device, block: tuple[int, int]) -> set[int]:
    """Enough to give each multiprocessor one block, or two."""
    batches, rows, keys, _, _ = attention.extents
    blocks, tiles = batches * math.ceil(rows / block[0]), math.ceil(keys / block[1])
    counts = (min(fill * device.card.multiprocessors // blocks, tiles, 256) for fill in (1, 2))
    return {1, *(math.ceil(tiles / math.ceil(tiles / count)) for count in counts if count)}


def _fitting(lengths: Iterable[int], extent: int) -> list[int]:
    least, *others = lengths
    return [least, *(length for length in others if length < 2 * extent)]


def _propose_plain(attention: Attention, device: Device) -> Iterator[PlainHint]:
    _, rows, keys, _, _ = attention.extents
    # 4 queries take 32 keys at a time, which a small card can't hold of a wide head.
    heights = _fitting((4, 8, 16, 32, 64), max(rows, 8))
    for block in itertools.product(heights, _fitting((16, 32, 64), keys)):
        peers = 32 if block[0] == 4 else 16
        yield from PlainHint.each(
            block=[(block[0], max(block[1], peers))],
            reduce_thread=[peers],
            split_k=_splits(attention, device, block),
        )


def _propose_mma(attention: Attention, device: Device) -> Iterator[MmaHint]:
    mma.tiling_of(attention, device, MmaHint())
    _, rows, keys, _, _ = attention.extents
    for block in itertools.product(_fitting((16, 32, 64, 128), rows), _fitting((32, 64, 128), keys)):
        grids = {16: [(1, 8), (1, 4), (1, 2)], 32: [(2, 2), (2, 1)], 64: [(4, 1)], 128: [(4, 1), (8, 1)]}[
            block[0]
        ]
        for split in _splits(attention, device, block):
            rounds = math.ceil(keys / block[1] / split)
            yield from MmaHint.each(
                block=[block],
                warp=[
                    (block[0] // down, block[1] // across)
                    for down, across in grids
                    if block[1] >= 16 * across
                ],
                split_k=[split],
                pipeline_stage={min(count, rounds + 1) for count in ((2, 3, 5) if block[0] < 64 else (2, 3))},
                stage_queries=(False, True),
            )


def _propose_wgmma(attention: Attention, device: Device) -> Iterator[WgmmaHint]:
    wgmma.tiling_of(attention, device, WgmmaHint())
    batches, rows, keys, _, _ = attention.extents
    for block in itertools.product(_fitting((64, 128, 192), rows), _fitting((32, 64, 96, 128, 192), keys)):
        several = batches * math.ceil(rows / block[0]) > device.card.multiprocessors
        for stage_queries in (False, True):
            yield from WgmmaHint.each(
                block=[block],
                pipeline_stage=(2, 3),
                stage_queries=[stage_queries],
                persistent={False, several and not stage_queries},
            )


def _grid(attention: Attention, hint: AttentionHint) -> tuple[int, float, float]:
    """The blocks, the rounds of each, and the bytes that must come from DRAM."""
    (batches, rows, keys, depth, width), tiles = attention.extents, mean_tiles(attention, hint.block)
    dram_bytes = batches * (rows + keys) * (depth + width) * itemsize(attention.k)
    return (
        batches * math.ceil(rows / hint.block[0]) * hint.split_k,
        math.ceil(tiles / hint.split_k),
        dram_bytes,
    )


def _score_instructions(attention: Attention) -> float:
    return _SOFTMAX_INSTRUCTIONS + (0 if attention.gain else 2 + 2 * instructions([attention.mask.within]))


def _estimate_plain(attention: Attention, device: Device, hint: PlainHint) -> float:
    tiling, (blocks, rounds, dram_bytes) = plain.tiling_of(attention, device, hint), _grid(attention, hint)
    (rows, keys, columns), staged = tiling.counts, hint.block[1] * sum(attention.extents[3:])
    reads = tiling.depth * (rows + keys) + hint.block[1] * (rows + columns)
    arithmetic = rows * (
        keys * (tiling.depth + _score_instructions(attention)) + columns * (hint.block[1] + 1) + 30
    )
    resident = cost.residents(device, plain.THREADS, tiling.registers, tiling.shared_bytes, dynamic=True)
    kernel = Kernel(
        blocks, plain.THREADS, resident, dram_bytes, blocks * rounds * staged * itemsize(attention.k),
        instructions=rounds * (arithmetic + reads / 3 + staged / plain.THREADS),
        round_trips=1 + 2 * rounds, barriers=3 * rounds, near_bytes=rounds * reads * 2,
    )  # fmt: skip
    return GpuCosts.of(device).estimate(kernel) + merge_seconds(attention, device, hint.split_k)


def _tensor_seconds(
    attention: Attention, device: Device, hint: AttentionHint, terms: int, **counts: Any
) -> float:
    (blocks, rounds, dram_bytes), (depth, width) = _grid(attention, hint), attention.extents[3:]
    points = math.prod(hint.block)
    counts["instructions"] += points * _score_instructions(attention) + hint.block[0] * (width + 80)
    kernel = TensorKernel(
        int8=False, blocks=blocks, dram_bytes=dram_bytes, rounds=int(rounds), short_runs=0,
        flops=2 * points * (depth + terms * width), l2_bytes=2 * hint.block[1] * (depth + width),
        epilogue_instructions=hint.block[0] * (6 * width + 2 * depth), epilogue_near_bytes=0,
        epilogue_l2_bytes=2 * hint.block[0] * (width + depth), epilogue_barriers=0, **counts,
    )  # fmt: skip
    return GpuCosts.of(device).estimate(kernel) + merge_seconds(attention, device, hint.split_k)


def _estimate_mma(attention: Attention, device: Device, hint: MmaHint) -> float:
    tiling = mma.tiling_of(attention, device, hint)
    (bands, keys, depth, columns), warps = tiling.squares, tiling.threads // WARP
    squares = keys * (depth + columns) + bands * depth * hint.stage_queries
    copied = hint.block[1] * sum(
        m.width.extent * 6 / (m.async_lanes or 2) for m in matrices_of(attention)[1:]
    )
    own = squares + 2 * bands * keys * (depth + tiling.terms * columns)
    is_async = all(matrix.async_lanes for matrix in matrices_of(attention)[1:])
    return _tensor_seconds(
        attention, device, hint, tiling.terms, instruction="mma", tma=False, threads=tiling.threads,
        registers=tiling.registers,
        resident=cost.residents(device, tiling.threads, tiling.registers, tiling.shared_bytes, dynamic=True),
        near_bytes=512 * warps * squares + 2 * hint.block[1] * sum(attention.extents[3:]),
        instructions=tiling.threads * own + copied + math.prod(hint.block) * _EXPOSED_POWER,
        dependent=own + (math.prod(hint.block) * _score_instructions(attention) + copied) / tiling.threads,
        barriers=1, lead=(hint.pipeline_stage - 1) * is_async, round_trips=1.5 if hint.stage_queries else 3,
    )  # fmt: skip


def _estimate_wgmma(attention: Attention, device: Device, hint: WgmmaHint) -> float:
    tiling, (rows, keys) = wgmma.tiling_of(attention, device, hint), hint.block
    if tiling.registers > (most := tiling.shares(device)[0]):
        raise InvalidHint(
            f"needs about {tiling.registers} registers a thread; with {rows} queries it has {most}"
        )
    cost.residents(device, tiling.threads, 1, tiling.shared_bytes, dynamic=True)
    depth, columns = tiling.widths
    staged = depth * hint.stage_queries
    softmax = keys / 2 * _score_instructions(attention) + columns / 2
    return _tensor_seconds(
        attention, device, hint, tiling.terms, instruction="wgmma", tma=True, threads=2 * rows,
        registers=tiling.registers, resident=1,
        near_bytes=2 * (tiling.groups * keys * (depth + tiling.terms * columns) + rows * staged),
        instructions=2 * rows * 60, dependent=softmax,
        barriers=_GROUP_WAITS, lead=3,
        round_trips=1 if hint.persistent else 3, first_round_trips=2 * hint.persistent,
    )  # fmt: skip


def _rule(
    name: str,
    kind: type[RuleHint],
    propose: Callable[[Attention, Device], Iterable[RuleHint]],
    estimate: Callable[[Attention, Device, RuleHint], float],
    kernels: Callable[[Attention, Device, RuleHint, dict[Var, Var]], list[Stmt]],
) -> Rule[RuleHint]:
    def schedule(analysis: Analysis, device: Device, hint: RuleHint) -> Schedule:
        views: dict[Var, Var] = {}
        return schedule_of(
            function_of(analysis.func, kernels(only_attention(analysis), device, hint, views), views)
        )

    return Rule(
        name,
        "cuda",
        kind,
        lambda analysis, device: propose(only_attention(analysis), device),
        lambda analysis, device, hint: estimate(only_attention(analysis), device, hint),
        schedule,
    )


PLAIN = _rule("cuda_attention", PlainHint, _propose_plain, _estimate_plain, plain.kernels)
MMA = _rule("cuda_attention_mma", MmaHint, _propose_mma, _estimate_mma, mma.kernels)
WGMMA = _rule("cuda_attention_wgmma", WgmmaHint, _propose_wgmma, _estimate_wgmma, wgmma.kernels)
