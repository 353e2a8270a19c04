"""A model's scans and top-k are workloads, with their source's meaning."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from tvm import relax, tirx
from tvm.relax import op

import tunery
from tests.support.emulated import analysis_of, run_emulated, top_hint
from tests.support.models import relax_module, run
from tests.support.samples import CPU, arguments_for, call, compiled
from tunery_backends.registry import compile_function
from tunery_core.gpus import catalogue_device
from tunery_models.graph import bindings, op_name
from tunery_models.kernels import kernels_of
from tunery_models.lowering import lower
from tunery_models.scan_kernels import top_k_kernel
from tunery_models.scheduled import with_schedules

A100 = catalogue_device("a100", emulated=True)
CASES = {
    "a sum": (lambda x: op.cumsum(x, -1), lambda x: [x.cumsum(-1)]),
    "an exclusive sum of integers": (
        lambda x: op.cumsum(x, 1, "int64", exclusive=True),
        lambda x: [(x.cumsum(1) - x).astype("int64")],
    ),
    "a flat sum": (op.cumsum, lambda x: [x.cumsum()]),
    "a product": (lambda x: op.cumprod(x, 0), lambda x: [x.cumprod(0)]),
    "the largest": (
        lambda x: op.topk(x, 3, dtype="int64"),
        lambda x: [-np.sort(-x)[..., :3], np.argsort(-x, stable=True)[..., :3]],
    ),
    "the places of the least": (
        lambda x: op.topk(x, 1, 1, "indices", largest=False),
        lambda x: [x.argmin(1, keepdims=True).astype("int32")],
    ),
}


def tied(*shape):
    return np.random.default_rng(0).integers(-3, 4, shape).astype("float32")


@pytest.mark.every(4)
@pytest.mark.parametrize("case", CASES)
def test_it_is_a_workload_that_a_rule_takes(case):
    body, oracle = CASES[case]
    lowered = lower(relax_module(body, x=[4, tirx.Var("n", "int64"), 50]))
    (kernel,) = kernels_of(lowered, {"n": 30})
    for device in (CPU, A100):
        assert top_hint(kernel.script, device, **kernel.shape)["rule"].endswith(("_scan", "_top_k"))
    x = tied(4, 7, 50)
    for got, expected in zip(run(lowered, x), oracle(x), strict=True):
        assert_array_equal(got, expected, strict=True)


@pytest.mark.every(4)
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_a_top_k_orders_nans_extremes_and_ties_as_a_stable_sort_does(dtype, largest):
    x, rng = np.abs(tied(12, 40)).astype(dtype), np.random.default_rng(1)
    for row, special in zip(
        x, [np.nan, np.inf, -np.inf] * 3 if dtype == "float16" else [0, 255] * 4, strict=False
    ):
        row[rng.random(40) < rng.choice([0.1, 0.95])] = special
    values, indices = (
        part[:, :6].numpy() for part in torch.sort(torch.tensor(x), descending=largest, stable=True)
    )
    script = top_k_kernel(x.shape, dtype, 1, 6, largest=largest).with_attr("global_symbol", "main").script()
    analysis = analysis_of(script)
    for kernel in (
        lambda own: call(compile_function(analysis.func, CPU.target), own),
        lambda own: call(compiled(analysis, top_hint(script, CPU, "cpu_top_k")), own),
        lambda own: run_emulated(script, A100, top_hint(script, A100, "cuda_top_k"), own),
    ):
        kernel(arguments := [x, *arguments_for(analysis.func)[1:]])
        assert_array_equal(arguments[1], values)
        assert_array_equal(arguments[2], indices)


@pytest.mark.thorough
def test_a_top_k_of_too_few_keys_raises():
    mod = relax_module(lambda x: op.topk(x, 4), x=[2, tirx.Var("n", "int64")])
    tuned = tunery.tune_module(mod, "cpu", trials=1, shape={"n": 50})
    assert run(tuned, tied(2, 4), target=tuned.attrs["target"])[0].shape == (2, 4)
    with pytest.raises(IndexError):
        run(tuned, tied(2, 3), target=tuned.attrs["target"])


def sampling(x):
    best = relax.BlockBuilder.current().emit(op.topk(op.exp(x), 5))
    return relax.Tuple([op.cumsum(best[0], -1), best[1]])


def test_without_a_result_a_gpu_keeps_the_parallel_kernels_of_tvm():
    mod = with_schedules(lower(relax_module(sampling, x=[2, 300])), {}, A100.target)
    assert {"topk", "cumsum"} <= {op_name(binding.value) for binding in bindings(mod["main"])}


@pytest.mark.thorough
def test_a_model_of_pytorch_has_them_tuned(capsys):
    class Sampler(torch.nn.Module):
        def forward(self, x):
            chances, words = x.softmax(-1).topk(5)
            return chances.cumsum(-1), words, (x > 0).cumsum(0), x.cumprod(0)

    x = torch.randn(3, 200, generator=torch.Generator().manual_seed(0))
    tuned = tunery.tune_module(torch.export.export(Sampler(), (x,)), "cpu", trials=1)
    assert "left as it was" not in capsys.readouterr().err
    for got, expected in zip(run(tuned, x.numpy(), target=tuned.attrs["target"]), Sampler()(x), strict=True):
        np.testing.assert_allclose(got, expected.numpy(), rtol=1e-5, strict=True)
