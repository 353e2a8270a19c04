"""A class's fields as a Markdown table: types and defaults from its schema, meanings from its comments."""

import ast
import inspect
import itertools
import json
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence

from pydantic import TypeAdapter

from tunery_api.dashboard.pages.reference import kind_of
from tunery_core.wire import Json

# Bounds from here on only keep a number within its type.
_LARGE = 2**16


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (heads, ["---"] * len(heads), *rows)
    return "\n".join(f"| {' | '.join(str(cell).replace('|', '&#124;') for cell in line)} |" for line in lines)


def docstring(of: object) -> str:
    """Its own, and not an inherited one."""
    return inspect.cleandoc(of.__doc__ or "")


def meanings(cls: type) -> dict[str, str]:
    """By field, the comment above it, in the nearest class that has one."""
    found = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("tunery"):
            continue
        source = textwrap.dedent(inspect.getsource(base))
        lines = [line.strip() for line in source.splitlines()]
        for node in ast.iter_child_nodes(ast.parse(source).body[0]):
            if isinstance(node, ast.AnnAssign):
                above = itertools.takewhile(lambda line: line.startswith("#"), lines[node.lineno - 2 :: -1])
                if comment := [line.removeprefix("# ") for line in above]:
                    found[ast.unparse(node.target)] = " ".join(reversed(comment))
    return found


def fields_table(cls: type, defaults: bool = True, named: Callable[[str], str] = str) -> str:
    with warnings.catch_warnings(action="ignore"):
        schema = TypeAdapter(cls).json_schema(by_alias=False)
    meaning, rows = meanings(cls), []
    for name, field in schema["properties"].items():
        default = "required" if name in schema.get("required", ()) else _default(field.get("default"))
        rows.append([f"`{named(name)}`", _type(field), *[default] * defaults, meaning.get(name, "")])
    return table(["field", "type", *["default"] * defaults, "meaning"], rows)


def _default(value: object) -> str:
    return "" if value is None or isinstance(value, dict) else f"`{json.dumps(value)}`"


def _type(schema: Json) -> str:
    if choices := schema.get("anyOf"):
        return " or ".join(map(_type, choices))
    if parts := schema.get("prefixItems"):
        kinds = dict.fromkeys(map(_type, parts))
        return f"list of {len(parts)}: {'; '.join(kinds)}"
    if "minimum" in schema and schema.get("maximum", _LARGE) < _LARGE:
        steps = f" by {schema['multipleOf']}" if "multipleOf" in schema else ""
        return f"{schema['minimum']} to {schema['maximum']}{steps}"
    # Pydantic puts the module before a name that two classes have.
    return kind_of(schema).text.replace(" or ", ", ").replace("tunery__result__", "")
