"""Random updates, with duplicates, give the very bits of their own loops."""

import numpy as np
import pytest

from tests.support.emulated import lowered, run_lowered
from tests.support.samples import CPU, analysis_of, call, compile_script, compiled, workload
from tests.support.updates import KINDS, random_case
from tunery_core.gpus import catalogue_device
from tunery_rules import planning

A100 = catalogue_device("a100")


def assert_same_as_the_script(case, run):
    """At the size that it was scheduled for, and where that is symbolic at a small and a large one too."""
    plain = compile_script(workload(case.script, **case.shape).script, CPU.target)
    for sizes in [{}, *([{"N": 3}, {"N": 150}] * ("N" in case.shape))]:
        expected = case.arguments(**sizes)
        run(got := [array.copy() for array in expected])
        call(plain, expected)
        for own, right in zip(got, expected, strict=True):
            np.testing.assert_array_equal(own.astype(np.float64), right.astype(np.float64), case.script)


def hints_for(case, device, rule, *fields):
    """The first pick, and a random hint for each value of the fields."""
    analysis = analysis_of(case.script, **case.shape)
    plan = planning.plan(analysis, device)
    hints = [c.hint for c in plan.candidates if c.hint["rule"] == rule]
    assert hints, (plan.not_applicable, case.script)
    assert not plan.candidates[0].hint["rule"].endswith("general"), case.script
    others = {tuple(map(hints[at].get, fields)): hints[at] for at in case.rng.permutation(len(hints))}
    return analysis, [hints[0], *(hint for hint in others.values() if hint != hints[0])]


def check_on_cpu(case):
    analysis, hints = hints_for(case, CPU, "cpu_update", "parallel")
    for module in (compiled(analysis, hint) for hint in hints):
        assert_same_as_the_script(case, lambda arrays, module=module: call(module, arrays))


def check_in_the_emulator(case):
    for hint in hints_for(case, A100, "cuda_update", "duplicates", "segments")[1]:
        kernel = lowered(case.script, A100, hint, **case.shape)
        assert_same_as_the_script(case, lambda arrays, kernel=kernel: run_lowered(kernel, A100, arrays))


@pytest.mark.seeds(one_in=8)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.every(5)
def test_on_the_cpu(kind, seed):
    check_on_cpu(random_case(kind, seed))


@pytest.mark.seeds(one_in=8)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.every(13, rest=2)
def test_in_the_emulator(kind, seed):
    check_in_the_emulator(random_case(kind, seed))
