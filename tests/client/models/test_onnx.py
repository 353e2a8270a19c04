"""`tunery tune model.onnx`."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import tunery
from tests.support.models import OnnxGraph, encoder, onnx_runtime
from tests.support.samples import ROOT
from tunery.backend import default_backend
from tunery.cli import app
from tunery_db import models
from tunery_models.onnx.file import load_onnx, parse_shapes

WITHOUT_TUNERY = """
import sys
sys.modules.update(dict.fromkeys(["tunery", "tunery_core", "tunery_rules", "onnx", "torch"]))
import numpy as np
from load_a_model import run
np.save("out.npy", run(*np.load("in.npy"))[0])
"""


def tune(*arguments):
    return CliRunner().invoke(app, ["tune", *map(str, arguments)], catch_exceptions=False)


def run_without_tunery(folder, *inputs):
    np.save(folder / "in.npy", inputs)
    subprocess.run(
        [sys.executable, "-c", WITHOUT_TUNERY], cwd=folder, env={"TVM_USE_RUNTIME_LIB": "1"}, check=True
    )
    return np.load(folder / "out.npy")


def test_the_example_is_tuned_once_and_its_library_runs_without_tunery(tmp_path, monkeypatch):
    path, options = tmp_path / "a model.onnx", ("--target", "cpu", "--trials", 1)
    monkeypatch.setattr(sys, "argv", ["onnx_model.py", str(path)])
    runpy.run_path(f"{ROOT}/examples/onnx_model.py")
    first = tune(path, "--shape", "batch=8", *options)
    assert first.exit_code == 0 and "2 of 2 kernels scheduled" in first.stdout
    shown = [word for word in first.stdout.split() if word.endswith("%")]

    second = tune(path, "--shape", "features=8x64", *options, "--json", "--output", tmp_path / "out")
    jobs = [json.loads(line) for line in second.stdout.splitlines()]
    assert [(job["cached"], job["new_trials"]) for job in jobs] == [(True, 0)] * 2
    assert [f"{job['share']:.1%}" for job in jobs] == shown
    assert sum(job["share"] for job in jobs) == pytest.approx(1)
    stored = models.list_models(default_backend().db, 9, None, name=["a model"]).items
    assert [(one.front_end, one.check.peer, one.latest) for one in stored] == [
        ("onnx", "ONNX Runtime", latest) for latest in (True, False)
    ]
    features = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    (expected,) = onnx_runtime(path, features=features)
    assert_allclose(run_without_tunery(tmp_path / "out", features), expected, atol=1e-5)


@pytest.mark.thorough
def test_a_tuned_encoder_matches_onnx_runtime(tmp_path):
    path = encoder(tmp_path / "a model.onnx")
    done = tune(path, "--shape", "batch=1,tokens=6", "--target", "cpu", "--trials", 1, "--output", tmp_path)
    assert done.exit_code == 0 and "7 of 7 kernels scheduled" in done.stdout
    ids, mask = np.array([[[3, 49, -2, 0, 7, 7]], [[1, 1, 1, 1, 0, 0]]])
    (expected,) = onnx_runtime(path, ids=ids, mask=mask)
    assert_allclose(run_without_tunery(tmp_path, ids, mask), expected, atol=1e-5)


@pytest.fixture
def graph():
    return OnnxGraph(**{"x:0": ("float32", ["batch size", 4]), "y": ("float32", [None, 4])})


def input_shapes(path, *texts):
    return [[int(n) for n in p.ty.shape] for p in load_onnx(path, parse_shapes(texts)).module["main"].params]


@pytest.mark.parametrize(
    "texts",
    [["batch size=3", "y=1x4"], ["x:0=3x4,y=1x4"], ["x:0=3,4, y = 1 x 4"], ["x:0=3x4,y=1x4,batch size=3"]],
)
def test_shapes_are_given_by_dimension_or_by_input(graph, tmp_path, texts):
    assert input_shapes(graph.save(tmp_path / "m.onnx", graph("Add", "x:0", "y")), *texts) == [[3, 4], [1, 4]]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("y=1x4", "such as --shape batch size=1"),
        ("batch size=3", "such as --shape y=1x4"),
        ("batch=3", "neither an input nor a dimension"),
        ("batch size=1,16,x:0=3x4", "several sizes, and in an input's shape the one size 3"),
        ("y=4", "gives y 1 dimensions"),
        ("y=1x5", "the size 5 where it has 4"),
        ("batch size=2,x:0=3x4", "the size 3 where it has 2"),
        ("y=0x4", "must be from 1"),
        ("y=-1x4", "is not of the form"),
        ("y=1x4,y=2x4", "twice"),
        ("batch size=3,y=2x4", "can't import its operator Add"),
    ],
)
def test_a_bad_shape_is_named(graph, tmp_path, shape, cause):
    with pytest.raises(tunery.BadInput, match=cause):
        tune(graph.save(tmp_path / "m.onnx", graph("Add", "x:0", "y")), "--shape", shape)


def test_a_file_that_is_cut_short_anywhere_or_is_no_model_is_refused(tmp_path):
    g = OnnxGraph(x=("float32", [4]))
    whole = g.save(path := tmp_path / "m.onnx", g("Add", "x", g.weights(4))).read_bytes()
    for content in [
        *(whole[:length] for length in range(len(whole))),
        b"version https://git-lfs.github.com\n",
    ]:
        path.write_bytes(content)
        with pytest.raises(tunery.BadInput, match="not an ONNX model, or it is cut short"):
            load_onnx(path, {})
    with pytest.raises(tunery.BadInput, match=r"none\.onnx: can't read it: No such file"):
        tune(tmp_path / "none.onnx")


@pytest.mark.parametrize(("op", "domain"), [("Frobnicate", None), ("Relu", "com.example")])
def test_an_unsupported_operator_is_named(tmp_path, op, domain):
    g = OnnxGraph(x=("float32", [4]))
    with pytest.raises(tunery.BadInput, match=f"can't import.*{op}"):
        tune(g.save(tmp_path / "m.onnx", g(op, "x", domain=domain)))


def test_an_old_operator_that_tvm_misreads_is_refused(tmp_path):
    g = OnnxGraph(x=("float32", [1, 1, 2, 2]))
    with pytest.raises(tunery.BadInput, match=r"operator Slice.*operator set 7, so export it with 13"):
        tune(g.save(tmp_path / "m.onnx", g("Slice", "x", starts=[0], ends=[1]), opset=7))


def test_a_model_with_nothing_to_tune_gives_a_library_and_an_input_that_is_an_axis_is_fixed(tmp_path):
    # So large a k is left to TVM.
    g, x = OnnxGraph(x=("float32", ["rows", 300])), np.arange(600, dtype="float32").reshape(2, 300)
    path = g.save(tmp_path / "m.onnx", *g("TopK", "x", g.constant([300], "int64"), results=2))
    done = tune(path, "--target", "cpu", "--shape", "rows=2", "--output", tmp_path)
    assert done.exit_code == 0 and "0 of 1 kernels scheduled" in done.stdout
    assert runpy.run_path(str(tmp_path / "load_m.py"))["run"](x)[0].tolist() == x[:, ::-1].tolist()

    g, x = OnnxGraph(x=("float32", ["rows", 3]), axis=("int64", [])), np.ones((2, 3), "float32")
    g.save(path, g("CumSum", "x", "axis"))
    with pytest.raises(tunery.BadInput, match=r"operator CumSum.*make axis constant.*--inputs"):
        tune(path, "--shape", "rows=2")
    np.savez(tmp_path / "in.npz", x=x, axis=0)
    done = tune(path, "--target", "cpu", "--trials", 1, "--inputs", tmp_path / "in.npz", "--output", tmp_path)
    assert done.exit_code == 0
    loader = runpy.run_path(str(tmp_path / "load_m.py"))
    assert loader["run"](x, np.array(0))[0].tolist() == [[1] * 3, [2] * 3]
    with pytest.raises(ValueError, match="built for axis = 0 only"):
        loader["run"](x, np.array(1))
    with pytest.raises(IndexError):
        loader["machine"]["main"](*map(loader["tensor"], (x, np.array(1))))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"z": np.ones(1)}, "inputs has z, but the model's inputs are x:0, y"),
        ({"y": np.ones((1, 5), "float32")}, r"y has the shape \[1, 5\], and the model takes \[\?, 4\]"),
        ({"x:0": np.ones((2, 4), "float32")}, r"x:0 has the shape \[2, 4\], and the model takes \[3, 4\]"),
        ({"y": np.ones((1, 4))}, "y is float64, and the model takes float32"),
    ],
)
def test_bad_inputs_are_named(graph, tmp_path, arrays, cause):
    np.savez(tmp_path / "in.npz", **arrays)
    path = graph.save(tmp_path / "m.onnx", graph("Add", "x:0", "y"))
    with pytest.raises(tunery.BadInput, match=cause):
        tune(path, "--shape", "batch size=3", "--inputs", tmp_path / "in.npz", "--target", "cpu")


@pytest.mark.thorough
def test_a_library_returns_a_shape_as_an_array_and_is_loaded_anew_when_saved_again(tmp_path):
    x = np.arange(7, dtype=np.float32)
    for shift in (1, 2):
        g = OnnxGraph(x=("float32", [7]))
        path = g.save(tmp_path / "m.onnx", g("Add", "x", g.constant([shift] * 7)), g("Shape", "x"))
        assert tune(path, "--target", "cpu", "--trials", 1, "--output", tmp_path).exit_code == 0
        shifted, shape = runpy.run_path(str(tmp_path / "load_m.py"))["run"](x)
        assert (shifted.tolist(), shape.tolist()) == ((x + shift).tolist(), [7])


def test_weights_in_another_file_are_read_or_missed(tmp_path):
    g = OnnxGraph(x=("float32", [400]))
    external = {"save_as_external_data": True, "location": "m.data"}
    path = g.save(tmp_path / "m.onnx", g("Add", "x", g.constant(np.arange(400))), **external)
    (binding, *_) = load_onnx(path, {}).module["main"].body.blocks[0].bindings
    assert binding.value.args[1].value.numpy().tolist() == list(range(400))
    for spoil in (lambda file: file.write_bytes(b"1234"), lambda file: file.unlink()):
        spoil(tmp_path / "m.data")
        with pytest.raises(tunery.BadInput, match="its weights are in another file"):
            tune(path)


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_without_the_extra_it_says_what_to_install(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tunery.BadInput, match="needs the onnx extra"):
        tune(tmp_path / "m.onnx")
