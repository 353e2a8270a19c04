"""The part of the policy that every tensor-core family shares: from one block to the whole grid."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from tunery_core.cuda.cost import GpuCosts, TensorKernel
from tunery_core.devices import Device, Gpu
from tunery_core.ir import itemsize
from tunery_rules.cuda import reduction
from tunery_rules.cuda.cost import LINE_BYTES
from tunery_rules.cuda.staging import CopyCost, copy_cost
from tunery_rules.cuda.tensor.kernel import merges_of
from tunery_rules.cuda.tensor.tiling import Blocking, Tile, Tiling
from tunery_rules.hints import InvalidHint


def grid_seconds(tiling: Blocking, device: Device, copies: Sequence[CopyCost], **counts: Any) -> float:
    """`counts` are those of a `TensorKernel` in which the families differ."""
    hint, (batch, m, n, k) = tiling.hint, tiling.product.gemm.extents
    if hint.split_k > 1 and hint.split_k * batch * m * n >= 2**28:
        raise InvalidHint(f"the output is too large for {hint.split_k} partial results of each element")
    tiles = math.ceil(m / hint.block[0]), math.ceil(n / tiling.tiles[1].reach)
    short = (t.length for t in tiling.tiles if t.width * t.itemsize < LINE_BYTES and not t.transform)
    kernel = TensorKernel(
        int8=itemsize(tiling.dtypes[0] if isinstance(tiling, Tiling) else tiling.tiles[0].dtype) == 1,
        blocks=batch * math.prod(tiles) * hint.split_k,
        threads=tiling.threads,
        dram_bytes=_dram_bytes(tiling, device.card, tiles, counts["resident"] * device.card.multiprocessors),
        rounds=math.ceil(k / hint.rstep / hint.split_k),
        short_runs=sum(short) / sum(hint.block),
        l2_bytes=sum(copy.l2_bytes for copy in copies),
        **counts,
    )
    merges = (reduction.estimate(stage, device, how) for stage, how in merges_of(tiling))
    return sum(merges, GpuCosts.of(device).estimate(kernel))


def plain_copy_cost(tiling: Blocking, tile: Tile) -> CopyCost:
    """Of an operand that the block's threads stage as it lies."""
    gemm, rstep = tiling.product.gemm, tiling.hint.rstep
    chunks = len(tile.operands) * math.ceil(tile.reach * rstep / tile.lanes / tiling.threads)
    each = [copy_cost(gemm, own, tile.reach, rstep, tiling.threads, tile.lanes) for own in tile.operands]
    plain = CopyCost(*map(sum, zip(*map(astuple, each), strict=True))) if tile.second else each[0]
    if tile.is_async:
        return CopyCost(plain.instructions, chunks * len(tile.operand.axes), plain.l2_bytes)
    stores = chunks * (tile.lanes if tile.turned else 1)
    return CopyCost(plain.instructions + 2 * stores, plain.registers + 4, plain.l2_bytes)


def _dram_bytes(tiling: Blocking, gpu: Gpu, counts: tuple[int, int], at_once: int) -> float:
    """Blocks of one wave share what they read through L2. An operand that doesn't stay there comes again."""
    gemm, order = tiling.product.gemm, tiling.hint.rasterization
    at_once = min(at_once, math.prod(counts))
    by_columns = order is not None and order.order == "column"
    across, along = counts[::-1] if by_columns else counts
    reach_along = min(along, at_once / min(across, order.panel if order else 1))
    reaches = (reach_along, at_once / reach_along) if by_columns else (at_once / reach_along, reach_along)
    again = 0.0
    for tile, count, reach in zip(tiling.tiles, counts, reaches, strict=True):
        size = sum(read.bytes for operand in tile.operands for read in operand.reads)
        if size / gemm.extents[0] > gpu.l2_bytes / 3:
            again += size * max(0, math.prod(counts) / at_once * reach / count - 1)
    return tiling.product.stage.bytes + again
