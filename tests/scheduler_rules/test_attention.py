"""What is taken for attention, what its first picks are made of, and that the checks catch its faults."""

import dataclasses
import math
import re

import numpy as np
import pytest
from tvm import tirx

from tests.support import samples
from tests.support.attention import Case
from tests.support.emulated import analysis_of, compiled, lowered, run_emulated, top_hint
from tests.support.samples import CPU, ROOT
from tests.support.sass import sass
from tunery_core.errors import WrongResult
from tunery_core.evaluate import bytes_of
from tunery_core.gpus import catalogue_device
from tunery_core.ir import buffers
from tunery_emulator import KernelFault, emulate
from tunery_rules import planning
from tunery_rules.analysis.attention import whole_attention
from tunery_rules.analysis.masks import Mask
from tunery_rules.cpu.tiled.tile import Tile
from tunery_rules.cuda.attention.softmax import OnlineSoftmax
from tunery_rules.hints import InvalidHint
from tunery_rules.writing.attention import mean_tiles
from tunery_worker.verify.emulator import EmulatorRunner
from tunery_worker.verify.verifier import Verifier

H100, A100, T4 = map(catalogue_device, ("h100", "a100", "t4"))
HALF = Case(dtype="float16", kv_heads=1, queries=100, keys=100)
ON_A_CPU = {"rule": "cpu_attention", "block": [16, 16]}
ON_GPUS = [{"rule": f"cuda_attention{kind}"} for kind in ("", "_mma", "_wgmma")]


def bench(name):
    return (ROOT / f"benchmarks/workloads/llm/{name}.py").read_text()


def check_all(script, device, hint):
    """As a finalist is."""
    analysis = samples.analysis_of(script)
    verifier = Verifier(analysis, CPU, None if device is CPU else EmulatorRunner(device.gpu.arch))
    module = samples.compiled(analysis, hint, device)
    for case in (*verifier.cases().for_all, *verifier.cases().for_finalists):
        verifier.check(module, case)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("total[b, h, i] + powers[b, h, i, j]", "total[b, h, i] + powers[b, h, i, j] * T.float32(2)"),
        ("total[b, h, i] = T.float32(0)", "total[b, h, i] = T.float32(1)"),
        ("/ total[b, h, i]", "/ total[b, h, j]"),
        ("/ total[b, h, i]", "* total[b, h, i]"),
        ("- top[b, h, i]", "- top[b, h, j]"),
        ("T.exp(", "T.exp2("),
        ("dots[b, h, i, j] * T.float32(0.25)", "dots[b, h, i, j] * dots[b, h, j, i]"),
    ],
)
def test_what_only_resembles_attention_is_not_taken_for_it(old, new):
    assert old in Case().script
    assert whole_attention(analysis_of(Case().script.replace(old, new))) is None


def test_the_heads_of_a_group_are_rows_and_masked_tiles_are_left_out():
    def tiles(**fields):
        case = Case(queries=1024, keys=1024, group=4, window=128, **fields)
        attention = whole_attention(analysis_of(case.script))
        assert attention.extents == (2, 4096, 1024, 32, 32)
        return mean_tiles(attention, (256, 64))

    assert (tiles(masks=()), tiles(), tiles(additive=True), tiles(hidden=-math.inf)) == (16, 8.5, 8.5, 8.5)
    assert tiles(masks=("causal", "window")) < 3
    # A score may outweigh such a mask.
    assert tiles(additive=True, hidden=-1e4) == 16


@pytest.mark.every(2)
@pytest.mark.parametrize("hint", [ON_A_CPU, *ON_GPUS, ON_GPUS[1] | {"split_k": 3}], ids=str)
def test_a_row_that_is_masked_throughout_is_the_mean_of_all_values(hint):
    case = dataclasses.replace(HALF, masks=("early",))
    given = case.arguments(np.random.default_rng(0))
    if hint is ON_A_CPU:
        samples.call(samples.compiled(analysis_of(case.script), hint), list(given.values()))
    else:
        run_emulated(case.script, H100, hint, list(given.values()))
    case.check(given)
    np.testing.assert_allclose(given["out"][0, 0, 0], given["V"][0, 0].astype(float).mean(0), atol=1e-3)


def plant(fault, monkeypatch):
    seen, scale_into = Mask.seen, Tile.scale_into

    def too_few(mask, keys, first, last, by_all):
        start, stop = seen(mask, keys, first, last, by_all)
        return start, stop if by_all else tirx.max(stop - 32, 1)

    if fault == "rescale":
        monkeypatch.setattr(OnlineSoftmax, "rescale", lambda _: None)
        monkeypatch.setattr(
            Tile, "scale_into", lambda *given: scale_into(*given[:4], lambda *_: tirx.const(1.0))
        )
    elif fault == "tile":
        monkeypatch.setattr(Mask, "seen", too_few)


@pytest.mark.every(3)
@pytest.mark.parametrize("fault", ["rescale", "mask", "tile"])
@pytest.mark.parametrize(("device", "hint"), [(CPU, ON_A_CPU), (H100, ON_GPUS[2])], ids=["cpu", "gpu"])
def test_the_checks_catch_a_missed_rescale_a_mask_off_by_one_and_a_skipped_tile(
    fault, device, hint, monkeypatch
):
    verifier = Verifier(analysis_of(HALF.script), CPU, None if device is CPU else EmulatorRunner(90))
    plant(fault, monkeypatch)
    script = HALF.script.replace("j <= i", "j <= 1 + i") if fault == "mask" else HALF.script
    module = samples.compiled(samples.analysis_of(script), hint, device)
    with pytest.raises(WrongResult, match="on random inputs"):
        verifier.check(module, verifier.cases().for_all[0])


@pytest.mark.every(3)
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(
    ("device", "hint"), [(CPU, ON_A_CPU), (A100, ON_GPUS[1]), (T4, ON_GPUS[0])], ids=["cpu", "a100", "t4"]
)
def test_a_sound_kernel_passes_every_check(device, hint, additive):
    check_all(dataclasses.replace(HALF, additive=additive).script, device, hint)


def test_only_a_nan_that_the_mask_hides_may_be_dropped():
    case = Case(kv_heads=1, group=1)
    given = case.arguments(np.random.default_rng(0))
    given["V"][0, 0, 40, 3] = np.nan
    verifier = Verifier(analysis_of(case.script), CPU, given=dict(enumerate(list(given.values())[:3])))
    own = verifier.cases().for_all[0].model_copy(update={"kind": "random", "given": True})
    expected = verifier.answer(own).outputs[3]
    assert [place.tolist() for place in np.nonzero(~np.isfinite(expected.bound[0, 0]))] == [
        [*range(40)],
        [3] * 40,
    ]
    assert np.isnan(expected.values[0, 0, 40:, 3]).all()


def test_memory_grows_with_the_length():
    analysis = analysis_of(Case(kv_heads=4, group=3, queries=16384, keys=16384, depth=64, width=64).script)
    func = planning.schedule(analysis, CPU, planning.plan(analysis, CPU).candidates[0].hint).mod["main"]
    assert sum(bytes_of(buffer, {}) for buffer in buffers(func)[len(func.params) :]) < 1 << 20


@pytest.mark.thorough
def test_among_other_work_it_is_one_group_and_alone_it_can_still_run_unfused():
    alone = Case().script
    assert [group.name for group in planning.plan(analysis_of(alone), CPU).groups] == ["b0", "b2", "b5"]
    planning.estimate(analysis_of(alone), CPU, top_hint(alone, CPU, "cpu_panels"))
    # Each key is costly, and is used by every query.
    turned = "    keys = T.sblock_alloc_buffer((1, 2, 70, 32))\n" + (
        "    for b_, h_, j_, d_ in T.grid(1, 2, 70, 32):\n"
        '        with T.sblock("keys"):\n'
        '            b, h, j, d = T.axis.remap("SSSS", [b_, h_, j_, d_])\n'
        "            keys[b, h, j, d] = T.sin(K[b, h, j, d])\n"
    )
    script = alone.replace("K[", "keys[").replace("    for ", turned + "    for ", 1)
    planned, given = planning.plan(analysis_of(script), CPU), Case().arguments(np.random.default_rng(0))
    assert [group.default.hint["rule"] for group in planned.groups] == ["cpu_elementwise", "cpu_attention"]
    samples.call(samples.compiled(analysis_of(script), planned.candidates[0].hint), list(given.values()))
    Case().check(given | {"K": np.sin(given["K"])})
    with pytest.raises(InvalidHint, match="only sm_90a has wgmma"):
        planning.estimate(analysis_of(HALF.script), A100, ON_GPUS[2])


@pytest.mark.every(8, rest=3)
@pytest.mark.parametrize("width", [32, 64, 80, 96, 128, 256])
@pytest.mark.parametrize("device", [A100, H100], ids=["a100", "h100"])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_first_pick_uses_tensor_cores_without_spills_or_conflicts(phase, device, width):
    script = re.sub(r"\b128\b", str(width), bench(f"attention_{phase}_f16"))
    shape, prefill = {"n": 4096} if phase == "decode" else {}, phase == "prefill"
    hint = top_hint(script, device, **shape)
    module = compiled(script, device, hint, **shape)
    assert ("HGMMA" if prefill and device is H100 else "HMMA") in sass(module.binary)
    assert len(module.binary.resources) <= 2 - prefill and not module.binary.slowdowns
    assert not any(used.spill_bytes or used.local_bytes for used in module.binary.resources.values())
    small = Case(
        dtype="float16", kv_heads=1, group=4, queries=48 if prefill else 1, keys=256, depth=width, width=width
    )
    given = small.arguments(np.random.default_rng(0))
    assert run_emulated(small.script, device, hint, list(given.values())).worst_conflict == 1
    small.check(given)


def test_the_softmax_runs_while_the_second_product_does():
    hint = {"rule": "cuda_attention_wgmma", "block": [128, 128]}
    code = sass(compiled(bench("attention_prefill_f16"), H100, hint).binary)
    between = code.partition("WARPGROUP.DEPBAR.LE gsb0, 0x1")[2].partition("WARPGROUP.DEPBAR.LE gsb0, 0x0")[0]
    assert between.count("MUFU.EX2") >= 64


@pytest.mark.every(2)
@pytest.mark.parametrize("line", [r"tunery_wgmma_wait_0\(\);", r"tunery_wgmma_fence\(\);"])
def test_the_emulator_holds_weights_in_registers_to_the_fence_and_the_wait(line):
    """The last of each is that of the last product."""
    kernel, given = (
        lowered(HALF.script, H100, ON_GPUS[2]),
        list(HALF.arguments(np.random.default_rng(0)).values()),
    )
    *_, last = re.finditer(line, kernel.source)
    with pytest.raises(KernelFault, match="race"):
        emulate(kernel.source[: last.start()] + kernel.source[last.end() :], kernel.program(given), given)
