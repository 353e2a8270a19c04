"""What the sender of a function should know of how it is read."""

import ast

from tunery_core.script.allowlist import callee
from tunery_core.script.symbols import assigned_pairs
from tunery_core.script.unscheduled import serial_notice


def reading_notice(function: ast.FunctionDef, namespace: str) -> str | None:
    notices = serial_notice(function, namespace), _lost_stores_notice(function, namespace)
    return "; ".join(filter(None, notices)) or None


def _lost_stores_notice(function: ast.FunctionDef, namespace: str) -> str | None:
    pairs = [pair for node in ast.walk(function) for pair in assigned_pairs(node)]
    scratch = {
        name.id
        for name, value in pairs
        if isinstance(name, ast.Name) and (callee(value, namespace) or "").endswith("alloc_buffer")
    }
    lost: dict[str, None] = {}
    for target, _ in pairs:
        match target:
            case ast.Subscript(value=ast.Name(id=name), slice=place) if name in scratch:
                if any(map(_is_negative, place.elts if isinstance(place, ast.Tuple) else [place])):
                    lost[name[:80]] = None
    return f"its stores to {', '.join(lost)} at a negative index are left out" if lost else None


def _is_negative(index: ast.expr) -> bool:
    match index:
        case ast.UnaryOp(ast.USub(), ast.Constant(value=number)):
            return bool(number)
        case ast.Call(func=ast.Attribute(attr="int32" | "int64"), args=[number]):
            return _is_negative(number)
    return False
