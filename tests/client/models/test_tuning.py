"""`tune_module` and `apply_best`."""

import contextlib
import re
import runpy

import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_allclose
from tvm import relax, te, tirx
from tvm.relax import op

import tunery
from tests.support import commands, recording_cuda
from tests.support.models import relax_module, run
from tests.support.samples import ROOT, UNSAMPLED
from tunery.backend import default_backend
from tunery.models import search
from tunery_core.cuda.nvrtc import compile_source
from tunery_core.script.parse import parse
from tunery_db import models

RNG = np.random.default_rng(0)


def tuned_with_report(mod, target="cpu", client=tunery, **options):
    reports = []
    return client.tune_module(mod, target, report=reports.append, **options), reports[0]


@pytest.mark.thorough
def test_a_fusion_that_has_no_result_gives_way_to_parts_that_have():
    def both(x, w):
        return op.nn.relu(op.matmul(x, w))

    def looked_up():
        reports = []
        applied = tunery.apply_best("cpu", report=reports.append)(mod)
        assert_allclose(run(applied, x, w)[0], (x @ w).clip(0), atol=1e-4)
        return {kernel.name: kernel.result is not None for kernel in reports[0].kernels}

    mod = relax_module(both, x=[12, 52], w=[52, 20])
    x, w = RNG.standard_normal((12, 52), np.float32), RNG.standard_normal((52, 20), np.float32)
    tuned_with_report(relax_module(op.nn.relu, x=[12, 20]), trials=1)
    assert looked_up() == {"fused_matmul_relu": False}
    tuned_with_report(relax_module(op.matmul, x=[12, 52], w=[52, 20]), trials=1)
    assert looked_up() == {"matmul": True, "relu": True}
    tuned_with_report(mod, trials=1)
    assert looked_up() == {"fused_matmul_relu": True}


def test_built_for_plain_llvm_its_kernels_keep_their_target():
    tuned, _ = tuned_with_report(relax_module(op.matmul, x=[12, 36], w=[36, 64]), trials=1)

    def cpus(target):
        parts = (part for part in tvm.compile(tuned, target).mod.imports if part.kind == "llvm")
        return set(re.findall(r'"target-cpu"="(.*?)"', "".join(part.inspect_source("ll") for part in parts)))

    assert cpus("llvm") == {tuned.attrs["target"].attrs["mcpu"]}
    assert cpus(tvm.target.Target({"kind": "llvm", "mcpu": "generic"})) == {"generic"}


@pytest.mark.thorough
def test_trials_go_where_the_time_goes_and_a_second_run_makes_none(monkeypatch):
    mod = relax_module(
        lambda x, w, y: relax.Tuple([op.matmul(x, w), op.abs(y)]), x=[64, 256], w=[256, 256], y=[24]
    )
    before = mod.script()
    tuned, report = tuned_with_report(mod, trials=5)
    large, small = report.kernels
    assert (large.name, large.trials, small.name) == ("matmul", 5, "tir_abs") and 0 < small.trials <= 4
    assert large.share > 0.9 and mod.script() == before
    stored = models.get(default_backend().db, report.id, None)
    assert [(k.name, k.result) for k in stored.kernels] == [(k.name, k.result.id) for k in report.kernels]
    assert (stored.status, stored.trials, stored.check.compared) == ("succeeded", report.trials, "tuned")
    assert stored.kernels[0].share == pytest.approx(large.share)
    assert stored.inputs[0] == "x: 64\N{MULTIPLICATION SIGN}256 float32"
    assert tvm_ffi.structural_equal(tuned["matmul"].body, parse(large.result.script).body, map_free_vars=True)
    x, w, y = (RNG.standard_normal(shape, np.float32) for shape in [(64, 256), (256, 256), 24])
    for target in (tuned.attrs["target"], "llvm"):
        product, absolute = run(tuned, x, w, y, target=target)
        assert_allclose(product, x.astype(float) @ w, atol=2e-4)
        assert_allclose(absolute, np.abs(y))

    again, second = tuned_with_report(relax.get_pipeline("zero")(mod), trials=5)
    assert second.trials == 0 and tvm_ffi.structural_equal(again, tuned)

    requests, reports, lookup = [], [], default_backend().looked_up
    monkeypatch.setattr(default_backend(), "looked_up", lambda asked: requests.append(asked) or lookup(asked))
    assert tvm_ffi.structural_equal(tunery.apply_best("cpu")(mod), tuned) and len(requests) == 1
    other = relax_module(
        lambda x, w: op.nn.softmax(op.reshape(op.matmul(x, w), [2048, 8])), x=[64, 256], w=[256, 256]
    )
    jobs = default_backend().jobs(1000)
    partly = tunery.apply_best("cpu", report=reports.append)(other)
    assert [kernel.name for kernel in reports[0].misses] == ["softmax"] and default_backend().jobs(
        1000
    ) == jobs
    assert partly["matmul"].attrs["tirx.is_scheduled"] and "tirx.is_scheduled" not in partly["softmax"].attrs


def test_symbolic_sizes_and_scalars_and_kernels_that_cant_be_tuned(capsys):
    n, gain = tirx.Var("n", "int64"), tvm.ir.PrimType("float32")

    def body(x, gain, size):
        builder = relax.BlockBuilder.current()
        scaled = builder.emit_te(
            lambda x, g: te.compute(x.shape, lambda i: x[i] * g), builder.emit(op.reshape(x, [n * 3])), gain
        )
        # The reader refuses calls into native code.
        roots = builder.emit_te(
            lambda x: te.compute(
                x.shape, lambda i: tirx.call_pure_extern("float32", "cbrtf", x[i]), name="roots"
            ),
            builder.emit(op.cumsum(scaled, 0)),
            primfunc_name_hint="roots",
        )
        return roots

    mod = relax_module(body, x=[n, 3], gain=gain, size=relax.ShapeType([n]))
    with pytest.raises(tunery.BadInput, match=r"give the shape to tune for, such as \{'n': 16\}"):
        tunery.tune_module(mod, "cpu")
    with pytest.raises(tunery.BadInput, match="shape names m, which the model does not have"):
        tunery.tune_module(mod, "cpu", shape={"m": 4})
    tuned = tunery.tune_module(mod, "cpu", shape={"n": 64}, trials=1)
    said = capsys.readouterr().err
    assert "2 of 3 kernels scheduled" in said and said.count("is left as it was") == 1
    x = RNG.random((7, 3), np.float32)
    (out,) = run(tuned, x, 1.5, tvm_ffi.Shape([7]), target=tuned.attrs["target"])
    assert_allclose(out, np.cbrt(np.cumsum(x * 1.5)), rtol=1e-5)


def test_ctrl_c_cancels_every_job(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "follow", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tunery.tune_module(relax_module(lambda x: relax.Tuple([op.sin(x), op.cos(x)]), x=[19]), "cpu")
    assert [job.status for job in default_backend().jobs(2)] == ["cancelled"] * 2
    assert models.list_models(default_backend().db, 1, None).items[0].status == "cancelled"


def test_a_model_is_stored_as_it_tunes_and_is_tuned_even_if_it_cant_be(monkeypatch, caplog):
    mod, sent = relax_module(op.negative, x=[23]), []

    def refuse(request, id):
        sent.append(request)
        raise tunery.Unavailable("it is down")

    monkeypatch.setattr(default_backend(), "save_model", refuse)
    _, report = tuned_with_report(mod, trials=1, name="mine")
    (waiting,), (tuned,) = sent[0].kernels, sent[-1].kernels
    assert (sent[0].status, waiting.result, waiting.job) == ("running", None, report.kernels[0].job.id)
    assert (
        tuned.result == report.kernels[0].result.id
        and "mine is not stored as a model: it is down" in caplog.text
    )


@pytest.mark.parametrize(
    ("mod", "options", "cause"),
    [
        ("text", {}, "with a Relax function, not str"),
        (tvm.IRModule(), {}, "has no Relax function"),
        (None, {"trials": 0}, "trials"),
        (None, {"shape": {"n": [1, 0]}}, "shape.n"),
        (None, {"target": "abacus"}, "abacus"),
    ],
)
def test_bad_input_is_named(mod, options, cause):
    with pytest.raises(tunery.BadInput, match=cause):
        tunery.tune_module(relax_module(op.exp, x=[3]) if mod is None else mod, **{"target": "cpu"} | options)


@pytest.mark.thorough
def test_a_gpu_model_takes_emulated_results_and_its_library_launches_them(tmp_path):
    small = relax_module(lambda x: op.sum(op.reshape(op.sum(x, 1), [4, 10]), 0), x=[40, 50])
    tuned, report = tuned_with_report(small, "h100", emulate=True, trials=1)
    assert {kernel.result.verified_on for kernel in report.kernels} == {"emulator"}
    loader = tunery.save_module(tuned, tmp_path, "sums")
    assert "never timed" in loader.read_text()
    loader.write_text(f"{loader.read_text()}kernel = machine['main']\n")
    source = (tmp_path / "sums.cu").read_text()
    call = {
        "loader": str(loader),
        "arch": 90,
        "cubin": compile_source(source, tuned.attrs["target"].attrs["arch"]).cubin,
        "arguments": [((40, 50), "float32")],
        "widths": dict.fromkeys(re.findall(r"(\w+_kernel)\(", source), (8, 8)),
    }
    (seen,) = recording_cuda.record(recording_cuda.build(tmp_path), [call])
    # The reshape between them is a view.
    first, second = (set(launch["operands"]) for launch in seen["launches"])
    assert seen["pointers"][0] in first and len(first & second) == 1


def test_a_plan_is_never_built():
    def marked(x):
        kernel = relax.BlockBuilder.current().add_func(
            parse(UNSAMPLED).without_attr("global_symbol"), "marked"
        )
        return relax.call_tir(kernel, [x], relax.TensorType([4096, 2], "float32"))

    tuned, report = tuned_with_report(relax_module(marked, x=[4096, 2048]), "h100", emulate=True, trials=1)
    assert "only a plan" in report.misses[0].problem and "tirx.is_scheduled" not in tuned["marked"].attrs


@pytest.mark.parametrize("name", ["relax_module", pytest.param("torch_export", marks=pytest.mark.thorough)])
def test_the_examples(name, capsys):
    runpy.run_path(f"{ROOT}/examples/{name}.py")
    shown = capsys.readouterr()
    assert "matches" in shown.out and "left as it was" not in shown.err


@pytest.mark.thorough
def test_a_client_tunes_a_model_on_a_server(tmp_path):
    mod = relax_module(lambda x: op.nn.softmax(op.tanh(x)), x=[8, 40])
    with contextlib.ExitStack() as stack:
        client = tunery.Client(url := stack.enter_context(commands.server(TUNERY_HOME=str(tmp_path))))
        tuned, report = tuned_with_report(mod, client=client, trials=2)
        assert report.trials and not report.misses
        _, stored = commands.curl(f"{url}/v1/models/{report.id}")
        assert (stored["status"], stored["trials"]) == ("succeeded", report.trials)
        assert tvm_ffi.structural_equal(client.apply_best("cpu")(mod), tuned)
