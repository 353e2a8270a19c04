"""Operators in terms of others: PyTorch's decompositions, and those that it lacks or that suit kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from tunery_models.pytorch.operators.products import per_axis

aten = torch.ops.aten
Tensor = Any
# A search compares each key with all elements, if they are at most so many.
_MOST_COMPARED = 256


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, momentum: float, epsilon: float
) -> Any:
    """With fixed statistics it is one factor and one addend, which follow from the weights."""
    scale = torch.rsqrt(_wide(variance) + epsilon) * (1 if weight is None else _wide(weight))
    shift = (0 if bias is None else _wide(bias)) - _wide(mean) * scale
    along = [-1] + [1] * (x.ndim - 2)
    return (_wide(x) * scale.view(along) + shift.view(along)).to(x.dtype), None, None


def _convolution(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    strides: Any,
    margins: Any,
    gaps: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Tensor:
    """A transposed one is an ordinary one with channels for each phase of the stride, woven together."""
    rank = x.ndim - 2
    strides, margins, gaps, extra = (per_axis(given, rank) for given in (strides, margins, gaps, extra))
    steps = zip(x.shape[2:], weights.shape[2:], strides, gaps, margins, extra, strict=True)
    lengths = [(n - 1) * s + (k - 1) * d + 1 - 2 * m + e for n, k, s, d, m, e in steps]
    for axis, (stride, gap) in enumerate(zip(strides, gaps, strict=True), 2):
        if stride > 1 and gap > 1:
            weights, gaps[axis - 2] = _spread(weights, axis, gap), 1
    # Phase p of the output takes tap p, and every stride-th one from there.
    taps = [-(-k // s) for k, s in zip(weights.shape[2:], strides, strict=True)]
    widths = [(0, t * s - k) for t, s, k in zip(taps, strides, weights.shape[2:], strict=True)]
    phased = _padded(weights, widths).reshape(groups, -1, weights.shape[1], *_woven(taps, strides))
    of_taps, of_phases = list(range(3, 3 + 2 * rank, 2)), list(range(4, 4 + 2 * rank, 2))
    phased = phased.flip(of_taps).permute(0, 2, *of_phases, 1, *of_taps).contiguous().flatten(0, rank + 1)
    places, edges, kept = [], [], []
    for n, length, count, stride, gap, margin in zip(
        x.shape[2:], lengths, taps, strides, gaps, margins, strict=True
    ):
        skipped, first = divmod(margin, stride)
        places.append((first + length + stride - 1) // stride)
        edges.append(((count - 1) * gap - skipped, places[-1] + skipped - n))
        kept.append(slice(first, first + length))
    phases = math.prod(strides)
    each = bias if bias is None or phases == 1 else bias[:, None].expand(-1, phases).reshape(-1)
    sums = aten.convolution(_padded(x, edges), phased, each, [1], [0], gaps, False, [0], groups)
    if phases == 1:
        return sums
    order = _woven(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))
    woven = sums.unflatten(1, (-1, *strides)).permute(0, 1, *order)
    whole = woven.reshape(*woven.shape[:2], *(p * s for p, s in zip(places, strides, strict=True)))
    return whole[(..., *kept)]


def _woven(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [x for pair in zip(first, second, strict=True) for x in pair]


def _padded(x: Tensor, widths: Sequence[tuple[Any, Any]]) -> Tensor:
    return aten.constant_pad_nd(x, [n for pair in reversed(widths) for n in pair])


def _spread(weights: Tensor, axis: int, gap: int) -> Tensor:
    """With zeros between its taps."""
    apart = _padded(weights.unsqueeze(axis + 1), [(0, gap - 1), *[(0, 0)] * (weights.ndim - axis - 1)])
    return apart.flatten(axis, axis + 1).narrow(axis, 0, (weights.shape[axis] - 1) * gap + 1)


def _heads_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    width: int,
    heads: int,
    weight_in: Tensor,
    bias_in: Tensor,
    weight_out: Tensor,
    bias_out: Tensor,
    mask: Tensor = None,
    needs_weights: bool = True,
    averages: bool = True,
    mask_kind: int | None = None,
) -> Any:
    """The fast path of `nn.MultiheadAttention`. Its mask hides what is not zero."""
    parts = zip((q, k, v), weight_in.chunk(3), bias_in.chunk(3), strict=True)
    q, k, v = (functional.linear(*own).unflatten(-1, (heads, -1)).transpose(1, 2) for own in parts)
    scores = _wide(q) @ _wide(k).transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_kind == 1 and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden != 0, -math.inf)
    weights = scores.softmax(-1).to(v.dtype)
    mixed = functional.linear((weights @ v).transpose(1, 2).flatten(2), weight_out, bias_out)
    return mixed, (weights.mean(1) if averages else weights) if needs_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *given: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (uses_gelu, norms_first, epsilon) = given[:4], given[4:7]
    first_norm, second_norm, up, down = (given[at : at + 2] for at in (7, 9, 11, 13))
    mask, mask_kind = (*given[15:], None, None)[:2]

    def attended(x: Tensor) -> Tensor:
        operands: Any = (x, x, x, width, heads, *projections, mask, False, True, mask_kind)
        return _heads_attention(*operands)[0]

    def fed(x: Tensor) -> Tensor:
        return functional.linear(
            (functional.gelu if uses_gelu else torch.relu)(functional.linear(x, *up)), *down
        )

    for block, own in (attended, first_norm), (fed, second_norm):
        norm = functools.partial(
            functional.layer_norm, normalized_shape=[width], weight=own[0], bias=own[1], eps=epsilon
        )
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x


def _batch_sum(addend: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return aten.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _bilinear(x: Tensor, weight: Tensor, y: Tensor, *axes: Any) -> Any:
    if [list(own) for own in axes[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    halfway = (x @ weight.transpose(0, 1).flatten(1)).unflatten(1, (weight.shape[0], weight.shape[2]))
    return (halfway * y[:, None]).sum(2)


def _distances(x: Tensor, y: Tensor, order: float, mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


def _is_short(size: Any) -> bool:
    return statically_known_true(size <= _MOST_COMPARED)


def _is_in(x: Tensor, among: Tensor, assume_unique: bool = False, invert: bool = False) -> Any:
    if not _is_short(among.numel()):
        return NotImplemented
    found = (x.unsqueeze(-1) == among.flatten()).any(-1) if x.ndim else (x.view(1) == among.flatten()).any()
    return ~found if invert else found


def _places_in_order(
    ordered: Tensor,
    x: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor = None,
) -> Any:
    """It counts the elements that come first, so it needs no `sorter`. A NaN comes last."""
    if not _is_short(ordered.shape[-1]) or ordered.dtype != x.dtype:
        return NotImplemented
    rows, keys = ordered if ordered.ndim == 1 else ordered.unsqueeze(-2), x.unsqueeze(-1)
    is_before = (rows <= keys if right or side == "right" else rows < keys) | (keys != keys)
    return is_before.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().index_select(0, places).view(x.shape), x)


def _scatter_mean(
    x: Tensor, axis: int, index: Tensor, new: Tensor, how: str, include_self: bool = True
) -> Any:
    """The converter takes every other reduction."""
    if how != "mean":
        return NotImplemented
    sums = aten.scatter_reduce(x, axis, index, new, "sum", include_self=include_self)
    counts = torch.full_like(x, include_self, dtype=torch.int32)
    counts = counts.scatter_add(axis, index, torch.ones_like(index, dtype=torch.int32)).clamp(min=1)
    return torch.div(sums, counts, rounding_mode=None if x.is_floating_point() else "floor").to(x.dtype)


def _index_reduce(x: Tensor, axis: int, index: Tensor, new: Tensor, how: str, **options: Any) -> Tensor:
    along = [-1 if own == axis % new.ndim else 1 for own in range(new.ndim)]
    return aten.scatter_reduce(x, axis, index.long().view(along).expand(new.shape), new, how, **options)


def _segments(starts: Tensor, length: Any) -> Tensor:
    """For each of so many places, the number of the last segment that starts there or earlier."""
    marks = starts.new_zeros(length + 1).index_add(0, starts, torch.ones_like(starts))
    return marks[:length].cumsum(0) - 1


def _repeated_places(times: Tensor, output_size: Any = None) -> Any:
    if output_size is None:
        return NotImplemented
    ends = times.cumsum(0)
    return _segments(torch.cat([ends.new_zeros(1), ends]), output_size).to(times.dtype)


def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradients: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    factors: Tensor = None,
    has_end: bool = False,
    padding: int = -1,
) -> Any:
    """The modes are the sum, the mean and the maximum. Padding goes to one more bag, which is dropped."""
    count, bags = offsets.shape[0] - has_end, _segments(offsets, indices.shape[0])
    if padding >= 0:
        bags = torch.where(indices == padding, count, bags)
    rows = _wide(aten.embedding(table, indices))
    rows = rows if factors is None else rows * factors[:, None]
    zeros = rows.new_zeros(count + 1, table.shape[1])
    if mode == 2:
        joined = _index_reduce(zeros, 0, bags, rows, "amax", include_self=False)
    else:
        joined = zeros.index_add(0, bags, rows)
    if mode == 1:
        joined = (
            joined / bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags)).clamp(min=1)[:, None]
        )
    return joined[:count].to(table.dtype), None, None, None


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    own = {
        aten.convolution.default: _convolution,
        aten._native_batch_norm_legit_no_training.default: _batch_norm,
        aten._native_multi_head_attention.default: _heads_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
        aten.addbmm.default: _batch_sum,
        aten._trilinear.default: _bilinear,
        aten._cdist_forward.default: _distances,
        aten.isin.Tensor_Tensor: _is_in,
        aten.searchsorted.Tensor: _places_in_order,
        aten.masked_scatter.default: _masked_scatter,
        aten.scatter_reduce.two: _scatter_mean,
        aten.index_reduce.default: _index_reduce,
        aten.repeat_interleave.Tensor: _repeated_places,
        aten._embedding_bag.default: _embedding_bag,
        aten._embedding_bag_forward_only.default: _embedding_bag,
        aten.dot.default: lambda x, y: aten.mm(x[None], y[:, None])[0, 0],
        aten.mv.default: lambda x, y: aten.mm(x, y[:, None])[:, 0],
    }
    return {**decomposition_table, **dict(core_aten_decompositions().items()), **own}


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    return _table().get(operator) or (operator.decompose if operator._can_decompose() else None)
