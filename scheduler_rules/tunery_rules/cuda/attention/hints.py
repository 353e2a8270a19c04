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
    # The threads that share a query.
    reduce_thread: Literal[8, 16, 32] = 16


class TensorHint(AttentionHint):
    block: tuple[Length, Length] = (64, 32)
    pipeline_stage: Stages = 2
    # Whether the queries stay in shared memory, and not in registers.
    stage_queries: StrictBool = True


class MmaHint(TensorHint):
    # A warp's queries and keys. Warps that share queries merge their results at the end.
    warp: tuple[Length, Length] = (16, 32)


class WgmmaHint(TensorHint):
    split_k: Literal[1] = 1
    # There is one block for each multiprocessor, and it takes several tiles of queries in turn.
    persistent: StrictBool = False
