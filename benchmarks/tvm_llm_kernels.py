"""The kernels that TVM's `relax.frontend.nn.llm` generates for a CPU, each with the arguments of a call."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import tvm
from tvm import tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import _decode_kernels as decode
from tvm.relax.frontend.nn.llm import _page_kernels as paging
from tvm.relax.frontend.nn.llm import _prefill_kernels as prefill
from tvm.relax.frontend.nn.llm import position_embedding as rope

from tunery_core.ir import roles, symbols
from tunery_core.nodes import PrimFunc
from tunery_core.tensors import Array

# The package has a function of this module's name.
tree = importlib.import_module("tvm.relax.frontend.nn.llm.tree_attn")

_PAGE, _THETA, _LAYERS = 16, 10_000.0, 2
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"factor": 4.0, "beta_fast": 32, "beta_slow": 1, "inv_theta_log_scale": 0.5 / math.log(_THETA)}
# TVM fails to generate its own split with `longrope`, so that scaling comes inside attention only.
_LONGROPE = {"rope_type": "longrope", "max_position_embeddings": 16384}
_SCALINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "gptj": {},
    "llama3": _LLAMA3,
    "llama4": _LLAMA3,
    "yarn": _YARN,
}


@dataclass(frozen=True)
class Model:
    """Each sequence of the batch has about `context` tokens in the cache, and `tokens` new ones."""

    query_heads: int
    heads: int
    width: int
    batch: int
    context: int
    tokens: int
    dtype: str


@dataclass(frozen=True, eq=False)
class Call:
    func: PrimFunc
    arguments: list[Any]

    @property
    def shape(self) -> dict[str, int]:
        sizes = {}
        for param, argument in zip(self.func.params, self.arguments, strict=True):
            is_array = tirx.is_buffer_var(param)
            sizes.update(zip(param.shape, argument.shape, strict=True) if is_array else [(param, argument)])
        return {symbol.name: sizes[symbol] for symbol in symbols(self.func)}

    @property
    def outputs(self) -> list[int]:
        written = roles(self.func)[1]
        return [position for position, param in enumerate(self.func.params) if param in written]

    def copies(self) -> list[Any]:
        """TVM's own tensors, which are aligned as its build wants."""
        return [tvm.runtime.tensor(x) if isinstance(x, np.ndarray) else x for x in self.arguments]


def calls(model: Model) -> dict[str, Callable[[], Call]]:
    def of(method: Callable[..., Call], *options: Any) -> Callable[[], Call]:
        return lambda: method(_Batch(model), *options)

    scalings = {name: {"rope_type": name, **own} for name, own in _SCALINGS.items()} | {"longrope": _LONGROPE}
    scalings = {name: own | {"original_max_position_embeddings": 4096} for name, own in scalings.items()}
    scalings["default"] = {}
    split = rope.llama_rope_with_position_map
    return {
        **{f"rope_{name}": of(_Batch.rope, split, scalings[name], 1) for name in _SCALINGS},
        "rope_half_width": of(_Batch.rope, split, {}, 2),
        "rope_interleaved": of(_Batch.rope, rope.llama4_rope_with_position_map, scalings["llama4"], 1),
        "rope_by_length": of(_Batch.rope_by_length, scalings["llama3"]),
        "append": of(_Batch.append),
        "append_mla": of(_Batch.append_mla),
        "debug_get": of(_Batch.debug_get),
        "debug_get_mla": of(_Batch.debug_get_mla),
        "copy_page": of(_Batch.copy_page),
        "compact": of(_Batch.compact),
        "merge_states": of(_Batch.merge_states),
        "decode": of(_Batch.decode, False, None),
        "decode_sliding": of(_Batch.decode, True, None),
        "decode_rope_longrope": of(_Batch.decode, False, scalings["longrope"]),
        "prefill_paged": of(_Batch.prefill_paged, False),
        "prefill_paged_sliding": of(_Batch.prefill_paged, True),
        "prefill_ragged": of(_Batch.prefill_ragged, None),
        "prefill_ragged_rope_yarn": of(_Batch.prefill_ragged, scalings["yarn"]),
        "tree": of(_Batch.tree),
        "tree_paged": of(_Batch.tree_paged),
    }


def _integers(values: Any) -> Array:
    return np.ascontiguousarray(values, "int32")


def _starts(lengths: Any) -> Array:
    return _integers([0, *np.cumsum(lengths)])


class _Batch:
    def __init__(self, model: Model) -> None:
        self._model, self._rng = model, np.random.default_rng(0)
        self._tokens = model.batch * model.tokens
        self._lengths = model.context - np.arange(model.batch)
        self._pages = -(-self._lengths // _PAGE)
        self._table = _integers(self._rng.permutation(self._pages.sum()))
        self._positions = _integers(np.tile(model.context + np.arange(model.tokens), model.batch))
        self._heads = model.heads, model.query_heads, model.width
        self._token_starts = _starts([model.tokens] * model.batch)
        self._offsets = _integers(np.zeros(model.batch))

    def rope(self, make: Callable[..., PrimFunc], scaling: dict[str, Any], parts: int) -> Call:
        m = self._model
        func = make(_THETA, 1.0, m.width, m.query_heads, m.heads, m.dtype, scaling, m.width // parts)
        qkv, *outputs = self._split()
        return Call(func, [qkv, self._positions, *outputs, 1])

    def rope_by_length(self, scaling: dict[str, Any]) -> Call:
        m = self._model
        arrays = [array.reshape(m.batch, m.tokens, *array.shape[1:]) for array in self._split()]
        qkv, length = nn.Tensor.placeholder(arrays[0].shape, m.dtype), tirx.Var("length", "int64")
        # Only the kernel is wanted. TVM refuses its own call of it, whose arguments are out of order.
        with mock.patch.object(rope.op, "tensor_ir_op", lambda func, *_, **__: func):
            func = rope.llama_rope(qkv, length, _THETA, 1.0, m.query_heads, m.heads, scaling)
        return Call(func, [*arrays, m.context])

    def append(self) -> Call:
        m = self._model
        func = paging._kv_cache_transpose_append(m.heads, m.width, m.dtype)
        return Call(func, [self._cache(), self._rows(m.heads), self._rows(m.heads), self._slots(unused=1)])

    def append_mla(self) -> Call:
        func = paging._kv_cache_transpose_append_mla(self._latent, self._model.dtype)
        return Call(
            func, [self._latent_cache(), self._reals(self._tokens, self._latent), self._slots(unused=1)]
        )

    def debug_get(self) -> Call:
        m = self._model
        keys, values = (self._reals(_LAYERS, self._tokens, m.heads, m.width) for _ in "kv")
        func = paging._kv_cache_debug_get_kv(_LAYERS, m.heads, m.width, m.dtype)
        return Call(func, [self._cache(), self._slots(), keys, values, 1])

    def debug_get_mla(self) -> Call:
        func = paging._kv_cache_debug_get_kv_mla(_LAYERS, self._latent, self._model.dtype)
        return Call(
            func, [self._latent_cache(), self._slots(), self._reals(_LAYERS, self._tokens, self._latent), 0]
        )

    def copy_page(self) -> Call:
        m = self._model
        return Call(paging._copy_single_page_cpu(m.heads, _PAGE, m.width, m.dtype), [self._cache(), 0, 2, 13])

    def compact(self) -> Call:
        m = self._model
        moves = _integers(
            [slots := self._slots(), np.roll(slots.reshape(m.batch, -1), 1, axis=1).reshape(-1)]
        )
        func = paging._compact_kv_copy_cpu(m.heads, m.width, m.dtype)
        return Call(func, [self._cache(), self._token_starts, moves, m.batch])

    def merge_states(self) -> Call:
        return Call(decode._merge_state_inplace_cpu(self._model.dtype), [*self._outputs(), *self._outputs()])

    def decode(self, sliding: bool, scaling: dict[str, Any] | None) -> Call:
        m = self._model
        func = decode._attention_decode_cpu(*self._heads, m.dtype, sliding, scaling or {})
        queries, *outputs = (x[: m.batch] for x in (self._rows(m.query_heads), *self._outputs()))
        arrays = [queries, *self._paged(sliding), self._offsets, _integers(self._lengths), *outputs]
        return Call(func, [*arrays, *self._numbers(scaling)])

    def prefill_paged(self, sliding: bool) -> Call:
        func = prefill._attention_prefill_cpu(*self._heads, self._model.dtype, sliding, {})
        return Call(func, [*self._paged_prefill(sliding), int(not sliding), *self._numbers()])

    def prefill_ragged(self, scaling: dict[str, Any] | None) -> Call:
        m = self._model
        func = prefill._attention_prefill_ragged_cpu(*self._heads, m.width, m.dtype, scaling or {})
        return Call(func, [*self._ragged(), self._offsets, *self._outputs(), 1, *self._numbers(scaling)])

    def tree(self) -> Call:
        func = tree.tree_attn_cpu(*self._heads, self._model.dtype, {})
        return Call(func, [*self._ragged(), *self._trees(), *self._outputs(), *self._numbers()])

    def tree_paged(self) -> Call:
        func = tree.tree_attn_with_paged_kv_cache_cpu(*self._heads, self._model.dtype, {})
        return Call(func, [*self._paged_prefill(False), *self._numbers(), *self._trees()])

    @functools.cached_property
    def _latent(self) -> int:
        return self._model.width * 9 // 2

    def _reals(self, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32).astype(self._model.dtype)

    def _rows(self, heads: int) -> Array:
        return self._reals(self._tokens, heads, self._model.width)

    def _split(self) -> list[Array]:
        m = self._model
        return [self._rows(heads) for heads in (m.query_heads + 2 * m.heads, m.query_heads, m.heads, m.heads)]

    def _cache(self) -> Array:
        return self._reals(len(self._table), 2, self._model.heads, _PAGE, self._model.width)

    def _latent_cache(self) -> Array:
        return self._reals(len(self._table), _PAGE, self._latent)

    def _slots(self, unused: int = 0) -> Array:
        slots = self._rng.permutation(len(self._table) * _PAGE)[: self._tokens]
        slots[:unused] = -1
        return _integers(slots)

    def _outputs(self) -> list[Array]:
        heads = self._model.query_heads
        return [self._rows(heads), self._rng.standard_normal((self._tokens, heads), np.float32)]

    def _numbers(self, scaling: dict[str, Any] | None = None) -> list[float]:
        """Whether RoPE is applied on the way, its scale and base, and the scale of the scores."""
        return [int(scaling is not None), 1.0, _THETA, self._model.width**-0.5]

    def _paged(self, sliding: bool) -> list[Array]:
        last = (self._lengths - 1) % _PAGE + 1
        # Then where the window begins, and how many tokens before it stay visible.
        lengths = [last, np.full_like(last, 7), np.full_like(last, 4)] if sliding else last
        return [self._cache(), _starts(self._pages), self._table, _integers(lengths)]

    def _paged_prefill(self, sliding: bool) -> list[Array]:
        queries = self._rows(self._model.query_heads), self._token_starts
        return [*queries, *self._paged(sliding), self._offsets, self._positions, *self._outputs()]

    def _ragged(self) -> list[Array]:
        m, starts = self._model, self._token_starts
        return [
            self._rows(m.query_heads),
            starts,
            self._rows(m.heads),
            self._rows(m.heads),
            starts,
            self._positions,
        ]

    def _trees(self) -> list[Array]:
        """A root with two chains below it. Each token has its place, and where its subtree ends."""
        count = self._model.tokens
        order = [(n, count // 2 if 0 < n < count // 2 else count) for n in range(count)]
        return [self._token_starts, _integers(order * self._model.batch)]
