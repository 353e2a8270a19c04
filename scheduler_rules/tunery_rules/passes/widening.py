"""Keeps arithmetic on 16-bit floats in float32, where a CPU would convert there and back at each step.

Only what follows from a function's value is touched, so a formula gives one number wherever it is written
out. A cast, a store, a comparison and a sum still round their operands, so a score less the greatest score is
at most 0.
"""

from collections.abc import Callable

import numpy as np
from tvm import ir, tirx

from tunery_core.halves import HALVES
from tunery_core.ir import dtype_of, numpy_dtype, rewrite
from tunery_core.nodes import Expr

_OPERATORS = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)


def with_wide_calls(value: Expr, takes: Callable[[Expr], bool]) -> Expr:
    """With the calls that it `takes` in float32, and the products and quotients that they go into."""
    singles: dict[Expr, Expr] = {}

    def operand(own: Expr, other: Expr, adds: bool) -> Expr:
        # Beside a constant, as in `1 + erf(x)`, a function's value meets no stored copy of itself.
        is_free = not adds or (isinstance(singles.get(own), ir.Call) and isinstance(other, tirx.FloatImm))
        return singles[own] if is_free and own in singles else _single(own)

    def step(node: Expr) -> Expr:
        is_call = isinstance(node, ir.Call)
        if not (takes(node) if is_call else node.a in singles or node.b in singles):
            return node
        if dtype_of(node) not in HALVES:
            return node
        if is_call:
            arguments = (singles[x] if x in singles else unrounded(x) for x in node.args)
            single = tirx.call_intrin("float32", node.op.name, *arguments)
        else:
            adds = isinstance(node, tirx.Add | tirx.Sub)
            single = type(node)(operand(node.a, node.b, adds), operand(node.b, node.a, adds))
        singles[half := tirx.Cast(dtype_of(node), single)] = single
        return half

    return rewrite(value, (ir.Call, *_OPERATORS), step)


def unrounded(value: Expr) -> Expr:
    """As a float32, without the rounding of its last step."""
    if isinstance(value, _OPERATORS) and dtype_of(value) in HALVES:
        return type(value)(_single(value.a), _single(value.b))
    return _single(value)


def _single(value: Expr) -> Expr:
    if not isinstance(value, tirx.FloatImm):
        return value.astype("float32")
    # It holds the number as the script spells it.
    with np.errstate(over="ignore"):
        return tirx.FloatImm("float32", float(np.asarray(value.value).astype(numpy_dtype(dtype_of(value)))))
