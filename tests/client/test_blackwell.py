"""Blackwell's cards have no wgmma, and are tuned with mma.sync."""

import pytest

import tunery
from tests.support.emulated import top_hint
from tests.support.oracles import ORACLES
from tests.support.samples import ROOT, analysis_of, arguments_for, assert_close, sample, widened
from tests.support.sass import opcodes
from tunery_core.cuda.nvrtc import compile_source
from tunery_core.gpus import catalogue_device


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_HOME", str(tmp_path_factory.mktemp("blackwell")))
        return tunery.Client()


@pytest.mark.parametrize(
    ("gpu", "arch", "name", "instruction"),
    [("b200", "sm_100", "matmul_f16_nt", "HMMA"), ("rtx5090", "sm_120", "matmul_int8", "IMMA")],
)
@pytest.mark.thorough
def test_the_first_pick_for_a_large_product_is_right_for_a_small_one(client, gpu, arch, name, instruction):
    hint = top_hint((ROOT / f"benchmarks/workloads/{name}.py").read_text(), catalogue_device(gpu))
    assert hint["rule"] == "cuda_mma"
    result = client.tune(sample(name), gpu, emulate=True, hints=[hint])
    assert (result.device, result.target["arch"], result.verified_on) == (f"{gpu}-emulated", arch, "emulator")
    assert opcodes(compile_source(result.source, arch))[instruction]
    arguments = arguments_for(analysis_of(sample(name)).func)
    expected = ORACLES[name](*widened(arguments))
    result.build()(*arguments)
    assert_close(arguments[-1], expected)
