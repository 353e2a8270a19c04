"""Models whose dimensions stay symbolic, and are tuned at several sizes."""

import json
import runpy

import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_allclose
from onnx import numpy_helper
from tvm import relax, te, tirx
from tvm.relax import op
from typer.testing import CliRunner

import tunery
from tests.support.models import OnnxGraph, checked, encoder, onnx_runtime, relax_module
from tunery.backend import default_backend
from tunery.cli import app
from tunery.models.tuning import CheckedModel
from tunery_models import lowering
from tunery_models.graph import constant, op_name, rewriting
from tunery_models.onnx.file import load_onnx

RNG = np.random.default_rng(0)
END = 2**63 - 1


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def ints(g, value):
    return g.constant(value, "int64")


def length(g):
    """Of x, as a scalar."""
    return g("Gather", g("Shape", "x"), ints(g, 1))


def listing(g, *sizes):
    parts = (ints(g, [n]) if isinstance(n, int) else g("Unsqueeze", n, ints(g, [0])) for n in sizes)
    return g("Concat", *parts, axis=0)


def cut(g, x, start, end, step=1):
    return g("Slice", x, *(listing(g, n) for n in (start, end, 1, step)))


def masks(g):
    """A causal one, and one for a further token, as exporters spell them."""
    n, zero, one = length(g), ints(g, 0), ints(g, 1)
    places, shape = g("Range", zero, n, one), listing(g, 1, -1, n, n)
    causal = g("LessOrEqual", places, g("Unsqueeze", places, ints(g, [1])))
    ones = g("ConstantOfShape", g("Shape", shape), value=numpy_helper.from_array(np.array([1], "int64")))
    shape = g("Where", g("Equal", shape, g("Mul", ones, ints(g, -1))), ones, shape)
    further = g("Less", g("Range", zero, g("Add", n, one), one), listing(g, n))
    return [g("Cast", x, to=1) for x in (g("Expand", causal, shape), further)]


def slices(g):
    half = g("Div", g("Add", length(g), ints(g, 1)), ints(g, 2))
    ways = [(-1, END), (0, 4), (-3, END), (0, half), (0, END, 2), (END, -END, -1), (-2, -END, -2), (1, END)]
    return [cut(g, "x", *way) for way in ways]


def reshapes(g):
    n = length(g)
    return [
        g("Reshape", "x", listing(g, -1, 2, n)),
        g("Reshape", "x", listing(g, 0, g("Mul", n, ints(g, 3)), -1)),
        g("Flatten", "x", axis=2),
        g("Tile", "x", listing(g, n, 2, 1)),
        *g("Split", g("Concat", "x", g.weights(2, 3, 6), axis=1), listing(g, 3, n), axis=1, results=2),
    ]


def sizes_as_data(g):
    shape = g("Shape", "x")
    mean = g("Div", g("ReduceSum", "x"), g("Cast", g("ReduceProd", shape), to=1))
    return [shape, mean, g("Less", length(g), ints(g, 6)), g("Range", length(g), ints(g, 0), ints(g, -3))]


def windows(g):
    image = g("Unsqueeze", g("Transpose", "x", perm=[1, 0, 2]), ints(g, [1]))
    features = g("Conv", image, g.weights(3, 1, 3, 3), auto_pad="SAME_UPPER")
    along = g("Conv", g("Transpose", "x", perm=[0, 2, 1]), g.weights(4, 6, 3), pads=[1, 1])
    scales = g.constant([1, 1, 2, 2])
    grown = [g("Resize", features, "", scales, mode=mode) for mode in ("nearest", "linear")]
    return [g("MaxPool", features, kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER"), along, *grown]


def quantised(g):
    """Of whole numbers with steps that are powers of two, so that nothing rounds another way."""

    def codes(*shape, dtype="int8"):
        return g.constant(g.rng.integers(0, 9, shape), dtype)

    x, step, zero = g("Round", "x"), g.constant(0.5), g.constant(9, "uint8")
    rows, own = g("Reshape", x, ints(g, [-1, 6])), g("QuantizeLinear", x, step, zero)
    floats = g("DequantizeLinear", own, step, zero)
    ranged, _, offset = g("DynamicQuantizeLinear", rows, results=3)
    blocks = {"K": 6, "N": 5, "block_size": 16, "domain": "com.microsoft"}
    weights = codes(5, 1, 8, dtype="uint8"), g.constant([0.25] * 5)
    filters = g("DequantizeLinear", codes(3, 2, 3), step)
    return [
        g("MatMulInteger", ranged, codes(6, 5), offset),
        g("MatMul", floats, g("DequantizeLinear", codes(6, 5), step)),
        g("MatMul", floats, g("Transpose", floats, perm=[0, 2, 1])),
        g("Conv", g("Transpose", floats, perm=[1, 0, 2]), filters, pads=[1, 1]),
        g("MatMulNBits", rows, *weights, **blocks),
        g("MatMulNBits", x, *weights, accuracy_level=4, **blocks),
        g("Gather", g("DequantizeLinear", codes(40, 4), step), g("Cast", own, to=7)),
    ]


@pytest.mark.parametrize(
    "outputs",
    [
        masks,
        slices,
        *(pytest.param(x, marks=pytest.mark.thorough) for x in (reshapes, sizes_as_data, windows, quantised)),
    ],
)
def test_an_imported_graph_matches_onnx_runtime_at_lengths_that_were_not_asked_for(outputs, tmp_path):
    g = OnnxGraph(x=("float32", [2, "the length", 6]))
    source = load_onnx(path := g.save(tmp_path / "m.onnx", *outputs(g)), {"the length": [5, 8]})
    model = checked(source).unscheduled
    for n in (1, 2, 3, 8, 13):
        x = RNG.standard_normal((2, n, 6), np.float32)
        for got, expected in zip(model.run("main", [x]), onnx_runtime(path, x=x), strict=True):
            assert_allclose(got, expected, atol=1e-5, strict=True)


def test_a_length_that_the_model_cant_take_raises(tmp_path):
    g = OnnxGraph(x=("float32", [1, "n"]))
    placed = g("Add", "x", cut(g, g.weights(1, 10), 0, length(g)))
    path = g.save(tmp_path / "m.onnx", g("Reshape", placed, ints(g, [-1, 2])))
    model, x = checked(load_onnx(path, {"n": [2, 6]})).unscheduled, np.ones((1, 10), "float32")
    assert_allclose(model.run("main", [x])[0], onnx_runtime(path, x=x)[0])
    for n, cause in (12, "n <= 10"), (3, "n == n // 2 . 2"), (0, "n >= 1"):
        with pytest.raises(Exception, match=f"the model needs {cause}"):
            model.run("main", [np.ones((1, n), "float32")])
    for sizes, cause in ([2, 12], "Add.*doesn't follow"), ([2, 3], "Reshape.*a size to tune for breaks"):
        with pytest.raises(tunery.BadInput, match=cause):
            _ = load_onnx(path, {"n": sizes}).module


def test_a_dimension_that_is_named_as_a_sum_follows_its_terms(tmp_path):
    g = OnnxGraph(past=("float32", [2, "past"]), mask=("float32", [2, "past + 1"]))
    path = g.save(tmp_path / "m.onnx", g("Mul", g("Concat", "past", g.weights(2, 1), axis=1), "mask"))
    past, mask = (RNG.standard_normal((2, n), np.float32) for n in (7, 8))
    for sizes in [7], [2, 3, 4]:
        (got,) = checked(load_onnx(path, {"past": sizes})).unscheduled.run("main", [past, mask])
        assert_allclose(got, onnx_runtime(path, past=past, mask=mask)[0])


def test_a_fault_at_only_one_of_the_sizes_fails_the_check(tmp_path, monkeypatch):
    def late_fault(graph, call):
        if op_name(call) == "abs":
            return graph.builder.emit_te(
                lambda x: te.compute(x.shape, lambda i: tirx.abs(x[i]) + (i > 6).astype("float32")),
                call.args[0],
            )

    monkeypatch.setattr(lowering, "decomposed", rewriting(late_fault))
    g = OnnxGraph(x=("float32", ["n"]))
    source = load_onnx(g.save(tmp_path / "m.onnx", g("Abs", "x")), {"n": [3, 9]})
    checked(source, {"n": [3, 5]})
    with pytest.raises(tunery.BadInput, match="fails its check, first at the operator Abs"):
        checked(source, source.varying)


@pytest.mark.thorough
def test_a_module_picks_among_its_results_and_is_saved_for_any_size(tmp_path):
    def body(x, table, gain, size):
        scaled = relax.BlockBuilder.current().emit_te(
            lambda x, g: te.compute(x.shape, lambda i: x[i] * g), table, gain
        )
        return relax.Tuple([op.matmul(x, constant(w, "float32")), relax.Tuple([scaled, size])])

    n, w = tirx.Var("n", "int64"), RNG.standard_normal((44, 48), np.float32)
    mod = relax_module(
        body, x=[n, 44], table=[29], gain=tvm.ir.PrimType("float32"), size=relax.ShapeType([n])
    )
    reports, shape = [], {"n": [64, 1]}
    tuned = tunery.tune_module(mod, "cpu", shape=shape, trials=1, report=reports.append)
    sizes = {kernel.output: [list(r.shape.values()) for r in kernel.results] for kernel in reports[0].kernels}
    assert sizes == {"(n)x48": [[1], [64]], "29": [[]]}
    assert tvm_ffi.structural_equal(tunery.apply_best("cpu", shape=shape)(mod), tuned)
    loader = tunery.save_module(tvm.ir.load_json(tvm.ir.save_json(tuned)), str(tmp_path))
    saved, table = runpy.run_path(str(loader), run_name="__main__")["run"], np.arange(29, dtype="float32")
    for rows in (0, 1, 5, 64, 131):
        x = RNG.standard_normal((rows, 44), np.float32)
        product, scaled, size = saved(x, table, 1.5, [rows])
        assert_allclose(product, x @ w, atol=1e-4)
        assert (scaled.tolist(), size.tolist()) == ((1.5 * table).tolist(), [rows])
    assert len(json.loads((tmp_path / "model.json").read_text())["results"]) == 3
    with pytest.raises(tunery.BadInput, match="expected a module that `tune_module`"):
        tunery.save_module(mod, tmp_path)


@pytest.mark.thorough
def test_a_gpu_library_is_built_with_a_kernel_for_each_size(tmp_path):
    mod, reports = relax_module(lambda x: op.sum(x, 1), x=[tirx.Var("n", "int64"), 520]), []
    options = {"shape": {"n": [1, 2000]}, "emulate": True, "trials": 1, "report": reports.append}
    tunery.save_module(tunery.tune_module(mod, "h100", **options), tmp_path)
    scripts = {result.script for result in reports[0].kernels[0].results}
    defined = [
        line
        for line in (tmp_path / "model.cu").read_text().splitlines()
        if "__global__" in line and "{" in line
    ]
    assert len(defined) >= len(scripts) == 2


@pytest.mark.thorough
def test_an_encoder_is_checked_at_several_lengths_and_keeps_its_attention(tmp_path):
    source = load_onnx(encoder(tmp_path / "m.onnx"), {"batch": [1, 2], "tokens": [3, 9]})
    model = CheckedModel(source, source.varying, None)
    assert {each.arguments[0].shape for each in model.checks[0].expected} == {
        (1, 3),
        (1, 9),
        (2, 3),
        (2, 9),
        (2, 4),
    }
    assert [k.point for k in model.tally.kernels if k.name == "fused_attention"] == [0, 1, 2, 3]
    assert not model.tally.problems


@pytest.mark.thorough
def test_best_looks_a_model_up_and_never_tunes(tmp_path):
    g, out = OnnxGraph(x=("float32", ["batch", "tokens", 21])), tmp_path / "out"
    path = g.save(tmp_path / "m.onnx", g("Softsign", "x"))
    asked = (path, "--target", "cpu", "--shape", "batch=1,tokens=2,40")
    assert command("tune", *asked, "--trials", 1).exit_code == 0
    jobs = default_backend().jobs(1000)

    found = command("best", *asked, "--json", "--output", out)
    assert found.exit_code == 0
    assert [list(json.loads(line)["shape"].values()) for line in found.stdout.splitlines()] == [[2], [40]]
    x = RNG.standard_normal((1, 7, 21), np.float32)
    assert_allclose(
        runpy.run_path(str(out / "load_m.py"))["run"](x)[0], onnx_runtime(path, x=x)[0], atol=1e-6
    )

    partly = command("best", *asked[:-1], "batch=1,tokens=2,41", "--output", tmp_path / "none")
    assert partly.exit_code == 1 and "no result for 1 of its kernels" in partly.stderr
    assert "1 of 1 kernels scheduled" in partly.stdout and not any((tmp_path / "none").iterdir())
    assert default_backend().jobs(1000) == jobs
    with pytest.raises(tunery.BadInput, match="--pack is for single functions"):
        command("best", *asked, "--pack")
