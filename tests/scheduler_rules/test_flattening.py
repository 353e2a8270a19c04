"""Blocks in blocks and loops written by hand get the usual rules, and keep their results.

A longer run: pytest tests/scheduler_rules/test_flattening.py --cases 200
"""

import random

import numpy as np
import pytest
import tvm
from tvm import s_tir

from tests.scheduler_rules.loop_programs import program
from tests.scheduler_rules.nested import AS_WRITTEN, FLAT
from tests.support import emulated
from tests.support.samples import (
    CPU,
    analysis_of,
    arguments_for,
    assert_close,
    buffer,
    call,
    compiled,
    function,
    workload,
)
from tunery_backends.registry import compile_function
from tunery_core.errors import WrongResult
from tunery_core.gpus import catalogue_device
from tunery_core.ir import nest_of, top_level
from tunery_core.script.parse import parse
from tunery_rules import planning
from tunery_rules.analysis.flattening import updates
from tunery_worker.verify.verifier import Verifier

A100 = catalogue_device("a100")


def by_stock_tvm(script, arguments):
    copies = [argument.copy() for argument in arguments]
    call(tvm.compile(parse(workload(script).script), "llvm").mod, copies)
    return copies


def first_pick(analysis, device):
    return planning.plan(analysis, device).candidates[0].hint


def specialised(analysis, device):
    hints = (candidate.hint for candidate in planning.plan(analysis, device).candidates)
    return next(hint for hint in hints if not hint["rule"].endswith("general"))


@pytest.mark.every(3, rest=2)
@pytest.mark.parametrize("name", FLAT)
@pytest.mark.parametrize("device", [CPU, A100], ids=["cpu", "a100"])
def test_a_flattened_function_gets_a_specialised_rule_and_keeps_its_result(name, device):
    pattern, script = FLAT[name]
    analysis = analysis_of(script)
    hint = specialised(analysis, device)
    assert analysis.pattern == pattern
    arguments = arguments_for(analysis.func)
    expected = by_stock_tvm(script, arguments)
    if device is CPU:
        call(module := compiled(analysis, hint), arguments)
        verifier = Verifier(analysis, CPU)
        for case in (*verifier.cases().for_all, *verifier.cases().for_finalists):
            verifier.check(module, case)
    else:
        emulated.run_emulated(script, device, hint, arguments)
    for got, own in zip(arguments, expected, strict=True):
        assert_close(got, own)


@pytest.mark.every(3)
@pytest.mark.parametrize("name", AS_WRITTEN)
def test_what_one_iteration_leaves_to_another_is_not_flattened(name):
    analysis = analysis_of(AS_WRITTEN[name])
    assert analysis.no_normal_form
    arguments = arguments_for(analysis.func)
    expected = by_stock_tvm(AS_WRITTEN[name], arguments)
    call(compiled(analysis, first_pick(analysis, CPU)), arguments)
    for got, own in zip(arguments, expected, strict=True):
        assert_close(got, own)


def test_a_nested_gemv_has_the_hints_of_its_flat_form():
    flat = function(
        ", ".join([buffer("x", (64,)), buffer("w", (50, 40, 64)), buffer("picks", (3,), "int32")])
        + f", {buffer('y', (3, 40))}",
        """
for slot, i, j in T.grid(3, 40, 64):
    with T.sblock("row"):
        e, n, k = T.axis.remap("SSR", [slot, i, j])
        with T.init():
            y[e, n] = T.float32(0)
        y[e, n] += x[k] * w[picks[e], n, k]
""",
    )
    assert first_pick(analysis_of(FLAT["expert"][1]), CPU) == first_pick(analysis_of(flat), CPU)


def test_a_comparison_passes_over_a_nan_as_it_does_in_the_script():
    analysis = analysis_of(FLAT["argmax by if"][1])
    x, y = arguments_for(analysis.func)
    x[:, ::3], x[0] = np.nan, np.nan
    call(compiled(analysis, specialised(analysis, CPU)), [x, y])
    assert list(y) == [-1, *np.nanargmax(x[1:], axis=1)]


def test_the_reference_is_the_script_as_written_and_catches_a_wrong_flattening(monkeypatch):
    monkeypatch.setattr(updates, "_without_nan", lambda term, _: term)
    body = """
for i in range(6):
    y[i] = T.float32(-9)
    for k in range(70):
        if x[i, k] > y[i]:
            y[i] = x[i, k]
"""
    analysis = analysis_of(function(f"{buffer('x', (6, 70))}, {buffer('y', (6,))}", body))
    verifier, module = Verifier(analysis, CPU), compiled(analysis, specialised(analysis, CPU))
    with pytest.raises(WrongResult):
        for case in (*verifier.cases().for_all, *verifier.cases().for_finalists):
            verifier.check(module, case)


def test_a_loop_that_may_be_empty_keeps_its_starting_value():
    body = """
n = T.int32()
x = T.match_buffer(given, (4, n))
for i in range(4):
    y[i] = x[i, 0]
    for k in range(1, n):
        y[i] += x[i, k]
"""
    analysis = analysis_of(function(f"given: T.handle, {buffer('y', (4,))}", body), n=70)
    x, y = np.ones((4, 1), "float32"), np.zeros(4, "float32")
    call(compiled(analysis, first_pick(analysis, CPU)), [x, y])
    assert list(y) == [1] * 4


@pytest.mark.parametrize("device", [CPU, A100], ids=["cpu", "a100"])
def test_a_product_beside_an_irregular_nest_keeps_its_own_rule(device):
    script = function(
        f"{buffer('a', (64, 64))}, {buffer('b', (64, 64))}, {buffer('y', (64, 64))}",
        """
c = T.sblock_alloc_buffer((64, 64))
for i, j, k in T.grid(64, 64, 64):
    with T.sblock("c"):
        vi, vj, vk = T.axis.remap("SSR", [i, j, k])
        with T.init():
            c[vi, vj] = T.float32(0)
        c[vi, vj] += a[vi, vk] * b[vk, vj]
for i in range(64):
    y[i, 0] = c[i, 0]
    for j in range(1, 64):
        y[i, j] = T.sin(y[i, j - 1]) * T.float32(0.5) + c[i, j]
""",
    )
    analysis = analysis_of(script)
    planned = planning.plan(analysis, device)
    hint = next(c.hint for c in planned.candidates if c.hint["rule"] in ("cpu_panels", "cuda_contraction"))
    assert [group.name for group in planned.groups] == ["b0", "nest1"]
    arguments = arguments_for(analysis.func)
    expected = by_stock_tvm(script, arguments)
    if device is CPU:
        call(compiled(analysis, hint), arguments)
    else:
        emulated.run_emulated(script, device, hint, arguments)
    assert_close(arguments[-1], expected[-1])


def _outside_blocks(func):
    return any(not isinstance(nest_of(nest)[1], s_tir.SBlockRealize) for nest in top_level(func))


@pytest.mark.seeds(one_in=2)
def test_random_loops_give_the_same_flattened(seed):
    rng, compared = random.Random(seed), 0
    while compared < 3:
        analysis = analysis_of(script := program(rng))
        if _outside_blocks(analysis.func):
            continue
        print(script)
        got, expected = arguments_for(analysis.func, seed=seed), arguments_for(analysis.func, seed=seed)
        call(compile_function(analysis.func, CPU.target), got)
        call(compile_function(analysis.as_written.func, CPU.target), expected)
        np.testing.assert_equal(got, expected)
        compared += 1


def test_names_that_branch_keep_a_value_for_each_lane():
    body = """
for i, k in T.grid(16, 5):
    with T.sblock("both"):
        vi, vk = T.axis.remap("SR", [i, k])
        with T.init():
            total[vi] = T.float32(0)
            most[vi] = T.float32(0)
        a: T.let[T.float32] = total[vi] + T.if_then_else(x[vk, vi] > T.float32(0), x[vk, vi], most[vi])
        b: T.let[T.float32] = T.max(most[vi], x[vk, vi])
        total[vi] = a
        most[vi] = b
"""
    script = function(f"{buffer('x', (5, 16))}, {buffer('most', (16,))}, {buffer('total', (16,))}", body)
    analysis = analysis_of(script)
    arguments = arguments_for(analysis.func)
    expected = by_stock_tvm(script, arguments)
    call(compiled(analysis, specialised(analysis, CPU)), arguments)
    assert_close(arguments[-1], expected[-1])


@pytest.mark.seeds(one_in=2)
def test_random_loops_give_the_same_by_every_rule_that_takes_them(seed):
    rng = random.Random(seed)
    analysis, device = analysis_of(script := program(rng)), rng.choice([CPU, CPU, A100])
    print(script)
    expected = by_stock_tvm(script, arguments_for(analysis.func, seed=seed))
    for hint in {
        c.hint["rule"]: c.hint for c in reversed(planning.plan(analysis, device).candidates)
    }.values():
        print(hint)
        got = arguments_for(analysis.func, seed=seed)
        if device is CPU:
            call(compiled(analysis, hint), got)
        else:
            emulated.run_emulated(script, device, hint, got)
        np.testing.assert_equal(got, expected)
