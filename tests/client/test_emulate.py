"""Samples, from their scripts to kernels that run in the emulator. `--all-gpus` takes every one."""

import numpy as np
import pytest
import tvm

import tunery
from tests.support.oracles import ORACLES
from tests.support.samples import UNSAMPLED, arguments_for, assert_close, function, paths, sample, widened
from tests.support.sampling import rng_for
from tunery_core.ir import symbols
from tunery_core.wire import percentage

SAMPLES_PER_GPU = 4
CHUNKED_SUM = function(
    "rows: T.handle, sums: T.handle",
    """
b, v, c = T.int64(), T.int64(), T.int64()
x = T.match_buffer(rows, (b, v), "float32")
y = T.match_buffer(sums, (b, c), "float32")
padded = T.sblock_alloc_buffer((b, c, 4096), "float32")
for row, chunk, step in T.grid(b, c, 4096):
    with T.sblock("padded"):
        i, j, k = T.axis.remap("SSS", [row, chunk, step])
        padded[i, j, k] = T.if_then_else(j * 4096 + k < v, x[i, j * 4096 + k], T.float32(0))
for row, chunk, step in T.grid(b, c, 4096):
    with T.sblock("y"):
        i, j, k = T.axis.remap("SSR", [row, chunk, step])
        with T.init():
            y[i, j] = T.float32(0)
        y[i, j] += padded[i, j, k]
""",
)


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        names = [path.stem for path in paths("check", "edge")]
        count = len(names) if metafunc.config.getoption("--all-gpus") else SAMPLES_PER_GPU
        rng = rng_for(metafunc.config, "samples to emulate")
        pairs = [(gpu, name) for gpu in ("t4", "a100", "h100") for name in sorted(rng.sample(names, count))]
        metafunc.parametrize(("gpu", "name"), pairs)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_HOME", str(tmp_path_factory.mktemp("emulate")))
        return tunery.Client()


@pytest.mark.every(6, rest=2)
def test_it_tunes_and_its_kernel_matches_numpy(client, gpu, name, request):
    func = tvm.script.from_source(sample(name))
    options = {"emulate": True, "shape": {symbol.name: 16 for symbol in symbols(func)}}
    result = client.tune(func, gpu, trials=None if request.config.getoption("--all-gpus") else 2, **options)
    assert (result.device, result.verified_on, result.latency_ms) == (f"{gpu}-emulated", "emulator", None)
    assert client.best(func, gpu, **options) == result
    kernel = result.build()
    for size in (16, 1, 53) if symbols(func) else [None]:
        arguments = arguments_for(func, dict.fromkeys(symbols(func), size))
        expected = ORACLES[name](*widened(arguments))
        kernel(*arguments)
        assert_close(arguments[-1], expected)


def test_an_emulated_kernel_takes_tvm_arrays_and_checks_them(client):
    kernel = client.tune(sample("gemv_tiny"), "h100", emulate=True, trials=1).build()
    arguments = arguments_for(tvm.script.from_source(sample("gemv_tiny")))
    tensors = list(map(tvm.runtime.tensor, arguments))
    kernel(*tensors)
    assert_close(tensors[-1].numpy(), ORACLES["gemv_tiny"](*widened(arguments)))
    with pytest.raises(tunery.BadInput, match="must have the shape"):
        kernel(np.tile(arguments[0], 2), *arguments[1:])


@pytest.mark.thorough
def test_a_real_size_is_checked_on_a_sample_and_can_be_saved(client, tmp_path):
    result = client.tune(sample("sum_rows").replace("64", "65536"), "h100", emulate=True, trials=1)
    assert (result.verified_on, result.latency_ms, result.why_unchecked) == ("emulator", None, None)
    assert 0 < result.coverage < 1
    assert f"on a sample, {percentage(result.coverage)} of the output" in result.save(tmp_path).read_text()


def test_what_cannot_be_sampled_is_a_plan_with_the_reason_and_cannot_be_built(client):
    plan = client.tune(UNSAMPLED, "h100", emulate=True, trials=1)
    assert (plan.verified_on, plan.coverage, plan.latency_ms) == (None, None, None) and plan.estimated_ms > 0
    assert "__global__" in plan.source and plan.schedule().mod["main"].params[0].shape[0] == 4096
    with pytest.raises(tunery.Error, match=r"is a plan.* depends on a value that the call computes"):
        plan.build()


@pytest.mark.thorough
def test_a_tiny_shape_is_checked_whole_however_large_its_other_sizes_are(client):
    result = client.tune(CHUNKED_SUM, "h100", emulate=True, trials=1, shape={"b": 1, "v": 100, "c": 1})
    assert (result.verified_on, result.coverage) == ("emulator", 1)


def test_a_hint_that_packs_implies_pack_and_its_kernel_takes_packed_weights(client):
    script, question = sample("conv2d_f16"), {"target": "rtx3090", "emulate": True}
    hint = {"rule": "cuda_mma", "block": [64, 64], "warp": [32, 32], "rstep": 32, "weight_transform": 2}
    result = client.tune(script, hints=[hint], **question)
    assert (client.best(script, **question), client.best(script, pack=True, **question)) == (None, result)
    x, weights, out = arguments = arguments_for(tvm.script.from_source(script))
    expected, kernel = ORACLES["conv2d_f16"](*widened(arguments)), result.build(packed=True)
    kernel(x, kernel.pack(1, weights), out)
    assert_close(out, expected)
    assert list(result.packing) == [1]
