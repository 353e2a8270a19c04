"""Sizes: integers, or SymPy's expressions in PyTorch's symbols."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]


def tidy(size: Size) -> Size:
    """One spelling for equal polynomials, so that `==` compares them."""
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(4096)
def _expanded(size: Size) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def count(shape: Iterable[Size]) -> Size:
    return tidy(math.prod(shape))


def strides_of(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """Of a dense tensor. `order` has its axes, the outermost first."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, tidy(step * shape[axis])
    return tuple(strides)


def at_least(size: Size, least: Size) -> bool:
    """Whether that is so for all sizes. False also means unknown."""
    difference = tidy(size - least)
    return difference >= 0 if isinstance(difference, int) else _never_negative(difference)


@functools.lru_cache(4096)
def _never_negative(size: Size) -> bool:
    shifted = {s: sympy.Dummy(integer=True, nonnegative=True) + 1 for s in size.free_symbols if s.is_positive}
    return bool(size.is_nonnegative or (size.is_polynomial() and tidy(size.xreplace(shifted)).is_nonnegative))


def quotient(size: Size, by: Size) -> Size | None:
    """None unless it divides at all sizes."""
    if isinstance(size, int) and isinstance(by, int):
        return size // by if by and size % by == 0 else None
    return _quotient(size, by)


@functools.lru_cache(4096)
def _quotient(size: Size, by: Size) -> Size | None:
    if size in (by, 0):
        return int(size != 0)
    opaque = {f: sympy.Dummy() for x in (size, by) for f in sympy.sympify(x).atoms(sympy.Function)}
    ratio = sympy.cancel(sympy.sympify(size).xreplace(opaque) / sympy.sympify(by).xreplace(opaque))
    is_whole = ratio.is_polynomial() and all(
        c.is_Integer for c in ratio.expand().as_coefficients_dict().values()
    )
    return tidy(ratio.xreplace({dummy: f for f, dummy in opaque.items()})) if is_whole else None


def value_at(size: Size, symbols: Mapping[Any, int]) -> int:
    if isinstance(size, int):
        return size
    return int(size.xreplace({s: sympy.Integer(symbols[s]) for s in size.free_symbols}))
