"""Prints the expressions of a canonical script."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from tvm import ir, sym, tirx

from tunery_core.errors import BadInput
from tunery_core.evaluate import size_of
from tunery_core.ir import buffers, call_name, dtype_of, find, is_float, line_of, scalars
from tunery_core.nodes import Expr, PrimFunc, Var
from tunery_core.script.allowlist import DTYPES, FLOAT8, MATH, unsupported

# Python's precedence, loosest first.
_INFIX = {
    tirx.Or: ("or", 1),
    tirx.And: ("and", 2),
    tirx.EQ: ("==", 4),
    tirx.NE: ("!=", 4),
    tirx.LT: ("<", 4),
    tirx.LE: ("<=", 4),
    tirx.GT: (">", 4),
    tirx.GE: (">=", 4),
    tirx.BitwiseOr: ("|", 5),
    tirx.BitwiseXor: ("^", 6),
    tirx.BitwiseAnd: ("&", 7),
    tirx.LShift: ("<<", 8),
    tirx.RShift: (">>", 8),
    tirx.Add: ("+", 9),
    tirx.Sub: ("-", 9),
    tirx.Mul: ("*", 10),
    tirx.FloorDiv: ("//", 10),
    tirx.FloorMod: ("%", 10),
}
_COMPARISON, _ATOM = 4, 11
_PREFIX = {tirx.Min: "min", tirx.Max: "max", tirx.Div: "Div", tirx.Mod: "Mod"}
_INDEX_OPERATORS = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, *_PREFIX)
_PROMOTED = ("int8", "int16", "uint8", "uint16")
_INT32_MAX = 2**31 - 1


def checked_dtype(node: Expr) -> str:
    if (dtype := dtype_of(node)) not in (*DTYPES, *FLOAT8):
        raise BadInput(unsupported(dtype), line_of(node))
    return dtype


def _refuse_float8_arithmetic(expr: Expr) -> None:
    is_function = call_name(expr) not in (None, "if_then_else", "reinterpret")
    operands = expr.args if is_function else [expr.a] if hasattr(expr, "a") else []
    if dtype := next((dtype_of(operand) for operand in operands if dtype_of(operand) in FLOAT8), None):
        raise BadInput(f"{dtype} has no arithmetic; cast it to a wider float first", line_of(expr))


class Expressions:
    """Iterators and symbols become int32. Arithmetic on them stays as wide as its values need."""

    def __init__(self, func: PrimFunc, symbols: Sequence[Var]) -> None:
        self.names: dict[Var, str] = {}
        # A parameter that only enters an index, such as a seed, may need all of its bits.
        extents = [list(buffer.shape) for buffer in buffers(func)] + [
            loop.extent for loop in find(func.body, tirx.For)
        ]
        sizes = set(scalars(extents))
        self._narrowed = {symbol for symbol in symbols if symbol in sizes or dtype_of(symbol) == "int32"}
        self._analyzer = sym.Analyzer()
        for symbol in self._narrowed:
            self._analyzer.update(
                symbol, sym.ConstIntBound(0 if symbol in sizes else -_INT32_MAX, _largest_value(func, symbol))
            )

    def dtype(self, scalar: Var) -> str:
        return "int32" if scalar in self._narrowed else checked_dtype(scalar)

    def bind(self, var: Var, start: Expr, extent: Expr) -> None:
        self._narrowed.add(var)
        for end in (start, start + extent):
            if isinstance(end, tirx.IntImm) and abs(end.value) > _INT32_MAX:
                raise BadInput(
                    f"{var.name} reaches {end.value}, past 2^31 - 1; count from 0, and add the rest"
                )
        low = max(self._analyzer.const_int_bound(start).min_value, -_INT32_MAX)
        high = min(self._analyzer.const_int_bound(start + extent - 1).max_value, _INT32_MAX - 1)
        self._analyzer.update(var, sym.ConstIntBound(low, max(low, high)), override=True)

    def element(self, buffer: Var, indices: Sequence[Expr]) -> str:
        if any(is_float(dtype_of(index)) for index in indices):
            raise BadInput(f"an index of {buffer.name} is not an integer")
        return f"{self._name(buffer)}[{', '.join(map(self.index, indices)) or '()'}]"

    def index(self, expr: Expr, int32: bool = False) -> str:
        """An index or an extent, which is known to fit once it is worked out."""
        if self._fits(expr, is_index=True):
            return self._print(expr, narrow=True)[0]
        return (
            f'T.Cast("int32", {self.value(expr)})'
            if int32 and dtype_of(expr) != "int32"
            else self.value(expr)
        )

    def value(self, expr: Expr) -> str:
        return self._print(expr, narrow=False)[0]

    def _name(self, var: Var) -> str:
        if var not in self.names:
            raise BadInput(f"{var.name} has no value: it is no parameter, dimension or loop", line_of(var))
        return self.names[var]

    def _fits(self, expr: Expr, is_index: bool = False) -> bool:
        """Is it arithmetic on iterators alone that int32 holds at every step?"""
        if isinstance(expr, ir.Var):
            return expr in self._narrowed
        if (dtype := dtype_of(expr)) not in ("int32", "int64"):
            return "int" in dtype and self._stays_in_its_dtype(expr)
        if isinstance(expr, tirx.IntImm):
            return abs(expr.value) <= _INT32_MAX
        if isinstance(expr, tirx.Cast):
            return self._fits(expr.value, is_index)
        # Sums and products may wrap on the way to an index that fits. What is divided or compared may not.
        is_index = is_index and isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul)
        if not (
            isinstance(expr, _INDEX_OPERATORS) and all(self._fits(e, is_index) for e in (expr.a, expr.b))
        ):
            return False
        bound = self._analyzer.const_int_bound(expr)
        return is_index or max(-bound.min_value, bound.max_value) <= _INT32_MAX

    def _stays_in_its_dtype(self, expr: Expr) -> bool:
        """Is it arithmetic on iterators of another dtype that never wraps around?"""
        if not isinstance(expr, _INDEX_OPERATORS):
            return False
        # Beside a constant that is as wide, an iterator is cast back in any case.
        promoted = dtype_of(expr) in _PROMOTED
        if not all(promoted if isinstance(x, tirx.IntImm) else self._fits(x) for x in (expr.a, expr.b)):
            return False
        # TVM's own bounds would be cut to the dtype's.
        ends = [self._analyzer.const_int_bound(side) for side in (expr.a, expr.b)]
        if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
            corners = itertools.product(*((end.min_value, end.max_value) for end in ends))
            values = [type(expr)(*(tirx.const(x, "int64") for x in corner)) for corner in corners]
            held = np.iinfo(dtype_of(expr))
            return all(held.min <= size_of(value, {}) <= min(held.max, _INT32_MAX) for value in values)
        return isinstance(expr, tirx.Min | tirx.Max) or ends[1].min_value > 0

    def _print(self, expr: Expr, narrow: bool) -> tuple[str, int]:
        _refuse_float8_arithmetic(expr)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return _constant(expr, "int32" if narrow else checked_dtype(expr)), _ATOM
        if narrow and isinstance(expr, tirx.Cast):
            return self._print(expr.value, narrow)
        if not narrow and self._fits(inner := expr.value if isinstance(expr, tirx.Cast) else expr):
            printed = self._print(inner, narrow=True)
            dtype = checked_dtype(expr)
            return printed if dtype == "int32" else (f'T.Cast("{dtype}", {printed[0]})', _ATOM)
        if type(expr) in _INFIX:
            return self._infix(expr, *_INFIX[type(expr)], narrow)
        if isinstance(expr, tirx.Div) and "float" in dtype_of(expr):
            return self._infix(expr, "/", 10, narrow)
        if type(expr) in _PREFIX:
            left, right = (self._print(operand, narrow)[0] for operand in (expr.a, expr.b))
            return f"T.{_PREFIX[type(expr)]}({left}, {right})", _ATOM
        return self._atom(expr), _ATOM

    def _infix(self, expr: Expr, sign: str, level: int, narrow: bool) -> tuple[str, int]:
        narrow = narrow or (level == _COMPARISON and self._fits(expr.a) and self._fits(expr.b))
        (left, left_level), (right, right_level) = self._print(expr.a, narrow), self._print(expr.b, narrow)
        if left_level < level or left_level == level == _COMPARISON:
            left = f"({left})"
        return f"{left} {sign} {right if right_level > level else f'({right})'}", level

    def _atom(self, expr: Expr) -> str:
        if isinstance(expr, ir.Var):
            return self._name(expr)
        if isinstance(expr, ir.TensorLoad):
            return self.element(expr.source, expr.indices)
        if isinstance(expr, tirx.Cast):
            return f'T.Cast("{checked_dtype(expr)}", {self.value(expr.value)})'
        if isinstance(expr, tirx.Select):
            return self._call("Select", [expr.condition, expr.true_value, expr.false_value])
        if isinstance(expr, tirx.Not | tirx.BitwiseNot):
            return self._call("Not" if isinstance(expr, tirx.Not) else "bitwise_not", [expr.a])
        name = call_name(expr)
        if name == "likely":
            return f"({self.value(expr.args[0])})"
        if name == "reinterpret":
            return f'T.reinterpret("{checked_dtype(expr)}", {self.value(expr.args[0])})'
        if name in MATH:
            wants_float = name not in ("popcount", "clz")
            if name != "if_then_else" and is_float(dtype_of(expr.args[0])) != wants_float:
                raise BadInput(f"T.{name} can't take {dtype_of(expr.args[0])}; cast its argument")
            return self._call(name, expr.args)
        raise BadInput(f"the operation {name or type(expr).__name__} is not supported", line_of(expr))

    def _call(self, name: str, arguments: Sequence[Expr]) -> str:
        return f"T.{name}({', '.join(map(self.value, arguments))})"


def _largest_value(func: PrimFunc, symbol: Var) -> int:
    """No buffer of a call has more elements than int32 holds."""
    largest = _INT32_MAX
    for shape in (list(param.shape) for param in func.params if tirx.is_buffer_var(param)):
        if any(extent.same_as(symbol) for extent in shape):
            others = math.prod(extent.value for extent in shape if isinstance(extent, tirx.IntImm))
            largest = min(largest, _INT32_MAX // max(others, 1))
    return largest


def _constant(expr: Expr, dtype: str) -> str:
    if dtype == "int32":
        return str(expr.value)
    if isinstance(expr, tirx.IntImm):
        return f"T.{dtype}({bool(expr.value) if dtype == 'bool' else expr.value})"
    with np.errstate(over="ignore"):
        # TVM computes bfloat16 as float32, and doesn't round its constants any further.
        value = float(np.asarray(expr.value).astype("float32" if dtype == "bfloat16" else dtype))
    return f"T.{dtype}({value!r})" if math.isfinite(value) else f'T.{dtype}("{value}")'
