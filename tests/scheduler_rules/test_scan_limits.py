"""What is no scan or top-k, what a GPU makes of a vocabulary, and which wrong scans the checks catch."""

import numpy as np
import pytest

from tests.scheduler_rules import scans, top_ks
from tests.support.emulated import analysis_of, lowered, run_emulated, run_lowered, top_hint
from tests.support.fenced import fenced
from tests.support.samples import CPU, ROOT, arguments_for, buffer, call, compile_script, compiled, function
from tunery_core.errors import WrongResult
from tunery_core.gpus import catalogue_device
from tunery_rules.analysis.scan import scan_of
from tunery_rules.analysis.top_k.recognition import top_k_of
from tunery_worker.verify.verifier import Verifier

A100 = catalogue_device("a100", emulated=True)
SCAN, TOP_K = scans.Case(), top_ks.Case()


def changed(script, old, new):
    assert old in script
    return script.replace(old, new)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ((ROOT / "examples/workloads/decaying_sum.py").read_text(), "no sum, product, maximum or minimum"),
        (changed(scans.previous_element(SCAN), "y[i, j - 1, c]", "y[i, j // 2, c]"), "didn't write"),
        (
            changed(scans.accumulator(SCAN), "total[0] = T.float32(1)", "y[i, 0, c] = T.float32(1)"),
            "before its row has set it",
        ),
        (changed(scans.in_place(SCAN), "y[i, j, c] +", "y[i, j, c] + y[i, 0, c] +"), "takes 2 values"),
    ],
)
def test_another_recurrence_is_no_scan(script, reason):
    assert reason in scan_of(analysis_of(script))


@pytest.mark.parametrize(
    "script",
    [
        changed(top_ks.chain_of_tests(TOP_K), "top[3] = top[2]", "top[3] = top[3]"),
        changed(top_ks.chain_of_tests(TOP_K), "at[2] = at[1]", "at[2] = at[0]"),
        changed(top_ks.shifting(TOP_K), "if x[i, j] > top[t]", "if x[i, j] > top[t] and j % 2 == 0"),
        changed(top_ks.shifting(TOP_K), 'T.Cast("int32", j)', "at[t] + 1"),
        changed(top_ks.shifting(TOP_K), 'T.min_value("float32")', 'T.Cast("float32", 0 - t)'),
        changed(top_ks.masking(TOP_K), "left[at[0]]", "left[r]"),
        changed(top_ks.flagging(TOP_K), "taken[at[0]] = 1", "taken[at[0]] = 0"),
        changed(top_ks.excluding(TOP_K), "for e in range(r)", "for e in range(T.min(r, 2))"),
        changed(top_ks.counting(TOP_K), "rank[0] + 1", "rank[0] + 2"),
    ],
)
def test_what_only_resembles_a_top_k_is_none(script):
    assert "it is no top-k" in top_k_of(analysis_of(script))


@pytest.mark.parametrize(
    ("script", "is_long"),
    [
        pytest.param(scans.previous_element(scans.Case(8, 49152)), True, id="scan"),
        pytest.param(
            scans.accumulator(scans.Case(1, 256, 512)), False, id="columns", marks=pytest.mark.thorough
        ),
        pytest.param(top_ks.shifting(top_ks.Case(8, 49152, 8)), True, id="top-k", marks=pytest.mark.thorough),
        pytest.param(
            top_ks.chain_of_tests(top_ks.Case(512, 64, 4)), False, id="experts", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_gpu_is_filled_and_its_accesses_are_coalesced(script, is_long):
    kernel, arguments = lowered(script, A100, top_hint(script, A100)), arguments_for(analysis_of(script).func)
    if is_long:
        assert np.prod(kernel.program(arguments).launches[0].grid) >= A100.card.multiprocessors
    report = run_lowered(kernel, A100, arguments)
    for traffic in (report.loads[0], *(report.stores[at] for at in range(1, len(arguments)))):
        assert traffic.coalescing > 0.95


def test_rows_that_lie_in_one_flat_array_are_scanned_unless_they_overlap():
    def script(width):
        body = f"""
for i in range(5):
    y[i * {width}] = x[i * {width}]
    for j in range(1, 40):
        y[i * {width} + j] = y[i * {width} + j - 1] + x[i * {width} + j]"""
        return function(f"{buffer('x', (200,), 'int32')}, {buffer('y', (200,), 'int32')}", body)

    x, y = arguments_for(analysis_of(script(40)).func)
    run_emulated(script(40), A100, top_hint(script(40), A100, "cuda_scan"), [x, y])
    np.testing.assert_array_equal(y, x.reshape(5, 40).cumsum(1).ravel())
    assert isinstance(scan_of(analysis_of(script(39))), str)


def rows(body):
    arrays = (buffer(name, (3, 40), "int32") for name in "xy")
    return function(", ".join(arrays), f't = T.sblock_alloc_buffer((1,), "int32")\n{body}')


@pytest.mark.parametrize("device", [CPU, A100], ids=["cpu", "a100"])
def test_a_store_keeps_the_condition_that_keeps_it_inside(device):
    script = rows("""
for i in range(3):
    t[0] = 0
    for j in range(40):
        t[0] += x[i, j]
        if j + 1 < 40:
            y[i, j + 1] = t[0]""")
    x, y = map(fenced, arguments_for(analysis_of(script).func))
    expected, hint = np.c_[y[:, :1], x.cumsum(1)[:, :-1]], top_hint(script, device, f"{device.kind}_scan")
    if device is CPU:
        call(compiled(analysis_of(script), hint), [x, y])
    else:
        run_emulated(script, A100, hint, [x, y])
    np.testing.assert_array_equal(y, expected)


def test_a_row_without_steps_does_not_load_a_start():
    loop = 'n = T.int32()\ny = T.match_buffer(a, (n,), "int32")\nfor j in range(5, n):\n    y[j] += y[j - 1]'
    script, y = function("a: T.handle", loop), np.int32([1, 2])
    run_emulated(script, A100, top_hint(script, A100, "cuda_scan", n=40), [y], n=40)
    assert y.tolist() == [1, 2]


def test_nests_are_not_joined_where_all_rows_take_the_last_rows_scratch():
    script = rows("""
for i in range(3):
    t[0] = x[i, 0]
for i in range(3):
    y[i, 0] = t[0]
    for j in range(1, 40):
        y[i, j] = y[i, j - 1] + x[i, j]""")
    x, y = arguments_for(analysis_of(script).func)
    call(compiled(analysis_of(script), top_hint(script, CPU, "cpu_scan")), [x, y])
    np.testing.assert_array_equal(y, x.cumsum(1) - x[:, :1] + x[2, 0])


LENGTH = 20_000
FAULTS = {
    "a dropped carry": f"T.Select(j == {LENGTH - 100}, ZERO, y[i, j - 1, c]) + x[i, j, c]",
    "an off-by-one": f"y[i, j - 1, c] + x[i, T.Select(j >= {LENGTH - 1000}, j - 1, j), c]",
}


@pytest.mark.every(3)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_checks_pass_another_order_and_catch_a_fault_at_the_end_of_a_long_row(dtype):
    script = scans.previous_element(scans.Case(8, LENGTH, dtype=dtype, source=dtype))
    judge = Verifier(analysis := analysis_of(script), CPU)
    cases, right = judge.cases(), compiled(analysis, {"rule": "cpu_scan", "vectorize": 8})
    for case in (*cases.for_all, *cases.for_finalists):
        judge.check(right, case)
    for fault in FAULTS.values():
        step = f'y[i, j - 1, c] + T.Cast("{dtype}", x[i, j, c])'
        wrong = compile_script(changed(script, step, fault.replace("ZERO", f"T.{dtype}(0)")), CPU.target)
        with pytest.raises(WrongResult):
            for case in cases.for_all:
                judge.check(wrong, case)


def test_partial_sums_that_overflow_float16_where_the_script_does_not_are_caught():
    script = scans.previous_element(scans.Case(2, 64, dtype="float16", source="float16"))
    sums = """
            for j in range(64):
                y[i, j, c] = T.float16(0)
                for parity in range(2):
                    part[0] = T.float16(0)
                    for m in range((j + 2 - parity) // 2):
                        part[0] = part[0] + x[i, 2 * m + parity, c]
                    y[i, j, c] = y[i, j, c] + part[0]
"""
    head = script[: script.index("\n            y[i, 0, c]")]
    wrong = compile_script(
        head + '\n            part = T.sblock_alloc_buffer((1,), "float16")' + sums, CPU.target
    )
    judge = Verifier(analysis_of(script), CPU)
    with pytest.raises(WrongResult, match="cancelling"):
        for case in (*judge.cases().for_all, *judge.cases().for_finalists):
            judge.check(wrong, case)
