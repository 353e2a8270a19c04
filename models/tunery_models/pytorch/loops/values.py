"""A tensor as the formula for its elements. Nothing is stored until the plan says so."""

import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from tunery_core.ir import is_float, numpy_dtype
from tunery_models.pytorch.loops.indices import Index, raveled, unraveled
from tunery_models.pytorch.loops.scalars import Scalar, all_of, between, call, guarded, like, number, walk
from tunery_models.pytorch.loops.sizes import Shape, Size, count, quotient, tidy

Place = Sequence[Index]
Read = Callable[["Value", Place], Scalar]
# Of a reader and a place. In a reduction the place has the result's indices, and then the term's.
Element = Callable[[Read, Place], Scalar]

# A formula that reads no memory is worked out wherever it is needed, if it has at most so many parts.
_FREE_PARTS = 48
_PLAIN = (
    *("T.Cast", "T.Add", "T.Sub", "T.Mul", "T.fma", "T.Select", "T.if_then_else", "T.min", "T.max"),
    *("T.Not", "T.And", "T.Or", "T.LT", "T.LE", "T.EQ", "T.NE", "(", "{}"),
)
_NUMBERS = itertools.count()


def next_number() -> int:
    """It is above those of all values so far."""
    return next(_NUMBERS)


class Unsupported(Exception):
    """Says why an operator can't become loops."""


class Kind(enum.Enum):
    # An input, or a constant.
    GIVEN = enum.auto()
    # It only picks elements of its operand.
    VIEW = enum.auto()
    # The same elements, which PyTorch would hold in other memory.
    COPY = enum.auto()
    POINTWISE = enum.auto()
    # The padding of a window's operand, which is written in that window's kernel.
    PADDING = enum.auto()
    REDUCTION = enum.auto()
    POOLING = enum.auto()
    MATMUL = enum.auto()
    CONVOLUTION = enum.auto()
    # It changes some elements of its first operand, in that one's memory.
    UPDATE = enum.auto()
    # A result of a kernel that has a script of its own.
    ROUTINE = enum.auto()


@dataclass(frozen=True)
class Like:
    """What PyTorch says that a result is."""

    shape: Shape
    dtype: str


@dataclass(frozen=True, eq=False)
class Routine:
    """Its parameters are a dense operand and its results. A symbolic size is `n` and its axis's number."""

    name: str
    script: str
    # Of each parameter, and then of each result.
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]


@dataclass(eq=False)
class Value:
    kind: Kind
    shape: Shape
    dtype: str
    # One that is read several times for each of its elements is here twice.
    operands: tuple["Value", ...] = ()
    element: Element | None = None
    # The loops of a reduction's terms, or of an update.
    extents: Shape = ()
    # How a reduction or an update joins a term to what it has: "sum", "prod", "max" or "min".
    reducer: str | None = None
    # Where each step of an update writes.
    target: Callable[[Read, Place], Place] | None = None
    routine: tuple[Routine, int] | None = None
    # Its axes as they lie in memory, the outermost first, if it is stored.
    order: tuple[int, ...] | None = None
    # Whether its element number i needs, of operands as large, only their element number i.
    aligned: bool = False
    # Whether it is as cheap to work out again as to load.
    transparent: bool = False
    # If it reads no memory, the number of its formula's parts.
    parts: int | None = None
    # Whether it is its operand with margins.
    pads: bool = False
    # Whether it must have memory of its own, in its own shape.
    stored: bool = False
    # How PyTorch would work it out ahead of the calls, if it follows from weights alone.
    recipe: Any = None
    # The operator that it belongs to.
    origin: Any = None
    number: int = field(default_factory=next_number, init=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return count(self.shape)

    @property
    def layout(self) -> tuple[int, ...]:
        return tuple(range(self.rank)) if self.order is None else self.order


def computed(shape: Sequence[Size], dtype: str, operands: Sequence[Value], element: Element) -> Value:
    """One that reads no memory and is short, such as a causal mask, is never stored."""
    value = Value(Kind.POINTWISE, tuple(shape), dtype, tuple(operands), element)
    if all(x.parts is not None for x in operands):
        value.parts = 4 + sum(x.parts or 0 for x in operands)
        value.transparent = value.parts <= _FREE_PARTS
        value.parts = value.parts if value.transparent else None
    return value


def full(shape: Sequence[Size], dtype: str, fill: Any) -> Value:
    element = like(fill, dtype)
    value = computed(shape, dtype, (), lambda read, place: element)
    value.parts = 1
    return value


def view(x: Value, shape: Sequence[Size], source: Callable[[Place], Place], repeats: bool = False) -> Value:
    """`source` gives the place in `x` of each element."""
    return Value(
        Kind.VIEW,
        tuple(shape),
        x.dtype,
        (x, x) if repeats else (x,),
        lambda read, place: read(x, source(place)),
        transparent=True,
        parts=x.parts,
    )


def copy(x: Value, order: tuple[int, ...] | None = None) -> Value:
    return replace(view(x, x.shape, lambda place: place), kind=Kind.COPY, order=order, aligned=True)


def stored(x: Value) -> Value:
    """So that an index from data is checked against the very axis that it is for.

    Where `x` can have memory itself it is marked, and its other readers then load it too.
    """
    if x.kind in (Kind.GIVEN, Kind.UPDATE, Kind.ROUTINE):
        return x
    if x.recipe is not None:
        return Value(Kind.GIVEN, x.shape, x.dtype, recipe=x.recipe, origin=x.origin)
    if x.kind is Kind.COPY and x.operands[0].kind is Kind.GIVEN:
        return x.operands[0]
    if x.kind is not Kind.VIEW and x.parts is None:
        x.stored = True
        return x
    return replace(copy(x), stored=True, parts=None)


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    if x.shape == tuple(shape):
        return x
    extra = len(shape) - x.rank

    def source(place: Place) -> Place:
        return [
            Index() if extent == 1 else index for extent, index in zip(x.shape, place[extra:], strict=True)
        ]

    repeats = x.size != count(shape)
    return replace(view(x, shape, source, repeats), aligned=not repeats)


def permuted(x: Value, axes: Sequence[int]) -> Value:
    axes = [axis % x.rank for axis in axes]
    result = view(x, [x.shape[a] for a in axes], lambda place: [place[axes.index(a)] for a in range(x.rank)])
    moved = [axis for axis in axes if x.shape[axis] != 1]
    result.aligned = moved == sorted(moved)
    return result


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    if x.shape == tuple(shape):
        return x
    runs = _runs(x.shape, tuple(shape))

    def source(place: Place) -> Place:
        parts = (unraveled(raveled(place[new], shape[new]), x.shape[old]) for old, new in runs)
        return [index for part in parts for index in part]

    return replace(view(x, shape, source), aligned=True)


def _runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that have the same elements in both shapes."""
    runs, start, i, j = [], (0, 0), 0, 0
    while i < len(old) and j < len(new):
        a, b = count(old[start[0] : i + 1]), count(new[start[1] : j + 1])
        if a == b:
            runs.append((slice(start[0], i + 1), slice(start[1], j + 1)))
            start = i, j = i + 1, j + 1
        elif quotient(b, a) is not None or (isinstance(a, int) and isinstance(b, int) and a < b):
            i += 1
        else:
            j += 1
    return [*runs, (slice(start[0], None), slice(start[1], None))]


def pointwise(function: Callable[..., Scalar], *operands: Value) -> Value:
    """Of operands that are broadcast to one shape."""
    rank = max(x.rank for x in operands)
    shapes = [(1,) * (rank - x.rank) + x.shape for x in operands]
    shape = [next((n for n in extents if n != 1), 1) for extents in zip(*shapes, strict=True)]
    whole = [broadcast(x, shape) for x in operands]
    probes = [Scalar(f"operand {at}", x.dtype) for at, x in enumerate(whole)]
    parts = list(walk(formula := function(*probes)))
    read = [x for x, probe in zip(whole, probes, strict=True) for part in parts if part is probe]

    def element(reader: Read, place: Place) -> Scalar:
        """An operand that the formula drops is no operand of the value, and can't be read."""
        return function(
            *(reader(x, place) if x in read else own for x, own in zip(whole, probes, strict=True))
        )

    value = computed(shape, formula.dtype, read, element)
    steps = [part for part in parts if isinstance(part, Scalar) and part.parts]
    if not all(step.form.startswith(_PLAIN) for step in steps):
        value.parts, value.transparent = None, False
    if sum(x.parts is None for x in read) == 1 and len(steps) == 1:
        widens = steps[0].form.startswith("T.Cast") and _bytes(value.dtype) >= _bytes(read[0].dtype)
        value.transparent = widens or (value.dtype == "bool" and steps[0].form.startswith(_PLAIN))
    value.aligned, value.order = True, next((x.order for x in whole if x.order), None)
    return value


def _bytes(dtype: str) -> int:
    return numpy_dtype(dtype).itemsize


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else pointwise(lambda element: element.to(dtype), x)


def padded(x: Value, before: Sequence[Size], shape: Sequence[Size], fill: Any) -> Value:
    """`x` lies at `before` in a tensor of `shape`."""

    def element(read: Read, place: Place) -> Scalar:
        own = [index - n for index, n in zip(place, before, strict=True)]
        changed = [at for at in range(x.rank) if before[at] != 0 or shape[at] != x.shape[at]]
        # With a dynamic margin, bounds can be proved only of the very index that is tested.
        tests = (
            between(before[at], place[at], before[at] + x.shape[at])
            if isinstance(before[at], int)
            else between(0, own[at], x.shape[at])
            for at in changed
        )
        return guarded(all_of(*tests), read(x, own), fill)

    if x.size == 0:
        return full(shape, x.dtype, fill)
    return replace(computed(shape, x.dtype, (x,), element), pads=True)


def folded(
    kind: Kind, reducer: str, like: Like, extents: Sequence[Size], operands: Sequence[Value], term: Element
) -> Value:
    """Any reduction. `extents` are the loops over its terms."""
    if count(extents) == 0:
        return full(like.shape, like.dtype, identity(reducer, like.dtype).number)
    if count(extents) == 1 and kind is Kind.REDUCTION:
        return computed(
            like.shape, like.dtype, operands, lambda read, at: term(read, [*at, *[Index()] * len(extents)])
        )
    return Value(kind, like.shape, like.dtype, tuple(operands), term, tuple(map(tidy, extents)), reducer)


def reduced(reducer: str, x: Value, axes: Sequence[int]) -> Value:
    """It keeps the axes, with one element each."""
    axes = sorted(axes, key=x.layout.index)

    def term(read: Read, place: Place) -> Scalar:
        return read(x, [place[x.rank + axes.index(a)] if a in axes else place[a] for a in range(x.rank)])

    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    result = folded(Kind.REDUCTION, reducer, Like(shape, x.dtype), [x.shape[a] for a in axes], (x,), term)
    result.order = x.order
    return result


def identity(reducer: str, dtype: str) -> Scalar:
    if reducer in ("sum", "prod"):
        return number(int(reducer == "prod"), dtype)
    if dtype == "bool":
        return number(reducer == "min", dtype)
    if is_float(dtype):
        return number(np.inf if reducer == "min" else -np.inf, dtype)
    limits = ml_dtypes.iinfo(numpy_dtype(dtype))
    return number(int(limits.max if reducer == "min" else limits.min), dtype)


def joined(reducer: str, total: Scalar, term: Scalar) -> Scalar:
    if reducer in ("sum", "prod"):
        return total + term if reducer == "sum" else total * term
    return call(reducer, total, term)
