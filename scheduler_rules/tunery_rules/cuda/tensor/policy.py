"""What a tensor-core kernel does, counted from its tiles alone."""

import math

from tunery_core.devices import Device
from tunery_rules.cuda import cost
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.staging import CopyCost
from tunery_rules.cuda.tensor.grid import grid_seconds, plain_copy_cost
from tunery_rules.cuda.tensor.hints import TensorHint
from tunery_rules.cuda.tensor.packing import packed_extents
from tunery_rules.cuda.tensor.tiling import SQUARE, Tile, Tiling, tiling_of
from tunery_rules.passes.fragments import shapes_for
from tunery_rules.passes.permuted_layout import conflict_ways
from tunery_rules.writing.code import VECTOR_BYTES, WARP


def estimate(stage: Stage, device: Device, hint: TensorHint) -> float:
    tiling, points = tiling_of(stage, device, hint), math.prod(hint.block)
    (a, b), copies = tiling.tiles, [_copy_cost(tiling, tile) for tile in tiling.tiles]
    registers, dynamic = registers_of(tiling), hint.shared_scope == "dynamic"
    squares = tiling.steps * sum(tile.squares * conflicts_of(tile) for tile in (a, b))
    near_bytes = tiling.threads // WARP * squares * SQUARE * tiling.depth * a.itemsize
    for tile in (a, b):
        passes = 1 if tile.is_async else 2 + (VECTOR_BYTES if tile.turned else 0)
        near_bytes += tile.length * hint.rstep * tile.itemsize * passes
    instructions = 12 + squares + sum(copy.instructions for copy in copies)
    # A shallower instruction than the card's deepest takes more turns to issue.
    shallow = tiling.shape[2] < shapes_for("mma", a.dtype, device.card.arch)[0][2]
    return grid_seconds(
        tiling,
        device,
        copies,
        instruction=hint.family,
        tma=False,
        registers=registers,
        resident=cost.residents(device, tiling.threads, registers, tiling.shared_bytes, dynamic),
        flops=2 * points * hint.rstep / (0.8 if shallow else 1),
        near_bytes=near_bytes,
        instructions=tiling.threads * (instructions + 2 * tiling.steps * a.squares * b.squares),
        dependent=2 * instructions,
        barriers=2 if hint.pipeline_stage == 1 else 1,
        lead=max(0, min(max(tile.stages, 1) for tile in (a, b)) - 1 - 0.5 / tiling.steps),
        epilogue_instructions=points + tiling.outputs * (stage.following + 4 / tiling.out_lanes),
        epilogue_near_bytes=points * 12 * hint.block_reduction_depth,
        epilogue_l2_bytes=tiling.outputs * max(2, 4 / tiling.out_lanes),
        epilogue_barriers=2 * a.squares,
        round_trips=1.5,
    )


def registers_of(tiling: Tiling) -> int:
    copying = sum(_copy_cost(tiling, tile).registers for tile in tiling.tiles)
    return 28 + sum(fragment.registers for fragment in tiling.fragments) + math.ceil(copying)


def conflicts_of(tile: Tile) -> int:
    """The turns that one read of fragments takes."""
    if not tile.stages or tile.transform == 2:
        return 1
    return conflict_ways(tile.width * tile.itemsize, tile.padding * tile.itemsize, tile.permuted)


def _copy_cost(tiling: Tiling, tile: Tile) -> CopyCost:
    rstep = tiling.hint.rstep
    size = tile.length * rstep * tile.itemsize
    chunks = math.ceil(tile.length * rstep / tile.lanes / tiling.threads)
    if tile.transform:
        packed_extents(tiling, tile)
    if not tile.stages:
        # Each warp that needs a piece reads it again.
        again = tiling.threads // WARP // tile.warps // tiling.hint.block_reduction_depth
        return CopyCost(4 * chunks * again, 4 * tile.squares, size * again)
    if tile.transform:
        return CopyCost(2 * chunks, 2 if tile.is_async else 4 * chunks, size)
    return plain_copy_cost(tiling, tile)
