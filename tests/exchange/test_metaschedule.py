import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
from tvm import relax
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

import tunery
from tests.support import commands
from tests.support.samples import ROOT, buffer, function, sample
from tunery.exchange import calls, encoding, foreign
from tunery.exchange.files import RECORDS, WORKLOADS
from tunery_core.errors import BadInput
from tunery_core.ir import same
from tunery_core.script.parse import parse
from tunery_core.upkeep import TokenRequest, WithdrawRequest
from tunery_core.wire import LookupRequest
from tunery_models.kernels import kernels_of
from tunery_models.lowering import lower

REAL = Path(__file__).with_name("fixtures") / "metaschedule"
MAXIMUM = function(
    f"{buffer('A', (64, 1000))}, {buffer('B', (64,))}",
    """
for i, k in T.grid(64, 1000):
    with T.sblock("top"):
        vi, vk = T.axis.remap("SR", [i, k])
        with T.init():
            B[vi] = T.min_value("float32")
        B[vi] = T.max(B[vi], A[vi, vk])
""",
)
SIGMOID = function(
    f"{buffer('A', (64, 512))}, {buffer('B', (64, 512))}",
    """
for i, j in T.grid(64, 512):
    with T.sblock("gate"):
        vi, vj = T.axis.remap("SS", [i, j])
        B[vi, vj] = T.sigmoid(A[vi, vj])
""",
)

pytestmark = pytest.mark.usefixtures("child")


def answers(place, *arguments, status=0):
    done = place.run(*arguments, "--target", "cpu", "--json")
    assert done[0] == status, done
    return [json.loads(line) for line in done[1].splitlines()]


def best(place, script, **question):
    return place.backend.lookup(LookupRequest(scripts=[script], **{"target": "cpu"} | question))[0]


def saved(folder, script):
    (folder / "script.py").write_text(script)
    return folder / "script.py"


def recorded(folder, script, *recipes, target="llvm"):
    """A database that stock TVM writes, in which each recipe claims to be slower than the one before."""
    folder.mkdir(exist_ok=True)
    database, mod = ms.database.JSONDatabase(work_dir=str(folder)), tvm.IRModule({"main": parse(script)})
    for position, recipe in enumerate(recipes):
        recipe(sch := Schedule(mod))
        workload, seconds = database.commit_workload(mod), [1e-9 * (position + 1)]
        database.commit_tuning_record(
            ms.database.TuningRecord(sch.trace, workload, seconds, tvm.target.Target(target))
        )
    return folder


def padded_with_zeros(sch):
    sch.pad_einsum(sch.get_sblock("top"), [1, 16])


def column_by_column(sch):
    sch.reorder(*reversed(sch.get_loops("top")))


@pytest.mark.thorough
def test_stock_tvm_applies_an_export_to_a_function_and_to_a_relax_model(laptop, tmp_path):
    imported = answers(laptop, "import", REAL, "--top", 1)
    assert [[record["status"] for record in one["records"]] for one in imported] == [["ok"]] * 2
    assert all(one["is_best"] and one["latency_ms"] > 0 for one in imported)
    answers(laptop, "tune", ROOT / "examples/workloads/dense_relu.py", "--trials", 1)
    exported = {one["name"]: one for one in answers(laptop, "export", tmp_path / "out")}
    assert exported["dense_relu"]["result"] and exported["imported_matmul"]["result"] == imported[1]["result"]

    command = [sys.executable, Path(__file__).with_name("stock.py"), tmp_path / "out"]
    stock = subprocess.run(command, capture_output=True, text=True)
    assert stock.returncode == 0, stock.stderr
    assert "matches NumPy" in stock.stdout and "2 of the model's 2 kernels are scheduled" in stock.stdout


@pytest.mark.parametrize(
    "layer", [lambda x: relax.op.nn.relu(relax.op.exp(x)), lambda x: relax.op.sum(x, 1, keepdims=True)]
)
def test_a_kernel_that_tune_module_sent_is_exported_as_the_stock_pipeline_has_it(layer):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((8, 8), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            out = builder.emit_output(layer(x))
        builder.emit_func_output(out)
    model = relax.get_pipeline("zero")(builder.get())
    (kernel,) = kernels_of(lower(model), {})
    wanted = model[kernel.name].with_attr("global_symbol", "main")
    assert any(same(one, wanted) for one in encoding.variants(encoding.senders_function(kernel.script)))


def test_a_planted_wrong_record_is_rejected_and_a_slow_one_displaces_nothing(laptop, tmp_path):
    wrong = recorded(tmp_path / "a", MAXIMUM, padded_with_zeros)
    (alone,) = answers(laptop, "import", wrong, "--project", "ads", status=1)
    assert laptop.backend.job(alone["job"]).project == "ads"
    assert [record["status"] for record in alone["records"]] == ["wrong_result"]
    assert alone["error"] == "none of its records passed" and best(laptop, MAXIMUM) is None

    (job,) = answers(laptop, "tune", saved(tmp_path, MAXIMUM), "--trials", 1)
    status, shown, _ = laptop.run(
        "import", recorded(tmp_path / "b", MAXIMUM, padded_with_zeros, column_by_column), "--target", "cpu"
    )
    assert status == 0 and "line 1: rejected, wrong_result" in shown and "line 2: ok" in shown
    assert "the best stays" in shown and best(laptop, MAXIMUM).id == job["best"]["id"]


@pytest.mark.thorough
def test_where_the_best_has_no_trace_the_fastest_that_has_one_stands_in(laptop, tmp_path):
    (job,) = answers(laptop, "tune", saved(tmp_path, SIGMOID), "--trials", 1, "--project", "ads")
    assert job["best"]["trace"] is None

    def export():
        return next(
            one for one in answers(laptop, "export", tmp_path / "out") if one["workload"] == job["workload"]
        )

    first, count = export(), len(laptop.backend.jobs(100))
    assert first["result"] != job["best"]["id"] == best(laptop, SIGMOID).id
    assert first["best_ms"] == job["best"]["latency_ms"] and first["latency_ms"] > 0
    assert {own.project for own in laptop.backend.jobs(100) if own.workload == job["workload"]} == {"ads"}
    assert export() == first and len(laptop.backend.jobs(100)) == count
    database = ms.database.JSONDatabase(work_dir=str(tmp_path / "out"))
    func = parse(SIGMOID)
    for mod in (func, tvm.IRModule({"main": func})):
        assert ms.tir_integration.compile_tir(database, mod, "llvm") is not None


def test_an_export_leaves_others_records_alone(laptop, tmp_path):
    shutil.copytree(REAL, tmp_path / "theirs")
    answers(laptop, "tune", saved(tmp_path, MAXIMUM), "--trials", 1)
    status, _, cause = laptop.run("export", tmp_path / "theirs", "--target", "cpu")
    assert status == 2 and "records that no export wrote" in cause
    assert (tmp_path / "theirs" / RECORDS).read_bytes() == (REAL / RECORDS).read_bytes()


def test_the_fastest_few_sound_records_are_chosen_from_a_file_as_it_is_found(tmp_path):
    rows = [json.loads(line) for line in (REAL / RECORDS).read_text().splitlines()][:6]
    for seconds, row in enumerate(rows):
        row[1][1] = [seconds + 1.0]
    rows[0][1][1] = [1e10]
    rows[1][1][2] = {"kind": "cuda"}
    rows[2][1][0][0].append(["Annotate", ["b0", '"x"'], ["pragma_import_llvm"], []])
    lines = [*map(json.dumps, [*rows, rows[3], [7, rows[3][1]]]), "", json.dumps(rows[3])[:500]]
    (tmp_path / RECORDS).write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    (tmp_path / WORKLOADS).write_bytes(
        b"\xef\xbb\xbf" + (REAL / WORKLOADS).read_bytes().replace(b"\n", b"\r\n\r\n")
    )

    selection = foreign.select(tmp_path, "llvm", 2)
    assert {index: [claim.line for claim in claims] for index, claims in selection.claims.items()} == {
        0: [4, 5]
    }
    assert sorted(selection.skipped.values()) == [1, 1, 1, 1]
    causes = {3: "pragma_import_llvm", 8: "not in database_workload.json", 10: "cut short"}
    assert selection.refused.keys() == causes.keys()
    assert all(cause in selection.refused[line] for line, cause in causes.items())
    assert [module for _, module in foreign.modules_in(tmp_path)] == [m for _, m in foreign.modules_in(REAL)]


def test_a_module_is_read_as_any_script_is_and_a_bad_one_spoils_no_other(laptop, tmp_path):
    for change in ('T.call_extern("float32", "abort")', "A[vi, vk + 1]"):
        recorded(tmp_path / "bad", MAXIMUM.replace("A[vi, vk]", change), lambda sch: None)
    garbage = base64.b64encode(b"12345678" + b'{"root": 1, "nodes": [{"type_key": ""}]}').decode()
    with (
        (tmp_path / "bad" / WORKLOADS).open("a") as workloads,
        (tmp_path / "bad" / RECORDS).open("a") as records,
    ):
        workloads.write(f'["1", "{garbage}"]\n["2", "AAAA')
        records.write("[2, [[[], []], [1.0], null, null]]\n[3, [[[], []], [1.0], null, null]]\n")
    errors = [one["error"] for one in answers(laptop, "import", tmp_path / "bad", status=1)]
    causes = "call_extern is not allowed", "out of bounds", "from another release", "cut short"
    assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors
    assert laptop.run("import", tmp_path / "nowhere", "--target", "cpu")[0] == 2


@pytest.mark.thorough
def test_a_module_whose_graph_is_damaged_is_refused_and_the_next_is_read(child):
    (_, module), _ = foreign.modules_in(REAL)
    text = base64.b64decode(module)[8:]
    for field in ("body", "buffer", "loop_var"):
        graph = json.loads(text)
        for node in graph["nodes"]:
            if isinstance(node.get("data"), dict) and field in node["data"]:
                node["data"][field] = 0
        damaged = base64.b64encode(bytes(8) + json.dumps(graph).encode()).decode()
        with pytest.raises(BadInput):
            child.ask(calls.DECODE, calls.Encoded(module=damaged, shape={}), "reading")
    assert child.ask(calls.DECODE, calls.Encoded(module=module, shape={}), "reading").workload.key


@pytest.mark.thorough
def test_through_a_server_with_and_without_a_worker(team, tmp_path):
    token = team.backend.create_token(TokenRequest(name="reader", role="read")).secret
    reader = type(team)(**team.settings | {"TUNERY_TOKEN": token})

    def export(place):
        shown = place.run("export", tmp_path / "out", "--target", job["device"], "--json")[1]
        return next(one for one in map(json.loads, shown.splitlines()) if one["workload"] == job["workload"])

    with commands.worker(**team.settings):
        imported = answers(team, "import", REAL, "--top", 6)
        assert [record["status"] for one in imported for record in one["records"]] == ["ok"] * 12
        (job,) = answers(team, "tune", saved(tmp_path, SIGMOID), "--trials", 1)
    assert export(reader)["result"] is None and "role submit" in export(reader)["notes"][0]
    assert "no live worker" in export(team)["notes"][0]
    assert {left.ended for left in team.backend.jobs(100)} == {True}
    with commands.worker(**team.settings):
        first = export(team)["result"]
        assert first and export(reader)["result"] == first
        again = team.backend.withdraw(first, WithdrawRequest(reason="it overflows")).job
        assert team.run("jobs", again.id)[0] == 0 and export(team)["result"] != first


@pytest.mark.thorough
def test_a_symbolic_function_goes_out_and_comes_back(laptop, tmp_path):
    script = sample("matmul_f16_dynamic").replace("4096", "64")
    (job, _) = answers(laptop, "tune", saved(tmp_path, script), "--trials", 1, "--shape", "m=16,2")
    (one,) = (
        one for one in answers(laptop, "export", tmp_path / "out") if one["workload"] == job["workload"]
    )
    assert one["result"] and one["shape"] == {"m": 16} and "1 more" in one["notes"][-1]
    database = ms.database.JSONDatabase(work_dir=str(tmp_path / "out"))
    assert ms.tir_integration.compile_tir(database, parse(script), "llvm") is not None
    assert any("m" in (back["error"] or "") for back in answers(laptop, "import", tmp_path / "out", status=1))
    imported = answers(laptop, "import", tmp_path / "out", "--shape", "m=3")
    assert imported and all(back["result"] for back in imported)


@pytest.mark.thorough
def test_a_gpus_records_are_checked_in_the_emulator(laptop, tmp_path):
    def bound(sch):
        for loop, thread in zip(
            sch.split(sch.get_loops("top")[0], [2, 32]), ("blockIdx.x", "threadIdx.x"), strict=True
        ):
            sch.bind(loop, thread)

    folder = recorded(tmp_path / "gpu", MAXIMUM, bound, target={"kind": "cuda", "arch": "sm_80"})
    assert laptop.run("import", folder, "--target", "cpu")[0] == 1
    assert laptop.run("import", folder, "--target", "a100", "--emulate")[0] == 0
    found = best(laptop, MAXIMUM, target="a100", emulate=True)
    assert (found.rule, found.verified_on, found.latency_ms) == ("cuda_imported", "emulator", None)
    assert isinstance(tunery.Result.model_validate(dict(found)).schedule(), Schedule)


@pytest.mark.thorough
def test_the_example():
    path = f"{Path(commands.TUNERY).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [ROOT / "examples/exchange.sh"], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("matches NumPy", "has nothing new", "now the best"))
