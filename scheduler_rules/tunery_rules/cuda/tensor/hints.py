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

    shape: tuple[StrictInt, StrictInt, StrictInt] | None = None
    inputs: tuple[InputDtype, InputDtype] | None = None
    accumulator: Literal["float32", "float16", "int32"] | None = None
    # Of the staged tiles. Untransposed, a is m by k and b is k by n.
    trans_a: StrictBool | None = None
    trans_b: StrictBool | None = None


class Widths(Input):
    """Consecutive elements that a thread moves at once. What is left out is as wide as can be."""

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
    # How much of the reduction one stage holds, and the order of its axes, by their place in the script.
    rstep: Length = 32
    raxis_order: Annotated[tuple[StrictInt, ...], Field(max_length=16)] | None = None
    pipeline_stage: Annotated[StrictInt, Field(ge=1, le=8)] = 1
    rasterization: Rasterization | None = None
    # Blocks that share the reduction.
    split_k: Splits = 1


class TensorHint(ProductHint):
    family: ClassVar[Family]
    # The layout follows from the rule and the tile, so it is no further sameness.
    sameness: ClassVar[Mapping[str, float]] = {"block": 12, "warp": 3} | dict.fromkeys(
        ("strides", "permuted_layout", "cached_tensors"), 0
    )

    warp: tuple[Length, Length] = (32, 32)
    intrin: Intrin = Intrin()
    vectorize: Widths = Widths()
    strides: Strides = Strides()
    shared_scope: Literal["static", "dynamic"] = "dynamic"
    use_async: StrictBool = False
    # Groups of warps that share the reduction.
    block_reduction_depth: Literal[1, 2, 4, 8] = 1
    input_transform: Transform = 0
    weight_transform: Transform = 0

    @property
    def packs(self) -> bool:
        return bool(self.input_transform or self.weight_transform)


class WmmaHint(TensorHint):
    family = "wmma"


class MmaHint(TensorHint):
    family = "mma"

    permuted_layout: StrictBool = False
    # What is not staged in shared memory moves straight between global memory and the fragments.
    cached_tensors: tuple[Literal["a", "b", "out"], ...] = ("a", "b", "out")
    # A quantised weight is staged as words, and each warp unpacks its own fragments.
    unpack_in_registers: StrictBool = False


class WgmmaHint(ProductHint):
    sameness: ClassVar[Mapping[str, float]] = {"block": 12, "warpgroup": 3, "use_tma": 3}

    block: tuple[Length, Length] = (128, 128)
    # The output tile of four warps that multiply together.
    warpgroup: tuple[Length, Length] = (64, 128)
    rstep: Annotated[StrictInt, Field(ge=64, le=256, multiple_of=64)] = 64
    pipeline_stage: Annotated[StrictInt, Field(ge=2, le=8)] = 4
    # A warp of its own asks for whole tiles. Otherwise every thread copies, by `cp.async` where it can.
    use_tma: StrictBool = False
    # There are only as many blocks as the card holds, and each takes several tiles in turn.
    persistent: StrictBool = False
