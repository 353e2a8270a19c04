"""On a CPU, kernels read the inputs where they lie, and outputs that have passed are known again."""

import numpy as np
import pytest

from tests.support.samples import CPU, analysis_of, compile_script, function
from tunery_core.errors import WrongResult
from tunery_worker.verify.inputs import Parameter, Recipe, make_inputs
from tunery_worker.verify.verifier import Verifier


def script(*lines):
    body = "for i in range(100):\n" + "\n".join("    " + line for line in lines)
    return function('x: T.Buffer((100,), "float32"), y: T.Buffer((100,), "float32")', body)


@pytest.mark.parametrize(
    ("lines", "fault"),
    [
        (["y[i] = x[i] * T.float32(2)", "x[i] = x[0]"], "changed its input p0"),
        (["x[i] = T.float32(0)", "y[i + 1] = x[i]"], "wrote outside parameter 1"),
        (["if i != 7:", "    y[i] = x[i] * T.float32(2)"], r"p1\[7\] was never written"),
    ],
)
def test_a_bad_kernel_is_caught_after_a_good_one_and_spoils_nothing_for_the_next(lines, fault):
    doubling = script("y[i] = x[i] * T.float32(2)")
    verifier = Verifier(analysis_of(doubling), CPU)
    good, bad = (compile_script(text, CPU.target) for text in (doubling, script(*lines)))
    case = verifier.cases().for_all[0]
    verifier.check(good, case)
    with pytest.raises(WrongResult, match=fault):
        verifier.check(bad, case)
    verifier.check(good, case)
    assert verifier.timing_inputs()[0].ctypes.data % 64 == 16


def test_a_large_input_has_no_period():
    large = Parameter(dtype="float32", shape=(2100, 4096), seeded=True)
    (x,) = make_inputs(Recipe(parameters=(large,), divides=False, packed=False, headroom=8), "random")
    assert x.std() == pytest.approx(1, abs=0.01) and len(np.unique(x[:, 0])) > 2090
    for shift in (1, 4096, 65_537, 1 << 22):
        assert (x.reshape(-1)[shift:] == x.reshape(-1)[:-shift]).mean() < 1e-4


def test_large_cases_make_room_for_the_finals_and_come_back_when_asked_for(monkeypatch):
    monkeypatch.setattr("tunery_worker.verify.judge._LARGE_BYTES", 0)
    doubling = script("y[i] = x[i] * T.float32(2)")
    verifier = Verifier(analysis_of(doubling), CPU)
    (timed, second, _), further = verifier.cases().for_all, verifier.cases().for_finalists[0]
    kept, dropped = verifier.answer(timed), verifier.answer(second)
    verifier.check(compile_script(doubling, CPU.target), further)
    assert verifier.answer(timed) is kept and verifier.answer(second) is not dropped
    np.testing.assert_array_equal(verifier.answer(second).outputs[1].values, dropped.outputs[1].values)
