"""What PyTorch's fake tensors say of a value's sizes and memory. Nothing here adds a guard."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._sympy.functions import Max

from tunery_core.script.allowlist import DTYPES, MATH
from tunery_models.pytorch.loops.scalars import Scalar, call, like
from tunery_models.pytorch.loops.sizes import Shape, Size, strides_of, tidy
from tunery_models.pytorch.loops.values import Like, Unsupported

# By the name of its class in PyTorch's expressions.
_OF_REALS: dict[str, Callable[..., Scalar]] = {
    "ToFloat": lambda x: x,
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    "Max": lambda *operands: functools.reduce(functools.partial(call, "max"), operands),
    "Min": lambda *operands: functools.reduce(functools.partial(call, "min"), operands),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "FloatPow"), functools.partial(call, "pow")),
    **{f"OpaqueUnaryFn_{name}": functools.partial(call, name) for name in MATH},
}


def size_of(size: Any) -> Size:
    if not isinstance(size, torch.SymInt):
        return size
    if free_unbacked_symbols(size):
        raise Unsupported("data decides one of its sizes")
    # A guard may say so without changing its spelling, and an axis of one element is broadcast.
    if size.node.hint == 1 and statically_known_true(size == 1):
        return 1
    return tidy(sympy.sympify(size.node.expr))


def number_of(number: Any) -> Any:
    """A float that follows from sizes becomes a formula. For one that can't be had, it gives the reason."""
    if isinstance(number, torch.SymFloat):
        try:
            return _real(number.node.expr)
        except Unsupported as why:
            return why
    return (
        Unsupported("it takes a dynamic truth value")
        if isinstance(number, torch.SymBool)
        else size_of(number)
    )


def _real(number: sympy.Expr) -> Scalar:
    if number.is_Number:
        return like(float(number), "float64")
    if free_unbacked_symbols(number) or not all(symbol.is_integer for symbol in number.free_symbols):
        raise Unsupported("it takes a number that is known only as it runs")
    if function := _OF_REALS.get(type(number).__name__):
        return function(*map(_real, number.args))
    if not number.is_integer:
        raise Unsupported(f"it takes the number {number}")
    return like(tidy(number), "float64")


def may_be_equal(first: Shape, second: Shape) -> bool:
    """Equal sizes may be spelled differently."""
    pairs = zip(first, second, strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(first) == len(second) and not differs


def spelling(fake: Any) -> list[Any]:
    """Of the sizes in a tensor or a number, as PyTorch has them now."""
    sizes = fake.shape if isinstance(fake, torch.Tensor) else [fake]
    return [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]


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
