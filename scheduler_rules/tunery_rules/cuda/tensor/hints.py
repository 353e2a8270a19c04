"""The hints of the tensor-core rules. `a` is the operand with the output's rows, and `b` has its columns."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field, StrictBool, StrictInt

from tunery_core.wire import Input
from tunery_rules.cuda.hints import Splits
from tunery_rules.hints import Hint
from tunery_rules.passes.fragments import Family

Length = Annotated[StrictInt, Field(ge=16, le=512, multiple_of=16)]
Width = Literal[1, 2, 4, 8, 16]
Padding = Annotated[StrictInt, Field(ge=0, le=128)]
InputDtype = Literal["float16", "bfloat16", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"]
Transform = Literal[0, 1, 2]


class Intrin(Input):
    """The instruction. What is left out follows from the function and the device."""

    # m, n and k.
    shape: tuple[StrictInt, StrictInt, StrictInt] | None = None
    # The operands' dtypes.
    inputs: tuple[InputDtype, InputDtype] | None = None
    # float16 needs a function that sums in it, and k unsplit and in the script's order.
    accumulator: Literal["float32", "float16", "int32"] | None = None
    # The staged tile of `a` is k by m.
    trans_a: StrictBool | None = None
    # The staged tile of `b` is n by k.
    trans_b: StrictBool | None = None


class Widths(Input):
    """Consecutive elements that a thread moves at once. By default 16 bytes, or what divides."""

    a: Width | None = None
    b: Width | None = None
    out: Width | None = None


class Strides(Input):
    """Elements of padding after each row of a staged tile."""

    a: Padding = 0
    b: Padding = 0
    out: Padding = 8


class Rasterization(Input):
    """Blocks finish a panel of this many rows of tiles, or columns, before they begin the next."""

    order: Literal["row", "column"]
    panel: Annotated[StrictInt, Field(ge=2, le=64)]


class ProductHint(Hint):
    """How blocks share a product."""

    # The output tile of a block: rows, then columns.
    block: tuple[Length, Length] = (64, 64)
    # How much of the reduction one stage holds.
    rstep: Length = 32
    # The order of the reduction's axes, by their place in the script. By default the contiguous one is last.
    raxis_order: Annotated[tuple[StrictInt, ...], Field(max_length=16)] | None = None
    # Tiles in shared memory at once. More than 2 needs `use_async`.
    pipeline_stage: Annotated[StrictInt, Field(ge=1, le=8)] = 1
    # The order in which blocks take their tiles.
    rasterization: Rasterization | None = None
    # Blocks that share the reduction. A second kernel adds their sums in a fixed order.
    split_k: Splits = 1


class TensorHint(ProductHint):
    family: ClassVar[Family]
    # The layout follows from the rule and the tile, so it is no further sameness.
    sameness: ClassVar[Mapping[str, float]] = {"block": 12, "warp": 3} | dict.fromkeys(
        ("strides", "permuted_layout", "cached_tensors"), 0
    )

    # Rows and columns of a warp's output tile, in multiples of 16.
    warp: tuple[Length, Length] = (32, 32)
    # The instruction.
    intrin: Intrin = Intrin()
    # The width of each copy.
    vectorize: Widths = Widths()
    # The padding of the staged tiles.
    strides: Strides = Strides()
    # The kind of shared memory. `static` holds up to 48 KB.
    shared_scope: Literal["static", "dynamic"] = "dynamic"
    # Copy by `cp.async`, from sm_80. An operand that is computed, transposed or not aligned to 4 bytes goes
    # through registers, in 2 stages.
    use_async: StrictBool = False
    # Groups of warps that share the reduction.
    block_reduction_depth: Literal[1, 2, 4, 8] = 1
    # As `weight_transform`, for the other operand.
    input_transform: Transform = 0
    # 1 takes the weight packed tile by tile. 2, for `cuda_mma`, packs it in fragment order too. The weight is
    # the operand in `layout_free_buffers`, or else `b`.
    weight_transform: Transform = 0

    @property
    def packs(self) -> bool:
        return bool(self.input_transform or self.weight_transform)


class WmmaHint(TensorHint):
    """Products and convolutions by WMMA, on float16, bfloat16 or 8-bit integers of one signedness.

    `a` is the operand that has the output's rows, and `b` has its columns. A quantised weight is expanded
    before shared memory, and sums by groups are not taken. Gated products are as for `cuda_mma`.
    """

    family = "wmma"


class MmaHint(TensorHint):
    """Products and convolutions by `mma.sync`, on 16-bit floats, 8-bit integers and (from sm_89) fp8.

    `a` is the operand that has the output's rows, and `b` has its columns.

    A gated product is one launch if the columns of `warp` are a multiple of 32; the columns of a tile then
    count both sums. With `split_k`, a packed operand, a `b` that isn't cached or weights that are unpacked in
    registers, the two products run in turn.

    Quantised weights have 1, 2, 4 or 8 bits, in groups of a multiple of 16, or of 32 with 8-bit activations.
    An integer weight less its zero point must fit a byte. If the script has one block for the groups' sums
    and another for their total, its groups must be 32, 64, ... or 256 wide, and `rstep` a multiple of that
    times `block_reduction_depth`.
    """

    family = "mma"

    # Swizzle the staged tiles, so that `ldmatrix` has no bank conflicts.
    permuted_layout: StrictBool = False
    # What passes through shared memory. The rest moves straight between global memory and the fragments.
    cached_tensors: tuple[Literal["a", "b", "out"], ...] = ("a", "b", "out")
    # Stage a quantised weight as words, and unpack it in each warp. Without `weight_transform` 2, neighbours
    # along k must fill a word from its low end.
    unpack_in_registers: StrictBool = False


class WgmmaHint(ProductHint):
    """Products and convolutions by `wgmma`, on an H100 or H200. Sums are float32 or int32.

    `wgmma` reads 8-bit tiles only along k, so store such weights as N by K. An 8-bit operand that runs
    across k goes without TMA, and is transposed in registers.

    A gated product is one launch if a warpgroup takes all of the block's columns: a multiple of 32, or of 128
    if `b` runs along them. There are no packed operands, sums by groups, clusters, multicast or TMA stores,
    and a block's tensor cores are idle during its epilogue.
    """

    sameness: ClassVar[Mapping[str, float]] = {"block": 12, "warpgroup": 3, "use_tma": 3}

    block: tuple[Length, Length] = (128, 128)
    # The output tile of four warps that multiply together: a multiple of 64 rows, and up to 256 columns.
    # Those are a multiple of 16, or of 64 if a 16-bit `b` runs along them.
    warpgroup: tuple[Length, Length] = (64, 128)
    # How much of the reduction one stage holds. For 8-bit operands it is rounded up to a multiple of 128.
    rstep: Annotated[StrictInt, Field(ge=64, le=256, multiple_of=64)] = 64
    # Stages in shared memory: from 2 with `use_tma`, and else from 3.
    pipeline_stage: Annotated[StrictInt, Field(ge=2, le=8)] = 4
    # A producer warp has TMA fill the stages. Both operands must be plain matrices, with up to three batch
    # axes, whose rows are a multiple of 16 bytes apart at every shape. Otherwise every thread copies.
    use_tma: StrictBool = False
    # With `use_tma` and no `split_k`: only as many blocks as the card holds, each of which takes several
    # tiles.
    persistent: StrictBool = False
