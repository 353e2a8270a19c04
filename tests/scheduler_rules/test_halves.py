"""On a CPU, 16-bit floats are computed in float32 vectors, and keep the roundings that matter."""

import re

import numpy as np
import pytest
from tvm import te, tirx, topi

from tests.support.emulated import top_hint
from tests.support.samples import CPU, analysis_of, arguments_for, call, compiled, script_of, widened
from tests.support.truth import function_value
from tunery_core.halves import HALVES
from tunery_worker.verify.verifier import Verifier

SHAPE = (6, 72)
STEPS = {"float16": 2**-10, "bfloat16": 2**-7}


def each(formula):
    return lambda *inputs: te.compute(inputs[0].shape, lambda *at: formula(*(x(*at) for x in inputs)))


def number(value, like):
    return tirx.const(value, str(like.ty.dtype))


def gelu(x):
    return x * number(0.5, x) * (tirx.erf(x * number(0.5**0.5, x)) + number(1, x))


def true_gelu(x):
    return x / 2 * (1 + function_value("erf", x * 0.5**0.5))


def true_softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


KERNELS = {
    "gate": (each(lambda x, y: x * tirx.sigmoid(x) * y), lambda x, y: x * y / (1 + np.exp(-x))),
    "soft cap": (each(lambda x, y: tirx.tanh(x / number(3, x)) - y), lambda x, y: np.tanh(x / 3) - y),
    "softmax": (lambda x, y: topi.nn.softmax(x * y), lambda x, y: true_softmax(x * y)),
    "dots": (lambda x, y: topi.sum(x * y, 1) - topi.min(y, 1), lambda x, y: (x * y).sum(1) - y.min(1)),
    "epilogue": (lambda x, y: each(gelu)(topi.matmul(x, y, transp_b=True)), lambda x, y: true_gelu(x @ y.T)),
}


def first_pick(compute, dtype):
    analysis = analysis_of(script := script_of(compute, *[(SHAPE, dtype)] * 2))
    return analysis, compiled(analysis, top_hint(script, CPU))


@pytest.mark.every(5)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", KERNELS)
def test_the_first_pick_calls_no_library_and_passes_every_check(name, dtype):
    compute, oracle = KERNELS[name]
    analysis, module = first_pick(compute, dtype)
    assert not re.search(r"\b(exp|erf|tanh)f\b", module.inspect_source("asm"))
    expected = oracle(*widened((arguments := arguments_for(analysis.func))[:-1]))
    call(module, arguments)
    atol = 3 * STEPS[dtype] * np.abs(expected).max()
    np.testing.assert_allclose(arguments[-1].astype(float), expected, rtol=0, atol=atol)
    verifier = Verifier(analysis, CPU)
    for case in (*verifier.cases().for_all, *verifier.cases().for_finalists):
        verifier.check(module, case)


SCORES = {
    "scaled": lambda x, y: x * y,
    "scaled twice": lambda x, y: x * number(0.9, x) * y,
    "masked": lambda x, y: x - y * y,
    "capped": lambda x, y: tirx.tanh(x / y) * y * y,
}


@pytest.mark.every(4)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("stored", [False, True])
def test_the_greatest_score_is_no_other_number_where_its_power_is_taken(stored, name, dtype):
    """Rounded in one place and not in the other, it would give a power that overflows or vanishes."""

    def softmax(x, y):
        held = each(SCORES[name])(x, y)
        score = held if stored else lambda *at: SCORES[name](x(*at), y(*at))
        key = te.reduce_axis((0, SHAPE[1]))
        top = te.compute(SHAPE[:1], lambda i: te.max(score(i, key), key))
        return te.compute(SHAPE, lambda i, j: tirx.exp(score(i, j) - top[i]))

    analysis, module = first_pick(softmax, dtype)
    x, y, out = arguments_for(analysis.func)
    x[...], y[...] = np.random.default_rng(0).uniform(200, 250, (2, *SHAPE))
    call(module, [x, y, out])
    assert out.astype(float).max(1).tolist() == [1] * SHAPE[0]


@pytest.mark.every(2)
@pytest.mark.parametrize("dtype", HALVES)
def test_a_constant_and_a_cast_are_rounded_beside_a_function(dtype):
    def formula(x, y):
        nothing = tirx.tanh(x - number(0.1, x))
        return tirx.exp(y.astype("float32")).astype(dtype).astype("float32") + nothing.astype("float32")

    analysis, module = first_pick(each(formula), dtype)
    x, y, out = arguments_for(analysis.func)
    x[...] = 0.1
    call(module, [x, y, out])
    np.testing.assert_array_equal(out, out.astype(dtype))
    np.testing.assert_allclose(out, np.exp(y.astype(float)), STEPS[dtype])
