"""From a file as it was saved or pasted to one function that is safe to hand to TVM's parser."""

import ast
import importlib.util

from tunery_core import limits
from tunery_core.errors import BadInput, TooLarge
from tunery_core.script.allowlist import check_allowed
from tunery_core.script.constants import bind_constants
from tunery_core.script.dialect import modernize
from tunery_core.script.finding import Found, find_functions
from tunery_core.script.notices import reading_notice
from tunery_core.script.surroundings import Surroundings
from tunery_core.script.symbols import declare_inside
from tunery_core.script.text import parse_text
from tunery_core.script.unscheduled import check_unscheduled
from tunery_core.wire import Frozen

_MOST_BRACES = 4096
# No dtype holds a wider number.
_NUMBER_BITS = 1024


class Prepared(Frozen):
    """`lines[i]` is the sender's line for line `i + 1` of `text`."""

    name: str
    namespace: str
    text: str
    lines: tuple[int, ...]
    notice: str | None = None

    def original_line(self, line: int | None) -> int | None:
        return self.lines[line - 1] if line and line <= len(self.lines) else None


def decode(data: bytes) -> str:
    check_size(len(data))
    return text_of(data)


def text_of(data: bytes) -> str:
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeError, LookupError):
        raise BadInput("the script is not UTF-8 text; save it as UTF-8") from None


def check_size(size: int) -> None:
    if size > limits.SCRIPT_BYTES:
        raise TooLarge(f"the script is larger than the limit of {limits.SCRIPT_BYTES // 1024} KiB")


def prepare(script: str) -> Prepared:
    check_size(len(script.encode(errors="replace")))
    module, code = parse_text(script, _MOST_BRACES)
    found = _only(find_functions(module, code))
    function, namespace = found.function, found.namespace
    check_unscheduled(function, namespace)
    _check_extent(function)
    notice = reading_notice(function, namespace)
    symbols = bind_constants(Surroundings(module).constants_for(found), function)
    _check_extent(function)
    modernize(function, namespace)
    symbols = declare_inside(function, namespace, symbols)
    _check_extent(function)
    check_allowed(function, namespace, symbols)
    declarations = [ast.parse(f"{symbol} = TypeVar({symbol!r})").body[0] for symbol in symbols]
    cleaned = ast.fix_missing_locations(ast.Module([*declarations, function], type_ignores=[]))
    text = ast.unparse(cleaned) + "\n"
    lines = _line_map(cleaned, text)
    return Prepared(name=function.name[:200], namespace=namespace, text=text, lines=lines, notice=notice)


def _only(found: list[Found]) -> Found:
    if len(found) > 1:
        names = ", ".join(one.function.name[:80] for one in found[:8]) + ", …" * (len(found) > 8)
        raise BadInput(
            f"the script has {len(found)} functions ({names}), and this takes one; send each on its own, "
            "or give the whole file to `tunery tune` or `tunery.tune`, which tune each",
            found[1].function.lineno,
        )
    return found[0]


def _check_extent(function: ast.FunctionDef) -> None:
    """Without recursion, so that what follows may use it."""
    pending: list[tuple[ast.AST, int, int]] = [(function, 0, function.lineno)]
    for _ in range(limits.SCRIPT_NODES):
        if not pending:
            return
        node, depth, line = pending.pop()
        line = getattr(node, "lineno", line)
        if depth > limits.SCRIPT_DEPTH:
            raise BadInput(
                f"the script is nested too deeply: the limit is {limits.SCRIPT_DEPTH} levels", line
            )
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, int)
            and node.value.bit_length() > _NUMBER_BITS
        ):
            raise BadInput("a number is too large for any dtype", line)
        children = (c for c in ast.iter_child_nodes(node) if not isinstance(c, ast.expr_context))
        pending += [(child, depth + 1, line) for child in children]
    raise BadInput(f"the function has more than {limits.SCRIPT_NODES} syntax nodes", function.lineno)


def _line_map(cleaned: ast.Module, text: str) -> tuple[int, ...]:
    statements = ([n for n in ast.walk(t) if isinstance(n, ast.stmt)] for t in (ast.parse(text), cleaned))
    lines = {printed.lineno: original.lineno for printed, original in zip(*statements, strict=True)}
    return tuple(lines.get(line, cleaned.body[-1].lineno) for line in range(1, text.count("\n") + 1))
