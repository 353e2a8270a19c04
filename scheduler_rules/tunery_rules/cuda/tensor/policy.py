"""What a tensor-core kernel does, counted from its tiles alone."""

import math

from tunery_core.devices import Device
from tunery_core.rates import int8_tops, tensor_tflops
from tunery_core.script.allowlist import FLOAT8
from tunery_rules.cuda import cost
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.staging import CopyCost
from tunery_rules.cuda.tensor.fitting import tiling_of
from tunery_rules.cuda.tensor.grid import grid_seconds, plain_copy_cost
from tunery_rules.cuda.tensor.hints import TensorHint
from tunery_rules.cuda.tensor.packing import packed_extents
from tunery_rules.cuda.tensor.tiling import Tile, Tiling
from tunery_rules.passes.fragments import shapes_for
from tunery_rules.passes.permuted_layout import conflict_ways
from tunery_rules.writing.code import VECTOR_BYTES, WARP


def estimate(stage: Stage, device: Device, hint: TensorHint) -> float:
    tiling, points = tiling_of(stage, device, hint), math.prod(hint.block)
    (a, b), copies = tiling.tiles, [_copy_cost(tiling, tile) for tile in tiling.tiles + tiling.group_tiles]
    registers, dynamic = registers_of(tiling), hint.shared_scope == "dynamic"
    squares = tiling.steps * sum(tile.squares * conflicts_of(tile) for tile in (a, b))
    reads, arithmetic = _group_work(tiling)
    near_bytes = tiling.threads * (squares * VECTOR_BYTES + 4 * reads)
    for tile in (a, b, *tiling.group_tiles):
        passes = 1 if tile.is_async else 2 + (VECTOR_BYTES if tile.turned else 0)
        near_bytes += tile.rows * tile.width * tile.itemsize * passes
    instructions = 12 + squares + reads + sum(copy.instructions for copy in copies)
    # A shallower instruction than the card's deepest takes more turns to issue.
    shallow = tiling.shape[2] < shapes_for("mma", tiling.dtypes[0], device.card.arch)[0][2]
    share = 0.8 if shallow else 1
    if tiling.dtypes[0] in FLOAT8:
        # A card that sums in float32 at half rate does so for these too, and not for integers.
        share *= 2 * tensor_tflops(device.card) / int8_tops(device.card)
    return grid_seconds(
        tiling,
        device,
        copies,
        instruction=hint.family,
        tma=False,
        registers=registers,
        resident=cost.residents(device, tiling.threads, registers, tiling.shared_bytes, dynamic),
        flops=2 * points * hint.rstep / share,
        near_bytes=near_bytes,
        instructions=tiling.threads * (instructions + arithmetic + 2 * tiling.steps * a.squares * b.squares),
        dependent=2 * instructions + arithmetic / 2,
        barriers=2 if hint.pipeline_stage == 1 else 1,
        lead=max(0, min(max(tile.stages, 1) for tile in (a, b)) - 1 - 0.5 / tiling.steps),
        epilogue_instructions=points + tiling.outputs * (stage.following + 4 / tiling.out_lanes),
        epilogue_near_bytes=points * 12 * hint.block_reduction_depth,
        epilogue_l2_bytes=tiling.outputs * max(2, 4 / tiling.out_lanes),
        epilogue_barriers=2 * a.squares,
        round_trips=1.5,
    )


def registers_of(tiling: Tiling) -> int:
    copying = sum(_copy_cost(tiling, tile).registers for tile in tiling.tiles + tiling.group_tiles)
    # The sums of a single step are added up a few squares at a time.
    sums = tiling.fragments[2].registers
    partial = sums if tiling.run > 1 else tiling.run * min(sums, 32)
    scales = sum(2 * tile.squares * (1 + tile.side) for tile in tiling.group_tiles) * (1 + (tiling.run == 1))
    return (
        28 + sum(fragment.registers for fragment in tiling.fragments) + math.ceil(copying) + partial + scales
    )


def _group_work(tiling: Tiling) -> tuple[float, float]:
    """A thread's reads of shared memory and its arithmetic in one round, to unpack weights and scale sums."""
    product, (a, b) = tiling.product, tiling.tiles
    reads = arithmetic = 0.0
    if tiling.run:
        each = 1 if product.scaled is None else 1 + len(product.group_values)
        arithmetic += tiling.steps / tiling.run * a.squares * b.squares * 8 * each
        reads += tiling.steps / tiling.run * sum(2 * x.squares * (1 + x.side) for x in tiling.group_tiles)
    for tile in (tile for tile in (a, b) if product.unpacks(tile.side)):
        assert product.grouped is not None
        groups = max(1, tiling.hint.rstep // product.grouped.width)
        reads += 0 if tiling.run else min(groups, tiling.steps) * 2 * tile.squares * len(tiling.group_tiles)
        # For one register. Only float16 is converted in pairs.
        each = 12 if tiling.dtypes[tile.side] == "bfloat16" else 4
        arithmetic += tiling.steps * tile.squares * 4 * (each + (0 if tile.transform else tiling.depth / 12))
        reads += tiling.steps * tile.squares * (tile.width / WARP - 4 if tile.transform else 0)
    return reads, arithmetic


def conflicts_of(tile: Tile) -> int:
    """The turns that one read of fragments takes."""
    if not tile.stages or tile.transform == 2 or tile.coarse:
        return 1
    return conflict_ways(tile.width * tile.itemsize, tile.padding * tile.itemsize, tile.permuted)


def _copy_cost(tiling: Tiling, tile: Tile) -> CopyCost:
    size = tile.rows * tile.width * tile.itemsize
    chunks = math.ceil(tile.rows * tile.width / tile.lanes / tiling.threads)
    if tile.transform:
        packed_extents(tiling, tile)
    if not tile.stages:
        # Each warp that needs a piece reads it again.
        again = tiling.threads // WARP // tile.warps // tiling.hint.block_reduction_depth
        return CopyCost(4 * chunks * again, 4 * tile.squares, size * again)
    if tile.transform:
        return CopyCost(2 * chunks, 2 if tile.is_async else 4 * chunks, size)
    if tile.coarse:
        each = 3 if tile.is_async else 5 + tile.lanes * tile.operand.instructions
        return CopyCost(
            each * chunks, chunks * (1 if tile.is_async else 3 + tile.lanes * tile.itemsize / 4), size
        )
    return plain_copy_cost(tiling, tile)
