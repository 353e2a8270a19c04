"""Scatters, updates in place, stores under a condition and segment sums, against NumPy."""

import itertools
import math

import numpy as np
import pytest
from tvm import tirx, topi

from tests.support.emulated import analysis_of, lowered, run_lowered, top_hint
from tests.support.samples import CPU, ROOT, buffer, call, compile_script, compiled, function, script_of
from tunery_backends.cpu.runner import CpuRunner
from tunery_core.errors import WrongResult
from tunery_core.gpus import catalogue_device
from tunery_core.ir import serial
from tunery_emulator import KernelFault
from tunery_rules import planning
from tunery_rules.analysis.updates.separation import is_independent, uses_of
from tunery_worker.verify.emulator import EmulatorRunner
from tunery_worker.verify.sampled import EmulatedVerifier
from tunery_worker.verify.verifier import Verifier

A100 = catalogue_device("a100", emulated=True)
METHODS = ["serial", "search", "sort"]
RNG = np.random.default_rng(0)


def scatter(count, slots, width, operator="=", row="t"):
    arrays = buffer("x", (count, width)), buffer("at", (count,), "int32"), buffer("y", (slots, width))
    return function(
        ", ".join(arrays),
        f"for t, d in T.grid({count}, {width}):\n    y[at[{row}], d] {operator} x[{row}, d]",
    )


def benchmark(name):
    return (ROOT / f"benchmarks/workloads/irregular/{name}.py").read_text()


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.mark.parametrize("device", [CPU, A100], ids=["cpu", "a100"])
@pytest.mark.parametrize(
    "name",
    [
        "index_copy",
        "index_add",
        "scatter",
        "scatter_add",
        "paged_append",
        "embedding_bag",
        "rotate_halves",
        "last_below",
    ],
)
@pytest.mark.every(4)
def test_the_first_pick_is_the_rule_for_updates_and_uses_the_whole_device(name, device):
    hint = top_hint(benchmark(name), device)
    assert hint["rule"] == f"{device.kind}_update"
    if device is CPU:
        assert hint["parallel"]
        return
    kernel = lowered(benchmark(name), device, hint)
    shapes = [np.broadcast_to(0, [int(extent) for extent in param.shape]) for param in kernel.params]
    threads = [math.prod(x.grid) * math.prod(x.block) for x in kernel.program(shapes).launches]
    assert max(threads) >= 512 * device.card.multiprocessors


def test_a_sum_of_many_duplicates_is_sorted_and_has_the_scripts_order():
    count, slots = 5000, 700
    script, at = scatter(count, slots, 1, "+="), RNG.integers(slots, size=count, dtype="int32")
    x, y = floats(count, 1), floats(slots, 1)
    np.add.at(expected := y.copy(), at, x)
    hint = top_hint(script, A100)
    assert hint["duplicates"] == "sort"
    run_lowered(lowered(script, A100, hint), A100, [x, at, y])
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.every(3)
def test_the_last_row_wins_and_rows_are_coalesced(method):
    script, at = scatter(100, 40, 64), RNG.integers(40, size=100, dtype="int32")
    x, y = floats(100, 64), floats(40, 64)
    expected = y.copy()
    for row, slot in zip(x, at, strict=True):
        expected[slot] = row
    hint = {"rule": "cuda_update", "duplicates": method, "vectorize": 4}
    report = run_lowered(lowered(script, A100, hint), A100, [x, at, y])
    np.testing.assert_array_equal(y, expected)
    assert (report.loads[0].coalescing, report.stores[2].coalescing, report.stores[2].widths) == (1, 1, {16})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.every(3)
def test_a_store_out_of_bounds_stops_the_kernel_though_its_flat_place_is_overwritten(method):
    arrays = buffer("rows", (2,), "int32"), buffer("columns", (2,), "int32"), buffer("y", (4, 4))
    script = function(", ".join(arrays), "for t in range(2):\n    y[rows[t], columns[t]] = 1.0")
    kernel = lowered(script, A100, {"rule": "cuda_update", "duplicates": method})
    with pytest.raises(KernelFault, match="out of bounds for axis 1"):
        run_lowered(kernel, A100, [np.int32([0, 1]), np.int32([5, 1]), floats(4, 4)])


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("index", [-1, 40, 2**31 - 1])
@pytest.mark.every(3)
def test_a_row_out_of_bounds_raises_on_whichever_thread(parallel, index):
    module = compiled(analysis_of(scatter(3, 40, 64)), {"rule": "cpu_update", "parallel": parallel})
    with pytest.raises(IndexError, match=f"the index {index}"):
        call(module, [floats(3, 64), np.int32([0, index, 1]), floats(40, 64)])


@pytest.mark.thorough
def test_a_store_that_a_later_branch_leaves_alone_is_kept():
    body = """
for b, j in T.grid(3, 200):
    if x[b, j] > 0.0:
        y[b, 0] = x[b, j]
        if x[b, j] > 2.0:
            y[b, 1] = x[b, j]
"""
    script, x, y = (
        function(f"{buffer('x', (3, 200))}, {buffer('y', (3, 2))}", body),
        floats(3, 200),
        floats(3, 2),
    )
    x[:, 5], x[:, -1] = 3, 1
    expected = [[1, row[row > 2][-1]] for row in x]
    (_, got) = CpuRunner().run(compiled(analysis_of(script), {"rule": "cpu_update"}), [x, y])
    run_lowered(lowered(script, A100, {"rule": "cuda_update"}), A100, [x, y])
    np.testing.assert_array_equal([got, y], [expected] * 2)


@pytest.mark.thorough
def test_the_last_store_is_searched_for_where_data_picks_the_row():
    body = """
x = T.match_buffer(x_, (rows, n))
at = T.match_buffer(at_, (m,), "int64")
y = T.match_buffer(y_, (m,), "int32")
for b, j in T.grid(m, n):
    if x[at[b], j] > 0.0:
        if j == 0:
            y[b] = 0
        elif x[at[b], j - 1] <= 0.0:
            y[b] = j
"""
    script = function(
        "x_: T.handle, at_: T.handle, y_: T.handle", "rows, n, m = T.int32(), T.int32(), T.int32()" + body
    )
    shape, at, y = {"rows": 3, "n": 3000, "m": 4}, np.int64([2, 0, 2, 1]), np.zeros(4, "int32")
    x = (np.arange(3000) - np.array([[-1], [1700], [2998]])).astype("float32")
    module = compiled(analysis_of(script, **shape), {"rule": "cpu_update"})
    assert CpuRunner().run(module, [x, at, y])[-1].tolist() == [2999, 0, 2999, 1701]
    with pytest.raises(IndexError, match="the index 3"):
        call(module, [x, at + 1, y.copy()])
    report = run_lowered(lowered(script, A100, top_hint(script, A100, **shape), **shape), A100, [x, at, y])
    assert y.tolist() == [2999, 0, 2999, 1701] and report.loads[0].coalescing > 0.75


@pytest.mark.thorough
def test_topis_scatter_gets_the_rule_after_its_copy():
    script = script_of(lambda *x: topi.scatter_elements(*x, 1, "add"), (3, 10), ((3, 6), "int64"), (3, 6))
    x, at, updates = floats(3, 10), RNG.integers(-10, 10, (3, 6)), floats(3, 6)
    np.add.at(expected := x.copy(), (np.arange(3)[:, None], at), updates)
    module = compiled(analysis_of(script), top_hint(script, CPU, "cpu_update"))
    np.testing.assert_array_equal(CpuRunner().run(module, [x, at, updates, floats(3, 10)])[-1], expected)


def test_a_warp_loads_a_segment_of_single_elements_and_sums_it_in_order():
    arrays = buffer("x", (9000,)), buffer("ends", (41,), "int32"), buffer("y", (40,))
    body = "for b in range(40):\n    for t in range(ends[b], ends[b + 1]):\n        y[b] += x[t]"
    script, ends = function(", ".join(arrays), body), np.sort(RNG.integers(9001, size=41, dtype="int32"))
    x, y = floats(9000), floats(40)
    np.add.at(expected := y.copy(), np.arange(40).repeat(np.diff(ends)), x[ends[0] : ends[-1]])
    report = run_lowered(lowered(script, A100, top_hint(script, A100)), A100, [x, ends, y])
    np.testing.assert_array_equal(y, expected)
    assert report.loads[0].coalescing > 0.75


ROPE = function(
    f"{buffer('x', (6, 8, 32))}, {buffer('at', (6,), 'int32')}, "
    f"{buffer('q', (6, 5, 32))}, {buffer('k', (6, 3, 32))}",
    """
for t, h, d in T.grid(6, 8, 32):
    angle = T.Cast("float32", at[t]) / T.pow(T.float32(100), T.Cast("float32", d % 16) / T.float32(16))
    partner = T.if_then_else(d < 16, -x[t, h, d + 16], x[t, h, d - 16])
    turned = T.cos(angle) * x[t, h, d] + T.sin(angle) * partner
    if h < 5:
        q[t, h, d] = turned
    else:
        k[t, h - 5, d] = T.exp(turned)
""",
)
BAG = function(
    f"{buffer('x', (50, 100))}, {buffer('at', (40,), 'int32')}, "
    f"{buffer('ends', (5,), 'int32')}, {buffer('y', (4, 100))}",
    """
for b, d in T.grid(4, 100):
    y[b, d] = 0.0
    for t in range(ends[b], ends[b + 1]):
        y[b, d] += T.exp(x[at[t], d])
""",
)


def rope_case():
    x, at = floats(6, 8, 32), np.int32([0, 3, 1, 9, 2, 2])
    angle = at[:, None, None] / 100 ** (np.arange(32) % 16 / 16)
    turned = np.cos(angle) * x + np.sin(angle) * np.concatenate([-x[..., 16:], x[..., :16]], -1)
    return ROPE, [x, at, floats(6, 5, 32), floats(6, 3, 32)], [turned[:, :5], np.exp(turned[:, 5:])]


def bag_case():
    """The indices that no bag has are out of bounds, and a prefetch looks at them."""
    x, at, ends = floats(50, 100), RNG.integers(50, size=40, dtype="int32"), np.int32([0, 9, 9, 30, 36])
    at[36:] = -7, 2**31 - 1, 50, -(2**31)
    sums = [np.exp(x[at[start:stop]]).sum(0) for start, stop in itertools.pairwise(ends)]
    return BAG, [x, at, ends, floats(4, 100)], [np.array(sums)]


CHANGES = [
    (bag_case, "vectorize", 8),
    (bag_case, "block", 32),
    (bag_case, "prefetch", 2),
    (bag_case, "parallel", True),
    (bag_case, "inline_exp", True),
    (rope_case, "tables", True),
]


@pytest.mark.parametrize(("case", "field", "value"), CHANGES, ids=[field for _, field, _ in CHANGES])
@pytest.mark.every(3)
def test_each_field_changes_the_code_and_keeps_the_result(case, field, value):
    (script, arrays, expected), sources = case(), set()
    for hint in ({"rule": "cpu_update"}, {"rule": "cpu_update", field: value}):
        module = compiled(analysis_of(script), hint)
        for got, right in zip(CpuRunner().run(module, arrays)[-len(expected) :], expected, strict=True):
            np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-5)
        sources.add(module.inspect_source("ll"))
    assert len(sources) == 2


@pytest.mark.thorough
def test_a_gpu_works_out_shared_sines_in_kernels_of_their_own():
    script, arrays, expected = rope_case()
    kernel = lowered(script, A100, {"rule": "cuda_update", "tables": True, "vectorize": 4})
    run_lowered(kernel, A100, arrays)
    assert len(kernel.program(arrays).launches) == 3
    for got, right in zip(arrays[2:], expected, strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("device", [CPU, A100], ids=["cpu", "a100"])
@pytest.mark.parametrize(
    "body",
    [
        "for t, d in grid(8, 8):\n    y[(t + 3) % 5, d] = x[t, d]",
        "for b in range(7):\n    for t in range(at[b], at[b + 1]):\n        for d in range(8):\n"
        "            y[t, d] += x[b, d]",
        "for t in range(8):\n    for d in range(8):\n        y[t, d] = x[t, d]\n    y[t, at[t]] = 1.0",
    ],
    ids=["ring", "rows of segments", "one-hot"],
)
@pytest.mark.every(2)
def test_places_that_meet_without_an_array_of_destinations(body, device):
    arrays = f"{buffer('x', (8, 8))}, {buffer('at', (8,), 'int32')}, {buffer('y', (8, 8))}"
    script, x, y = function(arrays, body.replace("grid", "T.grid")), floats(8, 8), floats(8, 8)
    at, hint = np.int32([0, 3, 1, 1, 6, 2, 7, 4]), top_hint(script, device, f"{device.kind}_update")
    exec(body, {"grid": np.ndindex, "x": x, "at": at, "y": (expected := y.copy())})
    if device is CPU:
        call(compiled(analysis_of(script), hint), [x, at, y])
    else:
        run_lowered(lowered(script, A100, hint), A100, [x, at, y])
    np.testing.assert_array_equal(y, expected)


def test_segments_that_threads_share_by_a_quotient_have_a_thread_for_each_column():
    body = """
for block, thread in T.grid(4, 16):
    b = (block * 16 + thread) // 8
    d = (block * 16 + thread) % 8
    if block * 16 + thread < 56:
        for t in range(at[b + 1] - at[b]):
            y[at[b] + t, d] += y[b, d]"""
    script = function(f"{buffer('at', (8,), 'int32')}, {buffer('y', (8, 8))}", body)
    at, expected = np.int32([0, 3, 1, 1, 6, 2, 7, 4]), (y := floats(8, 8)).copy()
    for b in range(7):
        for t in range(at[b], at[b + 1]):
            expected[t] += expected[b]
    run_lowered(lowered(script, A100, top_hint(script, A100, "cuda_update")), A100, [at, y])
    np.testing.assert_array_equal(y, expected)


def test_the_elementwise_rule_takes_a_named_value_under_a_condition():
    body = """
for i in range(64):
    with T.sblock("y"):
        v = T.axis.spatial(64, i)
        twice = x[v] * 2.0
        if twice > 0.0:
            y[v] = twice"""
    script, x, y = function(f"{buffer('x', (64,))}, {buffer('y', (64,))}", body), floats(64), floats(64)
    expected = np.where(x > 0, 2 * x, y)
    call(compiled(analysis_of(script), top_hint(script, CPU, "cpu_elementwise")), [x, y])
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("for i, d in T.grid(7, 8):\n    y[i + 1, d] = y[i, d] * y[i + 1, 7 - d]", "depend on each other"),
        ("for t in range(8):\n    y[at[t], 0] = y[0, at[t]]", "depend on each other"),
        ("for t in range(8):\n    at[at[t]] = t", "depend on each other"),
    ],
)
def test_what_has_no_independent_part_is_refused_with_the_reason(body, cause):
    script = function(f"{buffer('at', (8,), 'int32')}, {buffer('y', (8, 8))}", body)
    for device in (CPU, A100):
        assert cause in planning.plan(analysis_of(script), device).not_applicable[f"{device.kind}_update"]


@pytest.mark.seeds(one_in=4)
def test_a_loop_is_independent_only_if_no_two_of_its_steps_meet(seed):
    rng, proved = np.random.default_rng(seed), 0
    i, j, y = tirx.Var("i", "int32"), tirx.Var("j", "int32"), tirx.decl_buffer([1000], "float32")
    for _ in range(300):
        (rows, columns), step = map(int, rng.integers(2, 6, 2)), int(rng.choice([-4, -1, 1, 1, 2, 3, 8]))
        forms = [(int(rng.choice([0, 0, 1, -1, 5, 8, 16])), int(rng.integers(-6, 7))) for _ in range(2)]
        a, b = (i * step + j * across + offset for across, offset in forms)
        nest = serial(i, rows, serial(j, columns, tirx.BufferStore(y, y[b], [a])))
        if is_independent(nest, nest, uses_of(nest, ())):
            places = [
                {n * step + m * x + offset for m in range(columns) for x, offset in forms}
                for n in range(rows)
            ]
            assert sum(map(len, places)) == len(set().union(*places)), nest
            proved += 1
    assert proved > 10


FIRST_WINS = scatter(4, 50_000, 2, row="3 - t")
LOSES_A_TERM = scatter(4, 50_000, 2, "= old[t, d] +").replace(
    "    for t, d",
    """    old = T.sblock_alloc_buffer((4, 2))
    for t, d in T.grid(4, 2):
        old[t, d] = y[at[t], d]
    for t, d""",
)


@pytest.mark.parametrize(("operator", "wrong"), [("=", FIRST_WINS), ("+=", LOSES_A_TERM)], ids=["=", "+="])
def test_the_checks_meet_duplicates_among_few_rows_of_a_large_buffer(operator, wrong):
    verifier = Verifier(analysis_of(scatter(4, 50_000, 2, operator)), CPU, CpuRunner())
    module = compile_script(wrong, CPU.target)
    verifier.check(module, verifier.cases().for_all[0])
    with pytest.raises(WrongResult):
        for case in verifier.cases().for_all:
            verifier.check(module, case)


@pytest.mark.thorough
def test_a_sorted_scatter_into_a_large_cache_is_emulated_whole():
    script = scatter(300, 40_000, 128)
    verifier = EmulatedVerifier(analysis_of(script), CPU, EmulatorRunner(A100.gpu.arch))
    module = compile_script(
        planning.schedule(analysis_of(script), A100, {"rule": "cuda_update"}).mod["main"].script(),
        A100.target,
    )
    assert [verifier.check(module, case) for case in verifier.cases().for_all] == [1] * 3
