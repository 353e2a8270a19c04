"""What a function may contain. TVM's parser evaluates Python, so all else is refused before it."""

import ast
import re
from collections.abc import Iterable

from tunery_core.errors import BadInput

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
# Arrays may hold these, and casts may take or give them. They have no arithmetic.
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
MATH = (
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sigmoid", "erf", "sqrt", "rsqrt", "pow"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
    *("atan2", "hypot", "fabs", "floor", "ceil", "trunc", "round", "nearbyint", "fma", "copysign"),
    *("isnan", "popcount", "clz", "if_then_else"),
)
CALLABLE = {
    *DTYPES,
    *FLOAT8,
    *MATH,
    *("Buffer", "match_buffer", "alloc_buffer", "sblock_alloc_buffer", "var", "meta_var"),
    *("grid", "serial", "unroll", "parallel", "vectorized", "thread_binding"),
    *("Let", "sblock", "init", "where", "evaluate"),
    *("axis.remap", "axis.spatial", "axis.reduce", "axis.opaque", "axis.scan", "axis.S", "axis.R"),
    *("Cast", "cast", "reinterpret", "Select", "IntImm", "FloatImm", "min_value", "max_value", "infinity"),
    *("min", "max", "abs", "floordiv", "floormod", "truncdiv", "truncmod", "ceildiv", "isinf", "isfinite"),
    *("shift_left", "shift_right", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "likely"),
    *("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max", "And", "Or", "Not"),
    *("EQ", "NE", "LT", "LE", "GT", "GE"),
}
# TVM crashes on None where it expects a value, and these calls return None.
_STATEMENTS = {"evaluate", "where"}
_OPTIONAL = {"data", "strides", "elem_offset", "axis_separators", "layout", "step"}
# TVM writes their arguments out several times, so a nest of them grows exponentially.
_REPEATING, _MOST_REPEATING = {"abs", "isinf", "isfinite", "ceildiv"}, 4
_PLAIN = (
    *(ast.For, ast.With, ast.withitem, ast.If, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Pass),
    *(ast.Tuple, ast.List, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context),
)
_WORDS = {
    ast.While: "a while loop",
    ast.FunctionDef: "a nested function",
    ast.Slice: "a slice of a buffer",
    ast.ImportFrom: "an import",
    ast.JoinedStr: "an f-string",
    ast.ListComp: "a comprehension",
    ast.GeneratorExp: "a comprehension",
}
# The parser evaluates a dimension that is given as a string, so a string can't be able to hold a call.
_HARMLESS_WORD = re.compile(r"[\w+\-]*|\d*\.\d*(e[+\-]?\d+)?")
# Where these take a dtype, besides by its keyword. TVM would blame a wrong one on the function's first line.
_DTYPE_AT = {
    **dict.fromkeys(["Cast", "reinterpret", "IntImm", "FloatImm", "var", "astype"], 0),
    **dict.fromkeys(["min_value", "max_value", "infinity"], 0),
    **dict.fromkeys(["Buffer", "alloc_buffer", "sblock_alloc_buffer", "cast"], 1),
    "match_buffer": 2,
}
# TVM takes these for their 32-bit forms, or for bool.
_SHORT_DTYPES = ("float", "int", "uint", "uint1")
_THREAD = re.compile(r"(blockIdx|threadIdx|vthread)\.[xyz]")
_DIMENSION_NODES = (ast.Expression, ast.BinOp, ast.Name, ast.Load, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv)


def callee(node: ast.AST, namespace: str) -> str | None:
    """`axis.remap` for a call of `T.axis.remap`."""
    return _member(node.func, namespace) if isinstance(node, ast.Call) else None


def _member(node: ast.AST, namespace: str) -> str | None:
    match node:
        case ast.Attribute(value=ast.Name(id=name), attr=member) if name == namespace:
            return member
        case ast.Attribute(value=ast.Attribute(value=ast.Name(id=name), attr=group), attr=member) if (
            name == namespace
        ):
            return f"{group}.{member}"
    return None


def check_allowed(function: ast.FunctionDef, namespace: str, symbols: Iterable[str]) -> None:
    signature = function.args
    if signature.vararg or signature.kwarg or signature.kwonlyargs or signature.posonlyargs:
        raise BadInput("the function may have plain parameters only", function.lineno)
    if signature.defaults:
        raise BadInput("a parameter can't have a default value", function.lineno)
    checker = _Checker(function, namespace, symbols)
    for parameter in signature.args:
        if parameter.annotation is None:
            raise BadInput(f"the parameter {parameter.arg} needs a type, such as T.Buffer", parameter.lineno)
        checker.check(parameter.annotation, parameter.lineno)
    for statement in function.body:
        # The dialect's rewrite has replaced every such call by one of its own.
        if not (isinstance(statement, ast.Expr) and callee(statement.value, namespace) == "func_attr"):
            checker.check(statement, function.lineno)


class _Checker:
    def __init__(self, function: ast.FunctionDef, namespace: str, symbols: Iterable[str]) -> None:
        self.namespace = namespace
        self.repeating = 0
        self.names = {*symbols, *(parameter.arg for parameter in function.args.args)}
        for node in ast.walk(function):
            match node:
                case ast.Name(id=name, ctx=ast.Store()):
                    self.names.add(name)
                case ast.Call(args=[*arguments]) if callee(node, namespace) in ("Buffer", "match_buffer"):
                    shapes = (a for a in arguments if isinstance(a, ast.Tuple | ast.List))
                    texts = (e.value for shape in shapes for e in shape.elts if isinstance(e, ast.Constant))
                    self.names.update(text for text in texts if isinstance(text, str))
        if reserved := self.names & {namespace, "range"}:
            raise BadInput(f"{reserved.pop()} can't be the name of a variable", function.lineno)

    def check(self, node: ast.AST, line: int) -> None:
        line = getattr(node, "lineno", line)
        match node:
            case ast.Expr(value=ast.Call() as call):
                self._call(call, line)
            case ast.Assert(test=test):
                # The dialect's rewrite has replaced its message.
                self.check(test, line)
            case ast.Call() if (member := callee(node, self.namespace)) in _STATEMENTS:
                raise BadInput(f"{self.namespace}.{member} is a statement, and has no value", line)
            case ast.Call():
                self._call(node, line)
            case ast.Attribute() if _member(node, self.namespace) in (*DTYPES, *FLOAT8, "handle", "let"):
                pass
            case ast.Attribute(value=ast.Name() as buffer, attr="shape", ctx=ast.Load()):
                self.check(buffer, line)
            case ast.Name(id=name):
                if name not in self.names:
                    raise BadInput(f"{name} is not defined", line)
            case ast.Constant(value=int() | float()):
                pass
            case ast.AugAssign(op=ast.Pow() | ast.MatMult()) | ast.BinOp(op=ast.Pow() | ast.MatMult()):
                raise BadInput("the operators ** and @ are not allowed in a function", line)
            case _ if isinstance(node, _PLAIN):
                for child in ast.iter_child_nodes(node):
                    self.check(child, line)
            case _:
                what = _WORDS.get(type(node)) or f"`{_shown(node)}`"
                raise BadInput(f"{what} is not allowed in a function", line)

    def _call(self, call: ast.Call, line: int) -> None:
        name = callee(call, self.namespace)
        match call.func:
            case _ if name in CALLABLE:
                pass
            case ast.Name(id="range"):
                pass
            case ast.Attribute(value=value, attr="astype") if name is None:
                self.check(value, line)
            case _:
                raise BadInput(
                    f"a call of {_shown(call.func)} is not allowed: a function may use TVMScript's loops, "
                    "blocks, buffers and arithmetic only",
                    line,
                )
        _check_dtype(call, name or getattr(call.func, "attr", ""), line)
        self.repeating += name in _REPEATING
        if self.repeating > _MOST_REPEATING:
            raise BadInput(f"{self.namespace}.{name} and its like nest at most {_MOST_REPEATING} deep", line)
        given = (k.value for k in call.keywords if k.arg not in _OPTIONAL or ast.unparse(k.value) != "None")
        for argument in [*call.args, *given]:
            match name, argument:
                case "Let", ast.Dict(keys=[ast.Name() as named], values=[value]):
                    self.check(named, line)
                    self.check(value, line)
                    continue
                case "thread_binding", ast.Constant(value=str() as text) if _THREAD.fullmatch(text):
                    continue
            for item in argument.elts if isinstance(argument, ast.Tuple | ast.List) else [argument]:
                self._argument(item, line)
        self.repeating -= name in _REPEATING

    def _argument(self, node: ast.expr, line: int) -> None:
        """Strings are allowed here alone, so that none can be put together from pieces."""
        match node:
            case ast.Constant(value=str() as text):
                if len(text) > 200 or not (_HARMLESS_WORD.fullmatch(text) or self._is_dimension(text)):
                    raise BadInput(f"the string {text[:60]!r} is not a dtype or a dimension", line)
            case ast.Attribute(value=ast.Name() as buffer, attr="dtype"):
                self.check(buffer, line)
            case _:
                self.check(node, line)

    def _is_dimension(self, text: str) -> bool:
        try:
            tree = ast.parse(re.sub(rf"\b{self.namespace}\.int(32|64)\(-?(\d+)\)", r"\2", text), mode="eval")
        except (SyntaxError, ValueError):
            return False
        return all(
            isinstance(node, _DIMENSION_NODES) or (isinstance(node, ast.Constant) and type(node.value) is int)
            for node in ast.walk(tree)
        )


def unsupported(dtype: str) -> str:
    return f"the dtype {dtype[:60]} is not supported; use one of {', '.join((*DTYPES, *FLOAT8))}"


def _check_dtype(call: ast.Call, name: str, line: int) -> None:
    if (place := _DTYPE_AT.get(name)) is not None:
        for node in [*call.args[place : place + 1], *(k.value for k in call.keywords if k.arg == "dtype")]:
            match node:
                case ast.Constant(value=str() as text) if text not in (*DTYPES, *FLOAT8, *_SHORT_DTYPES):
                    raise BadInput(unsupported(text), getattr(node, "lineno", line))


def _shown(node: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(node)).split("\n")[0][:60]
