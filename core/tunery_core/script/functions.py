"""Splits a file, such as a model's dump, into a script for each PrimFunc. Needs no TVM."""

import ast
import re
from collections import Counter

from tunery_core import limits
from tunery_core.errors import BadInput, TooLarge
from tunery_core.script.allowlist import DTYPES
from tunery_core.script.excerpt import excerpt
from tunery_core.script.finding import Found, find_functions
from tunery_core.script.notices import reading_notice
from tunery_core.script.source import check_size
from tunery_core.script.surroundings import Constants, Surroundings
from tunery_core.script.symbols import assigned_pairs, declared_symbols
from tunery_core.script.text import parse_text
from tunery_core.script.values import Symbol
from tunery_core.wire import Frozen

FILE_BYTES = 4 * 1024**2
_MOST_BRACES = 32_768


class Function(Frozen):
    """In `script` each line of the function has the number that it has in the file."""

    name: str
    script: str
    # The names that a `shape` may give a size for.
    dimensions: frozenset[str]
    parameters: tuple[str, ...]
    # What its sender should know of how it is read.
    notice: str | None = None


def functions_of(script: str) -> list[Function]:
    """In the file's order, each under a name of its own. Relax functions and other code are left out."""
    size = len(script.encode(errors="replace"))
    check_file_size(size)
    if script.count("prim_func") < 2:
        check_size(size)
    module, text = parse_text(script, _MOST_BRACES)
    found = find_functions(module, text)
    if len(found) > limits.LOOKUP_SCRIPTS:
        raise BadInput(f"the script has more than {limits.LOOKUP_SCRIPTS} functions; split it")
    lines, surroundings, functions = text.split("\n"), Surroundings(module), []
    for name, one in zip(_names(found), found, strict=True):
        constants = surroundings.constants_for(one)
        alone = excerpt(one, lines, constants)
        functions.append(
            Function(
                name=name,
                script=alone,
                dimensions=_dimensions(one, constants),
                parameters=_parameters(one),
                notice=reading_notice(one.function, one.namespace),
            )
        )
    return functions


def check_file_size(size: int) -> None:
    if size > FILE_BYTES:
        raise TooLarge(f"the script is larger than the limit of {FILE_BYTES >> 20} MiB for a whole file")


def _names(found: list[Found]) -> list[str]:
    """A name that several share gets its class's before it, and then its line after it."""
    plain = Counter(one.function.name for one in found)
    names: list[str] = []
    for one in found:
        owners = [scope.name for scope in one.scopes if isinstance(scope, ast.ClassDef | ast.FunctionDef)]
        name = ".".join([*owners * (plain[one.function.name] > 1), one.function.name])
        names.append(f"{name}.{one.function.lineno}" if name in names else name)
    return names


def _parameters(found: Found) -> tuple[str, ...]:
    """A handle goes by the name of the buffer that is matched to it."""
    matched = {}
    for node in ast.walk(found.function):
        for pair in assigned_pairs(node):
            match pair:
                case ast.Name(id=name), ast.Call(
                    ast.Attribute(attr="match_buffer"), [ast.Name(id=handle), *_]
                ):
                    matched[handle] = name
    return tuple(matched.get(parameter.arg, parameter.arg) for parameter in found.function.args.args)


def _dimensions(found: Found, constants: Constants) -> frozenset[str]:
    """Its symbols and, since only TVM can tell which of them bound a loop, its integer parameters."""
    names: set[str] = set()
    for node in ast.walk(found.function):
        match node:
            case ast.Name(id=name) if isinstance(constants.known.get(name), Symbol):
                names.add(name)
            case ast.arg(arg=name, annotation=ast.Attribute(attr="int32" | "int64")):
                names.add(name)
            case ast.Assign():
                names.update(declared_symbols(node, found.namespace))
            case ast.Tuple(elts=items) | ast.List(elts=items):
                texts = (i.value for i in items if isinstance(i, ast.Constant) and isinstance(i.value, str))
                names |= {word for text in texts for word in re.findall(r"[^\W\d]\w*", text)}
    return frozenset(names - {found.namespace, *DTYPES})
