"""Declares symbolic dimensions where today's parser can follow them: in the function's body."""

import ast

from tunery_core.script.allowlist import DTYPES, callee


def declared_symbols(statement: ast.AST, namespace: str) -> list[str]:
    """`m` and `n`, for `m, n = T.int64(), T.var("int32")`."""
    return [t.id for t, v in assigned_pairs(statement) if isinstance(t, ast.Name) and _declares(v, namespace)]


def assigned_pairs(statement: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    match statement:
        case ast.Assign(targets=[target], value=value):
            return list(zip(_items(target), _items(value), strict=False))
    return []


def declare_inside(function: ast.FunctionDef, namespace: str, outside: list[str]) -> list[str]:
    """Returns those of the symbols from `outside` that the signature uses, which must stay there."""
    in_signature = {node.id for node in ast.walk(function.args) if isinstance(node, ast.Name)}
    for name in sorted(set(outside) - in_signature):
        declaration = ast.parse(f"{name} = {namespace}.int64()").body[0]
        function.body.insert(0, ast.copy_location(declaration, function))
    declarations = {name: s for s in function.body for name in declared_symbols(s, namespace)}
    # The parser takes a dimension that is a string for an int32, and refuses an int64 of that name.
    quoted = {node.value for node in ast.walk(function.args) if isinstance(node, ast.Constant)}
    for name in (name for name in declarations if name in quoted):
        for target, value in assigned_pairs(declarations[name]):
            match target, value:
                case ast.Name(id=declared), ast.Call(func=ast.Attribute() as dtype) if declared == name:
                    dtype.attr = "int32"
    return [name for name in outside if name in in_signature]


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _declares(value: ast.expr, namespace: str) -> bool:
    name = callee(value, namespace)
    bare = isinstance(value, ast.Call) and not value.args
    return name in ("var", "Var", "SizeVar") or (name in DTYPES and bare)
