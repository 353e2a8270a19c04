"""Values of symbolic dimensions: given by name, stored by position."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tunery_core.errors import BadInput

Sizes = tuple[int, ...]


def parse_shape(texts: Iterable[str]) -> dict[str, list[int]]:
    """Reads `m=1,16`, `m=16,n=8` and `m=16 n=8`, as commands, queries and pages spell a shape."""
    shape: dict[str, list[int]] = {}
    for text in texts:
        name = ""
        for part in re.split(r",|(?<=\d)\s+(?=[^\W\d])", text):
            if "=" in part:
                name, part = (side.strip() for side in part.split("=", 1))
            if not name.isidentifier() or not part.strip().isdecimal() or len(part) > 20:
                raise BadInput(f"shape {text[:80]!r} is not of the form m=16 or m=1,16,256")
            shape.setdefault(name, []).append(int(part))
    return shape


def parse_one_shape(texts: Iterable[str]) -> dict[str, int]:
    shape = parse_shape(texts)
    for name, values in shape.items():
        if len(values) > 1:
            raise BadInput(f"shape: give one value for {name} here, not {len(values)}")
    return {name: values[0] for name, values in shape.items()}


def by_position(symbols: Sequence[str], shape: Mapping[str, int]) -> Sizes:
    if unknown := [name for name in shape if name not in symbols]:
        known = f"its symbolic dimensions are {', '.join(symbols)}" if symbols else "its shapes are all fixed"
        raise BadInput(f"shape names {', '.join(unknown)}, which the function does not have; {known}")
    if missing := [name for name in symbols if name not in shape]:
        example = ",".join(f"{name}=16" for name in missing)
        raise BadInput(f"the function has symbolic dimensions; give the shape to tune for, such as {example}")
    return tuple(shape[name] for name in symbols)
