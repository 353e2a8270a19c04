"""Random spellings, shapes, dtypes and hints: a scan or a top-k gives what its script does as it stands.

A longer run: pytest tests/scheduler_rules/test_scans_and_top_k.py --cases 400
"""

import random

import numpy as np
import pytest

from tests.scheduler_rules import scans, top_ks
from tests.support.emulated import analysis_of, lowered, run_lowered
from tests.support.samples import CPU, arguments_for, call, compiled
from tunery_backends.cuda.compiler import compile_lowered
from tunery_backends.registry import compile_function
from tunery_core.gpus import catalogue_device
from tunery_rules import planning
from tunery_rules.hints import InvalidHint
from tunery_worker.verify.emulator import EmulatorRunner
from tunery_worker.verify.verifier import Verifier

A100 = catalogue_device("a100", emulated=True)
FLOATS = ("float32", "float32", "float16", "bfloat16", "float64")
INTEGERS = ("int8", "uint8", "int32", "uint32", "int64")


def drawn_scan(rng, seed):
    spelling, dtype = scans.SPELLINGS[seed % len(scans.SPELLINGS)], rng.choice([*FLOATS, *INTEGERS, "bool"])
    operators = [
        "sum",
        "sum",
        "difference",
        "product",
        "max",
        "min",
        "greater",
        *["xor"] * (dtype in INTEGERS),
    ]
    dtype = "int32" if dtype == "bool" and spelling is scans.by_topi else dtype
    case = scans.Case(
        outer=rng.choice([1, 3, 9]),
        length=rng.choice([3, 7, 33, 100, 700, *["n"] * 2 * (spelling is not scans.by_topi)]),
        inner=rng.choice([1, 1, 5, 40]),
        dtype=dtype,
        source=rng.choice([dtype, dtype, "bool", "float16" if dtype in FLOATS else "uint8"]),
        operator=rng.choice(["or", "xor"] if dtype == "bool" else operators),
        backwards=rng.random() < 0.3,
        rectified=rng.random() < 0.3 and dtype[0] not in "ub" and dtype != "bool",
    )
    return spelling(case), case


def fill_for_a_scan(array, case, numbers):
    """With values whose sums are exact in any order."""
    if array.dtype.kind in "iub":
        array[...] = numbers.integers(0, 2 if array.dtype == bool else 256, array.shape).astype(array.dtype)
    elif case.operator == "product":
        array[...] = numbers.choice([1, -1], array.shape)
    else:
        array[...] = numbers.integers(-1, 2, array.shape)
        if numbers.random() < 0.3:
            array.flat[numbers.integers(0, array.size, 3)] = [np.nan, np.inf, -np.inf]


def drawn_top_k(rng, seed):
    spelling, length = top_ks.SPELLINGS[seed % len(top_ks.SPELLINGS)], rng.choice([9, 40, 130, 700, "n"])
    case = top_ks.Case(
        rows=rng.choice([1, 5, 12]),
        length=length,
        k=rng.choice([2, 2, 3, 8, *[20, 37] * (length in (130, 700) and spelling in top_ks.SPELLINGS[2:])]),
        dtype=rng.choice([*FLOATS, *INTEGERS]),
        test=rng.choice([">", ">", ">=", "<", "<="]),
        index=rng.choice(["int32", "int64"]),
        by_columns=rng.random() < 0.2,
    )
    return spelling(case), case


def fill_for_a_top_k(array, case, numbers):
    """Each row has its own hazard: none, ties, NaNs, infinities, or too few keys that beat the start."""
    for row in array.T if case.by_columns else array:
        hazard = numbers.integers(6)
        row[...] = (
            numbers.integers(0, 5, row.shape) if hazard == 1 else numbers.permutation(row.size) - 9
        ).astype(row.dtype)
        ends = np.iinfo(row.dtype) if row.dtype.kind in "iu" else None
        special = [ends.min, ends.max] if ends else [-np.inf, np.inf, np.nan, -0.0]
        if hazard in (2, 3):
            row[numbers.random(row.size) < (0.1 if hazard == 2 else 0.97)] = special[
                numbers.integers(len(special))
            ]


def hints_for(rng, analysis, device, rule):
    """The first pick, which must be the rule's, and any hint that fits."""
    plan = planning.plan(analysis, device)
    first = plan.candidates[0].hint
    assert first["rule"] == rule, plan.not_applicable.get(rule, first)
    while True:
        if device is A100:
            own = {"thread": 1 << rng.randrange(8), "step": rng.randint(1, 5), "split": 1 << rng.randrange(4)}
        elif rule == "cpu_scan":
            own = rng.choice([{"vectorize": 1 << rng.randrange(5)}, {"rows": rng.choice([2, 3, 8, 16])}])
        else:
            own = {"step": 1 << rng.randrange(7), "vectorize": 1 << rng.randrange(5)}
        own |= {"rule": rule} | ({} if device is A100 else {"parallel": rng.random() < 0.5})
        try:
            planning.estimate(analysis, device, own)
        except InvalidHint:
            continue
        return first, own


def check(seed, device, pattern):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    draw, fill = (drawn_scan, fill_for_a_scan) if pattern == "scan" else (drawn_top_k, fill_for_a_top_k)
    script, case = draw(rng, seed)
    shape = {"n": 150} if case.length == "n" else {}
    print(script, case)
    analysis = analysis_of(script, **shape)
    plain, judge = compile_function(analysis.as_written.func, CPU.target), None
    for hint in hints_for(rng, analysis, device, f"{device.kind}_{pattern}"):
        print(hint)
        kernel = lowered(script, device, hint, **shape) if device is A100 else compiled(analysis, hint)
        if device is A100:
            # A barrier that TVM adds by itself would be missing from a saved library.
            scheduled = planning.schedule(analysis, device, hint).mod["main"].script()
            assert kernel.source.count("__syncthreads") == scheduled.count("tvm_storage_sync")
        for length in (150, 1, 5, 333) if shape else (None, None):
            got = arguments_for(analysis.func, dict.fromkeys(analysis.sizes, length), seed)
            for array in got if pattern == "scan" else got[:1]:
                fill(array, case, numbers)
            expected = [array.copy() for array in got]
            call(plain, expected)
            run_lowered(kernel, device, got) if device is A100 else call(kernel, got)
            # A long count of bools is rounded in a 16-bit float, and the checks below allow for that.
            if not (
                pattern == "scan"
                and case.dtype == "bfloat16"
                and np.abs(expected[1].astype(float)).max() > 255
            ):
                for one, other in zip(got, expected, strict=True):
                    np.testing.assert_array_equal(
                        *(x.astype(float) if x.dtype.kind == "V" else x for x in (one, other))
                    )
        judge = judge or Verifier(analysis, CPU, EmulatorRunner(device.gpu.arch) if device is A100 else None)
        module = compile_lowered(kernel, device.target) if device is A100 else kernel
        for inputs in (judge.cases().for_all[0], *rng.sample(judge.cases().for_finalists, 2)):
            judge.check(module, inputs)


@pytest.mark.seeds(one_in=4)
@pytest.mark.parametrize("pattern", ["scan", "top_k"])
def test_no_cpu_kernel_is_wrong(seed, pattern):
    check(seed, CPU, pattern)


@pytest.mark.thorough
@pytest.mark.seeds(one_in=4)
@pytest.mark.parametrize("pattern", ["scan", "top_k"])
def test_no_gpu_kernel_is_wrong(seed, pattern):
    check(seed, A100, pattern)
