"""The dimensions of a model's inputs. Exporters name some by a sum of others, such as `past + 1`."""

import re
from collections.abc import Collection, Mapping
from typing import Any

# A size, or the terms of a sum: sizes, and the names of symbolic dimensions.
Extent = int | tuple[int | str, ...]


def terms_of(name: str, known: Collection[str]) -> tuple[int | str, ...] | None:
    """None unless it is a sum of numbers and `known` names."""
    parts = [part.strip() for part in name.split("+")]
    terms = tuple(int(part) if re.fullmatch(r"[0-9]{1,9}", part) else part for part in parts)
    return terms if len(terms) > 1 and all(isinstance(term, int) or term in known for term in terms) else None


def value_of(extent: Extent, sizes: Mapping[str, Any]) -> Any:
    return extent if isinstance(extent, int) else sum(t if isinstance(t, int) else sizes[t] for t in extent)


def identifiers(names: Collection[str]) -> dict[str, str]:
    """ONNX allows any text as a name, and a script doesn't."""
    found: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"\W+|^(?=\d)", "_", name, flags=re.ASCII)
        while plain in found.values():
            plain += "_"
        found[name] = plain
    return found
