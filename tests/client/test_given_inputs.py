"""A caller's own inputs are checked and timed, and neither they nor their result reach anyone else."""

import contextlib
import io
import json
import zipfile
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import sqlalchemy as sa
import torch

import tunery
from tests.support import commands, planted
from tests.support.indexed import EMBEDDING, F, script
from tests.support.samples import CPU, analysis_of, buffer, function, workload
from tests.support.servers import wait_until
from tunery.backend import default_backend
from tunery.exchange import dumps
from tunery_core import limits
from tunery_core.given import as_file
from tunery_core.queue import LocalDelivery
from tunery_core.versions import tvm_version
from tunery_core.wire import JobRequest
from tunery_db import jobs, tables
from tunery_db.database import Database
from tunery_db.records import Order
from tunery_db.trials import job_trials
from tunery_rules import RULES_VERSION
from tunery_worker.verify.verifier import Verifier
from tunery_worker.worker import Worker

KELVIN = script({"a": ("64", F), "o": ("64", F)}, ("64", "S", "o[i] = T.log(a[i] - T.float32(273.15))"))
WARM = np.linspace(280, 330, 64, dtype=F)
# Row b holds the sum of x from off[b] to off[b + 1].
SEGMENTS = script(
    {"x": ("64", F), "off": ("9", "int32"), "scale": F, "out": ("8", F)},
    ("8", "S", "out[i] = T.float32(0)", "for j in range(off[i], off[i + 1]):", "    out[i] += x[j] * scale"),
)
OFFSETS = np.arange(0, 72, 8, dtype="int32")


def stored_inputs(db):
    with db.read() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(tables.inputs)).scalar()


@pytest.mark.parametrize("question", [{"target": "cpu"}, {"target": "h100", "emulate": True}], ids=str)
@pytest.mark.every(2)
def test_a_function_that_no_generated_input_suits_is_tuned(question, home, tmp_path):
    with pytest.raises(tunery.TuningFailed, match="give inputs of your own"):
        tunery.tune(KELVIN, **question, trials=1)
    result = tunery.tune(KELVIN, **question, trials=2, inputs=[torch.from_numpy(WARM), None])
    result.build()(WARM, out := np.zeros(64, F))
    np.testing.assert_allclose(out, np.log(WARM - np.float32(273.15)), 1e-6)
    assert result.owner == "local" and tunery.best(KELVIN, **question) == result

    backend = default_backend()
    assert not stored_inputs(backend.db)
    assert not [file for file in home.rglob("*") if file.is_file() and WARM.tobytes() in file.read_bytes()]
    dumps.dump(backend, tmp_path / "dump.jsonl")
    restored = {"TUNERY_HOME": str(tmp_path / "restored")}
    assert commands.run("load", tmp_path / "dump.jsonl", **restored).returncode == 0
    with (
        contextlib.closing(Database(f"sqlite:///{tmp_path}/restored/tunery.db")) as db,
        db.read() as connection,
    ):
        assert connection.execute(sa.select(tables.results.c.owner)).scalars().all() == ["local"]
        assert not connection.execute(sa.select(tables.bests)).all()


def test_they_are_what_is_timed_and_the_generated_ones_are_checked_too():
    verifier = Verifier(analysis_of(SEGMENTS), CPU, given={1: OFFSETS, 2: np.array(0.25, F)})
    cases = verifier.cases()
    x, offsets, scale, _ = verifier.timing_inputs()
    assert offsets.tolist() == OFFSETS.tolist() and scale == 0.25 and x.std() > 0.5
    assert [case.given for case in cases.for_all] == [True, False, False, False] and cases.for_finalists


def test_generated_indices_that_make_no_sense_are_left_out():
    nest = "64", "S", 'out[i] = x[T.Cast("int32", at[i] * T.float32(3))]'
    text = script({"at": ("64", F), "x": ("64", F), "out": ("64", F)}, nest)
    cases = Verifier(analysis_of(text), CPU, given={0: np.linspace(0, 1, 64, dtype=F)}).cases()
    assert [case.given for case in cases.for_all if case.kind == "random"] == [True] and cases.for_finalists


def test_bad_inputs_are_named_and_make_no_job(home):
    x = np.zeros(64, F)
    for inputs, cause in [
        ([x.astype("float64")], r"x must be float32 of the shape \(64,\), not float64"),
        ([x[:8]], r"not float32 of the shape \(8,\)"),
        ([x.astype(ml_dtypes.bfloat16)], "not bfloat16"),
        ({"offsets": OFFSETS}, "no parameter offsets; it has x, off, scale, out"),
        ({"x": x, "arr_0": x}, "x is given twice"),
        ([None] * 4 + [x], "no parameter number 5"),
        ([None, None, x], "scale must be a number"),
        ([None, None, np.zeros((), "V4")], "scale must be a number"),
        ([{"a": 1}], "neither an array of numbers nor a number"),
        (x, "must be a list in parameter order"),
        ([np.zeros(limits.INPUT_BYTES + 1, "uint8")], "the limit is 64 MiB"),
    ]:
        with pytest.raises(tunery.BadInput, match=cause):
            tunery.tune(SEGMENTS, "cpu", inputs=inputs)
    with pytest.raises(tunery.BadInput, match="one function at one shape"):
        tunery.tune(EMBEDDING, "cpu", shape={"n": [1, 2]}, inputs=[])
    assert not home.exists()


def test_a_file_that_unpacks_past_the_limit_is_refused_unread():
    bomb = io.BytesIO()
    with zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("x.npy", bytes(limits.INPUT_BYTES + 2048))
    for file, cause in ((bomb.getvalue(), "the limit is 64 MiB"), (b"x,y\n1,2\n", "not a file of arrays")):
        with pytest.raises(tunery.BadInput, match=cause):
            default_backend().submit(JobRequest(script=SEGMENTS, target="cpu"), inputs=file)


def test_no_message_holds_their_values():
    with pytest.raises(
        tunery.TuningFailed, match="gives the index …, which is out of bounds for axis 0"
    ) as failure:
        tunery.tune(EMBEDDING, "cpu", shape={"n": 1}, trials=1, inputs=[np.array([987654321])])
    assert "987654321" not in str(failure.value) and not stored_inputs(default_backend().db)


@pytest.mark.thorough
def test_a_kernel_that_is_wrong_on_them_alone_loses(tmp_path):
    db, given = Database(f"sqlite:///{tmp_path}/db"), np.full((planted.ROWS, planted.LENGTH), 77.25, F)
    hints = [{"rule": "planted", "fault": "wrong_when_large"}]
    order = Order(
        workload(planted.SCRIPT), (), CPU, tvm_version(), RULES_VERSION, 1, hints=hints, given_inputs=True
    )
    job = jobs.submit(db, order, as_file({"0": given})).id
    with (
        contextlib.closing(Worker(db, LocalDelivery(), CPU, planted.__name__)) as worker,
        worker.running(job),
    ):
        wait_until(lambda: jobs.get(db, job).ended, 200)
    (trial,) = job_trials(db, job)
    assert trial.status == "wrong_result" and "on the given inputs, p2[…] is …, expected …" in trial.message
    assert "77" not in jobs.get(db, job).error.partition("such as")[2]


@pytest.mark.thorough
def test_on_a_server_the_result_is_its_senders_alone(postgresql_url, tmp_path):
    team = {"TUNERY_DATABASE_URL": postgresql_url, "TVM_NUM_THREADS": "1"}
    made = (commands.run("token", "create", name, "--role", "submit", **team) for name in ("one", "two"))
    tokens = [done.stdout.split()[0] for done in made]
    (tmp_path / "f.py").write_text(SEGMENTS)
    np.savez_compressed(tmp_path / "a.npz", off=OFFSETS, scale=2, out=np.zeros(8, F))
    with commands.server(**team) as url, contextlib.closing(Database(postgresql_url)) as db:
        one, two = (tunery.Client(url, token) for token in tokens)
        shared = two.tune(SEGMENTS, "cpu", trials=1)
        options = "--target", "cpu", "--trials", 1, "--inputs", tmp_path / "a.npz"
        (job,) = commands.run_json(
            "tune", tmp_path / "f.py", *options, TUNERY_SERVER=url, TUNERY_TOKEN=tokens[0]
        )
        assert job["given_inputs"] and not job["cached"] and job["best"]["owner"] == "one"
        assert (one.best(SEGMENTS, "cpu").id, two.best(SEGMENTS, "cpu").id) == (job["best"]["id"], shared.id)
        assert one.tune(SEGMENTS, "cpu", trials=1).id == shared.id

        def ask(token, path, *more):
            return commands.curl(f"{url}/v1/{path}", "--header", f"Authorization: Bearer {token}", *more)

        form = "-F", f"script=@{tmp_path}/f.py", "-F", f"inputs=@{tmp_path}/a.npz"
        status, posted = ask(
            tokens[0], "jobs?target=cpu", *form, "-F", f"options={json.dumps({'trials': 1})}"
        )
        latest = ask(tokens[0], f"jobs/{posted['id']}?wait=200")[1]["best"]["id"]
        bests = [ask(token, f"workloads/{shared.workload}/best?target=cpu")[1]["id"] for token in tokens]
        assert status == 202 and bests == [latest, shared.id] and not stored_inputs(db)


def test_only_their_sender_joins_their_job_and_a_cancelled_one_keeps_none(db):
    order = Order(workload(function(buffer("x", (1,)), "x[0] = x[0]")), (), CPU, "1", 1, 1, given_inputs=True)
    first, second = (jobs.submit(db, order, bytes([n])) for n in (1, 2))
    assert [jobs.inputs_of(db, job.id) for job in (first, second)] == [b"\1", b"\2"]
    others = jobs.submit(db, replace(order, sender="another"), b"\2")
    assert jobs.submit(db, order, b"\2").id == second.id != others.id
    jobs.cancel(db, others.id)
    jobs.cancel(db, first.id)
    assert jobs.inputs_of(db, first.id) is None and stored_inputs(db) == 1
