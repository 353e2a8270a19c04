"""The file of functions that a build has no result for. It is TVMScript, with the sizes to tune each at."""

import ast
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tunery_core.errors import BadInput
from tunery_core.wire import Question, Shape

_TABLE = "TUNERY_SHAPES"


@dataclass(frozen=True)
class Miss:
    name: str
    script: str
    symbols: tuple[str, ...]
    shapes: list[dict[str, int]]


def write_misses(path: Path, misses: Sequence[Miss], question: Question) -> None:
    target = question.target if isinstance(question.target, str) else json.dumps(question.target)
    command = ["tunery", "tune", str(path), "--target", target, *["--emulate"] * question.emulate]
    # TVM declares a function's symbols above it, and a file may declare each only once.
    parts = [miss.script.partition("@") for miss in misses]
    symbols = sorted({line for head, _, _ in parts for line in head.splitlines() if "TypeVar(" in line})
    lines = [
        "# Tunery has no result for these functions at these sizes. To tune them:",
        f"#   {' '.join(shlex.join(command).split())}",
        "from typing import TypeVar\n\nfrom tvm.script import tirx as T\n",
        f"{_TABLE} = {{",
        *(f"    {json.dumps(miss.name)}: {json.dumps(miss.shapes)}," for miss in misses),
        "}\n",
        *symbols,
        *(f"\n\n@{function}" for _, _, function in parts),
    ]
    try:
        path.write_text("\n".join(lines) + "\n", "utf-8")
    except OSError as error:
        raise BadInput(f"can't write {path}: {error.strerror}") from None


def listed_shapes(text: str) -> dict[str, list[dict[str, int]]] | None:
    """By each function's name. None for any other file."""
    if not (found := re.search(rf"^{_TABLE} *= *(\{{.*?^\}}|\{{.*?\}} *$)", text, re.MULTILINE | re.DOTALL)):
        return None
    try:
        return TypeAdapter(dict[str, list[Shape]]).validate_python(ast.literal_eval(found[1]), strict=True)
    except (ValidationError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise BadInput(f'{_TABLE} must be such as {{"matmul": [{{"m": 1}}, {{"m": 16}}]}}') from None
