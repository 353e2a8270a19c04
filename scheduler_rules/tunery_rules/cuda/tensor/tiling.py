"""The tiles of a tensor-core product, and how its blocks and warps share them."""

import functools
import math
from dataclasses import dataclass

from tunery_core.ir import itemsize
from tunery_core.nodes import Var
from tunery_rules.analysis.access import Axes
from tunery_rules.analysis.product import Operand
from tunery_rules.cuda.tensor.hints import ProductHint, TensorHint
from tunery_rules.cuda.tensor.product import TensorProduct
from tunery_rules.passes.fragments import Fragment, Role, Shape

# A warp's work is cut into squares of this side, whatever the instruction's shape.
SQUARE = 16
FIRST_ASYNC_ARCH = 80
_TILE_ALIGNMENT = 128


@dataclass(frozen=True, eq=False)
class Coarse:
    """For a tile with one element to every `period` of k. A stage has `held` points of the axes `k`."""

    k: Axes
    period: int
    held: int


@dataclass(frozen=True, eq=False)
class Tile:
    """How one operand reaches the fragments. It is staged as `rows` by `width`, if `stages` is not 0."""

    name: Role
    operand: Operand
    dtype: str
    itemsize: int
    # Along the operand's own axes: a block's elements, its warps, and a warp's squares.
    length: int
    warps: int
    squares: int
    k_major: bool
    transform: int
    rows: int
    width: int
    padding: int
    permuted: bool
    lanes: int
    is_async: bool
    stages: int
    # In a gated product, what fills the second half of b's `length`.
    second: Operand | None = None
    # Of words as they lie, or of a group's `value`.
    coarse: Coarse | None = None
    value: Var | None = None
    # Of words in fragment order.
    steps_in_row: int = 1

    @property
    def side(self) -> int:
        return int(self.name == "b")

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.operand, self.second) if self.second else (self.operand,)

    @property
    def reach(self) -> int:
        """How many of the output's rows or columns it covers."""
        return self.length // len(self.operands)

    @property
    def turned(self) -> bool:
        """Is it transposed on its way in?"""
        return not self.transform and self.k_major != self.operand.along_k

    @property
    def bytes(self) -> int:
        size = self.stages * self.rows * (self.width + self.padding) * self.itemsize
        return math.ceil(size / _TILE_ALIGNMENT) * _TILE_ALIGNMENT


@dataclass(frozen=True, eq=False)
class Blocking:
    """What every family's tiling tells of a block."""

    product: TensorProduct
    hint: ProductHint
    tiles: tuple[Tile, Tile]
    # Those that multiply.
    threads: int

    @property
    def outputs(self) -> int:
        return self.tiles[0].reach * self.tiles[1].reach


@dataclass(frozen=True, eq=False)
class Tiling(Blocking):
    hint: TensorHint
    shape: Shape
    # Of the operands' fragments and the instruction's sums; and of the totals that the epilogue gets.
    dtypes: tuple[str, str, str]
    accumulator: str
    # One step of a warp covers `depth` of the reduction, and it takes `steps` of each stage.
    depth: int
    steps: int
    out_lanes: int
    out_is_staged: bool
    # After this many steps, the instruction's sums are added to the totals. With 0 they are the totals.
    run: int
    group_tiles: tuple[Tile, ...]

    @property
    def is_ragged(self) -> bool:
        """Do the last steps reach past the end of k?"""
        return self.product.gemm.extents[3] % (self.hint.rstep * self.hint.split_k) != 0

    @property
    def slots(self) -> int:
        """With two sets of fragments, one is loaded while the other is multiplied."""
        return 2 if self.hint.pipeline_stage > 1 and self.steps > 1 else 1

    @property
    def out_tile(self) -> tuple[int, int, int]:
        """The output is staged one square of rows from each warp at a time, where the operands were."""
        a, b = self.tiles
        return self.hint.block_reduction_depth, a.warps * SQUARE, b.length + self.hint.strides.out

    @property
    def shared_bytes(self) -> int:
        out_tile = math.prod(self.out_tile) * itemsize(self.accumulator) * self.out_is_staged
        return max(out_tile, sum(tile.bytes for tile in self.tiles + self.group_tiles))

    @functools.cached_property
    def fragments(self) -> tuple[Fragment, Fragment, Fragment]:
        """As the fragment pass will find them."""
        family, points = self.hint.family, math.prod(self.hint.warp)

        def operand(tile: Tile) -> Fragment:
            by_rows = (tile.k_major or family == "mma") == (tile.name == "a")
            held = self.dtypes[tile.side], self.slots * tile.squares * SQUARE * self.depth
            layout = "row_major" if by_rows else "col_major"
            return Fragment(f"{tile.name}_fragments", family, tile.name, self.shape, layout, *held)

        sums = Fragment("sums", family, "accumulator", self.shape, None, self.dtypes[2], points)
        return operand(self.tiles[0]), operand(self.tiles[1]), sums
