"""Cuts a function out of its file: its own code and the constants that it uses, each on its own line."""

import ast
import io
import tokenize
import warnings
from collections import defaultdict
from typing import Any

from tunery_core.errors import BadInput
from tunery_core.script.finding import Found, is_prim_func
from tunery_core.script.surroundings import Constants
from tunery_core.script.values import Symbol, is_store


def excerpt(found: Found, lines: list[str], constants: Constants) -> str:
    """Nothing else of the file is in it, since a file may hold anything, such as a password."""
    function = found.function
    first, last = found.first_line, function.end_lineno or found.first_line
    around: dict[int, list[str]] = defaultdict(list)
    for name in sorted(_free_names(function)):
        if name in constants.known:
            around[1].append(f"{name} = {_spelled(name, constants.known[name])}")
        elif 0 < (line := constants.computed.get(name, 0)) < first:
            around[line].append(f"{name} = ...")
        elif line > last:
            around[1].append(f"{name} = 0")
            around[line].append(f"global {name}")
    kept = [""] * max([last, *around])
    for line, statements in around.items():
        kept[line - 1] = "; ".join(statements)
    decorator = next(filter(is_prim_func, function.decorator_list))
    kept[decorator.lineno - 1] = f"@{ast.unparse(decorator)}"
    own = [
        *lines[function.lineno - 1 : last - 1],
        lines[last - 1].encode()[: function.end_col_offset].decode(),
    ]
    indent = own[0][: function.col_offset]
    kept[function.lineno - 1 : last] = _code_alone([line.removeprefix(indent) for line in own])
    return "\n".join(kept) + "\n"


def _free_names(function: ast.FunctionDef) -> set[str]:
    parts = [function.args, *filter(is_prim_func, function.decorator_list), *function.body]
    names = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)]
    own = {name.id for name in names if is_store(name)} | {parameter.arg for parameter in function.args.args}
    return {name.id for name in names} - own


def _code_alone(lines: list[str]) -> list[str]:
    """Without comments and docstrings."""
    try:
        for token in list(tokenize.generate_tokens(io.StringIO("\n".join(lines) + "\n").readline)):
            if token.type == tokenize.COMMENT:
                row, column = token.start
                lines[row - 1] = lines[row - 1][:column].rstrip()
        with warnings.catch_warnings(action="ignore"):
            function = ast.parse("\n".join(lines))
    except (SyntaxError, tokenize.TokenError, RecursionError, MemoryError):
        raise BadInput("the function can't be read apart from its file; check its indentation") from None
    texts = [s for s in ast.walk(function) if isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant)]
    for text in sorted(texts, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        top, bottom = text.lineno - 1, (text.end_lineno or text.lineno) - 1
        before, after = lines[top].encode()[: text.col_offset], lines[bottom].encode()[text.end_col_offset :]
        nothing = "(" + "\n" * (bottom - top) + '"")' if bottom > top else "pass"
        lines[top : bottom + 1] = f"{before.decode()}{nothing}{after.decode()}".split("\n")
    return lines


def _spelled(name: str, value: Any) -> str:
    if isinstance(value, Symbol):
        return f"TypeVar({name!r})"
    if isinstance(value, tuple):
        return f"({''.join(f'{_spelled(name, item)}, ' for item in value)})"
    # Python prints an infinity as a number that overflows to it. A long integer has no decimal form.
    return hex(value) if type(value) is int else ast.unparse(ast.Constant(value))
