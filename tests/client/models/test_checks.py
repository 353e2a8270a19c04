"""A model is compared with its source: a fault is caught and named, and a right model passes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import relax, tirx
from tvm.relax import op
from tvm.relax.frontend import nn

import tunery
from tests.support.models import OnnxGraph, checked, encoder, onnx_runtime, relax_module, run
from tests.support.samples import ROOT
from tunery.backend import default_backend
from tunery.models.tuning import CheckedModel
from tunery_core.ir import rewrite, same
from tunery_db import models
from tunery_models import constants, layouts, products, scheduled
from tunery_models.checking.comparison import Expectation
from tunery_models.interchange import with_sums_side_by_side
from tunery_models.lowering import lower
from tunery_models.onnx.file import load_onnx
from tunery_models.relax_source import RelaxSource

RNG = np.random.default_rng(0)


def network(path):
    g = OnnxGraph(image=("float32", [1, 3, 8, 8]))
    x = g("Conv", g("Tanh", "image"), g.weights(4, 3, 3, 3), pads=[1] * 4)
    x = g("Relu", g("BatchNormalization", x, *(g.weights(4) for _ in range(3)), g.constant([0.5, 1, 2, 3])))
    x = g("Reshape", g("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]), g.constant([8, 8], "int64"))
    return g.save(path, g("Softmax", g("MatMul", g("Transpose", x), g("Sigmoid", x))))


def slightly_scaled(monkeypatch):
    right = constants._scaled_convolution
    monkeypatch.setattr(
        constants, "_scaled_convolution", lambda g, x, scale, axis: right(g, x, scale * 1.001, axis)
    )


FAULTS = {
    "BatchNormalization": slightly_scaled,
    "AveragePool": lambda patch: patch.setitem(layouts._POOLS, "nn.avg_pool2d", op.nn.max_pool2d),
    "MatMul": lambda patch: patch.setattr(products, "_back", lambda place, axes: tuple(place)),
}


@pytest.mark.every(3)
@pytest.mark.parametrize("operator", FAULTS)
def test_a_fault_in_a_rewrite_is_named_before_any_tuning(operator, tmp_path, monkeypatch):
    source = load_onnx(network(tmp_path / "m.onnx"), {})
    checked(source)
    FAULTS[operator](monkeypatch)
    jobs = default_backend().jobs(1000)
    with pytest.raises(tunery.BadInput, match=f"first at the operator {operator} .* ONNX Runtime gives"):
        tunery.tune_module(source, "cpu")
    assert default_backend().jobs(1000) == jobs


@pytest.mark.parametrize("way", ["lookup", pytest.param("absent GPU", marks=pytest.mark.thorough)])
def test_a_relax_module_is_held_to_its_own_unrewritten_form(way, monkeypatch):
    mod = relax_module(lambda x: op.exp(op.matmul(op.permute_dims(op.tanh(x)), x)), x=[3, 3])
    FAULTS["MatMul"](monkeypatch)
    with pytest.raises(tunery.BadInput, match="first at the operator matmul"):
        if way == "lookup":
            tunery.apply_best("cpu")(mod)
        else:
            tunery.tune_module(mod, "h100", emulate=True)


@pytest.mark.thorough
def test_every_function_that_a_caller_can_reach_is_checked(monkeypatch):
    mod = relax_module(op.exp, x=[3])
    other = relax_module(lambda x: op.matmul(op.permute_dims(x), x), x=[3, 3])["main"]
    mod["decode"] = other.with_attr("global_symbol", "decode")
    checked(mod)
    FAULTS["MatMul"](monkeypatch)
    with pytest.raises(tunery.BadInput, match="first at the operator matmul"):
        checked(mod)


@pytest.mark.thorough
def test_a_fault_that_comes_with_a_schedule_is_named_by_its_kernel(monkeypatch):
    mod = relax_module(lambda x: op.nn.softmax(op.sum(op.nn.softmax(x) * x, 0) + op.max(x, 0)), x=[5, 21])
    tunery.tune_module(mod, "cpu", trials=1, report=lambda _: None)
    right = scheduled.scheduled_function

    def spoiled(result):
        func = right(result)
        return func.with_body(
            rewrite(
                func.body, tirx.Mul, lambda m: m.b if m.ty.dtype.bits == 32 and "float" in str(m.ty) else m
            )
        )

    monkeypatch.setattr(scheduled, "scheduled_function", spoiled)
    for attempt in (lambda: tunery.tune_module(mod, "cpu", trials=1), lambda: tunery.apply_best("cpu")(mod)):
        with pytest.raises(
            tunery.TuningFailed, match=r"the tuned model fails its check, first at \w*(softmax|multiply)"
        ):
            attempt()
    (stored,) = models.list_models(default_backend().db, 1, None).items
    assert stored.status == "failed" and stored.check.fault in stored.error


def test_the_loop_order_that_a_check_uses_changes_no_bit(tmp_path):
    lowered = lower(load_onnx(network(tmp_path / "m.onnx"), {}).module)
    quicker, image = with_sums_side_by_side(lowered), RNG.standard_normal((1, 3, 8, 8), np.float32)
    assert sum(not same(quicker[name], func) for name, func in lowered.functions_items()) >= 2
    assert_array_equal(run(quicker, image), run(lowered, image))


@pytest.mark.parametrize("effects", ["plain", "packed"])
def test_a_module_with_a_cache_is_checked_with_a_fresh_one_for_each_run(effects):
    class Cached(nn.Module):
        def __init__(self):
            self.cache = nn.KVCache(8, [4])

        def forward(self, x):
            self.cache.append(x)
            return nn.op.relu(self.cache.view(2))

    modes = {"param_mode": "none", "effect_mode": effects}
    mod, _ = Cached().export_tvm(
        {"forward": {"x": nn.spec.Tensor([2, 4], "float32"), "$": modes}}, debug=True
    )
    x = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)
    check = CheckedModel(mod, None, {"x": x}).checks[0]
    assert_array_equal(check.expected[0].outputs[0], np.maximum(x, 0))


def test_seeded_indices_cover_their_table_and_a_mask_is_a_mask(tmp_path):
    source = load_onnx(encoder(tmp_path / "m.onnx"), {"batch": [2], "tokens": [24]})
    ids, mask = checked(source).expected[0].arguments
    assert ids.min() >= 0 and 40 < ids.max() < 50 and set(mask.ravel()) == {0, 1} and mask.any(1).all()


def test_inputs_are_sought_that_give_numbers_and_a_model_that_gives_none_is_refused():
    (expected,) = checked(relax_module(lambda x: op.acosh(op.sqrt(x)), x=[40])).expected
    assert np.isfinite(expected.outputs[0]).all()
    far = relax_module(lambda x: op.log(x - relax.const(100.0)), x=[40])
    for inputs in (None, [np.zeros(40, "float32")]):
        with pytest.raises(tunery.BadInput, match=r"no finite number.*inputs="):
            checked(far, inputs=inputs)
    (expected,) = checked(far, inputs={"x": np.arange(101, 141, dtype="float32")}).expected
    assert_allclose(expected.outputs[0], np.log(np.arange(1, 41)), rtol=1e-6)


@pytest.mark.parametrize("value", [0, np.nan])
def test_given_inputs_that_show_nothing_hide_no_fault(value, monkeypatch):
    FAULTS["MatMul"](monkeypatch)
    mod = relax_module(lambda x: op.matmul(op.permute_dims(x), x), x=[3, 3])
    with pytest.raises(tunery.BadInput, match="first at the operator matmul"):
        checked(mod, inputs=[np.full((3, 3), value, "float32")])


ROWS = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"z": ROWS}, "inputs has z, but the model's inputs are x, picks"),
        ([ROWS], "inputs has 1 entries"),
        (ROWS, "must be a list or a dict of arrays, not ndarray"),
        ({"x": ROWS.astype(float)}, "x is float64, and the model takes float32"),
        ({"x": ROWS.T}, r"x has the shape \[3, 2\], and the model takes \[3, 3\]"),
        ([ROWS, [0, 1, 0]], r"picks has the shape \[3\], and the model takes \[2\]"),
        ([None, [0.5, 1]], "picks is float64, and the model takes int64"),
        ([ROWS, [0, 2]], "fails on the given inputs.*the index 2"),
    ],
)
def test_bad_inputs_are_named(inputs, cause):
    n = tirx.Var("n", "int64")
    mod = relax_module(lambda x, picks: op.take(x, picks, 0), x=[n, 3], picks=relax.TensorType([n], "int64"))
    with pytest.raises(tunery.BadInput, match=cause):
        tunery.tune_module(mod, "cpu", inputs=inputs)


def test_a_quantised_value_may_round_the_other_way_but_no_further(tmp_path):
    g, layers = OnnxGraph(x=("float32", [24, 48])), RNG.integers(-2, 3, (6, 48, 48))
    x, step, zero = "x", g.constant(0.05), g.constant(0, "int8")
    for weights in layers:
        steps = g("DequantizeLinear", g("QuantizeLinear", x, step, zero), step, zero)
        x = g("MatMul", steps, g("DequantizeLinear", g.constant(weights, "int8"), g.constant(0.1)))
    (expected,) = checked(
        load_onnx(g.save(tmp_path / "m.onnx", g("QuantizeLinear", x, step, zero)), {})
    ).expected
    # In integers, where one sum in ten lies exactly between two steps.
    exact = np.rint(expected.arguments[0] / np.float32(0.05))
    for weights in layers:
        exact = np.rint(exact @ weights / 10).clip(-128, 127)
    assert (exact != expected.outputs[0]).mean() > 0.1 and expected.difference([exact.astype("int8")]) is None
    for wrong in (exact + 3, exact * 0.8, np.where(np.arange(48) == 7, 100, exact)):
        assert "where ONNX Runtime gives" in expected.difference([wrong.astype("int8")])


@pytest.mark.thorough
def test_a_slight_fault_does_not_hide_in_a_deep_quantised_models_noise(tmp_path, monkeypatch):
    g = OnnxGraph(x=("float32", [1, 16, 8, 8]))
    x, step, zero = "x", g.constant(0.1), g.constant(0, "int8")
    for layer in range(8):
        steps = g("DequantizeLinear", g("QuantizeLinear", x, step, zero), step, zero)
        x = g("Conv", steps, g.constant(g.rng.integers(-1, 2, (16, 16, 3, 3)) / 10), pads=[1] * 4)
        if layer == 5:
            x = g("BatchNormalization", x, *(g.constant([n] * 16) for n in (1, 0, 0, 1)), epsilon=1e-12)
    path = g.save(tmp_path / "m.onnx", x)
    checked(load_onnx(path, {}))
    right = constants._scaled_convolution
    monkeypatch.setattr(constants, "_scaled_convolution", lambda *a: right(*a[:2], a[2] * 1.005, a[3]))
    with pytest.raises(tunery.BadInput, match="first at the operator BatchNormalization"):
        checked(load_onnx(path, {}))


def test_the_peer_of_an_integer_product_does_not_saturate(tmp_path):
    g = OnnxGraph(x=("uint8", [4, 64]))
    weights = np.tile(np.array([127, -128], "int8"), (64, 8))
    path = g.save(
        tmp_path / "m.onnx", g("MatMulInteger", "x", g.constant(weights, "int8"), g.constant(3, "uint8"))
    )
    x = np.full((4, 64), 255, "uint8")
    (expected,) = checked(load_onnx(path, {}), inputs=[x]).expected
    assert_array_equal(expected.outputs[0], (x.astype(int) - 3) @ weights)


def test_a_tie_may_break_either_way_and_nothing_else_may(tmp_path):
    g = OnnxGraph(x=("float32", [64, 300]))
    column = RNG.standard_normal(300)
    # For the first row, which is symmetric, the first two scores are one sum in two orders.
    weights = np.stack([column, column[::-1], *RNG.standard_normal((6, 300))], 1)
    path = g.save(tmp_path / "m.onnx", g("ArgMax", g("MatMul", "x", g.constant(weights)), axis=1, keepdims=0))
    x = RNG.standard_normal((64, 300), np.float32)
    x[0] = column + column[::-1]
    (expected,) = checked(load_onnx(path, {}), inputs=[x]).expected
    (best,) = expected.outputs
    assert expected.difference([np.array([1 - best[0], *best[1:]])]) is None
    assert "at [63]" in expected.difference([np.array([*best[:-1], best[-1] ^ 1])])


@pytest.mark.thorough
def test_a_deep_float16_model_passes_and_a_fault_of_a_few_percent_in_it_does_not(tmp_path):
    g, x = OnnxGraph(x=("float16", [8, 256])), "x"
    for _ in range(12):
        y = g("Tanh", g("MatMul", x, g.constant(g.rng.standard_normal((256, 256)) / 16, "float16")))
        x = g("LayerNormalization", g("Add", x, y), g.constant(np.ones(256), "float16"))
    path = g.save(tmp_path / "m.onnx", x)
    check = checked(load_onnx(path, {}))
    (expected,) = check.expected
    (got,) = check.unscheduled.run("main", expected.arguments)
    assert_allclose(got, onnx_runtime(path, x=expected.arguments[0])[0], atol=2e-2)
    assert expected.difference([got * np.float16(1.04)])


@pytest.mark.thorough
def test_a_float16_sum_may_be_as_exact_as_float32_makes_it():
    mod = relax_module(lambda x: op.sum(op.abs(x), 1), x=relax.TensorType([3, 8192], "float16"))
    x = RNG.standard_normal((3, 8192)).astype("float16")
    expected, true = Expectation(RelaxSource(mod, "main"), [x]), np.abs(x).sum(1, "float32").astype("float16")
    assert (true > 1.2 * expected.outputs[0]).all() and expected.difference([true]) is None
    assert expected.difference([true * 3])


@pytest.mark.thorough
def test_a_value_may_round_the_other_way_within_a_kernel_that_is_fused_already():
    steps, weights = RNG.integers(-40, 40, (32, 64)), RNG.integers(-2, 3, (64, 32))
    mod = relax_module(lambda x: op.round(op.matmul(x, relax.const(weights / 10, "float32"))), x=[32, 64])
    fused = RelaxSource(relax.get_pipeline("zero")(mod), "main")
    expected, exact = (
        Expectation(fused, [steps.astype("float32")]),
        np.rint(steps @ weights / 10).astype("float32"),
    )
    assert (exact != expected.outputs[0]).any() and expected.difference([exact]) is None
    assert expected.difference([np.floor(steps @ weights / 10).astype("float32")])


@pytest.mark.thorough
def test_outputs_that_are_all_rounding_error_prove_nothing(tmp_path):
    g = OnnxGraph(x=("float32", [16, 500]))
    path = g.save(
        tmp_path / "m.onnx", g("ReduceMean", g("Sub", "x", g("ReduceMean", "x", axes=[1])), axes=[1])
    )
    with pytest.raises(tunery.BadInput, match="rounding alone changes its outputs by more than their size"):
        checked(load_onnx(path, {}))


AFTER_A_CHECK = """
import os, signal
import numpy as np
from tvm import relax
import tunery
from tests.support.models import relax_module, run

cores = os.sched_getaffinity(0)
tuned = tunery.tune_module(relax_module(lambda x: relax.op.matmul(x, x), x=[320, 320]), "cpu", trials=1)
assert "T.parallel" in tuned.script() and os.sched_getaffinity(0) == cores
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(int(run(tuned, np.eye(320, dtype="float32"))[0].trace() != 320))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.thorough
def test_after_a_check_the_caller_keeps_its_cores_and_can_fork(tmp_path):
    variables = os.environ | {"TUNERY_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", AFTER_A_CHECK], cwd=ROOT, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
