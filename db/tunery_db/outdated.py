"""Which results of the first version of the checks may be wrong. It is told from their text, without TVM."""

import ast
import re
from collections.abc import Iterator

from tunery_core.wire import Json

# Unlike any other withdrawal it bans no script, since the same one may now be compiled rightly.
OUTDATED = "withdrawn, since the checks that it passed could miss a fault in its arithmetic; tune it again"

_BUFFER = r'\b(\w+)(?::| =) T\.\w*[bB]uffer\(.*?"(\w+)"\)'
_INACCURATE_ON_A_CPU = r'T\.(tanh|atanh|exp10)\(|T\.Cast\("bfloat16"'
_IN_THE_SCRIPTS_ORDER = ("cpu_general", "cuda_general")
_TILED = ("cpu_panels", "cpu_planes")


def is_outdated(checks_version: int, definition: str, script: str, hint: Json, target: Json) -> bool:
    """`definition` is the workload's canonical script, and `script` the result's."""
    if checks_version > 1:
        return False
    dtypes, rule = dict(re.findall(_BUFFER, definition)), str(hint.get("rule"))
    narrows_doubles = "float64" in definition and 'T.Cast("float16"' in definition
    if target.get("kind") != "cuda" and (re.search(_INACCURATE_ON_A_CPU, script) or narrows_doubles):
        return True
    if (
        re.search(r"T\.sigmoid\(", script)
        and "float16" in definition
        and _may_take_a_half(definition, dtypes)
    ):
        return True
    steps = {(step, dtypes.get(buffer, "")) for buffer, step in _reduction_steps(definition)}
    steps = {(step, dtype) for step, dtype in steps if "float" in dtype}
    if any(step == "extreme" for step, _ in steps):
        return True
    if rule in _IN_THE_SCRIPTS_ORDER:
        return False
    widens = (rule.startswith("cuda") or rule in _TILED) and "imported" not in rule and "_rf" not in script
    widens &= "'accumulator': 'float16'" not in str(hint)
    return any(step == "product" or (dtype.endswith("16") and not widens) for step, dtype in steps)


def _may_take_a_half(definition: str, dtypes: dict[str, str]) -> bool:
    """Is the first thing in some sigmoid's argument not plainly wider?"""
    firsts = re.findall(r'T\.sigmoid\(+(?:T\.Cast\("|T\.)?(\w+)', definition)
    return any(dtypes.get(first, first) not in ("float32", "float64") for first in firsts)


def _reduction_steps(definition: str) -> Iterator[tuple[str, str]]:
    """Each store that takes in its own element: its buffer, and "sum", "product" or "extreme"."""
    nodes = list(ast.walk(ast.parse(definition)))
    named = {ast.unparse(node.target): node.value for node in nodes if isinstance(node, ast.AnnAssign)}
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=buffer)) as element], value=value):
                step, sides = _step(named.get(value.id) if isinstance(value, ast.Name) else value)
                if ast.unparse(element) in map(ast.unparse, sides):
                    yield buffer, step


def _step(value: ast.expr | None) -> tuple[str, list[ast.expr]]:
    match value:
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() as op, right=right):
            return "product" if isinstance(op, ast.Mult) else "sum", [left, right]
        case ast.Call(func=ast.Attribute(attr="max" | "min" | "Select" | "if_then_else"), args=sides):
            return "extreme", sides
    return "", []
