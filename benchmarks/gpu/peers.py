"""Each workload in PyTorch, by the fastest stock operator for it. A peer takes the inputs, in order."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _int4(a: Tensor, packed: Tensor, scale: Tensor, shifts: Tensor) -> Tensor:
    nibbles = ((packed[:, :, None] >> shifts) & 15).view(*scale.shape, -1)
    return functional.linear(a, ((nibbles.to(a.dtype) - 7) * scale[:, :, None]).flatten(1))


def _with_shifts(a: Tensor, packed: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    return a, packed, scale, torch.arange(0, 32, 4, dtype=torch.int32, device=a.device)


def _fused_int4(a: Tensor, packed: Tensor, scale: Tensor) -> Callable[[], Tensor]:
    """On a GPU it takes bfloat16 only. A weight is `(code - 8) * scale + zero`."""
    a, scale, shifts = a.bfloat16(), scale.bfloat16().T, _with_shifts(a, packed, scale)[-1]
    codes, k = ((packed[:, :, None] >> shifts) & 15).flatten(1), a.shape[1]
    groups = k // len(scale), torch.stack([scale, scale], 2).contiguous()
    if not a.is_cuda:
        weights = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        return functools.partial(torch._weight_int4pack_mm_for_cpu, a, weights, *groups)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
    weights = torch._convert_weight_to_int4pack(pairs, math.gcd(8, k // 16))
    return functools.partial(torch._weight_int4pack_mm, a, weights, *groups)


def _fp8(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Fast accumulation would never add the tensor cores' short sums into float32."""
    scales = rows[:, None], columns[None]
    return torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=False)


def _channels_last(a: Tensor) -> Tensor:
    return a.permute(0, 3, 1, 2)


def _with_packed_filter(a: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    return _channels_last(a), w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return functional.scaled_dot_product_attention(
        q[None], k[None], v[None], is_causal=causal, enable_gqa=True
    )[0]


def _gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate), inplace=True).mul_(functional.linear(x, up))


# The CPU's benchmark has them too.
LLM: dict[str, Callable[..., Tensor]] = {
    f"{name}_{dtype}": peer
    for name, peer in (
        ("attention_prefill", functools.partial(_attention, causal=True)),
        ("attention_decode", functools.partial(_attention, causal=False)),
        ("swiglu", _gated),
    )
    for dtype in ("f16", "f32")
}
_LINEAR = ("bf16", "f16_dynamic", "f16_nt", "f16_ragged", "f16_skinny")

PEERS: dict[str, Callable[..., Tensor]] = {
    "add_relu": lambda a, b: (a + b).relu_(),
    "argmax_rows": lambda a: a.argmax(1),
    "batch_matmul_f16": lambda a, b: torch.bmm(a, b.mT),
    "conv2d_f16": lambda a, w: functional.conv2d(a, w, padding=1).permute(0, 2, 3, 1),
    "gemv_int4": _int4,
    "gemv_nn": lambda a, b: a @ b,
    "gemv_nt": lambda a, b: functional.linear(a, b),
    "layer_norm": lambda a, gain, bias: functional.layer_norm(a, gain.shape, gain, bias, 1e-5),
    **{f"matmul_{kind}": lambda a, b: functional.linear(a, b) for kind in _LINEAR},
    "matmul_f16_bias_silu": lambda a, b, bias: functional.silu(functional.linear(a, b, bias), inplace=True),
    "matmul_f16_nn": lambda a, b: a @ b,
    "matmul_f32": lambda a, b: a @ b,
    "matmul_fp8": _fp8,
    "matmul_int4": _int4,
    "matmul_int8": lambda a, b: torch._int_mm(a, b.T),
    "max_pool": lambda a: functional.max_pool2d(a, 3, stride=2, padding=1).permute(0, 2, 3, 1),
    "max_rows_prime": lambda a: a.amax(1),
    "rms_norm": lambda a, w: functional.rms_norm(a, w.shape, w, 1e-6),
    "softmax": lambda a: a.softmax(1),
    "sum_all": lambda a: a.sum(),
    "sum_columns": lambda a: a.sum(0),
    "sum_rows": lambda a: a.sum(1),
    "transpose": lambda a: a.T.contiguous(),
    **LLM,
}

# What a model would do once, when it loads. It is not timed.
AHEAD: dict[str, Callable[..., tuple[Any, ...]]] = {
    "conv2d_f16": _with_packed_filter,
    "gemv_int4": _with_shifts,
    "matmul_int4": _with_shifts,
    "max_pool": lambda a: (_channels_last(a),),
}

# Eager PyTorch's own kernels for packed weights, where `PEERS` has the formula for `torch.compile`.
# Each packs the inputs, which is not timed, and returns the call.
FUSED: dict[str, Callable[..., Callable[[], Tensor]]] = {"gemv_int4": _fused_int4, "matmul_int4": _fused_int4}
