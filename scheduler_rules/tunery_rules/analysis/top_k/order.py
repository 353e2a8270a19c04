"""What is known of a row's elements: how they compare, and nothing of their values."""

from dataclasses import dataclass
from typing import Any, Literal

# Which of two equal elements comes first. None where that may depend on more than their positions.
Ties = Literal["first", "last"] | None
TIES: tuple[Ties, ...] = ("first", "last", None)
# The signs that the difference of two values may have.
Signs = tuple[int, ...]
ANY: Signs = (-1, 0, 1)


@dataclass(frozen=True)
class Element:
    """One of a higher `level` is better. Within a level, one that is earlier in `order` is no worse."""

    # None for any element that is an outsider, or a starting value in its place.
    name: int | str | None
    level: float
    order: float = 0
    # A winner is among the top k of the whole row. Nothing is known of how two outsiders compare.
    kind: Literal["winner", "outsider", "unknown"] = "unknown"
    # Its position, as far as the order of positions goes.
    position: int | None = None

    @property
    def is_in_row(self) -> bool:
        return self.kind == "winner" or isinstance(self.name, str)


@dataclass(frozen=True)
class Key:
    """An element's value."""

    element: Element


@dataclass(frozen=True)
class Position:
    element: Element


@dataclass(frozen=True)
class Count:
    """So much more than a counter held before."""

    more: int


def winner(rank: int, ties: Ties, position: int | None = None) -> Element:
    return Element(rank, 0 if ties else -rank, rank, "winner", position)


class Order:
    """Takes each constant that meets a key for worse than the winners, or better than all; and notes it."""

    def __init__(self, greatest: bool) -> None:
        self.sign = 1 if greatest else -1
        self.floors: set[float] = set()
        self.ceilings: set[float] = set()

    def signs(self, a: Any, b: Any) -> Signs:
        if isinstance(a, Key | Position) and type(a) is type(b):
            return (
                self._of_keys(a.element, b.element) if type(a) is Key else _of_positions(a.element, b.element)
            )
        if isinstance(b, Key | Position) and isinstance(a, int | float):
            return tuple(-sign for sign in self.signs(b, a))
        if not isinstance(b, int | float) or b != b:
            return ANY
        if isinstance(a, Key):
            if not self.is_floor(b):
                self.ceilings.add(b)
                return (-self.sign,) if a.element.is_in_row else ANY
            return (self.sign,) if a.element.kind == "winner" else ANY
        if isinstance(a, Position) and a.element.is_in_row and b <= 0:
            return (1,) if b < 0 or (a.element.position or 0) > 0 else (0, 1)
        return ANY

    def is_floor(self, value: Any) -> bool:
        if found := isinstance(value, int | float) and value * self.sign <= 0:
            self.floors.add(value)
        return found

    def either(self, a: Any, b: Any) -> Any:
        """None stands for any value."""
        if type(a) is type(b) and a == b:
            return a
        keys = [x.element for x in (a, b) if isinstance(x, Key) and x.element.kind == "outsider"]
        if not keys or (len(keys) == 1 and not self.is_floor(b if isinstance(a, Key) else a)):
            return None
        best = max(keys, key=lambda element: (element.level, -element.order))
        return Key(Element(None, best.level, best.order, "outsider"))

    def _of_keys(self, a: Element, b: Element) -> Signs:
        if a.name == b.name and a.name is not None:
            return (0,)
        if a.kind == b.kind == "outsider":
            return ANY
        if a.level != b.level:
            return (self.sign if a.level > b.level else -self.sign,)
        return (0,) if a.order == b.order else (0, self.sign if a.order < b.order else -self.sign)


def _of_positions(a: Element, b: Element) -> Signs:
    if "unknown" in (a.kind, b.kind):
        return ANY
    if a.name == b.name:
        return (0,)
    if a.position is None or b.position is None or a.position == b.position:
        return (-1, 1)
    return (1 if a.position > b.position else -1,)
