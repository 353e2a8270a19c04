"""`wgmma` on 8-bit floats and integers."""

import dataclasses
import random
import re

import numpy as np
import pytest
from tvm import te

from tests.scheduler_rules.tensor_products import changed_for_wgmma, product, script_of
from tests.scheduler_rules.test_tensor_rules import bench
from tests.scheduler_rules.test_wgmma import H100, TINY
from tests.support.emulated import analysis_of, compiled, lowered, run_lowered, top_hint
from tests.support.samples import CPU, arguments_for, widened
from tests.support.sass import opcodes
from tunery_core.errors import WrongResult
from tunery_rules import planning
from tunery_rules.hints import InvalidHint
from tunery_worker.calls import Case
from tunery_worker.verify.emulator import EmulatorRunner
from tunery_worker.verify.sampled import EmulatedVerifier

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
FLOATS = (E4M3, E4M3, "float32", "float32")
UNSIGNED_BY_SIGNED = ("uint8", "int8", "int32", "int32")
DTYPES = [
    FLOATS,
    (E5M2, E4M3, "float32", "bfloat16"),
    (E4M3, E5M2, "float32", E5M2),
    UNSIGNED_BY_SIGNED,
    ("int8", "int8", "int32", "int8"),
    ("int8", "uint8", "int32", "float32"),
]
SMALL = {"rule": "cuda_wgmma", "block": [64, 32], "warpgroup": [64, 32], "pipeline_stage": 3}
LARGE = {
    "fp8": (lambda: bench("llm/matmul_fp8"), "QGMMA", True),
    "int8": (lambda: bench("matmul_int8"), "IGMMA", True),
    "turned": (lambda: product(512, 1024, 1024, UNSIGNED_BY_SIGNED, flip_b=False)[0], "IGMMA", False),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.thorough
def test_the_top_pick_of_a_large_product_is_wgmma_with_no_spill_or_serialization(name):
    script, instruction, by_tma = LARGE[name]
    binary = compiled(script(), H100, top_hint(script(), H100)).binary
    assert opcodes(binary)[instruction] and bool(opcodes(binary)["UTMALDG"]) == by_tma
    assert [(used.spill_bytes, used.local_bytes) for used in binary.resources.values()] == [(0, 0)]
    assert binary.slowdowns == ()


@pytest.mark.seeds(one_in=4)
def test_ragged_products_of_whole_numbers_are_exact(seed):
    rng = random.Random(seed)
    m, n = (rng.choice([17, 64, 72, 100, 131, 144]) for _ in range(2))
    k, flips = rng.choice([36, 96, 128, 200, 400, 528]), (rng.random() < 0.25, rng.random() < 0.6)
    dtypes, ending = rng.choice(DTYPES), rng.choice(["cast", "bias", "transpose"])
    script, oracle = product(m, n, k, dtypes, rng.choice([1, 2]), *flips, ending)
    analysis, hint = analysis_of(script), SMALL
    for first in [True] + [False] * 5:
        changed = hint | {"use_tma": True} if first else changed_for_wgmma(rng, hint)
        try:
            planning.schedule(analysis, TINY, changed)
        except InvalidHint:
            continue
        hint = changed
    numbers = np.random.default_rng(seed)
    low, high = (-4, 5) if dtypes[2] == "float32" else (-128, 256)
    arguments = [numbers.integers(low, high, a.shape).astype(a.dtype) for a in arguments_for(analysis.func)]
    expected = oracle(*widened(arguments)).astype(dtypes[2]).astype(dtypes[3])
    run_lowered(lowered(script, TINY, hint), TINY, arguments)
    np.testing.assert_array_equal(*widened([arguments[-1], expected]), str(hint))


@pytest.mark.parametrize("along_k", [True, False])
@pytest.mark.every(2)
def test_integers_are_exact_at_the_extremes(along_k):
    script, _ = product(70, 40, 1040, UNSIGNED_BY_SIGNED, flip_b=along_k)
    a, b, _, out = arguments = arguments_for(analysis_of(script).func)
    a[...], b[...] = 255, -128
    report = run_lowered(lowered(script, H100, SMALL | {"use_tma": along_k}), H100, arguments)
    np.testing.assert_array_equal(out, 255 * -128 * 1040)
    assert report.worst_conflict == 1


@pytest.mark.parametrize("along_k", [True, False])
@pytest.mark.thorough
def test_a_gated_product_keeps_its_two_sums_apart(along_k):
    x, k = te.placeholder((70, 272), E4M3), te.reduce_axis((0, 272))
    weights = [te.placeholder((48, 272) if along_k else (272, 48), E5M2) for _ in range(2)]

    def times(w):
        def term(i, j):
            return x[i, k].astype("float32") * (w[j, k] if along_k else w[k, j]).astype("float32")

        return te.compute((70, 48), lambda i, j: te.sum(term(i, j), k))

    gate, up = map(times, weights)
    script = script_of([x, *weights], te.compute((70, 48), lambda i, j: te.max(gate[i, j], 0) * up[i, j]), [])
    rng, like = np.random.default_rng(0), arguments_for(analysis_of(script).func)
    arguments = [rng.integers(-2, 3, array.shape).astype(array.dtype) for array in like]
    kernel = lowered(script, H100, SMALL | {"use_tma": along_k})
    run_lowered(kernel, H100, arguments)
    a, g, u, out = widened(arguments)
    g, u = (g.T, u.T) if along_k else (g, u)
    np.testing.assert_array_equal(out, np.maximum(a @ g, 0) * (a @ u))
    assert len(kernel.program(arguments).launches) == 1


def test_tma_is_refused_for_bytes_that_run_across_k():
    script, _ = product(64, 64, 128, UNSIGNED_BY_SIGNED, flip_b=False)
    with pytest.raises(InvalidHint, match="doesn't run along k, so its bytes must be transposed"):
        planning.schedule(analysis_of(script), H100, SMALL | {"use_tma": True})


@pytest.mark.parametrize("size", [(64, 32), pytest.param((128, 96), marks=pytest.mark.thorough)])
def test_the_checks_catch_fp8_sums_that_are_never_promoted(size):
    script, _ = product(*size, 4096, FLOATS)
    module, case = compiled(script, H100, SMALL | {"use_tma": True}), Case(sizes=(), kind="negative")
    verifier = EmulatedVerifier(analysis_of(script), CPU, EmulatorRunner(90))
    assert verifier.check(module, case) > 0
    # The tensor cores add straight into the total.
    source = re.sub(r"(_00)(?:_anew)?\(\(&\(partial_(sums)\d+", r"\1((&(\g<2>0", module.source)
    source, count = re.subn(r" \+ partial_sums\w*\[\w+\]|tunery_hold_float\(\(&\(partial_.*", "", source)
    assert count == 2
    with pytest.raises(WrongResult, match=r"expected \S+ ± "):
        verifier.check(dataclasses.replace(module, source=source), case)
