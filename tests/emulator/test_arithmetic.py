"""What TVM generates for each dtype and function gives NumPy's numbers."""

import math

import ml_dtypes
import numpy as np
import pytest
from tvm import te
from tvm.s_tir import Schedule
from tvm.script import tirx as T

from tests.emulator.kernels import run
from tests.support.gpu import H100
from tunery_core.cuda.lowering import lower
from tunery_core.ir import numpy_dtype
from tunery_core.script.allowlist import DTYPES, MATH
from tunery_emulator import emulate

NUMBERS = [dtype for dtype in DTYPES if dtype != "bool"]
BINARY = ("pow", "atan2", "hypot", "copysign")
NUMPY = {
    "exp10": lambda x: 10**x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: x**-0.5,
    "nearbyint": np.rint,
}
# TVM lowers fma for no dtype. For 16 bits it lowers none of the others here, or calls what CUDA lacks.
WIDE = [name for name in MATH if name not in ("fma", "popcount", "clz", "if_then_else")]
ONLY_WIDE = ("log1p", "sinh", "cosh", "asin", "acos", "asinh", "acosh", "atanh", "atan2", "hypot", "copysign")
HALF = [name for name in WIDE if name not in (*ONLY_WIDE, "nearbyint")]
FUNCTIONS = {
    "float64": WIDE,
    "float32": WIDE,
    "float16": HALF,
    "bfloat16": [name for name in HALF if name not in ("pow", "isnan")],
}


def elementwise(operations, a, b, lanes=1):
    """The output of each operation, by a kernel of its own."""
    left, right = (te.placeholder(a.shape, a.dtype.name, name) for name in "ab")

    def tensor(number, operation):
        return te.compute(a.shape, lambda i: operation(left[i], right[i]), name=f"out{number}")

    tensors = [tensor(*numbered) for numbered in enumerate(operations)]
    sch = Schedule(te.create_prim_func([left, right, *tensors]))
    for number in range(len(tensors)):
        thread, lane = sch.split(sch.get_loops(sch.get_sblock(f"out{number}"))[0], [None, lanes])
        sch.bind(thread, "threadIdx.x")
        sch.vectorize(lane)
    lowered = lower(sch.mod["main"], H100.target, {})
    outputs = [np.zeros(a.shape, numpy_dtype(str(made.dtype))) for made in tensors]
    emulate(lowered.source, lowered.program([a, b, *outputs]), [a, b, *outputs])
    return outputs


def operands(dtype, low, high):
    return np.random.default_rng(0).uniform(low, high, (2, 64)).astype(numpy_dtype(dtype))


@pytest.mark.parametrize("dtype", FUNCTIONS)
def test_every_function_that_a_script_may_call(dtype):
    def applied(name, function):
        return lambda x, y: function(x, y) if name in BINARY else function(y if name == "acosh" else x)

    a, b = operands(dtype, 0.1, 0.9)[0], operands(dtype, 1.1, 3)[1]
    names = FUNCTIONS[dtype]
    outputs = elementwise([applied(name, getattr(T, name)) for name in names], a, b)
    step = float(ml_dtypes.finfo(a.dtype).eps)
    for name, got in zip(names, outputs, strict=True):
        expected = applied(name, NUMPY.get(name) or getattr(np, name))(
            a.astype("float64"), b.astype("float64")
        )
        np.testing.assert_allclose(got.astype("float64"), expected, rtol=3 * step, err_msg=name)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_vectors_of_each_dtype_compute_and_convert(dtype):
    a, b = operands(dtype, 1, 7)
    alike = [lambda x, y: x + y, lambda x, y: x * y]
    alike += [lambda x, y: x / y] if "float" in dtype else [lambda x, y: x // y, lambda x, y: (x << y) ^ y]
    casts = [
        lambda x, y, to=to: x.astype(numpy_dtype(to) if isinstance(x, np.ndarray) else to) for to in NUMBERS
    ]
    others = [T.max, lambda x, y: T.Select(x < y, x, y)]
    outputs = elementwise([*alike, *casts, *others], a, b, lanes=min(4, 16 // a.itemsize))
    for got, operation in zip(outputs, [*alike, *casts, np.maximum, np.minimum], strict=True):
        np.testing.assert_array_equal(got, operation(a, b))


def test_booleans_and_bit_counts():
    a, b = operands("uint32", 0, 2**20)
    less, ones, zeros = elementwise(
        [lambda x, y: x < y, lambda x, y: T.popcount(x), lambda x, y: T.clz(x)], a, b
    )
    assert less.tolist() == (a < b).tolist() and ones.tolist() == np.bitwise_count(a).tolist()
    assert zeros.tolist() == [32 - int(x).bit_length() for x in a]
    (either,) = elementwise([lambda x, y: T.Or(x, T.Not(y))], less, less[::-1].copy())
    np.testing.assert_array_equal(either, less | ~less[::-1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_round_as_numpys_at_every_value_and_tie(dtype):
    narrow = np.arange(2**16, dtype="uint16").view(numpy_dtype(dtype))
    with np.errstate(all="ignore"):
        exact = narrow.astype("float32")
        ties = ((exact.astype("float64") + np.roll(exact, -1)) / 2).astype("float32")
        wide = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        expected = wide.astype(narrow.dtype).astype("float32")
    rounded, widened = np.zeros(wide.shape, narrow.dtype), np.zeros_like(wide)
    body = "int i = blockIdx.x * 1024 + t; rounded[i] = wide[i]; widened[i] = rounded[i];"
    run(body, threads=1024, blocks=256, wide=wide, rounded=rounded, widened=widened)
    np.testing.assert_array_equal(widened, expected)


def test_what_would_trap_or_wrap_on_the_host_does_not():
    given, out = np.array([-(2**31), -1, 0, 40], "int32"), np.zeros(7, "int32")
    body = """out[0] = a[0] / a[1]; out[1] = a[3] / a[2]; out[2] = a[3] % a[2]; out[3] = 1 << a[3];
    out[4] = a[0] >> a[3]; out[5] = (int)(1e20f * a[3]); out[6] = (int)(a[2] / 0.0f);"""
    run(body, threads=1, a=given, out=out)
    assert out.tolist() == [-(2**31), -1, -1, 0, -1, 2**31 - 1, 0]


def test_any_function_of_three_bits():
    out = np.zeros(2, "uint32")
    body = """asm("lop3.b32 %0, %1, 0xcc, 0xaa, 0x1d;" : "=r"(out[0]) : "r"(0xf0));
    asm("lop3.b32 %0, %1, 0x000f000f, 0x64006400, 0xea;" : "=r"(out[1]) : "r"(0x12345678));"""
    run(body, threads=1, out=out)
    assert out.tolist() == [0xFFFFFF1D, 0x64046408]


def test_dot_products_of_bytes():
    out = np.zeros(2, "int32")
    body = """out[0] = __dp4a(0x01ff0203, 0x0102ff04, 100);
    asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(out[1]) : "r"(0x01ff0203), "r"(0x0102ff04), "r"(100));"""
    run(body, threads=1, out=out)
    assert out.tolist() == [100 + 1 - 2 - 2 + 12, 100 + 1 + 510 - 2 + 12]
