"""Functions as people write them for stock TVM: lets, eager choices, thread bindings, views and sentinels."""

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.fenced import fenced
from tests.support.results import hints_for, loaded, result_for
from tests.support.samples import CPU, analysis_of, buffer, function, workload
from tunery_core.errors import BadInput, Error
from tunery_core.gpus import catalogue_device
from tunery_core.script.functions import functions_of
from tunery_worker.verify.verifier import Verifier

A100 = catalogue_device("a100", emulated=True)
DEVICES = pytest.mark.parametrize(
    "device", [CPU, pytest.param(A100, marks=pytest.mark.thorough)], ids=["cpu", "a100"]
)
VECTORS = f"{buffer('x', (64,))}, {buffer('y', (64,))}"
X = np.linspace(-1, 1, 64, dtype="float32")


def block(statement, parameters=VECTORS, before="", extent=64, loop="range({})"):
    body = statement.replace("\n", "\n        ")
    head = f'{before}for i in {loop.format(extent)}:\n    with T.sblock("y"):'
    return function(parameters, f"{head}\n        v = T.axis.spatial({extent}, i)\n        {body}")


def run(script, device, *inputs, **shape):
    y = np.zeros(len(inputs[0]), "float32")
    result_for(script, device=device, **shape).build()(*inputs, y)
    return y


@pytest.mark.parametrize(
    "spelling", ["T.Let(a * a + a, where={a: x[v] + x[0]})", "T.let(a, x[v] + x[0], a * a + a)"]
)
def test_a_let_has_the_key_of_its_value_written_out(spelling):
    plain = "y[v] = (x[v] + x[0]) * (x[v] + x[0]) + (x[v] + x[0])"
    assert workload(block(f"a = T.float32()\ny[v] = {spelling}")).key == workload(block(plain)).key


@pytest.mark.parametrize(
    ("start", "total"),
    [
        ("t = T.float32(0)", "t"),
        ("t: T.float32 = 0.0", "t"),
        ("t = T.alloc_buffer((1,))\nt[0] = T.float32(0)", "t[0]"),
        ('t = T.alloc_local((1,), "float32")\nt[0] = T.float32(0)', "t[0]"),
    ],
)
def test_a_blocks_variable_has_the_key_of_an_array_of_its_own(start, total):
    steps = "\nfor j in range(64):\n    {0} = {0} + x[j] * x[v]\ny[v] = {0}"
    plain = block("t = T.sblock_alloc_buffer((1,))\nt[0] = T.float32(0)" + steps.format("t[0]"))
    assert workload(block(start + steps.format(total))).key == workload(plain).key


@pytest.mark.parametrize(
    "statement", ["t = x[i]\nt += x[v]\ny[v] = t", "a = T.int32()\ny[v] = T.let(a, v, x[T.let(a, 0, a)])"]
)
def test_what_is_ill_formed_in_another_way_stays_refused(statement):
    with pytest.raises(BadInput, match="TVM can't read this"):
        workload(block(statement))


@DEVICES
def test_a_chain_of_lets_neither_doubles_nor_leaves_its_guard(device):
    value, depth = "a0", 24
    for n in range(depth):
        inner = f"(a{n + 1} + a{n + 1}) * T.float32(0.25) + x[v + 1]" if n + 1 < depth else "x[v + 1]"
        value = f"T.Let({value}, where={{a{n}: {inner}}})"
    names = "".join(f"a{n} = T.float32()\n" for n in range(depth))
    script = block(f"{names}y[v] = T.if_then_else(v < 63, {value}, x[v])")
    assert len(workload(script).script) < 20_000
    assert_allclose(run(script, device, fenced(X)), [*(2 * X[1:]), X[63]], rtol=1e-5)


@pytest.mark.parametrize(
    "where",
    ["{a: __import__('os')}", "{x.__class__: 1}", "{**x}", "{a: 'op' + 'en'}", "{a: {a: 1}}", "{a: None}"],
)
def test_a_let_opens_no_way_past_the_allow_list(where):
    with pytest.raises(BadInput, match="not allowed"):
        workload(block(f"a = T.float32()\ny[v] = T.Let(a, where={where})"))


CHOICES = {
    "T.Select(v < 32, -x[v + 32], x[v - 32])": np.concatenate([-X[32:], X[:32]]),
    "T.Select(v > 0 and x[v - 1] > 0, x[v], x[v] * x[v])": np.where(
        np.roll(X, 1) * np.arange(64) > 0, X, X * X
    ),
    "T.Select(v == 63 or x[v + 1] > 0, x[v], x[v] * x[v])": np.where(np.append(X[1:], 1) > 0, X, X * X),
}


@DEVICES
@pytest.mark.parametrize("choice", CHOICES)
def test_an_arm_that_is_not_chosen_is_not_read(choice, device):
    script = block(f"y[v] = {choice}")
    for hint in {hint["rule"]: hint for hint in hints_for(script, device)}.values():
        y = np.zeros(64, "float32")
        result_for(script, hint, device).build()(fenced(X), y)
        assert_array_equal(y, CHOICES[choice])


def test_a_choice_guards_at_other_sizes_than_the_tuned_one_too():
    arrays = 'x: T.Buffer(("n",), "float32"), y: T.Buffer((64,), "float32")'
    script = block("y[v] = T.Select(v < n, x[v], T.float32(7))", arrays, before="n = T.int32()\n")
    assert workload(script, n=64).key == workload(script, n=5).key
    y = np.zeros(64, "float32")
    result_for(script, n=64).build()(fenced(X[:5]), y)
    assert_array_equal(y, [*X[:5], *[7] * 59])


@DEVICES
def test_a_choice_guards_an_index_from_data(device):
    arrays = f"{buffer('at', (64,), 'int32')}, {VECTORS}"
    at = np.arange(64, dtype="int32") % 5 - 1
    y = run(block("y[v] = T.Select(at[v] >= 0, x[at[v]], T.float32(9))", arrays), device, at, X)
    assert_array_equal(y, np.where(at >= 0, X[at], 9))


BOUND = 'T.thread_binding({}, thread="blockIdx.x")'
LANES = "for k in T.vectorized(4):\n    y[8 * v + k + {}] = y[8 * v + k] + x[v]"
SCRATCH = 't = T.sblock_alloc_buffer((1,), "float32"{})\n'


@pytest.mark.parametrize(
    ("before", "loop", "notice"),
    [
        ('T.func_attr({"tirx.is_scheduled": True})\n', "range({})", "without its attribute is_scheduled"),
        ('T.func_attr({"tir.is_scheduled": 1})\n', "T.unroll({})", "without its attribute is_scheduled"),
        ("", BOUND, "without its thread bindings"),
        ("", 'T.thread_binding(0, {}, "threadIdx.y")', "without its thread bindings"),
    ],
)
def test_marks_of_independent_loops_leave_the_key_of_the_serial_function(before, loop, notice):
    steps = "t[0] = x[v] + y[v]\ny[v] = t[0] * t[0]"
    marked = block(steps, before=before + SCRATCH.format(', scope="local"'), loop=loop)
    serial = block(steps, before=SCRATCH.format(""))
    assert workload(marked).key == workload(serial).key
    assert notice in functions_of(marked)[0].notice and functions_of(serial)[0].notice is None


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            block("t[0] = x[v]\ny[v] = t[0]", before=SCRATCH.format(', scope="shared.dyn"'), loop=BOUND),
            "shared",
        ),
        (block('y[v] = x[v]\nT.tvm_storage_sync("shared")', loop=BOUND), "barrier"),
        (block("y[v + 1] = y[v] + x[v]", extent=63, loop=BOUND), "reads what another writes to y"),
        (block("if x[0] > 0:\n    y[0] = y[0] + x[v]", loop=BOUND), "reads what another writes to y"),
        (block(LANES.format(1), extent=8, loop=BOUND), "along k, one reads what another writes to y"),
        (block("y[0] = x[v]", loop=BOUND).replace("spatial", "reduce"), "share the reduction"),
        (
            function(
                VECTORS,
                SCRATCH.format(', scope="local"')
                + f"for i in {BOUND.format(64)}:\n    t[0] = x[i]\n"
                + f"for i in {BOUND.format(64)}:\n    y[i] = t[0]",
            ),
            "each keeps its own t",
        ),
    ],
)
def test_a_kernel_that_relies_on_its_threads_is_refused(script, cause):
    with pytest.raises(BadInput, match=f"relies on its threads: .*{cause}") as refusal:
        workload(script)
    assert refusal.value.line


def test_a_threads_vectors_are_serial_loops_too():
    serial = block(LANES.format(0).replace("T.vectorized", "range"), extent=8)
    assert workload(block(LANES.format(0), extent=8, loop=BOUND)).key == workload(serial).key


def with_offset(offset):
    before = f'off = T.int64()\nx = T.match_buffer(h, (64,), "float32", elem_offset={offset})\n'
    return block("y[v] = x[v] * x[v]", f"h: T.handle, {buffer('y', (64,))}", before)


def test_a_symbolic_offset_is_no_part_of_the_key_and_a_fixed_one_is_refused():
    assert workload(with_offset("off")).key == workload(block("y[v] = x[v] * x[v]")).key
    with pytest.raises(BadInput, match="fixed offset"):
        workload(with_offset(4))


@DEVICES
def test_a_view_is_read_and_written_at_its_own_place(device, tmp_path):
    result = result_for(with_offset("off"), device=device)
    for kernel in [result.build(), *([loaded(result.save(tmp_path))] if device is CPU else [])]:
        memory = tvm.runtime.tensor(np.arange(200, dtype="float32"))
        x, y, shared = (memory._create_view((64,), "float32", 4 * start) for start in (3, 101, 40))
        kernel(x, y)
        assert_array_equal(memory.numpy(), [*range(101), *np.arange(3, 67) ** 2, *range(165, 200)])
        with pytest.raises((BadInput, ValueError), match="shares memory"):
            kernel(x, shared)


@DEVICES
@pytest.mark.parametrize(
    "statement",
    [
        "if keep[v] != -1:\n    y[v - 1] = x[v]",
        "if keep[v] != -1:\n    y[v - 1] = y[v - 1] + x[v]",
        "y[T.if_then_else(keep[v] != -1 and v == 0, -1, T.max(v - 1, 0))] = x[v]",
    ],
)
def test_a_store_that_only_data_keeps_inside_is_checked_as_it_runs(statement, device):
    kernel = result_for(
        block(statement, f"{buffer('keep', (64,), 'int32')}, {VECTORS}"), device=device
    ).build()
    keep, y = np.arange(64, dtype="int32") - 1, fenced(np.zeros(64, "float32"))
    kernel(keep, X, y)
    assert_array_equal(y, [*X[1:], 0])
    with pytest.raises(
        BadInput, match=r"argument 0 \(keep\) gives .* out of bounds for axis 0 of argument 2"
    ):
        kernel(keep + 1, X, y)


@DEVICES
@pytest.mark.parametrize("test", ["p > 5", "x[v] + p > 5"])
def test_a_store_that_is_checked_as_it_runs_needs_no_element_of_another_array(test, device):
    arrays = f'other: T.Buffer(("n",), "float32"), {VECTORS}, p: T.int32'
    script = block(f"if {test}:\n    y[v + 1] = x[v]", arrays, before="n = T.int32()\n")
    kernel = result_for(script, device=device, n=3).build()
    for length in (3, 0):
        other, y = fenced(np.zeros(length, "float32")), fenced(np.ones(64, "float32"))
        kernel(other, X, y, 0)
        assert_array_equal(y, np.ones(64))
        with pytest.raises(BadInput, match="out of bounds for axis 0 of argument 2"):
            kernel(other, X, y, 9)


def test_a_scratch_array_of_one_element_is_read_as_that_element():
    before = SCRATCH.format("") + "t[0] = x[3]\n"
    assert_array_equal(run(block("y[v] = x[v] * t[v]", before=before), CPU, X), X * X[3])
    with pytest.raises(BadInput, match=r"t is .* out of bounds"):
        workload(block("t[v] = x[v]\ny[v] = t[v]", before=before))


@pytest.mark.parametrize(
    "spelling", ['assert mode == 0, ("RuntimeError", ["No (other) mode."])', 'T.Assert(mode == 0, "No.")']
)
def test_an_assertion_is_tested_before_each_call(spelling):
    kernel = result_for(block("y[v] = x[v]", f"{VECTORS}, mode: T.int32", f"{spelling}\n")).build()
    y = np.zeros(64, "float32")
    with pytest.raises(
        BadInput, match=r"argument 2 \(mode\) gives a value that the function asserts against"
    ):
        kernel(X, y, 1)
    kernel(X, y, 0)
    assert_array_equal(y, X)


def test_an_assertion_on_data_is_refused():
    with pytest.raises(BadInput, match="only sizes and integer parameters"):
        workload(block("y[v] = x[v]", before="assert x[0] > 0\n"))


@DEVICES
@pytest.mark.parametrize(("scope", "loop"), [("", "range({})"), (', scope="local"', BOUND)])
def test_a_store_to_scratch_at_a_sentinel_is_left_out_and_named(scope, loop, device):
    steps = "t[-1] = T.float32(5)\nif x[v] > 0:\n    t[0] = x[v]\ny[v] = t[0]"
    script = block(steps, before=SCRATCH.format(scope), loop=loop)
    # One thread's array is not the next one's.
    expected = np.maximum(-X, 0) if scope else np.maximum(-X, -X[31])
    assert_array_equal(run(script, device, -X), expected)
    assert_array_equal(run(script, device, X), np.maximum(X, 0))
    assert "its stores to t at a negative index are left out" in functions_of(script)[0].notice
    with pytest.raises(BadInput, match="y is written out of bounds: index -1"):
        workload(block("y[v] = x[v]", before="y[-1] = x[4]\n"))


@DEVICES
def test_a_blocks_array_that_data_may_leave_unset_begins_as_zeros(device):
    script = block(SCRATCH.format("") + "if x[v] > 0:\n    t[0] = x[v]\ny[v] = t[0]")
    assert_array_equal(run(script, device, -X), np.maximum(-X, 0))


def test_a_name_for_a_loops_variable_may_enter_a_block():
    script = block("y[v] = x[half]").replace("        with", "        half = i // 2\n        with")
    assert_array_equal(run(script, CPU, X), X[np.arange(64) // 2])


def test_truth_values_are_compared():
    script = block("y[v] = T.Select((x[v] > 0 and v < 40) == T.bool(False), x[v], T.float32(9))")
    assert_array_equal(run(script, CPU, X), np.where((X > 0) & (np.arange(64) < 40), 9, X))


def test_generated_indices_that_all_stray_ask_for_the_callers_own():
    script = block("y[at[v] - 100 * at[63 - v] - 64] = x[v]", f"{buffer('at', (64,), 'int32')}, {VECTORS}")
    with pytest.raises(Error, match=r"on generated inputs, .*out of bounds.*inputs of your own"):
        Verifier(analysis_of(script), CPU).cases()


@pytest.mark.thorough
def test_a_store_with_no_proof_and_too_many_points_is_checked_as_it_runs():
    count = 1 << 22
    body = f"for i, j in T.grid({count}, 32):\n    y[T.Select(i == 2_345_677 and j == 31, {{}}, i)] = x[0]"
    arrays, y = f"{buffer('x', (64,))}, {buffer('y', (count,))}", fenced(np.zeros(count, "float32"))
    with pytest.raises(BadInput, match=f"index {count}, which is out of bounds"):
        result_for(function(arrays, body.format(count))).build()(X, y)
