"""From a dump with several functions to files that run without Tunery."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import tunery
from tests.support.commands import NO_GPU, TUNERY
from tests.support.samples import ROOT, buffer, function, sample
from tunery.cli import app
from tunery_db.database import Database, newest_revision

DUMP = ROOT / "examples/workloads/model_dump.py"
SIZES = ("--shape", "batch=1,256", "--target", "cpu")
WITHOUT_TUNERY = """
import sys
sys.modules.update(dict.fromkeys(["tunery", "tunery_core", "tunery_rules", "tunery_emulator"]))
import numpy as np
from load_scale import kernel as scale
from load_score import kernel as score

rng = np.random.default_rng(0)
weights, half = rng.standard_normal(64, np.float32), np.empty(64, np.float32)
scale(weights, half)
for batch in (1, 2, 37, 256, 1001):
    x, out = rng.standard_normal((batch, 64), np.float32), np.full(batch, np.nan, np.float32)
    score(x, half, out)
    np.testing.assert_allclose(out, x.astype(float) @ weights / 2, atol=1e-5)
for wrong in ((x, half[:32]), (x.astype(float), half), (np.asfortranarray(x), half)):
    try:
        score(*wrong, out)
    except (TypeError, ValueError) as error:
        print(str(error).splitlines()[0])
"""


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return str(tmp_path_factory.mktemp("shipping"))


@pytest.fixture(autouse=True)
def home(shared_home, monkeypatch):
    monkeypatch.setenv("TUNERY_HOME", shared_home)


@pytest.fixture
def results():
    return tunery.tune(DUMP, "cpu", trials=1, shape={"batch": [1, 256]})


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.thorough
def test_each_function_is_tuned_and_its_library_runs_without_tunery(tmp_path):
    done = command("tune", DUMP, *SIZES, "--trials", 1, "--json", "--output", tmp_path / "out")
    jobs = list(map(json.loads, done.stdout.splitlines()))
    assert done.exit_code == 0
    assert [(job["name"], job["shape"]) for job in jobs] == [
        ("scale", {}),
        ("score", {"batch": 1}),
        ("score", {"batch": 256}),
    ]
    assert (tmp_path / "out/score.256.scheduled.py").read_text().strip() == jobs[2]["best"]["script"].strip()
    assert "unchecked_compute_" in (tmp_path / "out/scale.s").read_text()
    moved = (tmp_path / "out").rename(tmp_path / "it's else where")
    program, only_runtime = [sys.executable, "-c", WITHOUT_TUNERY], {"TVM_USE_RUNTIME_LIB": "1"}
    ran = subprocess.run(program, cwd=moved, env=only_runtime, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for word, refusal in zip(["shape", "dtype", "strides"], ran.stdout.splitlines(), strict=True):
        assert word in refusal


def test_best_and_explain_answer_for_each_function(results):
    found = command("best", DUMP, *SIZES, "--json").stdout.splitlines()
    assert [json.loads(line)["id"] for line in found] == [r.id for r in (results["scale"], *results["score"])]
    assert tunery.best(DUMP, "cpu", shape={"batch": 7}) == {"scale": results["scale"], "score": None}
    partly = command("best", DUMP, "--shape", "batch=7", "--target", "cpu")
    assert partly.exit_code == 1 and ":scale:" in partly.stdout and ":score batch=7 has no" in partly.stderr
    assert ":scale: elementwise" in command("explain", DUMP, "--function", "scale", "--target", "cpu").stdout
    assert "--function takes scale, score" in str(command("best", DUMP, "--function", "main").exception)
    assert "dimensions are batch" in str(command("best", DUMP, "--shape", "m=1").exception)


def test_a_refused_function_is_named_and_stops_the_others_unless_asked_not_to(results, tmp_path):
    (tmp_path / "f.py").write_text(DUMP.read_text().replace("ax0 in range", "ax0 in T.parallel"))
    asked = ("tune", tmp_path / "f.py", *SIZES, "--trials", 1, "--json")
    stopped, went_on = command(*asked), command(*asked, "--keep-going")
    assert (stopped.exit_code, stopped.stdout) == (2, "") and "--keep-going" in stopped.stderr
    assert (went_on.exit_code, len(went_on.stdout.splitlines())) == (2, 2)
    assert "f.py:scale: line 12: T.parallel shows that the function is already scheduled" in went_on.stderr


def test_a_loader_picks_the_library_of_the_nearest_size(results, tmp_path):
    loaded, picked = runpy.run_path(str(results["score"].save(tmp_path))), []
    loaded["_KERNELS"].update(
        {size: lambda *_, size=size: picked.append(size) for size in loaded["_KERNELS"]}
    )
    for batch in (1, 15, 17, 9000):
        loaded["kernel"](np.empty((batch, 64)), None, None)
    assert picked == [(1,), (1,), (256,), (256,)]


def test_saving_replaces_the_kernels_own_files_and_no_others(results, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    results["score"].save(tmp_path, "../a b")
    results["scale"].save(tmp_path, "../a b")
    kept = ["a_b.json", "a_b.s", "a_b.scheduled.py", "liba_b.so", "load_a_b.py", "notes.txt"]
    assert names_in(tmp_path) == kept
    (tmp_path / "notes.txt").rename(tmp_path / "notes.json")
    with pytest.raises(tunery.BadInput, match=r"notes\.json exists"):
        results["scale"].save(tmp_path, "notes")
    assert len(names_in(tmp_path)) == len(kept) and (tmp_path / "notes.json").read_text() == "mine"
    with pytest.raises(tunery.BadInput, match="no folder"):
        results["scale"].save(tmp_path / "notes.json")


def test_a_process_that_loaded_a_kernel_gets_the_one_that_replaced_it(results, tmp_path):
    x, weights, out = np.ones((3, 64), np.float32), np.ones(64, np.float32), np.zeros(64, np.float32)
    scale = runpy.run_path(str(results["scale"].save(tmp_path)))["kernel"]
    score = runpy.run_path(str(results["score"][0].save(tmp_path)))["kernel"]
    scale(weights, out)
    score(x, weights, out[:3])
    assert out.tolist() == [64] * 3 + [0.5] * 61


def test_a_plan_is_not_saved(results, tmp_path):
    with pytest.raises(tunery.Error, match="is a plan"):
        results["scale"].model_copy(update={"verified_on": None}).save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_loader_refuses_a_cpu_that_lacks_its_instructions_and_keeps_names_as_text(
    results, tmp_path, monkeypatch
):
    loader = results["scale"].model_copy(update={"device": "x'\"\nraise SystemExit"}).save(tmp_path)
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: "flags : fpu sse2")
    with pytest.raises(ImportError, match="SystemExit, and needs a CPU with"):
        runpy.run_path(str(loader))


def test_a_built_kernel_works_on_torchs_own_memory(results):
    import torch

    kernel, weights = results["score"].build(), torch.randn(64)
    x, whole = torch.randn(1 + 5 * 64)[1:].view(5, 64), torch.zeros(9)
    kernel(x, weights, whole[3:8])
    torch.testing.assert_close(whole, torch.nn.functional.pad(x @ weights, (3, 1)))
    out = whole[:5]
    for arguments, cause in [
        ((x.T.contiguous().T, weights, out), r"argument 0 \(x\) must be contiguous"),
        ((x, weights, torch.zeros(10)[::2]), "argument 2 .* must be contiguous"),
        ((x, torch.ones(1).expand(64), out), "argument 1 .* must be contiguous"),
        ((x.bfloat16(), weights, out), "must be float32, not bfloat16"),
        ((x, weights, whole), r"shape \(5,\)"),
        ((x, weights, x[0, :5]), "shares memory"),
        ((x.to("meta"), weights, out), "argument 0"),
        ((x.to_sparse(), weights, out), "argument 0"),
        ((torch._neg_view(x), weights, out), "argument 0 .* is a negated view"),
    ]:
        with pytest.raises(tunery.BadInput, match=cause):
            kernel(*arguments)


@pytest.mark.thorough
def test_bfloat16_tensors_from_torch(tmp_path):
    import torch

    parameters = f"{buffer('A', (33,), 'bfloat16')}, {buffer('B', (33,), 'bfloat16')}"
    result = tunery.tune(function(parameters, "for i in range(33):\n    B[i] = A[i] + A[i]"), "cpu", trials=1)
    for kernel in (result.build(), runpy.run_path(str(result.save(tmp_path)))["kernel"]):
        a, b = torch.randn(33).bfloat16(), torch.zeros(33).bfloat16()
        kernel(a, b)
        assert torch.equal(b, a + a)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["softmax", "matmul_f16_ragged", "matmul_bf16", "layer_norm"])
def test_a_saved_library_computes_the_very_bits_of_a_built_kernel(name, tmp_path):
    from tests.support.samples import analysis_of, arguments_for
    from tunery_core.tensors import as_tensor

    result, func = tunery.tune(sample(name), "cpu", trials=1), analysis_of(sample(name)).func
    built, saved = arguments_for(func), arguments_for(func)
    result.build()(*built)
    runpy.run_path(str(result.save(tmp_path)))["kernel"](*map(as_tensor, saved))
    assert built[-1].tobytes() == saved[-1].tobytes()


@pytest.mark.thorough
def test_8_bit_floats_come_from_numpy_and_torch_and_a_wrong_format_is_refused(tmp_path):
    import torch

    from tests.support.samples import WORKLOADS, analysis_of, arguments_for, assert_close, widened

    script = (WORKLOADS / "check/llm/matmul_fp8.py").read_text()
    result, arrays = tunery.tune(script, "cpu", trials=1), arguments_for(analysis_of(script).func)
    x, weight, rows, columns, _ = widened(arrays)
    tensors = [torch.from_numpy(a.view("uint8")).view(getattr(torch, a.dtype.name)) for a in arrays]
    for kernel in (result.build(), runpy.run_path(str(result.save(tmp_path)))["kernel"]):
        for arguments in (arrays, tensors):
            arrays[-1][...] = 0
            kernel(*arguments)
            assert_close(arrays[-1], x @ weight.T * rows[:, None] * columns)
        with pytest.raises(Exception, match="must be float8_e4m3fn, not float8_e5m2"):
            kernel(arrays[0].view("float8_e5m2"), *arrays[1:])


@pytest.mark.parametrize(("example", "said"), [("older_dump", "match NumPy"), ("ship", "matches torch")])
def test_the_examples(example, said, capsys):
    runpy.run_path(str(ROOT / f"examples/{example}.py"))
    assert said in capsys.readouterr().out


def test_a_known_workload_is_looked_up_with_no_child_and_no_slow_import(results, shared_home, tmp_path):
    (tmp_path / "f.py").write_text("# Comments make no difference.\n" + DUMP.read_text())
    (tmp_path / "sitecustomize.py").write_text("import subprocess\nsubprocess.Popen.__init__ = None\n")
    variables = NO_GPU | {"TUNERY_HOME": shared_home, "TVM_NUM_THREADS": "2", "PYTHONPATH": str(tmp_path)}
    asked = [sys.executable, "-X", "importtime", TUNERY, "best", tmp_path / "f.py", "--shape", "batch=1"]
    done = subprocess.run(asked, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and results["score"][0].id in done.stdout, done.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "sqlalchemy" in imported and not imported & {"tvm", "numpy", "alembic", "httpx", "fastapi"}


def test_the_newest_revision_is_the_one_that_alembic_reaches(database_url):
    db = Database(database_url)
    with db.read() as connection:
        assert connection.exec_driver_sql("SELECT * FROM alembic_version").scalar_one() == newest_revision()
    db.close()
