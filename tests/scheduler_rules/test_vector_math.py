"""What `inline_exp` computes in vectors, beside NumPy's float64."""

import re

import numpy as np
import pytest
from tvm import te, tirx, topi

from tests.support.aarch64 import run_on_aarch64
from tests.support.samples import (
    CPU,
    analysis_of,
    arguments_for,
    assert_close,
    buffer,
    call,
    compile_script,
    compiled,
    function,
    script_of,
)
from tunery_backends.cpu.compiler import library_of
from tunery_core.devices import cpu_device
from tunery_rules import planning

COUNT = 1 << 16
NAMES = ["log", "log2", "log10", "log1p", "sin", "cos", "pow"]
HINT = {"rule": "cpu_elementwise", "vectorize": 8, "block": [1, 4096], "inline_exp": True}
# The last two lie very near multiples of pi / 2.
SPECIAL = [
    0,
    0.5,
    1,
    2,
    3,
    1 - 2**-24,
    2**24 - 1,
    1e-45,
    1e-40,
    3.4e38,
    np.inf,
    np.nan,
    252.89821,
    7.729179e28,
]


def elementwise(formula, length):
    body = f"for i in range({length}):\n  with T.sblock():\n    v = T.axis.spatial({length}, i)\n    z[v] = "
    body += re.sub(r"\b([xy])\b(?!\[)", r"\1[v]", formula)
    return analysis_of(function(", ".join(buffer(name, (length,)) for name in "xyz"), body))


def arguments():
    """Bases of every size and near 1, with powers that keep most results in range; and special pairs."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2**32, COUNT, "uint32").view("float32")
    x[::2] = rng.uniform(-2, 2, COUNT // 2)
    y = (rng.uniform(-152, 130, COUNT) / np.log2(np.abs(x))).astype("float32")
    y[::3] = np.rint(y[::3])
    special = np.array(SPECIAL, "float32")
    for array, grid in zip((x, y), np.meshgrid(*[np.concatenate([special, -special])] * 2), strict=True):
        array[: grid.size] = grid.ravel()
    return x, y, np.empty_like(x)


def assert_within_two_ulp(got, exact):
    rounded = exact.astype("float32")
    limits = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(got[limits], rounded[limits])
    np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))
    assert (np.abs(got - exact) / np.spacing(np.abs(rounded)))[~limits].max() <= 2


def library_calls(assembly):
    return re.findall(r"\b(?:exp|log|log2|log10|log1p|sin|cos|pow|nearbyint)f?\b", assembly)


def formula_of(name):
    return "T.pow(x, y)" if name == "pow" else f"T.{name}(x)"


def exact_value(name, x, y):
    return np.power(x, y, dtype="float64") if name == "pow" else getattr(np, name)(x.astype("float64"))


@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_the_first_hint_calls_no_library_and_is_within_two_ulp(name):
    analysis, (x, y, z) = elementwise(formula_of(name), COUNT), arguments()
    call(module := compiled(analysis, planning.plan(analysis, CPU).candidates[0].hint), [x, y, z])
    assert_within_two_ulp(z, exact_value(name, x, y))
    assert not library_calls(module.inspect_source("asm"))


@pytest.mark.parametrize("power", [-8, -1, -0.5, 0, 0.5, 1, 2, 3, 7, 9])
@pytest.mark.every(3)
@np.errstate(all="ignore")
def test_a_constant_power_is_within_two_ulp(power):
    x, y, z = arguments()
    call(compiled(elementwise(f"T.pow(x, T.float32({power}))", COUNT), HINT), [x, y, z])
    assert_within_two_ulp(z, exact_value("pow", x, np.full_like(x, power)))


@pytest.mark.thorough
@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_no_arithmetic_is_left_on_scalars(isa):
    formula = " + ".join([*map(formula_of, NAMES), "T.nearbyint(T.exp(x))"])
    device = cpu_device("any", isa, 1)
    func = planning.schedule(elementwise(formula, COUNT), device, HINT).mod["main"]
    assembly = library_of(func, device.target, {}, "kernel").inspect_source("asm")
    assert not library_calls(assembly)
    assert not re.findall(r"\bv(?:add|mul|fmadd\d+)s[sd]\b|\bf(?:add|mul|madd)\s+[sd]\d", assembly)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_they_are_as_accurate_on_arm(name, tmp_path):
    device, (x, y, z) = cpu_device("arm", "neon", 1), arguments()
    func = planning.schedule(elementwise(formula_of(name), COUNT), device, HINT).mod["main"]
    got, _ = run_on_aarch64(func, device.target, [x, y, z], tmp_path, "cortex-a76")
    assert_within_two_ulp(got, exact_value(name, x, y))


def test_a_float16_angle_is_rounded_as_the_script_says():
    x, y, z = np.random.default_rng(0).uniform(-200, 200, (3, 4096)).astype("float16")
    script = script_of(lambda a, b: topi.sin(a * b), *[(x.shape, "float16")] * 2)
    call(compiled(analysis_of(script), HINT), [x, y, z])
    assert_close(z, np.sin((x * y).astype("float64")))


V = np.arange(100)
BESIDE = {
    "T.exp(T.atan(x))": lambda x, y: np.exp(np.arctan(x)),
    "T.atan(T.log(x))": lambda x, y: np.arctan(np.log(x)),
    "T.sin(T.nearbyint(x))": lambda x, y: np.sin(np.rint(x)),
    "T.if_then_else(v % 3 == 0, x, y) * T.log(x)": lambda x, y: np.where(V % 3 == 0, x, y) * np.log(x),
    "T.if_then_else(x > y, T.log(x - y), T.cos(y))": lambda x, y: np.where(x > y, np.log(x - y), np.cos(y)),
    "T.if_then_else(v < 29, T.log(x[v + 71]), T.if_then_else(v < 70, y[v - 29], T.exp(T.sin(y[v - 70]))))": (
        lambda x, y: np.concatenate([np.log(x[71:]), y[:41], np.exp(np.sin(y[:30]))])
    ),
}


@pytest.mark.parametrize("formula", BESIDE)
@np.errstate(all="ignore")
def test_functions_beside_what_runs_lane_by_lane_keep_their_values_and_their_guards(formula):
    x, y, z = np.random.default_rng(0).uniform(0.1, 3, (3, V.size)).astype("float32")
    call(module := compiled(elementwise(formula, V.size), HINT), [x, y, z])
    assert_close(z, BESIDE[formula](x.astype("float64"), y.astype("float64")))
    assert not library_calls(module.inspect_source("asm"))


@pytest.mark.parametrize("operator", "*/")
def test_a_name_may_scale_an_index_by_a_factor_of_unknown_sign(operator):
    body = "for v in range(100):\n  scale: T.let[T.float32] = x[v]\n"
    body += f"  angle: T.let[T.float32] = T.float32(v) {operator} scale\n  z[v] = angle * angle + angle"
    script = function(f"{buffer('x', V.shape)}, {buffer('z', V.shape)}", body)
    x, z = np.random.default_rng(0).uniform(-3, 3, (2, V.size)).astype("float32")
    call(compile_script(script, CPU.target), [x, z])
    angle = V * x.astype("float64") if operator == "*" else V / x.astype("float64")
    assert_close(z, angle * angle + angle)


def softplus(x):
    return te.compute(x.shape, lambda *at: tirx.log1p(tirx.exp(x[at])))


def rotary(positions, frequencies):
    shape = (*positions.shape, *frequencies.shape)
    return te.compute(shape, lambda i, j: tirx.cos(positions[i] * frequencies[j]))


AROUND = {
    "cpu_elementwise": (rotary, [(64,), (64,)]),
    "cpu_reduction": (lambda x: topi.sum(x * topi.log(x), 1), [(16, 512)]),
    "cpu_panels": (lambda a, b: softplus(topi.matmul(a, b)), [(96, 64), (64, 96)]),
    "cpu_planes": (lambda x, w: softplus(topi.nn.conv2d_nchw(x, w, 1, 1, 1)), [(1, 4, 32, 32), (8, 4, 3, 3)]),
}


@pytest.mark.parametrize("rule", AROUND)
@pytest.mark.every(3)
def test_a_rules_first_hint_inlines_its_functions(rule):
    compute, shapes = AROUND[rule]
    analysis, rng = analysis_of(script_of(compute, *shapes)), np.random.default_rng(0)
    hint = next(c.hint for c in planning.plan(analysis, CPU).candidates if c.hint["rule"] == rule)
    inputs = [rng.uniform(0.01, 0.3, shape).astype("float32") for shape in shapes]
    got, expected = (arguments_for(analysis.func, seed=seed)[-1] for seed in (0, 1))
    call(module := compiled(analysis, hint), [*inputs, got])
    call(compiled(analysis, {"rule": "cpu_general"}), [*inputs, expected])
    assert_close(got, expected)
    assert not library_calls(module.inspect_source("asm"))
