"""The `wgmma` recipe, and the hints that it proposes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from tunery_core.devices import Device, Gpu
from tunery_core.ir import itemsize
from tunery_rules.cuda.gated import product_rule
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.tensor.fitting import async_lanes
from tunery_rules.cuda.tensor.hints import WgmmaHint
from tunery_rules.cuda.tensor.product import TensorProduct
from tunery_rules.cuda.tensor.warpgroup.kernel import kernels
from tunery_rules.cuda.tensor.warpgroup.maps import slab_of
from tunery_rules.cuda.tensor.warpgroup.policy import estimate
from tunery_rules.cuda.tensor.warpgroup.tiling import (
    LEAST_COPIED_STAGES,
    column_unit,
    hopper_product,
    inputs_of,
    matrices_of,
)

# A block's rows, and a warpgroup's.
_ROWS = ((64, 64), (128, 64), (128, 128), (192, 64), (256, 128))
_COLUMNS = (32, 64, 96, 128, 160, 192, 224, 256)
_MOST_SUMS = 64 * 256
_MOST_STAGES = 8
# For the system and the mbarriers.
_SPARE_BYTES = 1280

Pair = tuple[int, int]


def propose(stage: Stage, device: Device) -> Iterator[WgmmaHint]:
    product, gpu = hopper_product(stage, device), device.card
    batch, m, n, k = product.extents
    loaders = [False] if any(isinstance(matrix, str) for matrix in matrices_of(product)) else [True, False]
    inputs = inputs_of(product)
    size, slab = itemsize(inputs[0]), slab_of(inputs[0])
    copyable = any(
        async_lanes(product, operand, dtype) and (operand.along_k or size > 1)
        for operand, dtype in zip(product.gemm.operands, inputs, strict=True)
    )
    for (block, warpgroup), use_tma in itertools.product(_tiles(product), loaders):
        counts = math.ceil(m / block[0]), math.ceil(n / block[1])
        blocks, panel = batch * math.prod(counts), 16 if block[1] > block[0] else 8
        fields: dict[str, Any] = {"block": block, "warpgroup": warpgroup, "use_tma": use_tma}
        if math.prod(counts) > gpu.multiprocessors and counts[0] > 1 and counts[1] > 8:
            fields["rasterization"] = {"order": "row", "panel": min(panel, counts[0])}
        splits = {1, 1 << max(0, math.floor(math.log2(gpu.multiprocessors / blocks)))}
        for rstep, split in itertools.product((slab, 2 * slab), sorted(splits)):
            rounds = math.ceil(k / rstep / split)
            if (rstep > slab and (sum(block) > 192 or rstep >= 2 * k)) or (split > 1 and rounds < 4):
                continue
            fields["persistent"] = persistent = use_tma and blocks > gpu.multiprocessors
            # Stages past the last round serve only a block's next tile.
            useful = rounds * (1 + persistent) + (0 if use_tma else 2) if use_tma or copyable else 0
            for stages in _depths(gpu, sum(block) * rstep * size, useful, use_tma):
                yield WgmmaHint(**fields, rstep=rstep, pipeline_stage=stages, split_k=split)


def _tiles(product: TensorProduct) -> Iterator[tuple[Pair, Pair]]:
    """A block's and a warpgroup's."""
    _, m, n, _ = product.extents
    for (rows, own), columns in itertools.product(_ROWS, _COLUMNS):
        fits = own * columns <= _MOST_SUMS and columns % column_unit(product) == 0
        if fits and rows < max(2 * m, 65) and columns < max(2 * n, 65):
            yield (rows, columns), (own, columns)


def _depths(gpu: Gpu, stage_bytes: int, useful: int, use_tma: bool) -> list[int]:
    """As many stages as fit, for a block that has its multiprocessor to itself and for one of two."""
    fitting = ((gpu.shared_bytes_per_multiprocessor // n - _SPARE_BYTES) // stage_bytes for n in (1, 2))
    least = 2 if use_tma else LEAST_COPIED_STAGES
    return sorted({max(least, min(count, useful, _MOST_STAGES)) for count in fitting if count >= least})


RULE = product_rule("cuda_wgmma", WgmmaHint, propose, estimate, kernels)
