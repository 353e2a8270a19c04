"""`best`, `pin` and `build` over several files, with real jobs."""

import re
import runpy
import shutil

import numpy as np
import pytest

import tunery
from tests.support import commands
from tests.support.commands import run, run_json
from tests.support.models import OnnxGraph, onnx_runtime
from tests.support.results import files_in
from tests.support.samples import sample
from tunery.backend import default_backend
from tunery.pins.file import read_lock
from tunery.subjects import subjects_and_models_in
from tunery_core.upkeep import TokenRequest, WithdrawRequest


def two_layers(path, **options):
    g = OnnxGraph(x=("float32", ["batch", 16]))
    hidden = g("Relu", g("MatMul", g("Relu", g("MatMul", "x", g.weights(16, 16))), g.weights(16, 16)))
    return g.save(path, hidden, **options)


def test_among_several_files_each_takes_its_own_sizes_and_a_name_of_its_own(tmp_path):
    (script := tmp_path / "net.py").write_text(sample("matmul_f16_dynamic"))
    files = [two_layers(tmp_path / "net.onnx"), script]
    (function,), (model,) = subjects_and_models_in(files, None, ["m=1,16", "x=4x16"])
    assert (function.name, function.shapes) == ("net", [{"m": [1, 16]}])
    assert (model.name, model.shape) == ("net_2", ["x=4,16"])
    with pytest.raises(tunery.BadInput, match="shape names n, which none of the models has"):
        subjects_and_models_in([files[0], files[0]], None, ["batch=1,n=2"])


@pytest.mark.thorough
def test_functions_and_a_model_are_built_as_best_writes_them(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    (project / "sums.py").write_text(sample("sum_rows"))
    two_layers("net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    asked, lock = ["net.onnx", "sums.py", "--shape", "batch=8"], project / "tunery.lock"
    run_json("tune", "net.onnx", "--shape", "batch=8", "--trials", 1)
    done = run("pin", *asked)
    assert done.returncode == 1 and "sums.py has no result" in done.stderr and not lock.exists()
    run_json("tune", "sums.py", "--trials", 1)
    bests = run_json("best", *asked, "--output", tmp_path / "best", PYTHONHASHSEED="1")
    assert run_json("pin", *asked, PYTHONHASHSEED="2") == bests
    assert {result.id for result in read_lock(lock).results} == {best["id"] for best in bests}

    monkeypatch.chdir(tmp_path)
    moved, alone = shutil.move(project, tmp_path / "checkout"), {"TUNERY_HOME": str(tmp_path / "none")}
    done = run("build", moved / "tunery.lock", "--output", "built", PYTHONHASHSEED="3", **alone)
    assert (done.returncode, done.stderr) == (0, "") and not (tmp_path / "none").exists()
    assert files_in(tmp_path / "built") == files_in(tmp_path / "best")
    x = np.random.default_rng(0).standard_normal((8, 16), "float32")
    (out,) = runpy.run_path("built/load_net.py")["run"](x)
    np.testing.assert_allclose(out, onnx_runtime(moved / "net.onnx", x=x)[0], atol=1e-5)

    (moved / "net.data").write_bytes((moved / "net.data").read_bytes()[::-1])
    done = run("build", moved / "tunery.lock", "--output", "later", **alone)
    assert done.returncode == 1 and "net.data has changed since it was pinned" in done.stderr
    assert [file.name for file in (tmp_path / "later").glob("*.so")] == ["libsums.so"]


@pytest.mark.thorough
def test_a_withdrawn_pin_fails_wherever_the_database_is_in_reach(tmp_path, capsys):
    lock, result = tmp_path / "tunery.lock", tunery.tune(sample("sum_columns"), "cpu", trials=1)
    tunery.pin({"sums": result, "lost": result.model_copy(update={"id": "lost", "device": "far"})}, lock)
    tunery.apply_best(result.device, pins=lock)
    assert "the database lacks 1 of the 2 pins" in capsys.readouterr().err
    default_backend().withdraw(result.id, WithdrawRequest(reason="it is wrong"))
    cause = rf"(?s)1 pin withdrawn.*sums, result {result.id}: .*it is wrong"
    done = run("build", lock, "--output", tmp_path / "out")
    assert done.returncode == 1 and re.search(cause, done.stderr) and not (tmp_path / "out").exists()
    token = default_backend().create_token(TokenRequest(name="ci", role="read")).secret
    with commands.server() as url:
        for client, lower in (tunery, True), (tunery, False), (tunery.Client(url, token), False):
            with pytest.raises(tunery.Error, match=cause):
                client.apply_best(result.device, lower=lower, pins=lock)
        with pytest.raises(tunery.Denied, match="can't be checked"):
            tunery.Client(url, "no such token").apply_best(result.device, lower=False, pins=lock)
