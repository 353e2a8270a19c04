"""Quantised products on a CPU, on every instruction set that this machine or qemu-user can run.

A longer run: pytest tests/scheduler_rules/test_cpu_quantized.py --thorough --cases 500
"""

import contextlib
import random

import numpy as np
import pytest

from tests.scheduler_rules.quantized_products import SIZES, arguments_of, grouped, integers, random_product
from tests.support.aarch64 import run_on_aarch64
from tests.support.samples import CPU, analysis_of, assert_close, compiled, widened
from tunery_backends.cpu.compiler import library_of, source_of
from tunery_backends.cpu.runner import CpuRunner
from tunery_core.devices import cpu_device, local_cpu, local_instruction_sets, requirements_of, target_for
from tunery_core.ir import touched
from tunery_core.packing import packs_of
from tunery_core.script.parse import scheduled_script
from tunery_rules import planning
from tunery_rules.analysis.quantized import quantized_products
from tunery_rules.hints import InvalidHint

OWN = [local_cpu(2, isa) for isa in local_instruction_sets()]
DEVICES = OWN + [device.model_copy(update={"dot_product": False}) for device in OWN if device.dot_product]


def hint_for(device, rows=4, vectors=2, **fields):
    lanes = device.vector_bytes // 4
    step = [rows, vectors * lanes]
    return {
        "rule": "cpu_quantized",
        "block": [2 * rows, 2 * step[1]],
        "step": step,
        "vectorize": lanes,
    } | fields


def any_hint(rng, analysis, device):
    while True:
        packs = {"weight_transform": 1, "prefetch": rng.choice([None, 512])} if rng.random() < 0.6 else {}
        hint = hint_for(device, rng.choice([1, 1, 2, 3, 6]), rng.choice([1, 2, 3]), **packs)
        with contextlib.suppress(InvalidHint):
            planning.estimate(
                analysis, device, hint := hint | {"parallel": rng.random() < 0.3 and device.isa != "neon"}
            )
            return hint


def extremes(analysis, first, second):
    arguments = arguments_of(analysis)
    for array, end in zip(arguments, (first, second), strict=False):
        array.fill(getattr(np.iinfo(array.dtype), end))
    return arguments


def name_of(device):
    return device.isa + "-dot" * device.dot_product


@pytest.mark.seeds(one_in=2)
def test_no_kernel_is_wrong(seed):
    rng, shape = random.Random(seed), {}
    script, oracle = random_product(rng, shape)
    analysis, device = analysis_of(script, **shape), rng.choice(DEVICES)
    hint = any_hint(rng, analysis, device) if quantized_products(analysis) else pytest.fail(script)
    print(script, shape, name_of(device), hint)
    kernel = compiled(analysis, hint, device)
    for sizes in (analysis.sizes, {symbol: rng.choice(SIZES) for symbol in analysis.sizes}):
        arguments = arguments_of(analysis, sizes, seed)
        assert_close(CpuRunner().run(kernel, arguments)[-1], oracle(*widened(arguments)))


EXTREME = {
    "u8s8": lambda: integers(5, 20, 2050, ("uint8", "int8")),
    "u8u8": lambda: integers(5, 20, 2050, ("uint8", "uint8"), True, ("one", "each")),
    "s8s8": lambda: integers(5, 20, 2052, ("int8", "int8"), True),
    "w4a8": lambda: grouped(5, 20, 512, 256, form="two sums"),
}


@pytest.mark.every(4)
@pytest.mark.parametrize("device", DEVICES, ids=name_of)
@pytest.mark.parametrize("product", EXTREME)
def test_nothing_saturates_at_the_extremes(product, device):
    script, oracle = EXTREME[product]()
    kernel = compiled(analysis := analysis_of(script), hint_for(device), device)
    for ends in (("max", "min"), ("min", "max"), ("max", "max"), ("min", "min")):
        arguments = extremes(analysis, *ends)
        got = CpuRunner().run(kernel, arguments)[-1]
        np.testing.assert_array_equal(got, oracle(*widened(arguments)).reshape(got.shape))


@pytest.mark.every(4)
@pytest.mark.parametrize(("cpu", "dot_product"), [("cortex-a76", True), ("cortex-a72", False)])
@pytest.mark.parametrize("product", EXTREME)
def test_aarch64_is_exact_with_sdot_and_without(product, cpu, dot_product, tmp_path):
    script, oracle = EXTREME[product]()
    analysis, device = analysis_of(script), cpu_device(cpu, "neon", 1, dot_product=dot_product)
    func = planning.schedule(analysis, device, hint_for(device)).mod["main"]
    for arguments in (
        extremes(analysis, "max", "min"),
        extremes(analysis, "min", "max"),
        arguments_of(analysis),
    ):
        got, assembly = run_on_aarch64(func, device.target, arguments, tmp_path, cpu)
        np.testing.assert_array_equal(got, oracle(*widened(arguments)).reshape(got.shape))
        assert ("sdot" in assembly) == dot_product


@pytest.mark.seeds(one_in=8)
def test_no_aarch64_kernel_is_wrong(seed, tmp_path):
    rng, shape = random.Random(seed), {}
    script, oracle = random_product(rng, shape)
    analysis, device = (
        analysis_of(script, **shape),
        cpu_device("arm", "neon", 1, dot_product=rng.random() < 0.7),
    )
    func, arguments = (
        planning.schedule(analysis, device, any_hint(rng, analysis, device)).mod["main"],
        arguments_of(analysis),
    )
    assert_close(
        run_on_aarch64(func, device.target, arguments, tmp_path, "cortex-a76")[0], oracle(*widened(arguments))
    )


@pytest.mark.parametrize(("isa", "needs"), [("avx512", "avx512_vnni"), ("avx2", "avx_vnni")])
def test_only_a_kernel_that_uses_vnni_asks_for_it(isa, needs):
    device = cpu_device("x86", isa, 1, dot_product=True)
    for (script, _), uses in ((integers(8, 32, 64), True), (grouped(8, 32, 64), False)):
        func = planning.schedule(analysis_of(script), device, hint_for(device)).mod["main"]
        assert ("vpdpbusd" in source_of(library_of(func, device.target, {}, "main"))) == uses
        assert (needs in requirements_of(target_for(scheduled_script(func), device.target))[1]) == uses


@pytest.mark.parametrize("rows", [1, 4, 100])
@pytest.mark.parametrize("form", ["float", "two sums"])
def test_the_first_pick_keeps_the_weights_narrow_and_stores_no_group_s_sums(rows, form):
    analysis = analysis_of(grouped(rows, 512, 1024, form=form, free=(1, 2))[0])
    hints = [candidate.hint for candidate in planning.plan(analysis, CPU, pack=True).candidates]
    assert hints[0]["rule"] == "cpu_quantized" or (form, rows) == ("float", 100)
    hint = next(hint for hint in hints if hint["rule"] == "cpu_quantized" and hint.get("weight_transform"))
    func = planning.schedule(analysis, CPU, hint).mod["main"]
    assert {"dots", "weights"}.isdisjoint(buffer.name for buffer in touched(func.body))
    codes, scales = packs_of(func)
    assert codes.bytes + scales.bytes <= 1.05 * 512 * (1024 // 2 + 32 * 4)


def test_weights_that_the_function_does_not_list_are_not_packed():
    with pytest.raises(InvalidHint, match="layout_free_buffers"):
        planning.estimate(analysis_of(integers(8, 32, 64)[0]), CPU, hint_for(CPU, weight_transform=1))
