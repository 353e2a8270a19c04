"""Computes `exp` and its kin in float32 arithmetic that vectorizes. LLVM calls libm per element.

exp(x) = 2^n * exp(r), with n the integer nearest to x / ln 2, and exp(r) by its Taylor series. The other
polynomials are minimax fits. `exp`, `erf` and `tanh` are within 2 ulp, subnormal results, infinities and NaN
included.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx

from tunery_core.halves import HALVES
from tunery_core.ir import call_name, dtype_of, find, rewrite, rewritten, sequence, statements
from tunery_core.nodes import Expr, PrimFunc, Stmt
from tunery_rules.passes.widening import with_wide_calls

Name = Callable[[Expr], Expr]

# Adding this leaves the nearest integer in the low bits of a float32.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# ln 2 in two parts. The first has 9 bits, so that its product with n is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Beyond these the result is 0 or infinite.
_LOWEST, _HIGHEST = -104.0, 89.0
# Here n is -127, for which the bits of 2^n are those of 0.
_FLUSHED = -88.0
_EXP = [1 / math.factorial(power) for power in range(8)]
# erf(x) / x - 1 in x^2, up to 1; and the fourth root of erfc(x) in x - 1, from there to 4, where erf is 1.
_ERF_NEAR = [0.12837912, -0.37612325, 0.112801805, -0.026711322, 0.0049175634, -0.0005631465]
_ERF_FAR = [0.6297695, -0.41548657, 0.004338323, 0.050741367, -0.0035656078, -0.005698686, 0.0014692331]
_ERF_FAR += [-2.6957605e-05, -1.8355935e-05]
# (tanh(x) / x - 1) / x^2 in x^2, up to 0.625.
_TANH_NEAR = [-0.3333328, 0.13331443, -0.05373973, 0.020639135, -0.005705035]


def _reduced(x: Expr, named: Name) -> tuple[Expr, Expr]:
    """n, and exp(r)."""
    rounded = named(x * _f32(1 / math.log(2)) + _f32(_ROUNDER))
    # Read from the bits: TVM would simplify `rounded - _ROUNDER` to what was rounded.
    exponent = named(tirx.reinterpret("int32", rounded) - _ROUNDER_BITS)
    n = named(exponent.astype("float32"))
    r = named(n * _f32(-_LN2_LOW) + (n * _f32(-_LN2_HIGH) + x))
    return exponent, _polynomial(_EXP, r)


def exp_up_to_zero(argument: Expr, named: Name) -> Expr:
    """For an argument that is not positive, as in a softmax. What would be subnormal is about 0."""
    exponent, rest = _reduced(named(tirx.Max(_f32(_FLUSHED), argument)), named)
    return named(rest * _power_of_two(exponent))


def _exp(argument: Expr, named: Name) -> Expr:
    x = named(tirx.Min(_f32(_HIGHEST), tirx.Max(_f32(_LOWEST), argument)))
    exponent, rest = _reduced(x, named)
    # 2^n in two factors, since it may lie outside float32 where the result doesn't.
    half = named(exponent >> 1)
    # A product that underflows takes a slow path in the core. A mask's results all would.
    scale = tirx.Select(x <= _f32(_LOWEST), _f32(0), _power_of_two(exponent - half))
    return named(rest * _power_of_two(half) * scale)


def _sigmoid(argument: Expr, named: Name) -> Expr:
    return _f32(1) / (_f32(1) + _exp(-argument, named))


def _erf(argument: Expr, named: Name) -> Expr:
    x = named(argument)
    size = named(tirx.abs(x))
    near = _polynomial(_ERF_NEAR, named(x * x)) * x + x
    root = named(_polynomial(_ERF_FAR, named(tirx.Select(size > _f32(4), _f32(3), size - _f32(1)))))
    square = named(root * root)
    return named(tirx.Select(size < _f32(1), near, _signed(named(_f32(1) - square * square), x)))


def _tanh(argument: Expr, named: Name) -> Expr:
    x = named(argument)
    size, square = named(tirx.abs(x)), named(x * x)
    near = _polynomial(_TANH_NEAR, square) * square * x + x
    far = named(_f32(1) - _f32(2) / (_exp(size * _f32(2), named) + _f32(1)))
    return named(tirx.Select(size < _f32(0.625), near, _signed(far, x)))


INLINED = {"exp": _exp, "sigmoid": _sigmoid, "erf": _erf, "tanh": _tanh}


def has_exp(root: Any) -> bool:
    return any(_is_inlined(call) for call in find(root, ir.Call))


def inline_exp(func: PrimFunc) -> PrimFunc:
    func = rewritten(func, (tirx.BufferStore, tirx.Bind), _rewrite)
    return func.with_body(rewrite(func.body, tirx.SeqStmt, lambda parts: sequence(statements(parts))))


def _is_inlined(call: Expr) -> bool:
    return call_name(call) in INLINED and dtype_of(call) in ("float32", *HALVES)


def _rewrite(stmt: Stmt) -> Stmt:
    # The steps are computed ahead of the statement, which would take a guarded load out of its guard.
    guards = (call for call in find(stmt.value, ir.Call) if call_name(call) == "if_then_else")
    if not has_exp(stmt.value) or any(has_exp(guard) for guard in guards):
        return stmt
    steps: list[Stmt] = []

    def named(value: Expr) -> Expr:
        steps.append(tirx.Bind(tirx.Var("part", value.ty), value))
        return steps[-1].var

    def replace(call: Expr) -> Expr:
        return INLINED[str(call_name(call))](call.args[0], named) if _is_inlined(call) else call

    value = rewrite(with_wide_calls(stmt.value, _is_inlined), ir.Call, replace)
    if isinstance(stmt, tirx.Bind):
        return tirx.SeqStmt([*steps, tirx.Bind(stmt.var, value)])
    return tirx.SeqStmt([*steps, tirx.BufferStore(stmt.buffer, value, stmt.indices)])


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = _f32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + _f32(coefficient)
    return total


def _signed(size: Expr, like: Expr) -> Expr:
    return tirx.Select(like < _f32(0), -size, size)


def _f32(value: float) -> Expr:
    return tirx.FloatImm("float32", value)


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)
