"""Jobs of planted GPU kernels: in the emulator, on the stand-in for the driver, and on any real GPU."""

import pytest

from tests.support import planted_gpu, standin
from tests.support.planted_gpu import hint
from tests.support.samples import CPU
from tests.support.standin.handwritten import card_or_skip
from tests.support.standin.processes import passed
from tests.support.tuner import tuner
from tunery_core.gpus import card_device, catalogue_device


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    with tuner(planted_gpu, tmp_path_factory.mktemp("emulated"), CPU) as tune:
        yield lambda name, *hints: tune(catalogue_device(name, emulated=True), *hints)


def assert_lost(trials, expected):
    by_kernel = {trial.hint["kernel"]: trial for trial in trials}
    for kernel, (status, cause) in expected.items():
        lost = by_kernel[kernel]
        assert lost.status == status and cause in lost.message and "\n" not in lost.message, lost


@pytest.mark.thorough
def test_emulated_candidates_lose_with_their_cause_and_the_job_succeeds(emulate):
    expected = {
        "wrong_value": ("wrong_result", "on random inputs, p1[0] is"),
        "wild_write": ("wrong_result", "the emulator found a fault: out of bounds"),
        "race": ("wrong_result", "the emulator found a fault: race"),
        "unknown_to_the_emulator": ("build_error", "the emulator can't compile"),
        "unknown_to_nvrtc": ("build_error", "NVRTC"),
        "too_much_shared": ("invalid", "needs 81920 B of shared memory; t4-emulated has 65536 B"),
    }
    job, trials, _ = emulate("t4", *map(hint, expected), hint("staged", 9))
    assert_lost(trials, expected)
    assert (job.best.hint, job.best.verified_on, job.best.latency_ms) == (hint("staged", 9), "emulator", None)
    assert (trials[-1].resources.shared_bytes, trials[-1].facts) == (4096, {"stages": [1, "x"]})
    assert trials[0].facts is None


def test_the_lowest_estimate_without_spills_wins_and_stays_the_best(emulate):
    job, trials, _ = emulate("a100", hint("spills", 1), hint("added", 3), hint("sound", 2))
    assert [(t.status, t.resources.spill_bytes > 0) for t in trials] == [("ok", True), *[("ok", False)] * 2]
    assert (job.best.hint, job.best.estimated_ms) == (hint("sound", 2), pytest.approx(0.002))
    worse, _, best = emulate("a100", hint("spills", 1))
    assert (worse.best.hint, best.id) == (hint("spills", 1), job.best.id)
    assert emulate("a100", hint("added", 1))[2].hint == hint("added", 1)


def test_a_finalist_that_fails_takes_its_twin_with_it(emulate):
    job, trials, _ = emulate(
        "h100", hint("wrong_when_large", 1), hint("wrong_when_large", 2), hint("sound", 3)
    )
    assert [trial.status for trial in trials] == ["wrong_result", "wrong_result", "ok"]
    assert "on large inputs" in trials[1].message and job.best.hint == hint("sound", 3)


class TestOnACard:
    def test_a_bad_kernel_spoils_no_other_trial_and_the_same_code_is_timed_once(self, tmp_path):
        card = card_or_skip()
        device = card_device(card.gpu)
        hints = [*map(hint, ("wild_write", "sound", "hang", "added", "wrong_value")), hint("sound", 2)]
        with tuner(planted_gpu, tmp_path, device, card.uuid) as tune:
            job, trials, _ = tune(device, *hints)
        expected = {
            # By where the address falls, a card says ILLEGAL_ADDRESS or INVALID_ADDRESS_SPACE.
            "wild_write": ("crashed", "_ADDRESS"),
            "hang": ("timeout", "running did not finish"),
            "wrong_value": ("wrong_result", "on random inputs"),
        }
        assert_lost(trials, expected)
        _, sound, _, added, _, twin = trials
        assert sound.latency_ms > 0 and added.latency_ms > 0 and sound.code != added.code
        assert (twin.code, twin.timings_ms) == (sound.code, sound.timings_ms)
        assert twin.message == f"the same code as trial {sound.id}"
        assert {"nvrtc", "driver"} <= sound.versions.keys() and sound.resources.registers > 0
        assert (job.best.verified_on, job.best.device) == ("device", device.name) and job.best.latency_ms > 0


@pytest.mark.thorough
def test_on_the_stand_in(tmp_path):
    assert passed(f"{__file__}::TestOnACard", standin.environment(tmp_path)) == 1
