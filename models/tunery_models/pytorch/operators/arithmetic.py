"""Elementwise operators. As in PyTorch, operands take one dtype, and 16-bit floats are widened."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tunery_core.ir import is_float
from tunery_models.pytorch.loops.scalars import Scalar, call, like, select, wide, wrapped
from tunery_models.pytorch.loops.values import (
    Like,
    Unsupported,
    Value,
    broadcast,
    cast,
    full,
    pointwise,
    reshaped,
)
from tunery_models.pytorch.operators.table import converts

Formula = Callable[..., Scalar]
# From here on a power is a call, and not a product.
_MOST_FACTORS = 8


def applied(formula: Formula, dtype: str, out: Like, *operands: Any) -> Value:
    """Of tensors, numbers and sizes, which all become `dtype`."""
    # PyTorch doesn't round a number to 16 bits, unless it compares with it.
    own = dtype if out.dtype == "bool" else wide(dtype)
    tensors = [x for x in operands if isinstance(x, Value)]
    numbers = [None if isinstance(x, Value) else like(x, own) for x in operands]

    def element(*scalars: Scalar) -> Scalar:
        loaded = (x.to(dtype) for x in scalars)
        return formula(*((x or next(loaded)).widened() for x in numbers)).to(out.dtype)

    return broadcast(pointwise(element, *tensors or [full((), own, 0)]), out.shape)


def _elementwise(names: str, formula: Formula) -> None:
    def convert(out: Like, *operands: Any, **options: Any) -> Value:
        return applied(functools.partial(formula, **options), out.dtype, out, *operands)

    converts(*names.split())(convert)


def _test(names: str, formula: Formula) -> None:
    def convert(out: Like, *operands: Any) -> Value:
        return applied(formula, _common_dtype(operands[0], operands[-1]), out, *operands)

    converts(*names.split())(convert)


def _common_dtype(*operands: Any) -> str:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([0] * min(x.rank, 1), dtype=getattr(torch, x.dtype), device="meta")
        return x if isinstance(x, int | float) else 0.0 if isinstance(x, Scalar) else 0

    with torch.utils._python_dispatch._disable_current_modes():
        return str(torch.result_type(*map(stand_in, operands))).removeprefix("torch.")


def _scaled(x: Scalar, alpha: Any) -> Scalar:
    number = alpha.number if isinstance(alpha, Scalar) else alpha
    if isinstance(number, Value):
        raise Unsupported("its factor is a tensor")
    return x if number == 1 else x * alpha


def _rounding(function: str) -> Formula:
    return lambda x: call(function, x) if is_float(x.dtype) else x


def absolute(x: Scalar) -> Scalar:
    if is_float(x.dtype):
        return call("fabs", x)
    return call("max", x, -x) if x.dtype.startswith("int") else x


def expm1(x: Scalar) -> Scalar:
    """By its series near 0, where a subtraction from 1 would cancel."""
    last = 16 if x.dtype == "float64" else 8
    series = like(1 / math.factorial(last), x.dtype)
    for power in range(last - 1, 1, -1):
        series = series * x + 1 / math.factorial(power)
    return select(absolute(x) < 0.5, x + x * x * series, call("exp", x) - 1)


def power(x: Scalar, exponent: Scalar) -> Scalar:
    n = exponent.number
    if n is not None and abs(n) <= _MOST_FACTORS and n == int(n) and (n >= 0 or is_float(x.dtype)):
        product = functools.reduce(operator.mul, [x] * abs(int(n))) if n else like(1, x.dtype)
        return product if n >= 0 else 1 / product
    if not is_float(x.dtype):
        if x.number == 2:
            return _shifted("shift_left")(like(1, x.dtype), exponent)
        raise Unsupported("it is a power of integers")
    if n in (0.5, -0.5):
        return call("sqrt", x) if n == 0.5 else 1 / call("sqrt", x)
    return call("pow", x, exponent)


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    if not is_float(x.dtype):
        return call("FloorMod", wrapped(x), y)
    rest = call("Mod", x, y)
    return select(rest.differs(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _quotient(x: Scalar, y: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return x / y
    if not is_float(x.dtype):
        return call("FloorDiv", wrapped(x), y) if rounding_mode == "floor" else wrapped(x) / y
    if rounding_mode == "trunc":
        return call("trunc", x / y)
    # The floor of a rounded quotient could be one too many.
    whole = call("nearbyint", (x - _remainder(x, y)) / y)
    return select(y.equals(0), x / y, select(absolute(y).equals(math.inf), -((x * y) < 0).to(x.dtype), whole))


def _softplus(x: Scalar, beta: Scalar, threshold: Scalar) -> Scalar:
    soft = call("log1p", call("exp", _scaled(x, beta)))
    return select(_scaled(x, beta) > threshold, x, soft if beta.number == 1 else soft / beta)


def _elu(x: Scalar, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Scalar:
    return _scaled(select(x > 0, x, _scaled(expm1(_scaled(x, input_scale)), alpha)), scale)


def _gelu(x: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        return x * 0.5 * (1 + call("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + call("erf", x * math.sqrt(0.5)))


def _clamped(x: Scalar, least: Any, most: Any) -> Scalar:
    return call("min", call("max", x, least), most)


def _shifted(function: str) -> Formula:
    def formula(x: Scalar, by: Scalar) -> Scalar:
        bits = int(x.dtype.lstrip("uint"))
        beyond = call("shift_right", x, bits - 1) if function == "shift_right" and x.dtype[0] == "i" else 0
        return select((by >= 0) & (by < bits), call(function, x, by & (bits - 1)), beyond)

    return formula


for _name in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "sigmoid", "erf", "hypot", "copysign"):
    _elementwise(_name, functools.partial(call, _name))
for _name in ("sin", "cos", "tan"):
    for _variant in (_name, f"{_name}h", f"a{_name}", f"a{_name}h"):
        _elementwise(_variant, functools.partial(call, _variant))
_FORMULAS: dict[str, Formula] = {
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "round.default": _rounding("nearbyint"),
    "atan2": functools.partial(call, "atan2"),
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": operator.mul,
    "div true_divide": _quotient,
    "floor_divide": functools.partial(_quotient, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": lambda x, y: call("Mod", wrapped(x), y),
    "pow": power,
    "neg": operator.neg,
    "abs": absolute,
    "sign sgn": lambda x: x if x.dtype == "bool" else (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "expm1": expm1,
    "maximum clamp_min": functools.partial(call, "max"),
    "minimum clamp_max": functools.partial(call, "min"),
    "fmax": lambda x, y: select(x.is_nan() | (x < y), y, x),
    "fmin": lambda x, y: select(x.is_nan() | (x > y), y, x),
    "bitwise_and __and__": operator.and_,
    "bitwise_or __or__": operator.or_,
    "bitwise_xor __xor__": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift __lshift__": _shifted("shift_left"),
    "bitwise_right_shift __rshift__": _shifted("shift_right"),
    "relu": lambda x: call("max", x, 0),
    "hardtanh": _clamped,
    "leaky_relu": lambda x, slope: select(x > 0, x, x * slope),
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda x: x * call("sigmoid", x),
    "softplus": _softplus,
    "mish": lambda x: x * call("tanh", call("log1p", call("exp", x))),
    "hardsigmoid": lambda x: _clamped(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamped(x + 3, 0, 6) / 6,
}
for _names, _formula in _FORMULAS.items():
    _elementwise(_names, _formula)
_TESTS: dict[str, Formula] = {
    "eq": Scalar.equals,
    "ne": Scalar.differs,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "isnan": Scalar.is_nan,
    "signbit": lambda x: (call("copysign", like(1, x.dtype), x) if is_float(x.dtype) else x.to("int64")) < 0,
    "isinf": lambda x: absolute(x).equals(math.inf) if is_float(x.dtype) else like(False, "bool"),
    "logical_not": lambda x: ~x.to("bool"),
    "logical_and": lambda x, y: x.to("bool") & y.to("bool"),
    "logical_or": lambda x, y: x.to("bool") | y.to("bool"),
    "logical_xor": lambda x, y: x.to("bool") ^ y.to("bool"),
}
for _names, _formula in _TESTS.items():
    _test(_names, _formula)


@converts("round.decimals")
def _rounded(out: Like, x: Value, decimals: int) -> Value:
    def formula(x: Scalar) -> Scalar:
        scale = 10.0 ** abs(decimals)
        return call("nearbyint", x / scale) * scale if decimals < 0 else call("nearbyint", x * scale) / scale

    return applied(formula, out.dtype, out, x)


@converts("clamp")
def _clamp(out: Like, x: Value, least: Any, most: Any) -> Value:
    if least is None or most is None:
        function, bound = ("max", least) if most is None else ("min", most)
        return applied(functools.partial(call, function), out.dtype, out, x, bound)
    return applied(_clamped, out.dtype, out, x, least, most)


@converts("where.self")
def where(out: Like, condition: Value, chosen: Value, other: Value) -> Value:
    def element(test: Scalar, yes: Scalar, no: Scalar) -> Scalar:
        return select(test.to("bool"), yes.to(out.dtype), no.to(out.dtype))

    value = pointwise(element, condition, chosen, other)
    # Such as the bias that an attention makes of a mask.
    value.transparent |= chosen.parts == other.parts == 1
    return value


@converts("masked_fill")
def _masked_fill(out: Like, x: Value, mask: Value, fill: Any) -> Value:
    return where(out, mask, fill if isinstance(fill, Value) else full((), out.dtype, fill), x)


@converts("_to_copy", "prims.convert_element_type")
def _converted(out: Like, x: Value, *dtype: Any, **options: Any) -> Value:
    return cast(x, out.dtype)


@converts("copy")
def _copied(out: Like, old: Value, new: Any, non_blocking: bool) -> Value:
    if not isinstance(new, Value):
        return full(out.shape, out.dtype, new)
    # PyTorch drops leading axes of one element.
    own = reshaped(new, new.shape[max(new.rank - old.rank, 0) :])
    return broadcast(cast(own, out.dtype), out.shape)
