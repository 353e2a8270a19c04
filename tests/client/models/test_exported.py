"""What an exported program's Relax module holds, and what it leaves alone."""

import contextlib
import runpy

import numpy as np
import pytest
import torch
import tvm
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from tvm import relax

import tunery
from tests.client.models.test_pytorch import Calling, exported, normal
from tests.support.emulated import run_lowered
from tests.support.models import checked, constant_bytes
from tunery.pytorch import graphs
from tunery.pytorch.kernels import Found
from tunery_backends.cuda.shipping import gpu_sources
from tunery_core.arrays import as_array
from tunery_core.cuda.lowering import lower as lower_for_cuda
from tunery_core.gpus import catalogue_device
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_models.kernels import kernels_of
from tunery_models.lowering import lower
from tunery_models.pytorch.source import TorchSource
from tunery_models.scheduled import with_schedules


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Embedding(96, 64), nn.Linear(64, 64)
        self.head = nn.Linear(64, 96, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.inner(self.table(ids)).relu()) + self.table.weight.flatten()[ids][..., None]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.heads(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).softmax(-1).topk(2)[0]


def keys_of(kernels):
    return {read(prepare(kernel.script), kernel.shape)[0].key for kernel in kernels}


def exported_keys(program):
    return keys_of(kernels_of(lower(TorchSource.of(program).module), {}))


def assert_right_at(model, function, *inputs):
    outputs = model.run("main", [as_array(x) for x in inputs])
    for got, expected in zip(outputs, function(*inputs), strict=True):
        assert_array_equal(got, as_array(expected), strict=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "make",
    [
        lambda: (Tied(), torch.arange(10).view(2, 5)),
        lambda: (Attending(), normal(2, 6, 16)),
        lambda: (nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)), normal(2, 3, 8, 8)),
    ],
)
def test_its_kernels_are_those_of_torch_compile(make, monkeypatch):
    def find(kernels, *_):
        compiled.extend(kernels)
        return Found(tunery.ModelReport(()), {}, {})

    (model, x), compiled = make(), []
    monkeypatch.setattr(graphs, "find", find)
    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(model.eval(), backend="tunery", options={"emulate": True})(x)
    assert exported_keys(torch.export.export(model, (x,))) == keys_of(compiled)


@pytest.mark.thorough
def test_a_loaded_program_is_tuned_and_saved_with_each_weight_once(tmp_path):
    model, ids = Tied(), torch.arange(24).view(2, 12)
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "tied.pt2")
    tuned = tunery.tune_module(torch.export.load(tmp_path / "tied.pt2"), "cpu", trials=1)
    assert constant_bytes(tuned) == sum(weight.nbytes for weight in model.parameters())
    (got,) = runpy.run_path(tunery.save_module(tuned, tmp_path / "saved"))["run"](ids.numpy())
    assert_allclose(got, model(ids).detach(), atol=1e-4)


@pytest.mark.thorough
def test_an_update_changes_no_input_no_constant_and_no_other_copy():
    def updates(x, places):
        counts = torch.zeros(x.shape[1]).index_add(0, places[0], x[0])
        return x.scatter(1, places, 7.0), x.scatter_add(1, places, x * x.shape[1]), counts

    program = exported(updates, normal(1, 6), torch.arange(6)[None], dynamic=True)
    for mod in lower(TorchSource.of(program).module), tunery.tune_module(program, "cpu", trials=1):
        machine, x = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu()), normal(1, 9).round()
        given = tvm.runtime.tensor(x.numpy())
        places = [torch.arange(9)[None] // n for n in (2, 4)]
        runs = [machine["main"](given, tvm.runtime.tensor(own.numpy())) for own in places]
        for own, outputs in zip(places, runs, strict=True):
            for got, expected in zip(outputs, updates(x, own), strict=True):
                assert_array_equal(got.numpy(), expected)
        assert_array_equal(given.numpy(), x)


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_examples_need_no_data_and_no_card(device):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x) + torch.ones(8, device=x.device)

    with torch._subclasses.FakeTensorMode() if device == "cuda" else contextlib.nullcontext():
        example = torch.empty(1, 2, 6, 8, device=device)
    program, x = exported(attend, example), normal(1, 2, 6, 8)
    assert_allclose(checked(program).unscheduled.run("main", [x.numpy()])[0], attend(x), atol=1e-5)
    assert exported_keys(program) == exported_keys(exported(attend, x))
    assert program.graph.find_nodes(op="placeholder")[0].meta["val"].device.type == device


@pytest.mark.thorough
def test_a_gpu_runs_an_update_a_scan_and_a_top_k_that_have_no_result():
    def irregular(x, places):
        return x.scatter_add(1, places, x * 2).cumsum(1).topk(3)

    device, x = catalogue_device("a100", emulated=True), normal(2, 40).round()
    lowered = lower(TorchSource.of(exported(irregular, x, torch.zeros(2, 3).long())).module)
    mod = with_schedules(lowered, {}, device.target)
    source = "".join(gpu_sources(relax.build(mod, mod.attrs["target"]).mod))
    assert all(f"{name}_kernel" in source for name in ("scatter_add", "scan", "top_k"))
    sums = np.zeros((2, 40), "float32")
    scan = lower_for_cuda(mod["fused_scan"].with_attr("global_symbol", "main"), device.target, {})
    run_lowered(scan, device, [x.numpy(), sums])
    assert_array_equal(sums, x.cumsum(1))


def test_weights_without_data_are_refused():
    program = torch.export.export(nn.Linear(2, 2, device="meta"), (torch.empty(2, device="meta"),))
    with pytest.raises(tunery.BadInput, match="its weight weight holds no data"):
        tunery.tune_module(program, "cpu")


@pytest.mark.thorough
def test_branches_may_nest_and_take_weights_and_dynamic_sizes():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor([[2.0], [3.0]]), requires_grad=False)

        def inner(self, x):
            return torch.cond(x[0, :1] > 2, lambda x: x * self.gain, lambda x: x + x.shape[1], (x,))

        def forward(self, x):
            y = torch.cond(x.sum() > 0, self.inner, torch.neg, (x + 1,))
            return y, torch.cond(x.shape[1] > 4, lambda a, b: a - b, lambda a, b: a + b, (y, x))

    model = Branching()
    program = torch.export.export(model, (normal(2, 6),), dynamic_shapes=[{1: torch.export.Dim.AUTO}])
    built = checked(program).unscheduled
    for length, fill in (5, -1.0), (3, 0.5), (5, 4.0):
        assert_right_at(built, model, torch.full((2, length), fill))


@pytest.mark.thorough
def test_a_size_may_be_a_multiple_of_one_that_no_input_has():
    def pairs(x):
        return (x.view(-1, 2).amax(1),)

    shapes = [{0: 2 * torch.export.Dim("n", max=50)}]
    built = checked(torch.export.export(Calling(pairs), (normal(8),), dynamic_shapes=shapes)).unscheduled
    assert_right_at(built, pairs, normal(14))
    for length in (7, 102):
        with pytest.raises(RuntimeError, match="exported only for sizes"):
            built.run("main", [normal(length).numpy()])


@pytest.mark.every(4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8])
def test_a_long_sort_orders_nans_zeros_and_ties_as_pytorch_does(dtype):
    def sorts(x):
        return *x.sort(stable=True), *x.T.sort(dim=0, descending=True, stable=True), x.topk(260)[0]

    model = checked(exported(sorts, normal(2, 300).to(dtype), dynamic=True)).unscheduled
    x = (normal(2, 333) * 3).round()
    if dtype.is_floating_point:
        x[:, ::7], x[:, 1::9], x[:, 2::11], x[:, 3::13] = torch.nan, torch.inf, -torch.inf, -torch.nan
    x = x.to(dtype) if dtype.is_floating_point else x.long().to(dtype)
    for got, expected in zip(model.run("main", [as_array(x)]), sorts(x), strict=True):
        assert_array_equal(got.astype(float), expected.double())


@pytest.mark.thorough
def test_an_output_may_be_an_input_empty_a_size_or_there_twice():
    def outputs(x):
        return x, x[:0], *[x * 2] * 2, x.shape[1] * 2, x.sum().round(), True

    model = checked(exported(outputs, normal(2, 6), dynamic=True)).unscheduled
    assert_right_at(model, outputs, normal(2, 9))
