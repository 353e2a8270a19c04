"""Kernels that are too large to emulate whole, with faults that only such a size shows."""

from dataclasses import replace

import pytest
from tvm import te, tirx

from tests.support.emulated import analysis_of, compiled, top_hint
from tests.support.samples import CPU, buffer, compile_script, function, paths, sample, script_of
from tests.support.sampling import rng_for
from tunery_core import limits
from tunery_core.errors import WrongResult
from tunery_core.gpus import catalogue_device
from tunery_core.ir import symbols
from tunery_core.script.parse import parse, scheduled_script
from tunery_emulator import CannotSample
from tunery_emulator.sampling import Budget
from tunery_rules import planning
from tunery_rules.cuda.tensor import place
from tunery_rules.cuda.tensor.warpgroup import specialized
from tunery_worker.verify.emulator import EmulatorRunner
from tunery_worker.verify.sampled import EmulatedVerifier

H100 = catalogue_device("h100", emulated=True)
PERSISTENT = {
    "rule": "cuda_wgmma",
    "block": [128, 128],
    "warpgroup": [64, 128],
    "rstep": 64,
    "pipeline_stage": 2,
    "use_tma": True,
    "persistent": True,
    "rasterization": {"order": "row", "panel": 8},
}
MMA = {"rule": "cuda_mma", "block": [128, 128], "warp": [64, 64], "rstep": 32}
MMA["rasterization"] = PERSISTENT["rasterization"]


def product(m, n, k=64):
    def compute(a, b):
        r = te.reduce_axis((0, k))
        return te.compute(
            (m, n), lambda i, j: te.sum(a[i, r].astype("float32") * b[j, r].astype("float32"), r)
        )

    return script_of(compute, ((m, k), "float16"), ((n, k), "float16"))


# 21 by 20 tiles, ragged on both sides, in two whole panels and a narrower one.
LARGE = product(2600, 2500)


def coverage(script, module):
    """By the least sample, so that no fault is found by luck."""
    verifier = EmulatedVerifier(analysis_of(script), CPU, EmulatorRunner(H100.gpu.arch, Budget(ample=0)))
    return verifier.check(module, verifier.cases().for_all[0])


def by_hint(script, hint):
    return coverage(script, compiled(script, H100, hint))


def by_hand(script, parameters, body):
    return coverage(script, compile_script(function(parameters, body), H100.target))


@pytest.mark.parametrize("hint", [PERSISTENT, MMA], ids=["wgmma", "mma"])
def test_a_sound_kernel_passes_on_a_sample(hint):
    assert 0 < by_hint(LARGE, hint) < 0.5


def test_a_persistent_loop_that_stops_early_is_caught(monkeypatch):
    monkeypatch.setattr(specialized, "ceil_div", lambda left, stride: tirx.max(left // stride, 1))
    assert by_hint(product(256, 256), PERSISTENT) == 1
    with pytest.raises(WrongResult, match=r"no block writes p2\[\d+, \d+\]"):
        by_hint(LARGE, PERSISTENT)


@pytest.mark.parametrize("hint", [PERSISTENT, MMA], ids=["wgmma", "mma"])
def test_a_rasterization_that_repeats_one_tile_is_caught(hint, monkeypatch):
    walk = place.walk
    monkeypatch.setattr(
        place, "walk", lambda code, n, *rest: walk(code, tirx.Select(tirx.EQ(n, 201), 200, n), *rest)
    )
    with pytest.raises(WrongResult, match=r"race.* writes in the same launch"):
        by_hint(LARGE, hint)


def test_a_rasterization_that_skips_tiles_of_the_narrow_panel_is_caught(monkeypatch):
    def walk(_code, number, counts, order):
        panel, within = number // (order.panel * counts[1]), number % (order.panel * counts[1])
        return panel * order.panel + within % order.panel, within // order.panel

    monkeypatch.setattr(place, "walk", walk)
    with pytest.raises(WrongResult, match=r"no block writes p2\[2048, \d+\]|out of bounds"):
        by_hint(LARGE, MMA)


SIDE = 2051
PAIR = f"{buffer('x', (SIDE, SIDE))}, {buffer('y', (SIDE, SIDE))}"
DOUBLED = script_of(lambda x: x * 2, (SIDE, SIDE))
TILED = f"""
for block in T.thread_binding({65 * 65}, "blockIdx.x"):
    for t in T.thread_binding(1024, "threadIdx.x"):
        i = block // 65 * 32 + t // 32
        j = block % 65 * 32 + t % 32
        if i < {SIDE} and j < {SIDE} and {{runs}}:
            y[i, j] = x[i, j] * T.Select({{wrong}}, T.float32(3), T.float32(2))
"""


def test_one_skipped_tile_among_thousands_is_caught():
    assert 0 < by_hand(DOUBLED, PAIR, TILED.format(runs="block >= 0", wrong="block < 0")) < 1
    with pytest.raises(WrongResult, match=r"no block writes p1\[608, 0\] \(1024 of"):
        by_hand(DOUBLED, PAIR, TILED.format(runs="block != 19 * 65", wrong="block < 0"))


@pytest.mark.parametrize(
    "wrong",
    ["i == 2050 and j == 2050", "i == 2050 and j < 2048", "i < 2048 and j == 2050"],
    ids=["corner", "bottom", "right"],
)
def test_a_wrong_partial_tile_is_caught(wrong):
    with pytest.raises(WrongResult, match=r"p1\[(2050, \d+|\d+, 2050)\] is .*, expected"):
        by_hand(DOUBLED, PAIR, TILED.format(runs="block >= 0", wrong=wrong))


# A resampling. Its product passes 2^31 in the last twentieth.
SAMPLES = 5000 * 1024
SOUNDS = f"{buffer('x', (SAMPLES * 440 // 479,))}, {buffer('y', (SAMPLES,))}"
RESAMPLED = function(
    SOUNDS,
    f"""
for i in range({SAMPLES}):
    with T.sblock("y"):
        vi = T.axis.remap("S", [i])
        y[vi] = x[vi // 479 * 440 + vi % 479 * 440 // 479]
""",
)
RESAMPLING = """
for block in T.thread_binding(5000, "blockIdx.x"):
    for t in T.thread_binding(1024, "threadIdx.x"):
        y[block * 1024 + t] = x[T.Cast("int64", block * 1024 + t) * 440 // 479]
"""


def test_an_index_that_overflows_32_bits_is_caught():
    module = compile_script(function(SOUNDS, RESAMPLING), H100.target)
    assert coverage(RESAMPLED, module) > 0
    with pytest.raises(WrongResult, match="out of bounds"):
        coverage(RESAMPLED, replace(module, source=module.source.replace("(int64_t)", "(int)")))


def test_a_store_whose_address_overflows_is_caught_in_a_block_that_is_not_sampled():
    module = compile_script(function(PAIR, TILED.format(runs="block >= 0", wrong="block < 0")), H100.target)
    # Zero, but for where the product wraps around: in the middle of the grid.
    wrapped = "((int)blockIdx.x * (4224 - (int)blockIdx.x) * 482 < 0) * (1 << 30)"
    assert module.source.count("y_ptr[") == 1
    with pytest.raises(WrongResult, match=r"out of bounds.*block \(20\d\d, 0, 0\)"):
        coverage(DOUBLED, replace(module, source=module.source.replace("y_ptr[", f"y_ptr[{wrapped} + ")))


STAGED = f"""
half = T.alloc_buffer(({SIDE}, {SIDE}), "float32")
for row in T.thread_binding({SIDE}, "blockIdx.x"):
    for t in T.thread_binding(1024, "threadIdx.x"):
        for k in range(3):
            if k * 1024 + t < {SIDE} and row != {{skipped}}:
                half[row, k * 1024 + t] = x[row, k * 1024 + t] * T.float32({{factor}})
for row in T.thread_binding({SIDE}, "blockIdx.x"):
    for t in T.thread_binding(1024, "threadIdx.x"):
        for k in range(3):
            if k * 1024 + t < {SIDE}:
                y[row, k * 1024 + t] = half[row, k * 1024 + t] * T.float32(4)
"""


@pytest.mark.thorough
def test_a_later_launch_is_judged_on_what_the_earlier_one_wrote():
    assert 0 < by_hand(DOUBLED, PAIR, STAGED.format(skipped=-1, factor=0.5)) < 1
    with pytest.raises(WrongResult, match="expected"):
        by_hand(DOUBLED, PAIR, STAGED.format(skipped=-1, factor=0.25))
    with pytest.raises(WrongResult, match="no block writes byte"):
        by_hand(DOUBLED, PAIR, STAGED.format(skipped=777, factor=0.5))


def test_stores_that_follow_computed_values_cannot_be_sampled():
    body = STAGED.format(skipped=-1, factor=0.5).replace(
        f"if k * 1024 + t < {SIDE}:", f"if k * 1024 + t < {SIDE} and half[row, 0] < T.float32(1e30):"
    )
    with pytest.raises(CannotSample, match="depends on a value that the call computes"):
        by_hand(DOUBLED, PAIR, body)


@pytest.mark.every(24, rest=5)
@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("name", [path.stem for path in paths("check", "edge")])
def test_no_rules_kernel_is_blamed_by_a_sample(name, gpu, request, monkeypatch):
    monkeypatch.setattr(limits, "EMULATED_BYTES", 0)
    script, device = sample(name), catalogue_device(gpu, emulated=True)
    shape = {symbol.name: 150 for symbol in symbols(parse(script))}
    analysis = analysis_of(script, **shape)
    hints = [candidate.hint for candidate in planning.plan(analysis, device, pack=True).candidates]
    rng_for(request.config, f"{name} {gpu}").shuffle(hints)
    verifier = EmulatedVerifier(analysis, CPU, EmulatorRunner(device.gpu.arch, Budget(ample=0)))
    by_rule = {hint["rule"]: hint for hint in hints}
    assert by_rule
    for hint in by_rule.values():
        sch = planning.schedule(analysis, device, hint)
        module = compile_script(scheduled_script(sch.mod["main"]), device.target)
        assert verifier.check(module, verifier.cases().for_all[0]) > 0, hint


LINE = 5000 * 1024
LINES = f"{buffer('x', (LINE,))}, {buffer('y', (LINE,))}"


def launch(statement, skipped=-1):
    return f"""
for block in T.thread_binding(5000, "blockIdx.x"):
    for t in T.thread_binding(1024, "threadIdx.x"):
        if block != {skipped}:
            {statement.replace("[i]", "[block * 1024 + t]")}"""


def flat(statement):
    return f"\nfor r, c in T.grid(5000, 1024):\n    {statement.replace('[i]', '[r * 1024 + c]')}"


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("y[i] = y[i] * T.float32(2)", "y[i] = y[i] + x[i]", r"no block of launch 0 writes p1\[795648\]"),
        ("w[i] = x[i] * T.float32(2)", "y[i] = w[i] + x[i]", "no block writes byte 3182592 of workspace 0"),
    ],
    ids=["output", "workspace"],
)
def test_a_tile_that_only_the_first_of_two_launches_skips_is_caught(first, second, cause):
    start = f'w = T.alloc_buffer(({LINE},), "float32")' * ("w[" in first)
    script = function(LINES, start + flat(first) + flat(second))
    assert 0 < by_hand(script, LINES, start + launch(first) + launch(second)) < 1
    with pytest.raises(WrongResult, match=cause):
        by_hand(script, LINES, start + launch(first, skipped=777) + launch(second))


def test_a_gap_in_a_workspace_that_the_script_may_intend_is_not_passed():
    start, steps = f'w = T.alloc_buffer(({LINE},), "float32")', ("w[i] = x[i] * x[i]", "y[i] = w[i] + x[i]")
    script = function(LINES, start + "".join(flat(f"if r != 777: {step}") for step in steps))
    with pytest.raises(CannotSample, match="writes only a part of workspace 0"):
        by_hand(script, LINES, start + launch(steps[0], 777) + launch(steps[1], 777))


SQUARES = f"{buffer('a', (3072, 3072))}, {buffer('b', (3072, 3072))}"
UNUSUAL = {
    "flat output": function(
        f"{SQUARES}, {buffer('y', (3072 * 3072,))}",
        """
for row, column, step in T.grid(3072, 3072, 3072):
    with T.sblock("y"):
        i, j, k = T.axis.remap("SSR", [row, column, step])
        with T.init():
            y[i * 3072 + j] = T.float32(0)
        y[i * 3072 + j] += a[i, k] * b[j, k]
""",
    ),
    "triangular": function(
        f"{SQUARES}, {buffer('y', (3072, 3072))}",
        """
for i, j in T.grid(3072, 3072):
    if j <= i:
        y[i, j] = T.float32(0)
        for k in range(3072):
            y[i, j] += a[i, k] * b[j, k]
""",
    ),
    "in place": function(
        buffer("y", (LINE,)), f"for i in range({LINE}):\n    if y[i] < 0:\n        y[i] = 0.0"
    ),
}


@pytest.mark.every(3)
@pytest.mark.parametrize("name", UNUSUAL)
def test_a_script_that_is_written_by_hand_is_sampled_too(name):
    assert 0 < by_hint(UNUSUAL[name], top_hint(UNUSUAL[name], H100)) < 1


def test_a_lack_of_memory_is_a_reason_for_a_plan(monkeypatch):
    monkeypatch.setattr("tunery_worker.verify.judge.make_inputs", lambda *_: [bytearray(1 << 60)])
    with pytest.raises(CannotSample, match="not enough memory"):
        by_hint(LARGE, MMA)
