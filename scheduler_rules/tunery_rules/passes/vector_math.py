"""`exp`, `log`, `sin`, `pow` and their kin for float32, in arithmetic that has no branch and no table.

exp(x) = 2^n * exp(r), with n the integer nearest to x / ln 2, and exp(r) by its Taylor series.
log(x) = n * ln 2 + log(1 + f), with 1 + f within a factor of sqrt(2) of 1. `sin`, `cos` and `pow` work in
float64. The other polynomials are minimax fits. All but `sigmoid` are within 2 ulp for every argument, with
or without fused multiply-adds, subnormals, infinities and NaN included.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tunery_core.ir import dtype_of
from tunery_core.nodes import Expr

# Computes a value once, and stands for it.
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
# (log(1 + f) / f - 1) / f; and log2(1 + f) / f, to the 33 bits that a power needs.
_LOG = [-0.49999988, 0.33333325, -0.250016, 0.20002, -0.16608763, 0.14181219, -0.1324469, 0.129085]
_LOG += [-0.07622856]
_LOG2_WIDE = [1.442695040939, -0.7213475252135, 0.4808983207227, -0.360672800497, 0.2885406440231]
_LOG2_WIDE += [-0.2405041765944, 0.2060962459955, -0.1790469037467, 0.1590015745018, -0.1569826376914]
_LOG2_WIDE += [0.1548574250424, -0.08634521254974]
# 2^r, for r within 1/2 of 0.
_EXP2_WIDE = [1.0, 0.693147202857, 0.2402264791341, 0.05550332467323, 0.009618437370449, 0.001339887585736]
_EXP2_WIDE += [0.0001535336166436]
# sin(2 pi t) / t in t^2, for t up to 0.253.
_SINE_WIDE = [6.283185269397, -41.3416749297, 81.60200312813, -76.56853574499, 39.6544013641]
_SQRT_HALF_BITS = 0x3F3504F3
# The first 192 bits of 1 / (2 pi).
_TURNS, _TURNS_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410, 192
_WIDE_ROUNDER = 1.5 * 2**52
# A constant power up to this is a product.
_MOST_FACTORS = 8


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


def _split(size: Expr, named: Name) -> tuple[Expr, Expr]:
    """n and f, for a positive and finite `size` = 2^n * (1 + f)."""
    is_subnormal, own = size < _f32(2.0**-126), tirx.reinterpret("int32", size)
    # A subnormal's bits, as an integer, are 2^149 times as much.
    bits = named(tirx.Select(is_subnormal, tirx.reinterpret("int32", own.astype("float32")), own))
    exponent = named(_nearest_exponent(bits))
    n = exponent.astype("float32") - tirx.Select(is_subnormal, _f32(149), _f32(0))
    return named(n), named(tirx.reinterpret("float32", bits - (exponent << 23)) - _f32(1))


def _nearest_exponent(bits: Expr) -> Expr:
    return ((bits & 0x7FFFFFFF) - _SQRT_HALF_BITS) >> 23


def _joined(n: Expr, f: Expr, base: float) -> Expr:
    """The logarithm of 2^n * (1 + f). Its two largest terms are exact products, and are added last."""
    scale, of_two = 1 / math.log(base), math.log(2, base)
    leading, high = 2.0 ** round(math.log2(scale)), round(of_two * 4096) / 4096
    rest = _polynomial([scale - leading, *(scale * each for each in _LOG)], f) * f
    if of_two != high:
        rest = n * _f32(of_two - high) + rest
    return n * _f32(high) + (f * _f32(leading) + rest)


def _with_limits(value: Expr, x: Expr, pole: float) -> Expr:
    """A logarithm's `value`, for an `x` that may be infinite, a NaN, or not above the pole."""
    outside = tirx.Select(tirx.EQ(x, _f32(pole)), _f32(-math.inf), _f32(math.nan))
    return tirx.Select(x > _f32(pole), tirx.Select(x < _f32(math.inf), value, x), outside)


def _log(base: float, argument: Expr, named: Name) -> Expr:
    x = named(argument)
    return named(_with_limits(_joined(*_split(x, named), base), x, 0))


def _log1p(argument: Expr, named: Name) -> Expr:
    x = named(argument)
    # The maximum keeps a product in the argument from fusing with the sum.
    exponent = named(_nearest_exponent(tirx.reinterpret("int32", tirx.Max(_f32(-1), x) + _f32(1))))
    # f = x / 2^n + (1 / 2^n - 1) has the digits that 1 + x loses.
    bits = tirx.reinterpret("int32", x) - (exponent << 23)
    f = named(tirx.reinterpret("float32", bits) + (_power_of_two(-tirx.Min(exponent, 64)) - _f32(1)))
    value = _with_limits(_joined(named(exponent.astype("float32")), f, math.e), x, -1)
    return named(tirx.Select(tirx.EQ(x, _f32(0)), x, value))


def _turns_per_radian(skipped: int) -> list[float]:
    """1 / (2 pi) without its first bits, as two parts whose products with a float32 are exact, and a rest."""
    ends = [_TURNS_BITS - skipped - 29 * part for part in range(3)]
    tails = [_TURNS % (1 << end) for end in ends]
    return [(tail - after) / 2**_TURNS_BITS for tail, after in zip(tails, [*tails[1:], 0], strict=True)]


def _wave(phase: float, x: Expr, named: Name) -> Expr:
    """sin(x + 2 pi phase)."""
    size, wide = named(tirx.abs(x)), named(x.astype("float64"))
    parts = [_f64(part) for part in _turns_per_radian(2)]
    # A multiple of 2^k makes whole turns of the first k bits. Without those, it is under 2^49 turns.
    for skipped in (28, 54, 80):
        pairs = zip(_turns_per_radian(skipped), parts, strict=True)
        parts = [tirx.Select(size >= _f32(2.0 ** (skipped + 23)), _f64(own), part) for own, part in pairs]
    high, middle, low = (named(wide * part) for part in parts)
    fraction = named(high - tirx.round(high) + _f64(phase))
    halves = named(tirx.round((fraction + middle) * _f64(2)))
    turn = named(halves * _f64(-0.5) + fraction + middle + low)
    value = _polynomial(_SINE_WIDE, named(turn * turn)) * turn
    sign = tirx.reinterpret("int64", halves + _f64(_WIDE_ROUNDER)) << 63
    return named(tirx.reinterpret("float64", tirx.reinterpret("int64", value) ^ sign).astype("float32"))


def _sin(argument: Expr, named: Name) -> Expr:
    x = named(argument)
    return named(tirx.Select(tirx.EQ(x, _f32(0)), x, _wave(0, x, named)))


def _cos(argument: Expr, named: Name) -> Expr:
    return _wave(0.25, named(argument), named)


def _pow(base: Expr, power: Expr, named: Name) -> Expr:
    x = named(base)
    if isinstance(power, tirx.FloatImm) and (simple := _constant_power(x, power.value, named)) is not None:
        return named(simple)
    y, size = named(power), named(tirx.abs(x))
    value = named(_positive_power(size, y, named))
    is_whole, half = tirx.EQ(tirx.round(y), y), named(y * _f32(0.5))
    sign = tirx.reinterpret("int32", x) & tirx.const(-(2**31), "int32")
    of_odd = tirx.reinterpret("float32", tirx.reinterpret("int32", value) ^ sign)
    of_whole = tirx.Select(tirx.EQ(tirx.round(half), half), value, of_odd)
    of_fraction = tirx.Select(x < _f32(0), tirx.Select(size < _f32(math.inf), _f32(math.nan), value), value)
    result = tirx.Select(is_whole, of_whole, of_fraction)
    # These are 1 where the logarithm times y is no number.
    of_one = tirx.Select(is_whole, tirx.Select(tirx.abs(y) < _f32(math.inf), result, _f32(1)), result)
    result = tirx.Select(tirx.EQ(size, _f32(1)), of_one, result)
    return named(tirx.Select(tirx.EQ(y, _f32(0)), _f32(1), tirx.Select(tirx.EQ(x, _f32(1)), x, result)))


def _constant_power(x: Expr, power: float, named: Name) -> Expr | None:
    if power == 0.5:
        return tirx.Select(tirx.EQ(x, _f32(-math.inf)), _f32(math.inf), tirx.abs(tirx.sqrt(x)))
    if not power.is_integer() or not 1 <= abs(power) <= _MOST_FACTORS:
        return None
    # Two roundings are within bounds, and more are not.
    factor = x if power in (-1, 1, 2, 3) else named(x.astype("float64"))
    product = math.prod([factor] * (int(abs(power)) - 1), start=factor)
    return (product if power > 0 else tirx.const(1, dtype_of(factor)) / product).astype("float32")


def _positive_power(size: Expr, y: Expr, named: Name) -> Expr:
    """2^(y * log2(size))."""
    n, f = _split(size, named)
    f = named(f.astype("float64"))
    logarithm = _polynomial(_LOG2_WIDE, f) * f + _with_limits(n, size, 0).astype("float64")
    scaled = named(tirx.Min(_f64(130), tirx.Max(_f64(-160), logarithm * y.astype("float64"))))
    whole = named(tirx.round(scaled))
    scale = tirx.reinterpret("int64", whole + _f64(_WIDE_ROUNDER + 1023)) << 52
    value = _polynomial(_EXP2_WIDE, named(scaled - whole)) * tirx.reinterpret("float64", scale)
    return value.astype("float32")


@dataclass(frozen=True)
class Inlined:
    """`spell` takes the arguments and a `Name`. An operation on float64 counts as two."""

    spell: Callable[..., Expr]
    operations: int = 22


INLINED = {
    "exp": Inlined(_exp),
    "sigmoid": Inlined(_sigmoid),
    "erf": Inlined(_erf),
    "tanh": Inlined(_tanh),
    "log": Inlined(partial(_log, math.e), 30),
    "log2": Inlined(partial(_log, 2), 30),
    "log10": Inlined(partial(_log, 10), 30),
    "log1p": Inlined(_log1p, 30),
    "sin": Inlined(_sin, 60),
    "cos": Inlined(_cos, 60),
    "pow": Inlined(_pow, 80),
}


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = tirx.FloatImm(dtype_of(x), coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + tirx.FloatImm(dtype_of(x), coefficient)
    return total


def _signed(size: Expr, like: Expr) -> Expr:
    return tirx.Select(like < _f32(0), -size, size)


def _f32(value: float) -> Expr:
    return tirx.FloatImm("float32", value)


def _f64(value: float) -> Expr:
    return tirx.FloatImm("float64", value)


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)
