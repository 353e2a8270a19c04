"""Packed weights, from a job to a built kernel: in the emulator, on the stand-in, and on any real GPU."""

import numpy as np
import pytest

import tunery
from tests.support import planted_packing, standin
from tests.support.dlpack import DeviceArray
from tests.support.planted_packing import HINT
from tests.support.samples import CPU, assert_close
from tests.support.standin.handwritten import card_or_skip
from tests.support.standin.processes import passed
from tests.support.tuner import tuner
from tunery_backends.cuda.runner import CudaRunner
from tunery_backends.registry import compile_function
from tunery_core.cuda.launcher import Launcher
from tunery_core.cuda.lowering import lower
from tunery_core.gpus import card_device, catalogue_device
from tunery_core.script.parse import parse
from tunery_emulator import emulate

A100 = catalogue_device("a100", emulated=True)
X, W, B = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((5, 32), (4, 8), 32))
EXPECTED = X.astype(np.float64) * W.ravel() + B


def result_of(job):
    return tunery.Result.model_validate(dict(job.best))


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    with tuner(planted_packing, tmp_path_factory.mktemp("packed"), CPU, n0=3) as tune:
        yield tune


@pytest.fixture(scope="module")
def searches(tune):
    """Without `pack`, with it, and without it again."""
    return [tune(A100, pack=pack) for pack in (False, True, False)]


@pytest.fixture(scope="module")
def result(searches):
    return result_of(searches[1][0])


def assert_both_builds_are_right(result):
    out = np.zeros_like(X)
    result.build()(X, W, B, out)
    assert_close(out, EXPECTED)
    kernel = result.build(packed=True)
    arguments = [kernel.pack(position, array) for position, array in enumerate((X, W, B))]
    # Twice, since a call must leave the packed arrays as they were.
    for out in np.zeros((2, *X.shape), np.float32):
        kernel(*arguments, out)
        assert_close(out, EXPECTED)
    return arguments


@pytest.mark.thorough
def test_only_a_job_that_asks_for_packing_tries_it_or_is_answered_with_it(tune, searches):
    (plain, plain_trials, _), (packed, _, packed_best), (again, _, plain_best) = searches
    assert "planted" not in {trial.rule for trial in plain_trials} and plain.best.packing is None
    assert (packed.cached, packed.best.hint, packed_best) == (False, HINT, packed.best)
    assert again.cached and again.best == plain_best == plain.best
    assert "did not ask for `pack`" in tune(A100, HINT)[0].error


def test_one_build_takes_the_original_layouts_and_the_other_the_packed(result):
    x, w, b = assert_both_builds_are_right(result)
    assert x is X and (w[:32] == W.T.ravel()).all() and (b[:32] == B[::-1]).all()


def test_a_result_that_packs_nothing_serves_the_same_code(searches):
    arguments = assert_both_builds_are_right(result_of(searches[0][0]))
    assert arguments[1] is W


def test_the_packing_functions_stand_alone(result):
    assert sorted(result.packing) == [1, 2]
    lowered, arguments = lower(parse(result.packing[1]), result.target, {}), [W, np.zeros(32, np.float32)]
    emulate(lowered.source, lowered.program(arguments), arguments)
    assert (arguments[1] == W.T.ravel()).all()


def test_the_wrong_layout_is_refused(result):
    kernel = result.build(packed=True)
    assert (kernel.packs[1].length, kernel.packs[1].dtype) == (kernel.pack(1, W).size, "float32")
    with pytest.raises(tunery.BadInput, match=r"argument 1 .*must have 1 dimensions"):
        kernel(X, W, B, np.zeros_like(X))
    with pytest.raises(tunery.BadInput, match=r"packing parameter 1: .* must have the shape \(4, 8\)"):
        kernel.pack(1, W.reshape(8, 4))
    with pytest.raises(tunery.BadInput, match="none at 4"):
        kernel.pack(4, W)


class TestOnACard:
    def test_both_builds_run_there_and_arrays_are_packed_in_place(self, tmp_path):
        card = card_or_skip()
        with tuner(planted_packing, tmp_path, card_device(card.gpu), card.uuid, n0=3) as tune:
            result = result_of(tune(card_device(card.gpu), HINT, pack=True)[0])
        assert result.latency_ms > 0
        assert_both_builds_are_right(result)
        kernel, out = result.build(packed=True), DeviceArray(np.zeros_like(X))
        w, b = (
            kernel.pack(p, DeviceArray(a), DeviceArray(np.zeros(kernel.packs[p].length, a.dtype)))
            for p, a in ((1, W), (2, B))
        )
        kernel(DeviceArray(X), w, b, out)
        assert_close(out.numpy(), EXPECTED)

    def test_the_packers_run_once_and_are_not_timed(self, monkeypatch):
        target, queued, queue = card_device(card_or_skip().gpu).target, [], Launcher.on_device
        module, runner = compile_function(planted_packing.scheduled(), target), CudaRunner()
        arguments = [X, W, B, np.zeros_like(X)]
        runner.run(module, arguments)

        def noted(launcher, program, pointers):
            queued.extend(launch.kernel for launch in program.launches)
            queue(launcher, program, pointers)

        monkeypatch.setattr(Launcher, "on_device", noted)
        assert runner.timer(module)(2) > 0
        counts = [queued.count(launch.kernel) for launch in module.program(arguments).launches]
        assert counts[:2] == [1, 1] and min(counts[2:]) >= 4


@pytest.mark.thorough
def test_on_the_stand_in(tmp_path):
    assert passed(f"{__file__}::TestOnACard", standin.environment(tmp_path)) == 2
