"""The hints of the attention rules."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field, StrictBool, StrictInt

from tunery_rules.cuda.tensor.hints import Length
from tunery_rules.hints import Hint

Small = Annotated[StrictInt, Field(ge=1, le=256)]
Stages = Annotated[StrictInt, Field(ge=2, le=8)]


class AttentionHint(Hint):
    sameness: ClassVar[Mapping[str, float]] = {"block": 8}

    # A block's queries, and the keys that it takes at a time.
    block: tuple[Small, Small] = (8, 16)
    # Blocks that share the keys. A second kernel merges their results.
    split_k: Small = 1


class PlainHint(AttentionHint):
    """Fused attention in any dtype and on any card, without tensor cores."""

    # The threads that share a query.
    reduce_thread: Literal[8, 16, 32] = 16


class TensorHint(AttentionHint):
    block: tuple[Length, Length] = (64, 32)
    # Tiles of keys and values in shared memory at once.
    pipeline_stage: Stages = 2
    # Whether the queries stay in shared memory, and not in registers.
    stage_queries: StrictBool = True


class MmaHint(TensorHint):
    """Fused attention in float16 and bfloat16 by `mma.sync`, from sm_80.

    If the script doesn't round the softmax's weights to 16 bits, each is split into two float16 numbers, or
    three of bfloat16, and the second product runs once for each.
    """

    # A warp's queries and keys. Warps that share queries merge their results at the end.
    warp: tuple[Length, Length] = (16, 32)


class WgmmaHint(TensorHint):
    """Fused attention in float16 and bfloat16 by `wgmma`, on an H100 or H200.

    TMA must fit the keys and values, so it takes no paged cache.
    """

    # The keys are never split among blocks.
    split_k: Literal[1] = 1
    # One block for each multiprocessor takes several tiles of queries. It needs `stage_queries` false.
    persistent: StrictBool = False
