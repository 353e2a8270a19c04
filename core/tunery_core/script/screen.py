"""Screens a result's scripts, which come from a dump or a server. `build()` hands them to TVM's parser.

That evaluates Python. A scheduled script may use most of TVMScript, so this is looser than a workload's
allow-list. It keeps out Python and calls of other programs' functions; only a run could show what the kernel
itself computes.
"""

import ast
import re
import warnings

from tunery_core.errors import BadInput
from tunery_core.wire import Json

_PLAIN = (
    *(ast.Module, ast.arguments, ast.For, ast.While, ast.With, ast.withitem, ast.If, ast.Assert, ast.Pass),
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.keyword, ast.Break, ast.Continue),
    *(ast.Tuple, ast.List, ast.Dict, ast.Subscript, ast.Slice, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context),
)
_GIVEN = {"T", "TypeVar", "range"}
_BUILTINS = {"eval", "exec", "compile", "open", "breakpoint", "getattr", "setattr", "vars", "globals", "help"}
_MEMBER = re.compile(r"T\.((axis|cuda|ptx|ptx_legacy)\.([a-zA-Z]\w*\.)*)?[a-zA-Z]\w*")
_OF_BUFFERS = {"data", "shape", "dtype", "strides", "elem_offset", "view", "access_ptr", "vload", "vstore"}
_FOREIGN = re.compile(r"call_c?packed|call_kernel|import_(llvm|c)\b|\b(meta_var|macro|inline)$")
# The parser evaluates a string that stands for a dimension.
_HARMLESS = re.compile(r"(?!.*(__|[\w)] *\())[\w .+\-*/%(),:]*", re.ASCII)


def screen(owner: str, script: str, target: Json) -> None:
    if cause := _objection(script, on_gpu=target.get("kind") == "cuda"):
        raise BadInput(f"{owner[:100]} is no scheduled function: its script {cause}")


def _objection(script: str, on_gpu: bool) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(script)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return "is not valid Python"
    if not module.body or not isinstance(function := module.body[-1], ast.FunctionDef):
        return "doesn't end with a function"
    if [_dotted(getattr(d, "func", d)) for d in function.decorator_list] != ["T.prim_func"]:
        return "has no @T.prim_func"
    # Parents come first, and vouch for some of their children.
    vouched: set[ast.AST] = {function}
    for node in ast.walk(module):
        if isinstance(node, ast.Call):
            vouched.update(_free_texts(node, on_gpu))
        if node not in vouched and not _is_allowed(node, on_gpu):
            shown = ast.get_source_segment(script, node) or type(node).__name__
            return f"has `{shown.splitlines()[0][:60]}`"
        if isinstance(node, ast.Attribute) and _dotted(node).startswith("T."):
            vouched.add(node.value)
    return None


def _is_allowed(node: ast.AST, on_gpu: bool) -> bool:
    match node:
        case ast.Call(func=function):
            return isinstance(function, ast.Attribute) or _dotted(function) in _GIVEN
        case ast.Attribute(ctx=ast.Load()) if (name := _dotted(node)).startswith("T."):
            return bool(_MEMBER.fullmatch(name)) and not _is_foreign(name, on_gpu)
        case ast.Attribute(attr=name, ctx=ast.Load()):
            return name in _OF_BUFFERS
        case ast.Name(id=name, ctx=ast.Load()):
            return name not in {*_BUILTINS, "T"} and not name.startswith("__")
        case ast.Name(id=name) | ast.arg(arg=name):
            return name not in _GIVEN
        case ast.Constant(value=str() as text):
            plain = re.sub(r"\bT\.int(32|64)\(", "(", text)
            return bool(_HARMLESS.fullmatch(plain)) and not _is_foreign(text, on_gpu)
    return isinstance(node, (ast.Constant, *_PLAIN))


def _is_foreign(name: str, on_gpu: bool) -> bool:
    """A GPU's kernel can reach only the functions of its own source."""
    return bool(_FOREIGN.search(name)) or (not on_gpu and "extern" in name)


def _free_texts(call: ast.Call, on_gpu: bool) -> list[ast.expr]:
    """Attributes' values and CUDA source, which the parser never evaluates."""
    name, arguments = _dotted(call.func), [*call.args, *(keyword.value for keyword in call.keywords)]
    if name == "T.func_attr":
        arguments = [value for given in arguments if isinstance(given, ast.Dict) for value in given.values]
    elif not (on_gpu and name.startswith(("T.cuda.", "T.ptx"))):
        return []
    return [argument for argument in arguments if isinstance(argument, ast.Constant)]


def _dotted(node: ast.AST) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "", *reversed(parts)])
