"""What each function and cast should give, worked out without TVM, and inputs from all over each dtype."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from scipy import special

from tunery_core.ir import numpy_dtype

FUNCTIONS = {
    "exp10": lambda x: np.power(10, x),
    "sigmoid": special.expit,
    "erf": special.erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "nearbyint": np.rint,
    "fma": np.vectorize(
        lambda x, y, z: (
            _rounded(Fraction(x) * Fraction(y) + Fraction(z), "float64")
            if math.isfinite(x) and math.isfinite(y) and math.isfinite(z)
            else x * y + z
        )
    ),
    "truncmod": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
}


def function_value(name, *operands):
    with np.errstate(all="ignore"):
        return (FUNCTIONS.get(name) or getattr(np, name))(*(x.astype("float64") for x in operands))


def all_over(dtype, count, rng):
    """Every size of number alike, the special values, and the neighbours of every narrower dtype's ties."""
    kind = numpy_dtype(dtype)
    if dtype == "bool":
        return rng.integers(0, 2, count).astype(bool)
    bits = 8 * kind.itemsize
    word = np.dtype(f"uint{bits}")
    raw = rng.integers(0, 2**bits, count, word)
    if "int" in dtype:
        values = raw.view(kind) >> rng.integers(0, bits, count).astype(kind)
        ties = [
            (1 << top) + (1 << top - digits)
            for top in range(12, bits - 1)
            for digits in (8, 11, 24)
            if top > digits
        ]
        special = [
            0,
            np.iinfo(kind).min,
            np.iinfo(kind).max,
            *(tie + step for tie in ties for step in (-1, 0, 1)),
        ]
        values[: len(special)] = special
        return values
    limits, values, quarter = ml_dtypes.finfo(kind), raw.view(kind), count // 4
    with np.errstate(all="ignore"):
        usual = rng.standard_normal(2 * quarter) * 10 ** rng.uniform(-4, 2, 2 * quarter)
        values[: 2 * quarter] = usual.astype(kind)
        ties = np.array(
            [1 + 2.0**-8, 1 + 2.0**-11, 1 + 2.0**-24, 1.5 * 2.0**-133, 2.5 * 2.0**-24, 65520]
        ).astype(kind)
        special = [
            0,
            -0.0,
            1,
            -1,
            0.5,
            2.5,
            1e-8,
            np.inf,
            -np.inf,
            np.nan,
            limits.max,
            limits.smallest_subnormal,
        ]
        values[: len(special)] = np.array(special, "float64").astype(kind)
    raw[-19:] = [
        2**bits - 1,
        *(tie + step for tie in map(int, ties.view(word)) for step in (max(-1, -tie), 0, 1)),
    ]
    return values


def cast_value(values, dtype):
    """With where it is defined: a float must fit the integer that it becomes."""
    with np.errstate(all="ignore"):
        numbers = values.astype("float64") if "float" in values.dtype.name else values
        if "float" in dtype:
            exact = [_rounded(Fraction(x), dtype) if math.isfinite(x) else x for x in numbers.tolist()]
            return np.array(exact, "float64").astype(numpy_dtype(dtype)), np.ones(len(values), bool)
        if dtype == "bool" or "float" not in values.dtype.name:
            return numbers.astype(dtype), np.ones(len(values), bool)
        limits = np.iinfo(dtype)
        return numbers.astype(dtype), (numbers > limits.min - 1.0) & (numbers < limits.max + 1.0)


def _rounded(number, dtype):
    """To nearest, ties to even, in one step."""
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    exponent = abs(number.numerator).bit_length() - number.denominator.bit_length()
    exponent -= abs(number) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    nearest = round(number / step) * step
    return float(nearest) if abs(nearest) <= float(limits.max) else math.inf if nearest > 0 else -math.inf


def short_sum(a, b, c):
    """`a @ b + c`, with every term cut to the 14 bits of the largest, and the sum to 14 of its own."""

    def cut(values, largest):
        step = np.ldexp(1.0, np.frexp(largest)[1] - 14)
        return np.trunc(values / step) * step

    terms = np.concatenate([a.astype("float64").T[:, :, None] * b.astype("float64")[:, None], [c]])
    total = cut(terms, np.abs(terms).max(0)).sum(0)
    return cut(total, total)
