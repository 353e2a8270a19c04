"""What a `wgmma` hint makes of a product: every size that the kernel and the policy need, checked."""

import math
from dataclasses import dataclass

from tunery_core.devices import Device
from tunery_core.gpus import HOPPER
from tunery_core.ir import dtype_of, itemsize
from tunery_core.nodes import Expr
from tunery_core.script.allowlist import FLOAT8
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.tensor.fitting import check_gated, common_lanes, widest_lanes, widest_store
from tunery_rules.cuda.tensor.hints import WgmmaHint
from tunery_rules.cuda.tensor.product import TensorProduct, tensor_product_of
from tunery_rules.cuda.tensor.tiling import SQUARE, Blocking, Tile
from tunery_rules.cuda.tensor.warpgroup.maps import MOST_ROWS, Matrix, matrix_of, slab_of
from tunery_rules.cuda.tensor.warpgroup.turned import WORD_BYTES
from tunery_rules.cuda.thread_slice import most_lanes
from tunery_rules.hints import InvalidHint, NotApplicable
from tunery_rules.passes.fragments import Role, Shape
from tunery_rules.writing.code import WARP

GROUP = 4 * WARP
# Of one instruction.
ROWS, MOST_COLUMNS, DEPTH_BYTES = 64, 256, 32
MBARRIER_BYTES = 8
# One is filled, while one is multiplied and the one before it may still be.
LEAST_COPIED_STAGES = 3


@dataclass(frozen=True, eq=False)
class GroupTiling(Blocking):
    """A tile's `warps` are warpgroups here."""

    hint: WgmmaHint
    # For TMA, one for each of the product's operands; else empty.
    matrices: tuple[Matrix, ...]

    @property
    def groups(self) -> int:
        return self.threads // GROUP

    @property
    def all_threads(self) -> int:
        return self.threads + WARP * self.hint.use_tma

    @property
    def shape(self) -> Shape:
        return ROWS, self.hint.warpgroup[1], DEPTH_BYTES // self.itemsize

    @property
    def itemsize(self) -> int:
        return self.tiles[0].itemsize

    @property
    def slab(self) -> int:
        return slab_of(self.tiles[0].dtype)

    @property
    def promotes(self) -> bool:
        """Are the tensor cores' sums only partial ones, which are then added into float32?"""
        return self.tiles[0].dtype in FLOAT8

    @property
    def partial_sums(self) -> int:
        """Of one thread. Its bands of rows take turns with them."""
        return self.promotes * ROWS * self.hint.warpgroup[1] // GROUP

    @property
    def held_sums(self) -> int:
        return self.sums + self.partial_sums

    @property
    def sums(self) -> int:
        """Of one thread."""
        return math.prod(self.hint.warpgroup) // GROUP

    @property
    def tile_bytes(self) -> int:
        return sum(tile.bytes for tile in self.tiles)

    def start(self, side: int, turn: Expr) -> Expr:
        """Where in the block's shared memory an operand's stage of this turn begins, in elements."""
        tile = self.tiles[side]
        return side * self.tiles[0].bytes // self.itemsize + turn % tile.stages * (tile.rows * tile.width)

    @property
    def shared_bytes(self) -> int:
        return self.tile_bytes + 2 * MBARRIER_BYTES * self.hint.pipeline_stage * self.hint.use_tma

    @property
    def out_lanes(self) -> int:
        """The four threads that hold a row can trade their pairs for up to eight neighbours each."""
        columns = self.hint.warpgroup[1] // self.product.stage.sums
        possible = math.gcd(most_lanes(self.product.gemm.n[-1:]), columns // 4, 8)
        return min(possible, widest_store(self.product, self.hint))


def hopper_product(stage: Stage, device: Device, order: tuple[int, ...] | None = None) -> TensorProduct:
    """Raises NotApplicable."""
    if device.target["arch"] != f"sm_{HOPPER}a":
        raise NotApplicable(f"only sm_{HOPPER}a has wgmma; {device.name} is {device.target['arch']}")
    return tensor_product_of(stage, order)


def inputs_of(product: TensorProduct) -> tuple[str, str]:
    a, b = (dtype_of(operand.value) for operand in product.gemm.operands)
    return (a, b) if a in FLOAT8 and b in FLOAT8 else product.inputs[0]


def column_unit(product: TensorProduct) -> int:
    """A 16-bit b that runs along the output's columns is staged that way, in whole slabs."""
    dtype = inputs_of(product)[1]
    return SQUARE if product.gemm.b.along_k or itemsize(dtype) == 1 else slab_of(dtype)


def matrices_of(product: TensorProduct) -> list[Matrix | str]:
    gemm, (a, b) = product.gemm, inputs_of(product)
    typed = zip(product.operands, (a, b, b), strict=False)
    return [matrix_of(operand, gemm.k, gemm.batch, dtype) for operand, dtype in typed]


def tiling_of(stage: Stage, device: Device, hint: WgmmaHint) -> GroupTiling:
    """Raises InvalidHint."""
    product, (rows, columns) = hopper_product(stage, device, hint.raxis_order), hint.warpgroup
    if any(block % own for block, own in zip(hint.block, hint.warpgroup, strict=True)):
        raise InvalidHint(f"warpgroup {list(hint.warpgroup)} doesn't divide block {list(hint.block)}")
    if rows % ROWS or columns > MOST_COLUMNS:
        raise InvalidHint(f"a warpgroup takes a multiple of {ROWS} rows, and at most {MOST_COLUMNS} columns")
    if columns % (unit := column_unit(product)):
        raise InvalidHint(
            f"b runs along the output's columns, so a warpgroup takes a multiple of {unit} of them"
        )
    slab = slab_of(inputs_of(product)[0])
    hint = hint.model_copy(update={"rstep": math.ceil(hint.rstep / slab) * slab})
    check_gated(stage, hint, columns == hint.block[1] and columns % (2 * unit) == 0)
    if hint.persistent and (not hint.use_tma or hint.split_k > 1):
        raise InvalidHint("persistent needs use_tma, and no split_k")
    if not hint.use_tma and hint.pipeline_stage < LEAST_COPIED_STAGES:
        raise InvalidHint(f"without use_tma, the pipeline needs at least {LEAST_COPIED_STAGES} stages")
    tiles, matrices = (_tile(product, hint, 0), _tile(product, hint, 1)), []
    if hint.pipeline_stage > max(tile.stages for tile in tiles):
        raise InvalidHint(f"both operands go through registers, which takes {LEAST_COPIED_STAGES} stages")
    filled = [tile for tile in tiles for _ in tile.operands]
    for tile, matrix in zip(filled, matrices_of(product), strict=True) if hint.use_tma else ():
        if isinstance(matrix, str):
            raise InvalidHint(f"use_tma doesn't fit: {matrix}")
        if tile.rows > MOST_ROWS:
            raise InvalidHint(f"TMA copies at most {MOST_ROWS} rows, and {tile.name}'s tile has {tile.rows}")
        matrices.append(matrix)
    return GroupTiling(product, hint, tiles, GROUP * tiles[0].warps * tiles[1].warps, tuple(matrices))


def _tile(product: TensorProduct, hint: WgmmaHint, side: int) -> Tile:
    name: Role = "b" if side else "a"
    operand, length, dtype = product.gemm.operands[side], hint.block[side], inputs_of(product)[side]
    size = itemsize(dtype)
    turned = size == 1 and not operand.along_k
    k_major = operand.along_k or turned
    rows, width = (length, hint.rstep) if k_major else (hint.rstep, length)
    own, second = hint.warpgroup[side], product.second_b if side else None
    copyable = 0 if turned else common_lanes(product, (operand, second) if second else (operand,), dtype)
    is_async, widest = hint.use_tma or bool(copyable), widest_lanes(product, operand, size)
    return Tile(
        name, operand, dtype, size, length, length // own, own // SQUARE, k_major,
        transform=0, rows=rows, width=width, padding=0, permuted=True,
        lanes=copyable or min(widest, WORD_BYTES if turned else widest),
        is_async=is_async, stages=hint.pipeline_stage if is_async else LEAST_COPIED_STAGES, second=second,
    )  # fmt: skip
