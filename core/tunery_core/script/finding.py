"""Finds a script's PrimFuncs on its syntax tree, or says what to send instead."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tunery_core.errors import BadInput

Scope = ast.ClassDef | ast.FunctionDef | ast.If | ast.With
# What a script with no PrimFunc may be instead, by a telling piece of its text.
_OTHER_KINDS = {
    r'\A\s*\{\s*"cells"': "this is a notebook; send the function's cell, or save it as a script",
    r'\A\s*\{\s*"root"': "this is TVM's JSON; send what `tvm.ir.load_json(text).script()` prints",
    r"\A\s*\{": "this is JSON and no script; send it with Content-Type: application/json",
    r"@tvm\.script\.tir\s": (
        "this is TVMScript from before TVM 0.8; write the function with @T.prim_func, loops and T.axis"
    ),
    r"@(R|relax)\.function\b": (
        "the script has only Relax functions; pass the module to `tunery.tune_module`, or send it as it is "
        "after `relax.transform.LegalizeOps`"
    ),
    r"\bte\.compute\(": (
        "the script has a tensor expression, and is never run here; send what "
        "`te.create_prim_func([A, B, C]).script()` prints"
    ),
}


@dataclass(frozen=True)
class Found:
    function: ast.FunctionDef
    # What the script calls TVMScript, such as `T`.
    namespace: str
    # The statements that it is inside, the outermost first.
    scopes: tuple[Scope, ...]

    @property
    def first_line(self) -> int:
        return self.function.decorator_list[0].lineno


def find_functions(module: ast.Module, text: str) -> list[Found]:
    """Those at the top level or in a class there. Where there is none, those further inside."""
    found = list(_within(module.body, ()))
    outer = [f for f in found if all(isinstance(scope, ast.ClassDef) for scope in f.scopes)]
    if not found:
        causes = (cause for sign, cause in _OTHER_KINDS.items() if re.search(sign, text))
        raise BadInput(next(causes, "the script has no top-level function decorated with @T.prim_func"))
    return outer or found


def is_prim_func(decorator: ast.expr) -> bool:
    return _namespace(decorator) is not None


def _namespace(decorator: ast.expr) -> str | None:
    match decorator.func if isinstance(decorator, ast.Call) else decorator:
        case ast.Attribute(value=ast.Name(id=name), attr="prim_func"):
            return name
    return None


def _within(body: list[ast.stmt], scopes: tuple[Scope, ...]) -> Iterator[Found]:
    for statement in body:
        decorators = statement.decorator_list if isinstance(statement, ast.FunctionDef) else []
        if namespace := next(filter(None, map(_namespace, decorators)), None):
            assert isinstance(statement, ast.FunctionDef)
            yield Found(statement, namespace, scopes)
        elif isinstance(statement, Scope):
            yield from _within(statement.body, (*scopes, statement))
