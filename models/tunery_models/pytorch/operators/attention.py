"""PyTorch's fused attention, spelled as the recogniser knows it."""

import math
from collections.abc import Sequence
from typing import Any

from tunery_models.pytorch.loops.scalars import Scalar, below, call, like, select, wide
from tunery_models.pytorch.loops.sizes import quotient
from tunery_models.pytorch.loops.values import (
    Like,
    Place,
    Read,
    Unsupported,
    Value,
    broadcast,
    cast,
    computed,
    permuted,
    view,
)
from tunery_models.pytorch.operators.products import matmul
from tunery_models.pytorch.operators.reductions import safe_softmax, softmax
from tunery_models.pytorch.operators.table import converts

# Each takes the queries, the keys and the values first.
FUSED = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def _attention(
    outs: Sequence[Like],
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value | None]:
    if dropout:
        raise Unsupported("it drops weights at random")
    dtype = wide(q.dtype)
    dots = matmul(q, permuted(_for_each_head(k, q), [0, 1, 3, 2]), dtype)
    masks = [broadcast(attn_mask, dots.shape)] if attn_mask else []

    def score(read: Read, place: Place) -> Scalar:
        width = q.shape[-1]
        gain = width**-0.5 if isinstance(width, int) else 1 / call("sqrt", like(width, dtype))
        own = read(dots, place) * (gain if scale is None else scale)
        for mask in (read(x, place) for x in masks):
            own = select(mask, own, -math.inf) if mask.dtype == "bool" else own + mask.to(dtype)
        return select(below(place[3], place[2] + 1), own, -math.inf) if is_causal else own

    weights = (safe_softmax if masks else softmax)(computed(dots.shape, dtype, (dots, *masks), score), [3])
    mixed = matmul(cast(weights, v.dtype), _for_each_head(v, q), dtype)
    return [cast(mixed, outs[0].dtype), *[None] * (len(outs) - 1)]


def _for_each_head(x: Value, q: Value) -> Value:
    """Several heads of the queries may share one of `x`."""
    x = broadcast(x, (q.shape[0], *x.shape[1:]))
    if x.shape[1] == q.shape[1]:
        return x
    members = quotient(q.shape[1], x.shape[1]) or q.shape[1] // x.shape[1]
    return view(x, (*q.shape[:2], *x.shape[2:]), lambda at: [at[0], at[1] // members, *at[2:]], repeats=True)


converts(FUSED[0])(_attention)


@converts(FUSED[1])
def _flash(
    outs: Sequence[Like],
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    is_causal: bool,
    *_: Any,
    **options: Any,
) -> list[Value | None]:
    if is_causal and q.shape[2] != k.shape[2]:
        raise Unsupported("its mask is aligned with the last key")
    return _attention(outs, q, k, v, dropout, is_causal, **options)


@converts(*FUSED[2:])
def _with_bias(
    outs: Sequence[Like],
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    _: bool,
    *rest: Any,
    **options: Any,
) -> list[Value | None]:
    return _attention(outs, q, k, v, rest[0], rest[1], attn_mask=bias, **options)
