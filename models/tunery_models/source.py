"""What a model is compared with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tunery_core.tensors import Array
from tunery_core.tuned_models import FrontEnd
from tunery_models.graph import Module


@dataclass(frozen=True)
class Rounding:
    """How far a right implementation of an operator may be from another."""

    # The length of its sums.
    terms: int = 1
    # Libraries bound the error of a sigmoid, say, by a part of 1 and not of the result.
    absolute: bool = False


# From an operator's result to the one that the model goes on with.
Noise = Callable[[Array, Rounding], Array]


class Source(ABC):
    """A model as its own framework runs it, and as the Relax module that was made of it."""

    # Who computes the expected outputs, for messages.
    peer: str
    front_end: ClassVar[FrontEnd]
    entry = "main"

    @property
    @abstractmethod
    def module(self) -> Module:
        """Raises BadInput, with the operator's name, if the model can't be imported."""

    @property
    @abstractmethod
    def operators(self) -> Sequence[str]:
        """In the order in which they run."""

    @abstractmethod
    def run(self, arguments: Sequence[Any], noise: Noise | None = None) -> list[Array]:
        """Every result that is rounded goes through `noise`."""

    @abstractmethod
    def until(self, count: int) -> "Source":
        """The first `count` operators alone. Its outputs are their results that are still needed."""

    def in_segments(self, arguments: Sequence[Any]) -> "tuple[Source, list[Any]] | None":
        """Cut at each quantiser, whose operand and results become outputs. The peer's go on, as inputs.

        Returns that model and its arguments, or None if there is no quantiser.
        """
        return None

    @property
    def name(self) -> str | None:
        """The model's own, if it has one."""
        return None

    @property
    def names(self) -> list[str]:
        """Of the inputs, as the caller knows them."""
        return [str(param.name) for param in self.module[self.entry].params]

    @property
    def sizes(self) -> Mapping[str, int]:
        """For the symbolic dimensions that the caller gives no size."""
        return {}

    @property
    def examples(self) -> Mapping[int, Array]:
        """By position, valid values for inputs that random ones may not suit."""
        return {}

    @property
    def fixed(self) -> Mapping[str, Array]:
        """The inputs that decide a shape or an axis. The module takes no other values for them."""
        return {}
