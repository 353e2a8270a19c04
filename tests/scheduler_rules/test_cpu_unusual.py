"""Functions that TVM's own passes get wrong. Every CPU rule, and the reference, must get them right."""

import random

import numpy as np
import pytest
from tvm import topi

from tests.scheduler_rules import test_cuda_unusual
from tests.scheduler_rules.test_cuda_unusual import SQUARES, UNUSUAL, block
from tests.support import samples
from tests.support.samples import CPU, arguments_for, assert_close, buffer, function, script_of, widened
from tunery_rules import planning
from tunery_worker.verify.verifier import Verifier


def check_each_rule(script, oracle):
    analysis = samples.analysis_of(script)
    verifier = Verifier(analysis, CPU)
    hints = {c.hint["rule"]: c.hint for c in planning.plan(analysis, CPU).candidates[::-1]}
    assert "cpu_general" in hints
    for hint in hints.values():
        module, arguments = samples.compiled(analysis, hint), arguments_for(analysis.func)
        expected = oracle(*widened(arguments))
        samples.call(module, arguments)
        assert_close(arguments[-1], expected)
        verifier.check(module, verifier.cases().for_all[0])


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.every(2)
def test_an_unusual_function(name):
    check_each_rule(function(SQUARES, UNUSUAL[name][0]), UNUSUAL[name][1])


def test_a_flip_of_a_repeat():
    script = script_of(lambda x: topi.flip(topi.repeat(x, 3, 1), 1), (5, 20))
    check_each_rule(script, lambda x, _: x.repeat(3, 1)[:, ::-1])


@pytest.mark.parametrize("column", ["r % 16", "(r + 59) & 63"])
def test_an_index_that_wraps_around_is_not_read_as_a_run(column):
    index = f"(4 - (63 - (3 - v) % 63)) % 64, {column}"
    places = eval(index, dict(zip("vr", np.indices((64, 64)), strict=True)))
    check_each_rule(function(SQUARES, block("SS", f"B[v, r] = A[{index}]")), lambda a, _: a[places])


@pytest.mark.parametrize(
    "column", ["(r + 32) // 64", "(v % 4 + 2) // 4", "(r + 5) % 3", "(r % 8 - 3) // 8 + 1"]
)
@pytest.mark.every(2)
def test_a_remainder_with_an_offset_is_divided_as_it_stands(column):
    script = function(SQUARES, block("SS", f"B[v, r] = A[v, {column}]"))
    places = eval(f"v, {column}", dict(zip("vr", np.indices((64, 64)), strict=True)))
    check_each_rule(script, lambda a, _: a[places])
    arguments = arguments_for(samples.analysis_of(script).func)
    test_cuda_unusual.check_each_rule(script, arguments, arguments[0][places])


@pytest.mark.parametrize("test", ["r <= v", "A[v, r] <= 0 and v < r"])
@pytest.mark.every(2)
def test_a_comparison_that_is_used_twice_as_a_number(test):
    number = f'T.Cast("float32", T.Cast("int32", {test}) * r)'
    script = function(SQUARES, block("SS", f"B[v, r] = {number} * (A[v, r] + {number})"))
    v, r = np.indices((64, 64))

    def oracle(a, _):
        number = (r <= v if test == "r <= v" else (a <= 0) & (v < r)) * r
        return number * (a + number)

    check_each_rule(script, oracle)


def random_index(rng, depth):
    """It is Python and TVMScript alike."""
    if depth == 0:
        return rng.choice("vr")
    inner, number = random_index(rng, depth - 1), rng.choice([2, 3, 4, 8, 63])
    forms = ["{0} // {1}", "{0} % {1}", "{0} + {1}", "{1} - {0}", "{0} * {1}", "{0} + {2}", "{0} - {2}"]
    return "(" + rng.choice(forms).format(inner, number, rng.choice("vr")) + ")"


@pytest.mark.seeds(one_in=6)
def test_a_random_index(seed):
    rng, points = random.Random(seed), dict(zip("vr", np.indices((64, 64)), strict=True))
    indices = [f"{random_index(rng, rng.randint(2, 4))} % 64" for _ in "vr"]
    script = function(SQUARES, block("SS", f"B[v, r] = A[{', '.join(indices)}]"))
    print(script)
    places = tuple(eval(index, dict(points)) for index in indices)
    check_each_rule(script, lambda a, _: a[places])
    arguments = arguments_for(samples.analysis_of(script).func)
    test_cuda_unusual.check_each_rule(script, arguments, arguments[0][places])


def test_a_named_value_that_reads_bfloat16():
    check_each_rule(script_of(lambda x: topi.argmax(x, 1), ((9, 40), "bfloat16")), lambda x, _: x.argmax(1))
    body = block(
        "SS",
        "x: T.let = A[v, r]",
        'y: T.let = T.Cast("float32", A[r, v])',
        'B[v, r] = T.Cast("float32", x) * y + y',
    )
    script = function(f"{buffer('A', (64, 64), 'bfloat16')}, {buffer('B', (64, 64))}", body)
    check_each_rule(script, lambda a, _: a * a.T + a.T)


def test_a_named_value_that_is_rounded_to_bfloat16():
    body = block("SS", 'x: T.let = T.Cast("float32", T.Cast("bfloat16", A[v, r]))', "B[v, r] = x * x + x")
    check_each_rule(function(SQUARES, body), lambda a, _: (x := a.astype("bfloat16").astype(float)) * x + x)
