"""The converters, by operator.

Each takes what PyTorch says of the result, a `Like` or several, and then the operator's arguments: all that
can be given by position, and the others by name. A result that is None can't be used.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    """A name without an overload stands for all of them."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def converter_of(operator: Any) -> Callable[..., Any] | None:
    name = str(operator).removeprefix("aten.")
    return CONVERTERS.get(name) or CONVERTERS.get(name.rpartition(".")[0])
