"""The two tensor-core recipes, and the hints that they propose."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from tunery_core.devices import Device, Gpu
from tunery_core.ir import itemsize
from tunery_rules.cuda.gated import product_rule
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.tensor.fitting import async_lanes
from tunery_rules.cuda.tensor.hints import MmaHint, TensorHint, WmmaHint
from tunery_rules.cuda.tensor.kernel import kernels, packed_parameters
from tunery_rules.cuda.tensor.policy import estimate
from tunery_rules.cuda.tensor.product import TensorProduct, tensor_product_of
from tunery_rules.cuda.tensor.quantized import mma_product_of
from tunery_rules.cuda.tensor.tiling import FIRST_ASYNC_ARCH, SQUARE
from tunery_rules.hints import InvalidHint, NotApplicable
from tunery_rules.passes.fragments import shapes_for
from tunery_rules.writing.code import VECTOR_BYTES

_LENGTHS = (16, 32, 64, 96, 128, 192, 256)
_WARP_GRIDS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
_PANEL = 8

Pair = tuple[int, int]


def propose(kind: type[TensorHint], stage: Stage, device: Device) -> Iterator[Any]:
    products = []
    with contextlib.suppress(InvalidHint):
        products += [mma_product_of(stage, None, True)] if kind is MmaHint else []
    with contextlib.suppress(*[NotApplicable] * len(products)):
        products += [mma_product_of(stage, None, False) if kind is MmaHint else tensor_product_of(stage)]
    for product in products:
        yield from _hints(kind, product, device)


def _hints(kind: type[TensorHint], product: TensorProduct, device: Device) -> Iterator[Any]:
    gpu = device.card
    inputs = product.inputs_for(kind.family, gpu.arch)
    if not shapes_for(kind.family, inputs[0], gpu.arch):
        raise NotApplicable(f"the tensor cores of {device.name} (sm_{gpu.arch}) have no {inputs[0]}")
    if kind.family == "wmma" and inputs[0] != inputs[1]:
        raise NotApplicable(f"WMMA can't multiply {inputs[0]} by {inputs[1]}")
    item_bytes, unpacked = itemsize(inputs[0]), [product.unpacks(side) for side in (0, 1)]
    packable = product.constants[product.weight] is not None
    for transform in (0, 2 if kind.family == "mma" else 1) if packable else (0,):
        transforms = [transform * (side == product.weight) for side in (0, 1)]
        turns = kind.family == "mma" and item_bytes == 1
        k_major = [
            o.along_k or turns or t == 2 for o, t in zip(product.gemm.operands, transforms, strict=True)
        ]
        use_async = gpu.arch >= FIRST_ASYNC_ARCH and any(
            t or words or (along_k == operand.along_k and async_lanes(product, operand, dtype))
            for operand, dtype, along_k, t, words in zip(
                product.gemm.operands, inputs, k_major, transforms, unpacked, strict=True
            )
        )
        intrin: dict[str, Any] = {"shape": shapes_for(kind.family, inputs[0], gpu.arch)[0], "inputs": inputs}
        intrin |= {"accumulator": product.accumulators[0], "trans_a": not k_major[0], "trans_b": k_major[1]}
        fixed = {"intrin": intrin, "use_async": use_async, "weight_transform": transform}
        fixed |= {"unpack_in_registers": True} if any(unpacked) else {}
        for fields in _tilings(product, gpu, item_bytes, use_async):
            widths = [fields["rstep"] if k else x for k, x in zip(k_major, fields["block"], strict=True)]
            tiles = zip("ab", widths, transforms, unpacked, strict=True)
            rows = {name: w * item_bytes for name, w, t, words in tiles if t != 2 and not words}
            yield kind.model_validate(fixed | fields | _against_conflicts(kind, rows, item_bytes))


def _against_conflicts(kind: type[TensorHint], row_bytes: dict[str, int], item_bytes: int) -> dict[str, Any]:
    if kind is MmaHint and all(size % 64 == 0 for size in row_bytes.values()):
        return {"permuted_layout": True}
    # An odd number of chunks to a row has no conflict.
    return {
        "strides": {name: VECTOR_BYTES // item_bytes for name, size in row_bytes.items() if size % 32 == 0}
    }


def _tilings(product: TensorProduct, gpu: Gpu, item_bytes: int, use_async: bool) -> Iterator[dict[str, Any]]:
    batch, m, n, k = product.extents
    lengths = _row_bytes(product, item_bytes)
    for block, warp in _tiles(m, n):
        counts = math.ceil(m / block[0]), math.ceil(n / block[1])
        blocks, warps = batch * math.prod(counts), math.prod(block) // math.prod(warp)
        if blocks > 64 * gpu.multiprocessors and math.prod(block) < min(m, 64) * min(n, 128):
            continue
        fields: dict[str, Any] = {"block": block, "warp": warp}
        if math.prod(counts) > 2 * gpu.multiprocessors and counts[0] > 1 and counts[1] > _PANEL:
            fields["rasterization"] = {"order": "row", "panel": min(_PANEL, counts[0])}
        starved = blocks < 2 * gpu.multiprocessors
        # Too few warps or blocks to fill the card get a share of the reduction each.
        depths = {1, max(1, 4 // warps)} if starved else {1}
        splits = {1 << max(0, round(math.log2(fill * gpu.multiprocessors / blocks))) for fill in (1, 2)}
        for row_bytes, depth, split in itertools.product(lengths, depths, {1} | splits):
            rstep = row_bytes // item_bytes
            rounds = math.ceil(k / rstep / split)
            large = sum(block) > 128 if row_bytes <= 256 else sum(block) > 80
            too_deep = row_bytes > lengths[0] and (rstep >= 2 * k or (row_bytes > 128 and large))
            if too_deep or row_bytes < 64 * depth or (split > 1 and (rounds < 4 or split > 256)):
                continue
            for stages in sorted({min(rounds, count) for count in ((2, 3, 4, 6) if use_async else (2,))}):
                shares = {"block_reduction_depth": depth, "split_k": split}
                yield fields | shares | {"rstep": rstep, "pipeline_stage": stages}


def _row_bytes(product: TensorProduct, item_bytes: int) -> list[int]:
    """Of a stage along k, rising. It has whole groups, or a whole share of one."""
    grouped = product.grouped
    if grouped is None or not grouped.quantized.groups:
        return [64, 128, 256]
    group, parts = grouped.width * item_bytes, not grouped.quantized.inner
    fitting = [size for size in range(32, 513, 32) if size % group == 0 or (parts and group % size == 0)]
    usual = [size for size in fitting if size >= 64 and (size.bit_count() == 1 or size // group in (1, 2))]
    return usual or fitting


def _tiles(m: int, n: int) -> Iterator[tuple[Pair, Pair]]:
    """A block's and a warp's."""
    lengths = [[length for length in _LENGTHS if length < max(2 * size, 17)] for size in (m, n)]
    for (rows, columns), (down, across) in itertools.product(itertools.product(*lengths), _WARP_GRIDS):
        if rows % (down * SQUARE) or columns % (across * SQUARE) or (rows % 3 == 0 and columns % 3 == 0):
            continue
        warp = rows // down, columns // across
        lopsided = max(warp) > 2 * min(warp) and min(rows, columns) > min(warp)
        if math.prod(warp) <= 64 * 64 and max(warp) <= 96 and not lopsided:
            yield (rows, columns), warp


MMA = product_rule("cuda_mma", MmaHint, partial(propose, MmaHint), estimate, kernels, packed_parameters)
WMMA = product_rule("cuda_wmma", WmmaHint, partial(propose, WmmaHint), estimate, kernels, packed_parameters)
