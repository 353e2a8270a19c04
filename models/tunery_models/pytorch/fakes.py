"""What PyTorch's fake tensors say of a value's sizes and memory. Nothing here adds a guard."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import Max

from tunery_core.script.allowlist import DTYPES
from tunery_models.pytorch.loops.sizes import Shape, Size, strides_of, tidy
from tunery_models.pytorch.loops.values import Like, Unsupported


def size_of(size: Any) -> Size:
    if not isinstance(size, torch.SymInt):
        return size
    if free_unbacked_symbols(size):
        raise Unsupported("data decides one of its sizes")
    return tidy(sympy.sympify(size.node.expr))


def guess(size: Any) -> int:
    """At the sizes that were traced."""
    return (
        int(size.node.shape_env.optimization_hint(size.node.expr)) if isinstance(size, torch.SymInt) else size
    )


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def like_of(tensor: Any) -> Like:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise Unsupported("one of its tensors is sparse, nested or lazily negated")
    if dtype_of(tensor) not in DTYPES:
        raise Unsupported(f"one of its tensors holds {dtype_of(tensor)}")
    return Like(tuple(map(size_of, tensor.shape)), dtype_of(tensor))


def strides(tensor: Any) -> Shape:
    return tuple(map(size_of, tensor.stride()))


def order_of(tensor: Any) -> tuple[int, ...]:
    """Its axes by their strides. Those of one element, whose strides mean nothing, stay where they are."""
    long = [axis for axis, n in enumerate(tensor.shape) if size_of(n) != 1]
    by_stride = iter(sorted(long, key=lambda axis: -guess(tensor.stride(axis))))
    return tuple(next(by_stride) if axis in long else axis for axis in range(tensor.ndim))


def is_dense(shape: Shape, own: Shape, order: tuple[int, ...]) -> bool:
    def plain(stride: Size) -> Size:
        # PyTorch keeps a stride at 1 or more, which matters only where there is no element.
        return stride if isinstance(stride, int) else tidy(stride.replace(_is_floored, lambda x: x.args[1]))

    return all(n == 1 or plain(a) == b for n, a, b in zip(shape, own, strides_of(shape, order), strict=True))


def _is_floored(size: Size) -> bool:
    return isinstance(size, Max | sympy.Max) and len(size.args) == 2 and size.args[0] == 1
