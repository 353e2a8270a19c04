"""The formula for one element, as a tree of pieces of TVMScript."""

import math
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from tunery_core.halves import HALVES
from tunery_core.ir import is_float, numpy_dtype
from tunery_models.pytorch.loops.indices import Axis, Datum, Index, Part
from tunery_models.pytorch.loops.sizes import Size, at_least

_FOLDED = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
_ADD, _SUB, _MUL = (f"T.{node}({{}}, {{}})" for node in ("Add", "Sub", "Mul"))


@dataclass(eq=False)
class Access:
    """An element of the memory of `value`, seen in this shape."""

    value: Any
    shape: list[Size]
    indices: list[Index]


@dataclass(frozen=True, eq=False)
class Scalar:
    """`form` has a pair of braces for each part. An operand that is a number takes the other's dtype."""

    form: str
    dtype: str
    parts: tuple["Scalar | Index | Access", ...] = ()
    # Of a constant.
    number: float | int | bool | None = None

    def to(self, dtype: str) -> "Scalar":
        """As PyTorch converts."""
        if dtype == self.dtype:
            return self
        if self.number is not None and (is_float(dtype) or math.isfinite(self.number)):
            return number(self.number, dtype)
        if dtype == "bool":
            return self.widened().differs(0)
        if "float32" not in (self.dtype, dtype) and not {self.dtype, dtype}.isdisjoint(HALVES):
            return self.to("float32").to(dtype)
        if is_float(self.dtype) and dtype in ("uint8", "int8", "int16"):
            return self.to("int64").to(dtype)
        return Scalar(f'T.Cast("{dtype}", {{}})', dtype, (self,))

    def widened(self) -> "Scalar":
        return self.to(wide(self.dtype))

    def _with(self, node: str, other: Any, dtype: str | None = None, turned: bool = False) -> "Scalar":
        """By the node's name, since TVM's operators would fold what has the type of an index."""
        first, second = (self, like(other, self.dtype))[:: -1 if turned else 1]
        if node in _FOLDED and is_float(self.dtype) and (respelled := _respelled(node, first, second)):
            return respelled
        return Scalar(f"T.{node}({{}}, {{}})", dtype or self.dtype, (first, second))

    def __add__(self, other: Any) -> "Scalar":
        return self._with("Or" if self.dtype == "bool" else "Add", other)

    def __radd__(self, other: Any) -> "Scalar":
        return self + other

    def __sub__(self, other: Any) -> "Scalar":
        return self._with("Sub", other)

    def __rsub__(self, other: Any) -> "Scalar":
        return self._with("Sub", other, turned=True)

    def __mul__(self, other: Any) -> "Scalar":
        return self._with("And" if self.dtype == "bool" else "Mul", other)

    def __rmul__(self, other: Any) -> "Scalar":
        return self * other

    def __truediv__(self, other: Any) -> "Scalar":
        """Integers are rounded toward zero."""
        return self._with("Div", other)

    def __rtruediv__(self, other: Any) -> "Scalar":
        return self._with("Div", other, turned=True)

    def __neg__(self) -> "Scalar":
        return self * -1 if is_float(self.dtype) else 0 - self

    def __and__(self, other: Any) -> "Scalar":
        return self._with("And" if self.dtype == "bool" else "bitwise_and", other)

    def __or__(self, other: Any) -> "Scalar":
        return self._with("Or" if self.dtype == "bool" else "bitwise_or", other)

    def __xor__(self, other: Any) -> "Scalar":
        return self._with("NE" if self.dtype == "bool" else "bitwise_xor", other)

    def __invert__(self) -> "Scalar":
        return call("Not" if self.dtype == "bool" else "bitwise_not", self)

    def __lt__(self, other: Any) -> "Scalar":
        return self._with("LT", other, "bool")

    def __le__(self, other: Any) -> "Scalar":
        return self._with("LE", other, "bool")

    def __gt__(self, other: Any) -> "Scalar":
        return self._with("LT", other, "bool", turned=True)

    def __ge__(self, other: Any) -> "Scalar":
        return self._with("LE", other, "bool", turned=True)

    def equals(self, other: Any) -> "Scalar":
        return self._with("EQ", other, "bool")

    def differs(self, other: Any) -> "Scalar":
        """A NaN differs from everything."""
        return ~self.equals(other) if is_float(self.dtype) else self._with("NE", other, "bool")

    def is_nan(self) -> "Scalar":
        return Scalar("T.isnan({})", "bool", (self,)) if is_float(self.dtype) else number(False, "bool")


def _respelled(node: str, first: Scalar, second: Scalar) -> Scalar | None:
    """TVM takes floats for real numbers: it drops `x * 0`, cancels terms, and refuses `x / 0`."""
    if first.number is not None and second.number is not None:
        with np.errstate(all="ignore"):
            return number(float(_FOLDED[node](np.float64(first.number), second.number)), first.dtype)
    if node == "Div" and second.number == 0:
        return first * math.copysign(math.inf, second.number)
    if node == "Mul" and 0 in (first.number, second.number):
        return call("fma", first, second, -0.0)
    if node in ("Add", "Sub"):
        sign = 1 if node == "Add" else -1
        if not set(_terms(first, 1)).isdisjoint(_terms(second, -sign)):
            return call("fma", second, sign, first)
    return None


def _terms(x: Scalar, sign: float) -> Iterator[tuple[Hashable, float]]:
    """Those of a sum, each with its sign and without its constant factor. All constants are alike."""
    parts = [part for part in x.parts if isinstance(part, Scalar)]
    if x.form in (_ADD, _SUB):
        yield from _terms(parts[0], sign)
        yield from _terms(parts[1], sign if x.form == _ADD else -sign)
    elif x.form == _MUL and parts[1].number is not None:
        yield from _terms(parts[0], math.copysign(1, sign * parts[1].number))
    elif x.number is None:
        yield _spelling(x), sign
    elif x.number:
        yield None, math.copysign(1, sign * x.number)


def _spelling(x: Scalar | Index | Access) -> Hashable:
    if isinstance(x, Scalar):
        return (x.form, *map(_spelling, x.parts))
    if isinstance(x, Access):
        return (x.value, *map(_spelling, x.indices))
    return x.offset, *((_spelling(a.scalar) if isinstance(a, Datum) else a, n) for a, n in x.terms)


def wrapped(x: Scalar) -> Scalar:
    """For a division. TVM assumes that signed products don't overflow, as those in a hash do."""
    parts = [part for part in x.parts if isinstance(part, Scalar)]
    if x.dtype not in ("int32", "int64") or not any(isinstance(part, Access) for part in walk(x)):
        return x
    if x.form.startswith("T.Cast") and parts:
        return wrapped(parts[0]).to(x.dtype)

    def multiplies(own: Any) -> bool:
        return bool(own.form == _MUL or (own.form in (_ADD, _SUB) and any(map(multiplies, own.parts))))

    def unsigned(own: Any) -> Scalar:
        if own.form in (_ADD, _SUB, _MUL):
            return Scalar(own.form, f"u{x.dtype}", tuple(map(unsigned, own.parts)))
        return reinterpreted(own, f"u{x.dtype}")

    return reinterpreted(unsigned(x), x.dtype) if multiplies(x) else x


def reinterpreted(x: Scalar, dtype: str) -> Scalar:
    return Scalar(f'T.reinterpret("{dtype}", {{}})', dtype, (x,))


def wide(dtype: str) -> str:
    """What arithmetic on it is done in."""
    return "float32" if dtype in HALVES else dtype


def number(value: float | int | bool, dtype: str) -> Scalar:
    with np.errstate(all="ignore"):
        held = np.asarray(value).astype(numpy_dtype(dtype))
    own = float(held) if is_float(dtype) else held.item()
    text = repr(own) if math.isfinite(own) else f'"{own}"'
    return Scalar(f"T.{dtype}({text})", dtype, number=own)


def like(value: Any, dtype: str) -> Scalar:
    """Of a scalar, a number or a size."""
    if isinstance(value, Scalar):
        return value.to(dtype)
    if isinstance(value, sympy.Expr):
        return position(Index((), value)).to(dtype)
    if not isinstance(value, int | float):
        raise TypeError(f"{type(value).__name__} is no real number")
    return number(value, dtype)


def position(index: Index, dtype: str = "int64") -> Scalar:
    return (
        Scalar(f'T.Cast("{dtype}", {{}})', dtype, (index,))
        if index.terms or not isinstance(index.offset, int)
        else number(index.offset, dtype)
    )


def call(function: str, *operands: Any) -> Scalar:
    dtype = next(x.dtype for x in operands if isinstance(x, Scalar))
    if dtype == "bool" and function in ("max", "min"):
        function = "Or" if function == "max" else "And"
    parts = tuple(like(x, dtype) for x in operands)
    numbers = [x.number for x in parts if x.number is not None and math.isfinite(x.number)]
    if function in ("max", "min") and len(numbers) == len(parts):
        return number(max(numbers) if function == "max" else min(numbers), dtype)
    form = f"T.{function}({', '.join(['{}'] * len(operands))})"
    return Scalar(form, dtype, parts)


def select(condition: Scalar, chosen: Any, other: Any, function: str = "Select") -> Scalar:
    dtype = next(x.dtype for x in (chosen, other) if isinstance(x, Scalar))
    arms = like(chosen, dtype), like(other, dtype)
    if condition.number is not None:
        return arms[not condition.number]
    return Scalar(f"T.{function}({{}}, {{}}, {{}})", dtype, (condition, *arms))


def guarded(condition: Scalar, chosen: Any, other: Any) -> Scalar:
    """For arms whose loads are inside their tensors only where they are chosen."""
    return select(condition, chosen, other, "if_then_else")


def below(low: Index, high: Index) -> Scalar:
    """`low < high`, as a constant where the loops decide it."""
    if (bounds := (high - low).bounds) and (at_least(bounds[0], 1) or at_least(0, bounds[1])):
        return number(at_least(bounds[0], 1), "bool")
    return Scalar("({} < {})", "bool", (low, high))


def all_of(*conditions: Scalar) -> Scalar:
    undecided = [x for x in conditions if x.number is None]
    if not undecided or any(x.number is False for x in conditions):
        return number(all(x.number is not False for x in conditions), "bool")
    return undecided[0] if len(undecided) == 1 else undecided[0] & all_of(*undecided[1:])


def between(start: Size, index: Index, stop: Size) -> Scalar:
    return all_of(below(Index() + start - 1, index), below(index, Index() + stop))


def walk(root: Scalar | Index | Access) -> Iterator[Scalar | Index | Access | Axis]:
    """Every occurrence of everything under it, but for an `Axis` that is an access's whole index."""
    yield root
    if isinstance(root, Scalar):
        for part in root.parts:
            yield from walk(part)
    elif isinstance(root, Access):
        for index in root.indices:
            if index.axis is None:
                yield from walk(index)
    else:
        for atom, _ in root.terms:
            if isinstance(atom, Part | Datum):
                yield from walk(atom.index if isinstance(atom, Part) else atom.scalar)
            else:
                yield atom
