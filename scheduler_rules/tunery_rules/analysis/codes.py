"""Finds the small integers in an operand: how many bits they take, and what is added to them."""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from tvm import ir, tirx

from tunery_core.intervals import Interval
from tunery_core.ir import (
    call_name,
    constant,
    dtype_of,
    find,
    is_float,
    itemsize,
    loads,
    numpy_dtype,
    replaced,
    scalars,
)
from tunery_core.nodes import Expr, Var

_ZERO = tirx.const(0, "int32")
_MONOTONIC: dict[type, Callable[[int, int], int]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: min,
    tirx.Max: max,
}


@dataclass(frozen=True, eq=False)
class Codes:
    """Integers of at most 8 bits. An integer operand is `code + offset`, with one int32 offset to a group."""

    code: Expr
    low: int
    high: int
    offset: Expr = _ZERO

    @property
    def bits(self) -> int:
        """That hold `code - low`: 1, 2, 4 or 8."""
        return next(bits for bits in (1, 2, 4, 8) if self.high - self.low < 1 << bits)


def is_integer(expr: Expr) -> bool:
    return "int" in dtype_of(expr)


def range_of(expr: Expr) -> Interval:
    """Of an integer, whatever the data. Never too narrow."""
    return _unwrapped(expr) or _limits(expr)


def codes_within(value: Expr, fine: Collection[Var]) -> Codes | None:
    """The narrowest integer through which alone `value` depends on the `fine` variables."""
    parts = (node for node in find(value, ir.Expr) if not isinstance(node, Var) and _uses(node, fine))
    found = (codes for node in parts if (codes := _plain(node)))
    only = (x for x in found if not _uses(replaced(value, x.code, tirx.Var("code", x.code.ty)), fine))
    return min(only, key=lambda codes: codes.bits, default=None)


def integer_codes(value: Expr, fine: Collection[Var]) -> Codes | None:
    """For an integer, which counts modulo 2^32. The offset uses none of the `fine` variables."""
    inner = None
    if itemsize(value) >= 4 or _unwrapped(value):
        if isinstance(value, tirx.Cast) and is_integer(value.value):
            # The operand of a widening cast must not have wrapped, which the next call sees to.
            inner = integer_codes(value.value, fine)
        elif isinstance(value, tirx.Add | tirx.Sub):
            own, other = value.a, value.b
            if isinstance(value, tirx.Add) and _uses(other, fine):
                own, other = other, own
            if not _uses(other, fine) and (inner := integer_codes(own, fine)):
                shift = operator.add if isinstance(value, tirx.Add) else operator.sub
                inner = replace(inner, offset=shift(inner.offset, other.astype("int32")))
    return inner or _plain(value)


def as_integer(value: Expr) -> Expr | None:
    """The int32 that a float always equals, if there is one."""
    found = None
    if isinstance(value, tirx.FloatImm) and abs(value.value) < 2**24 and value.value.is_integer():
        found = tirx.const(int(value.value), "int32")
    elif isinstance(value, tirx.Cast) and is_integer(value.value):
        found = value.value.astype("int32") if max(map(abs, range_of(value.value))) < 2**24 else None
    elif isinstance(value, tirx.Cast) and is_float(dtype_of(value.value)):
        found = as_integer(value.value)
    elif isinstance(value, tirx.Add | tirx.Sub):
        a, b = as_integer(value.a), as_integer(value.b)
        found = None if a is None or b is None else type(value)(a, b)
    exact = 2 << ml_dtypes.finfo(numpy_dtype(dtype_of(value))).nmant
    return found if found is not None and max(map(abs, range_of(found))) <= exact else None


def _plain(value: Expr) -> Codes | None:
    if not (is_integer(value) and loads(value)):
        return None
    low, high = range_of(value)
    return Codes(value, low, high) if high - low < 256 and max(-low, high) < 2**16 else None


def _uses(expr: Expr, variables: Collection[Var]) -> bool:
    return not set(variables).isdisjoint(scalars(expr))


def _limits(expr: Expr) -> Interval:
    if dtype_of(expr) == "bool":
        return 0, 1
    limits = np.iinfo(dtype_of(expr))
    return int(limits.min), int(limits.max)


def _unwrapped(expr: Expr) -> Interval | None:
    """None where it may wrap around, or nothing is known."""
    found, (least, most) = _ideal(expr), _limits(expr)
    return found if found and least <= found[0] and found[1] <= most else None


def _ideal(expr: Expr) -> Interval | None:
    if isinstance(expr, tirx.IntImm):
        return expr.value, expr.value
    if isinstance(expr, tirx.Cast):
        return None if is_float(dtype_of(expr.value)) else range_of(expr.value)
    if isinstance(expr, tirx.Select) or call_name(expr) == "if_then_else":
        arms = (expr.true_value, expr.false_value) if isinstance(expr, tirx.Select) else expr.args[1:]
        ends = [end for arm in arms for end in range_of(arm)]
        return min(ends), max(ends)
    if type(expr) in _MONOTONIC:
        corners = [_MONOTONIC[type(expr)](a, b) for a in range_of(expr.a) for b in range_of(expr.b)]
        return min(corners), max(corners)
    if isinstance(expr, tirx.BitwiseAnd):
        masks = [high for low, high in (range_of(expr.a), range_of(expr.b)) if low >= 0]
        return (0, min(masks)) if masks else None
    if isinstance(expr, tirx.BitwiseOr | tirx.BitwiseXor):
        ends = [*range_of(expr.a), *range_of(expr.b)]
        return (0, (1 << max(ends).bit_length()) - 1) if min(ends) >= 0 else None
    if isinstance(expr, tirx.RShift):
        (low, high), shift = range_of(expr.a), constant(expr.b)
        return (min(low, 0), max(high, 0)) if shift is None or shift < 0 else (low >> shift, high >> shift)
    if isinstance(expr, tirx.FloorMod | tirx.FloorDiv) and (by := constant(expr.b) or 0) > 0:
        low, high = range_of(expr.a)
        return (0, by - 1) if isinstance(expr, tirx.FloorMod) else (low // by, high // by)
    if isinstance(expr, tirx.Mod) and (by := constant(expr.b) or 0) > 0:
        return 0 if range_of(expr.a)[0] >= 0 else 1 - by, by - 1
    if isinstance(expr, tirx.Div) and (by := constant(expr.b) or 0) > 0:
        low, high = range_of(expr.a)
        return low // by if low >= 0 else -(-low // by), high // by if high >= 0 else -(-high // by)
    return None
