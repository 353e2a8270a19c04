"""Indices as sums of loop variables. A division that would not be exact asks for its loop to be split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tunery_models.pytorch.loops.sizes import Size, at_least, count, quotient, tidy

_SHORTEST_VECTOR = 8


@dataclass(eq=False)
class Axis:
    """A loop."""

    extent: Size
    reduced: bool = False
    # Whether vectors would run along it. A short inner loop would then cost more than a division.
    innermost: bool = False

    def can_split(self, inner: Size) -> bool:
        is_short = self.innermost and isinstance(inner, int) and inner < _SHORTEST_VECTOR
        return not is_short and quotient(self.extent, inner) not in (None, 1)


@dataclass(frozen=True)
class Part:
    operator: Literal["//", "%"]
    index: "Index"
    by: Size


@dataclass(frozen=True)
class Datum:
    """An integer `Scalar`, which may come from a tensor."""

    scalar: Any


Atom = Axis | Part | Datum


class Split(Exception):
    """The loop should be two, of which the inner one has this extent."""

    def __init__(self, axis: Axis, inner: Size) -> None:
        self.axis, self.inner = axis, inner


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Atom, Size], ...] = ()
    offset: Size = 0

    @classmethod
    def of(cls, atom: Atom) -> "Index":
        return cls(((atom, 1),))

    @classmethod
    def _sum(cls, terms: Mapping[Atom, Size], offset: Size) -> "Index":
        return cls(tuple((atom, factor) for atom, factor in terms.items() if factor != 0), tidy(offset))

    def __add__(self, other: "Index | Size") -> "Index":
        if not isinstance(other, Index):
            return Index(self.terms, tidy(self.offset + other))
        terms = dict(self.terms)
        for atom, factor in other.terms:
            terms[atom] = tidy(terms.get(atom, 0) + factor)
        return self._sum(terms, self.offset + other.offset)

    def __sub__(self, other: "Index | Size") -> "Index":
        return self + other * -1

    def __mul__(self, by: Size) -> "Index":
        return self._sum({atom: tidy(factor * by) for atom, factor in self.terms}, self.offset * by)

    def __floordiv__(self, by: Size) -> "Index":
        return self.divided(by)[0]

    def __mod__(self, by: Size) -> "Index":
        return self.divided(by)[1]

    def divided(self, by: Size) -> tuple["Index", "Index"]:
        """The quotient and the remainder."""
        whole = {atom: part for atom, factor in self.terms if (part := quotient(factor, by)) is not None}
        is_static = isinstance(self.offset, int) and isinstance(by, int)
        carried = self.offset // by if is_static else quotient(self.offset, by) or 0
        high = self._sum(whole, carried)
        low = Index(
            tuple(term for term in self.terms if term[0] not in whole), tidy(self.offset - carried * by)
        )
        if low.is_within(by):
            return high, low
        for atom, factor in low.terms:
            inner = quotient(by, factor) if isinstance(atom, Axis) and at_least(factor, 1) else None
            if isinstance(atom, Axis) and inner and atom.can_split(inner):
                raise Split(atom, inner)
        return high + Index.of(Part("//", low, by)), Index.of(Part("%", low, by))

    @property
    def axis(self) -> Axis | None:
        """If it is a loop variable and no more."""
        if len(self.terms) != 1 or self.offset != 0 or self.terms[0][1] != 1:
            return None
        return atom if isinstance(atom := self.terms[0][0], Axis) else None

    @property
    def bounds(self) -> tuple[Size, Size] | None:
        """The least value and the greatest, where they are known."""
        least = most = self.offset
        for atom, factor in self.terms:
            if (last := _last(atom)) is None:
                return None
            if at_least(factor, 0):
                most += factor * last
            elif at_least(0, factor):
                least += factor * last
            else:
                return None
        return tidy(least), tidy(most)

    def is_within(self, extent: Size) -> bool:
        return (own := self.bounds) is not None and at_least(own[0], 0) and at_least(extent - 1, own[1])


def _last(atom: Atom) -> Size | None:
    """Of one that starts from 0."""
    if isinstance(atom, Datum):
        return None
    if isinstance(atom, Axis):
        return atom.extent - 1
    if atom.operator == "%":
        return atom.by - 1
    bounds = atom.index.bounds
    is_static = bounds is not None and all(isinstance(n, int) for n in (*bounds, atom.by))
    return bounds[1] // atom.by if bounds and is_static and bounds[0] >= 0 else None


def raveled(place: Sequence[Index], shape: Sequence[Size]) -> Index:
    flat = Index()
    for index, extent in zip(place, shape, strict=True):
        # Under a guard, an index on an axis of one element need not look like 0.
        flat = flat if extent == 1 else flat * extent + index
    return flat


def unraveled(flat: Index, shape: Sequence[Size]) -> list[Index]:
    place = []
    for position in range(len(shape)):
        if shape[position] == 1:
            place.append(Index())
        else:
            index, flat = flat.divided(count(shape[position + 1 :]))
            place.append(index)
    return place
