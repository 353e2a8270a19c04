"""No schedule drops a NaN or makes one: each rule beside NumPy, and the checks beside schedules that do."""

import random

import numpy as np
import pytest
from tvm import topi
from tvm.s_tir import Schedule

from tests.support.emulated import analysis_of, run_emulated
from tests.support.gpu import H100
from tests.support.oracles import ORACLES
from tests.support.samples import (
    CPU,
    arguments_for,
    buffer,
    call,
    compiled,
    function,
    sample,
    script_of,
    widened,
)
from tunery_backends.registry import compile_function
from tunery_core.errors import WrongResult
from tunery_rules import planning
from tunery_rules.hints import InvalidHint
from tunery_worker.verify.verifier import Verifier

DEVICES = pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])


def each_rules_hints(script, device, seed, each=2):
    by_rule = {}
    for candidate in planning.plan(analysis_of(script), device).candidates:
        by_rule.setdefault(candidate.hint["rule"], []).append(candidate.hint)
    rng = random.Random(seed)
    return [hint for hints in by_rule.values() for hint in [hints[0], *rng.choices(hints, k=each - 1)]]


def outputs(script, device, seed, arguments):
    """The last argument, as each of some hints leaves it."""
    for hint in each_rules_hints(script, device, seed):
        own = [argument.copy() for argument in arguments]
        try:
            if device.gpu:
                run_emulated(script, device, hint, own)
            else:
                call(compiled(analysis_of(script), hint), own)
        except InvalidHint:
            continue
        yield str(hint), own[-1]


BY_HAND = {
    "with max": """place[vi] = T.Select(x[vi, vk] > best[vi], vk, place[vi])
        best[vi] = T.max(best[vi], x[vi, vk])""",
    "with lets": """at = T.Select(best[vi] >= x[vi, vk], place[vi], vk)
        most = T.Select(best[vi] >= x[vi, vk], best[vi], x[vi, vk])
        place[vi] = at
        best[vi] = most""",
}


def argmax_by_hand(update, shape, dtype):
    """As people write it by hand, with no word on ties or NaN."""
    return function(
        f"{buffer('x', shape, dtype)}, {buffer('place', shape[:1], 'int32')}",
        f"""
best = T.sblock_alloc_buffer({shape[:1]}, "{dtype}")
for i, k in T.grid{shape}:
    with T.sblock("best"):
        vi, vk = T.axis.remap("SR", [i, k])
        with T.init():
            place[vi] = 0
            best[vi] = T.min_value("{dtype}")
        {update}
""",
    )


@DEVICES
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize(
    ("name", "axis"),
    [
        *((name, axis) for name in ("max", "min", "argmax", "argmin") for axis in (0, 1)),
        *((name, 1) for name in BY_HAND),
    ],
)
@pytest.mark.seeds(one_in=60)
@pytest.mark.every(7, rest=3)
def test_an_extreme_is_numpys_wherever_the_nan_lies(name, axis, dtype, device, seed):
    x = np.random.default_rng(seed).integers(-3, 4, (70, 67)).astype(dtype)
    x[np.arange(67), np.arange(67)] = x[:9, 66] = x[68, 3] = np.nan
    x[:, 40] = 1
    if name in BY_HAND:
        script, true = argmax_by_hand(BY_HAND[name], x.shape, dtype), x.argmax(axis)
    else:
        script, true = (
            script_of(lambda a: getattr(topi, name)(a, axis), (x.shape, dtype)),
            getattr(x, name)(axis),
        )
    arguments = [x, arguments_for(analysis_of(script).func)[-1]]
    for hint, got in outputs(script, device, seed, arguments):
        np.testing.assert_array_equal(got, true, hint)


@DEVICES
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("name", "dtype", "pair", "true"),
    [("sum", "float16", (6e4, -6e4), 0), ("prod", "float32", (2.0**70, 2.0**-70), 1)],
)
@pytest.mark.seeds(one_in=60)
@pytest.mark.every(2)
def test_no_order_overflows_where_the_scripts_does_not(name, dtype, pair, true, axis, device, seed):
    x = np.tile(np.array(pair, dtype), (4, 1500))
    x = x if axis else x.T.copy()
    script = script_of(lambda a: getattr(topi, name)(a, axis), (x.shape, dtype))
    for hint, got in outputs(script, device, seed, [x, np.full(4, 7, dtype)]):
        np.testing.assert_array_equal(got, true, hint)


@DEVICES
def test_a_product_keeps_the_order_of_its_loops_and_not_of_its_iterators(device):
    script = function(
        f"{buffer('x', (16, 2))}, {buffer('y', (1,))}",
        """
for j, i in T.grid(2, 16):
    with T.sblock("y"):
        vi, vj = T.axis.remap("RR", [i, j])
        with T.init():
            y[0] = T.float32(1)
        y[0] = y[0] * x[vi, vj]
""",
    )
    x = np.tile(np.float32([[2.0**70], [2.0**-70]]), (8, 2))
    assert {got[0] for _, got in outputs(script, device, 0, [x, np.zeros(1, "float32")])} == {1}


@DEVICES
@pytest.mark.parametrize(
    "name", ["add_relu", "max_pool", "softmax", "layer_norm", "matmul_f16_ragged", "conv2d_f16", "gemv_nn"]
)
@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.seeds(one_in=60)
@pytest.mark.every(7, rest=3)
def test_a_nan_or_an_infinity_reaches_just_the_outputs_that_depend_on_it(special, name, device, seed):
    arguments = arguments_for(analysis_of(sample(name)).func, seed=seed)
    largest = max(arguments[:-1], key=np.size)
    largest.reshape(-1)[[0, seed % largest.size, -1]] = special
    with np.errstate(all="ignore"):
        true = ORACLES[name](*widened(arguments))
    for hint, got in outputs(sample(name), device, seed, arguments):
        for kind in (np.isnan, np.isinf):
            np.testing.assert_array_equal(kind(got), kind(true).reshape(got.shape), hint)


def test_a_float16_accumulator_is_for_the_scripts_order_alone():
    script = script_of(lambda a, b: topi.nn.dense(a, b), ((64, 256), "float16"), ((64, 256), "float16"))
    hint = {"rule": "cuda_mma", "intrin": {"accumulator": "float16"}}
    planning.schedule(analysis_of(script), H100, hint)
    for split in ({"split_k": 2}, {"block_reduction_depth": 2}):
        with pytest.raises(InvalidHint, match="float16 accumulator needs the script's order"):
            planning.schedule(analysis_of(script), H100, hint | split)


def verdict(script, kernel):
    verifier = Verifier(analysis_of(script), CPU)
    module = compile_function(kernel, CPU.target)
    for case in (*verifier.cases().for_all, *verifier.cases().for_finalists):
        verifier.check(module, case)


@pytest.mark.parametrize(
    ("name", "dtype", "kind"), [("sum", "float16", "cancelling"), ("prod", "float32", "reciprocal")]
)
def test_the_checks_catch_an_order_that_overflows(name, dtype, kind):
    script = script_of(lambda a: getattr(topi, name)(a, 1), ((4, 64), dtype))
    sch = Schedule(analysis_of(script).func)
    verdict(script, sch.mod["main"])
    sch.rfactor(sch.split(sch.get_loops("b0")[-1], [None, 8])[1], 1)
    with pytest.raises(WrongResult, match=f"on {kind} inputs"):
        verdict(script, sch.mod["main"])


@pytest.mark.parametrize("shape", [(1, 300), (40, 300)])
@pytest.mark.parametrize(
    "wrong",
    ["T.Select(y[vi] > term, y[vi], term)", "T.Select(term > y[vi], term, y[vi])"],
)
def test_the_checks_catch_a_dropped_nan(wrong, shape):
    def rows(update):
        body = f"""
for i, k in T.grid{shape}:
    with T.sblock("y"):
        vi, vk = T.axis.remap("SR", [i, k])
        with T.init():
            y[vi] = T.min_value("float32")
        y[vi] = {update.replace("term", "T.exp(x[vi, vk] * T.float32(0.1))")}"""
        return function(f"{buffer('x', shape)}, {buffer('y', shape[:1])}", body)

    script = rows("T.max(y[vi], term)")
    verdict(script, analysis_of(script).func)
    with pytest.raises(WrongResult, match=r"on NaN inputs, p1\[\d+\] is .*, expected nan \("):
        verdict(script, analysis_of(rows(wrong)).func)


def test_no_nan_is_put_where_it_would_become_an_index():
    index = 'T.Cast("int32", T.min(T.max(x[i] * T.float32(16), T.float32(0)), T.float32(15)))'
    parameters = f"{buffer('x', (64,))}, {buffer('table', (16,))}, {buffer('y', (64,))}"
    script = function(parameters, f"for i in range(64):\n    y[i] = table[{index}]")
    verdict(script, analysis_of(script).func)
    assert "nan" not in {case.kind for case in Verifier(analysis_of(script), CPU).cases().for_finalists}
