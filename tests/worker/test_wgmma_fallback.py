import pytest

from tests.support import planted_wgmma
from tests.support.samples import CPU
from tests.support.tuner import tuner
from tunery_core.gpus import card_device, catalogue, emulated_device


@pytest.mark.thorough
def test_a_wgmma_kernel_that_fails_costs_a_trial_and_not_the_job(tmp_path):
    # For so small a card this is a large product, and wgmma is the policy's favourite.
    small = catalogue()["h100"].model_copy(
        update={"multiprocessors": 1, "tensor_tflops": 0.03, "fp32_tflops": 0.01}
    )
    with tuner(planted_wgmma, tmp_path, CPU) as tune:
        job, (first, *others), _ = tune(emulated_device(card_device(small)))
    assert (first.hint["rule"], first.status) == ("cuda_wgmma", "wrong_result")
    assert [trial.status for trial in others] == ["ok"]
    assert job.best.hint["rule"] in ("cuda_mma", "cuda_wmma") and job.best.verified_on == "emulator"
