"""A model's weights are packed once, as it is built."""

import runpy

import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_allclose
from tvm import relax, tirx
from tvm.relax import op

import tunery
from tests.client.models.test_quantized import dynamic, in_blocks
from tests.support.models import OnnxGraph, constant_bytes, onnx_runtime, relax_module, run
from tests.support.samples import analysis_of
from tunery_core.devices import cpu_device
from tunery_core.script.parse import parse
from tunery_models.graph import bindings, op_name
from tunery_models.kernels import kernels_of
from tunery_models.lowering import lower
from tunery_models.onnx.file import load_onnx
from tunery_rules import planning

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def marks(body, **inputs):
    """For each kernel, the positions that may be packed."""
    kernels = kernels_of(lower(relax_module(body, **inputs)), {}, pack=True)
    return [list(parse(k.packable).attrs["layout_free_buffers"]) if k.packable else [] for k in kernels]


def looked_up(mod, **options):
    reports = []
    return tunery.apply_best("cpu", report=reports.append, **options)(mod), reports[0]


def test_only_a_products_constants_are_marked_and_only_if_no_copy_would_stay():
    w, other, bias = relax.const(normal(8, 8)), relax.const(normal(8, 8)), relax.const(normal(8))
    assert marks(lambda x: op.matmul(x, w) + bias, x=[4, 8]) == [[1]]
    assert marks(lambda x: op.matmul(op.matmul(op.matmul(x, w), other), w), x=[4, 8]) == [[1]]
    assert marks(lambda x, y: op.matmul(op.matmul(x, w), y), x=[4, 8], y=[8, 8]) == [[]]
    assert marks(lambda x, y: relax.Tuple([op.matmul(x, w), op.matmul(y, w)]), x=[4, 8], y=[5, 8]) == [[], []]
    assert marks(lambda x: relax.Tuple([op.matmul(x, w), w]), x=[4, 8]) == [[]]
    assert marks(lambda x: op.nn.layer_norm(x, bias, bias, -1), x=[4, 8]) == [[]]


@pytest.mark.thorough
def test_a_module_keeps_only_the_packed_forms_at_every_size():
    n, weights = tirx.Var("n", "int64"), [normal(192, 192) / 14 for _ in range(2)]
    first, second = map(relax.const, weights)
    mod = relax_module(lambda x: op.matmul(op.matmul(op.matmul(x, first), second), first), x=[n, 192])
    (kernel,) = kernels_of(lower(mod), {"n": 48}, pack=True)
    hint = {"rule": "cpu_panels", "block": [48, 96], "step": [4, 8], "vectorize": 4, "rstep": 64}
    hint["weight_transform"] = 1
    assert tunery.tune(kernel.packable, "cpu", shape=kernel.shape, hints=[hint]).packing

    applied, report = looked_up(mod, shape={"n": 48})
    calls = [b.value for b in bindings(applied["main"]) if op_name(b.value) == "call_tir"]
    assert not report.misses and [call.args[1].fields[1].ty.ndim for call in calls] == [1, 1, 1]
    assert constant_bytes(applied) < 1.1 * constant_bytes(mod)
    for rows in (48, 5):
        x = normal(rows, 192)
        assert_allclose(run(applied, x)[0], x @ weights[0] @ weights[1] @ weights[0], atol=1e-4)
    assert tvm_ffi.structural_equal(looked_up(applied, shape={"n": 48})[0]["main"].ty, applied["main"].ty)


def test_a_result_for_the_kernel_without_its_marks_is_still_applied():
    """The first release marked nothing."""
    x, w = normal(12, 44), normal(44, 28)
    mod = relax_module(lambda x: op.matmul(x, relax.const(w)), x=[12, 44])
    (kernel,) = kernels_of(lower(mod), {}, pack=True)
    stored = tunery.tune(kernel.script, "cpu", trials=1)
    applied, report = looked_up(mod)
    assert kernel.packable and report.kernels[0].result.id == stored.id
    assert_allclose(run(applied, x)[0], x @ w, atol=1e-4)


@pytest.mark.thorough
def test_a_tuned_model_also_serves_one_that_has_its_weights_as_parameters():
    reports, bound = [], relax_module(lambda x: op.matmul(x, relax.const(normal(60, 36))), x=[20, 60])
    tuned = [tunery.tune_module(bound, "cpu", trials=1, report=reports.append) for _ in range(2)]
    assert [report.trials for report in reports] == [2, 0]
    assert tvm_ffi.structural_equal(*tuned) and tvm_ffi.structural_equal(looked_up(bound)[0], tuned[0])
    assert not looked_up(relax_module(op.matmul, x=[20, 60], w=[60, 36]))[1].misses


@pytest.mark.parametrize("l2_kib", [512, 1024])
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_decoding_the_weights_at_each_call_is_not_the_first_pick(isa, l2_kib, tmp_path):
    g = OnnxGraph(x=("float32", [16, 512]))
    model = load_onnx(g.save(tmp_path / "m.onnx", in_blocks(g, "x", 512, 1024, accuracy_level=0)), {})
    (kernel,) = kernels_of(lower(model.module), {}, pack=True)
    device = cpu_device("Test", isa, 2, l2_bytes=l2_kib << 10)
    first = planning.plan(analysis_of(kernel.packable), device, pack=True).candidates[0].hint
    assert first["rule"] == "cpu_quantized" and first["weight_transform"] == 1


@pytest.mark.thorough
def test_a_quantised_models_library_is_as_small_as_the_model(tmp_path):
    g = OnnxGraph(x=("float32", [16, 512]))
    products = dynamic(g, "x", 512, 1024), *(in_blocks(g, "x", 512, 1024, accuracy_level=n) for n in (0, 4))
    path, reports = g.save(tmp_path / "m.onnx", *products), []
    tuned = tunery.tune_module(load_onnx(path, {}), "cpu", trials=1, report=reports.append)
    results = [kernel.result for kernel in reports[0].kernels if "matmul" in kernel.name]
    assert [result.rule for result in results] == ["cpu_quantized"] * 3 and any(r.packing for r in results)
    tvm.compile(tuned, "llvm")
    if tuned.attrs["target"].attrs["mcpu"] != "generic":
        with pytest.raises(Exception, match="build it for its own"):
            tvm.compile(tuned, tvm.target.Target({"kind": "llvm", "mcpu": "generic"}))
    loader, x = tunery.save_module(tuned, tmp_path / "out", "m"), normal(16, 512)
    assert (tmp_path / "out" / "libm.so").stat().st_size < 1.2 * path.stat().st_size
    # Without VNNI, ONNX Runtime's own product of bytes saturates.
    for got, want in list(zip(runpy.run_path(str(loader))["run"](x), onnx_runtime(path, x=x), strict=True))[
        1:
    ]:
        assert_allclose(got, want, atol=2e-3)
