"""Databases that an earlier schema made must open, with everything in them. `fixtures/make.py` dumps one."""

import asyncio
import contextlib
import json

import httpx
import numpy as np
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.db.fixtures.contents import FOLDER, as_it_is, contents, load
from tests.support.orders import PASSED, candidate
from tests.support.samples import workload
from tunery.result import Result
from tunery_api.app import create_app
from tunery_api.service import Service
from tunery_core.queue import LocalDelivery
from tunery_core.versions import tvm_version
from tunery_db import care, deletion, jobs, results, shapes, tokens
from tunery_db.database import Database
from tunery_db.ledger import Ledger, order_of
from tunery_db.names import list_workloads
from tunery_db.records import Caller
from tunery_db.tables import metadata

REVISIONS = ["0001", "0003"]


@pytest.fixture(params=REVISIONS)
def dump(request, database_url):
    return FOLDER / f"{request.param}-{database_url.partition(':')[0]}.sql"


@pytest.fixture
def notes(dump):
    return json.loads(dump.with_suffix(".json").read_text())


@pytest.fixture
def db(dump, database_url):
    load(dump, database_url)
    with contextlib.closing(Database(database_url)) as database:
        yield database


@pytest.fixture
def job(db, notes):
    return {name: jobs.get(db, job) for name, job in notes["jobs"].items()}


def order_for(db, job):
    with db.read() as connection:
        return order_of(connection, job.id)


def without_new_fields(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: without_new_fields(now[name], then[name]) for name in now if name in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_fields, now, then))
    return now


def test_it_migrates_to_the_declared_tables_and_none_loses_its_rows(db, dump):
    text = dump.read_text(encoding="utf-8").replace("public.", "").replace('"', "")
    with db.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        for name, table in metadata.tables.items():
            # Summaries are derived, and a server makes them anew.
            if f"CREATE TABLE {name} (" in text and name != "summaries":
                count = connection.execute(sa.select(sa.func.count()).select_from(table)).scalar()
                # The result that is set aside was the best with packing and without.
                set_aside = 2 * (name == "bests")
                assert count == text.count(f"\nINSERT INTO {name} ") - set_aside > 0, name
        assert not any(connection.execute(sa.select(metadata.tables["bests"].c.summarized)).scalars())
    assert dump.stat().st_size < 150_000


def test_the_queries_answer_as_they_did(db, notes, job):
    (twin,) = (found for found in notes["contents"]["jobs"] if found["id"] == job["emulated"].id)
    twin |= {"best": None, "error": job["emulated"].error}
    assert without_new_fields(contents(db), notes["contents"]) == notes["contents"]
    ended = {name: found.status for name, found in job.items() if found.status != "succeeded"}
    assert ended == {"failed": "failed", "cancelled": "cancelled", "queued": "queued"}
    assert (job["tuned"].trials_done, job["tuned"].best.verified_on) == (3, "device")
    assert (job["replacement"].best.verified_on, job["replacement"].best.latency_ms) == ("emulator", None)
    assert job["tuned"].best.coverage == job["replacement"].best.coverage == 1
    assert job["cached"].cached and job["cached"].best == job["tuned"].best
    assert job["withdrawn"].best is None and "withdrawn by" in job["withdrawn"].error
    for asked, answer in (("tuned", "tuned"), ("withdrawn", "replacement")):
        assert results.best(db, order_for(db, job[asked]).slot, ["m"]) == job[answer].best


def test_its_token_finds_the_best_of_the_same_script(db, notes, job):
    assert workload(notes["script"], m=8).key == job["tuned"].workload
    question = {"scripts": [notes["script"]], "target": notes["target"], "shape": {"m": 8}}

    async def look_up(app, token):
        headers = {"Authorization": f"Bearer {notes['secrets'][token]}"}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), headers=headers) as client:
            return await client.post("http://localhost/v1/lookup", json=question)

    with contextlib.closing(Service(db, LocalDelivery())) as service:
        live, revoked = (asyncio.run(look_up(create_app(service), token)) for token in ("live", "revoked"))
    best = job["tuned"].best
    # What another TVM measured is kept, but not served.
    expected = best.model_dump(mode="json") if best.tvm_version == tvm_version() else None
    assert (live.status_code, live.json()["results"]) == (200, [expected])
    assert (revoked.status_code, revoked.json()["detail"]) == (401, "the token was revoked")


def test_all_of_it_is_in_the_default_project_and_can_be_found_stale_withdrawn_and_deleted(db, notes, job):
    caller = tokens.callers(db)[tokens.digest_of(notes["secrets"]["live"])]
    default = frozenset(["default"])
    assert caller.projects == (None if caller.role == "admin" else default)
    assert {one.project for one in job.values()} == default
    assert list_workloads(db, None, 99, None, default) == list_workloads(db, None, 99, None)
    tuned = job["tuned"]
    stale = shapes.list_stale(db, shapes.Edition(tuned.device, "99", 1, {}), default, 99, None).items
    assert (tuned.workload, tuned.shape, "tvm") in [(one.workload, one.shape, one.why) for one in stale]
    care.withdraw(db, tuned.best.id, caller, "no", lambda order: order)
    assert deletion.delete(db, tuned.workload, None, "root").results > 0


def test_an_admin_token_that_it_had_replaced_stops_working(dump, database_url):
    load(dump, database_url)
    with as_it_is(database_url) as connection:
        for since, secret in enumerate(secrets := [letter * 32 for letter in "abc"]):
            row = f"'{secret}', 'admin', 'admin', '{tokens.digest_of(secret)}', {since}"
            connection.exec_driver_sql(
                f"INSERT INTO tokens (id, name, role, digest, created_at) VALUES ({row})"
            )
    with contextlib.closing(Database(database_url)) as db:
        tokens.adopt_admin(db, secrets[1])
        assert [bool(tokens.callers(db)[tokens.digest_of(secret)]) for secret in secrets] == [
            False,
            True,
            True,
        ]
        assert sum(map(bool, tokens.callers(db).values())) == 3


def test_a_twin_of_what_it_had_withdrawn_is_set_aside(db, job):
    twin = job["emulated"]
    assert twin.best is None and "set aside" in twin.error
    assert results.best(db, order_for(db, twin).slot, ["m"]) is None
    assert results.challenger(db, order_for(db, twin).slot, ["m"]).verified_on == "emulator"
    assert not jobs.submit(db, order_for(db, twin)).cached


@pytest.mark.parametrize("which", ["tuned", "replacement"])
def test_its_result_builds_and_computes(job, which):
    kernel = Result.of(job[which].best).build()
    for m in (8, 13):
        rows = np.random.default_rng(m).integers(-99, 99, (m, 16)).astype("float32")
        sums = np.full(m, np.nan, "float32")
        kernel(rows, sums)
        np.testing.assert_array_equal(sums, rows.sum(axis=1))


def test_work_goes_on_where_it_stopped(db, job):
    queued, order = job["queued"], order_for(db, job["queued"])
    assert jobs.submit(db, order_for(db, job["tuned"])).cached
    joined = jobs.submit(db, order)
    assert (joined.id, joined.callers) == (queued.id, 2)
    ledger = Ledger(db, "new", queued.device, {"tvm": order.tvm_version, "rules": str(order.rules_version)})
    task = ledger.claim()
    assert (task.job, task.kind) == (queued.id, "plan")
    ledger.add_trial(task, candidate(1), PASSED)
    sender = Caller(queued.sender, "submit")
    assert [jobs.cancel(db, queued.id, sender).status for _ in range(2)] == ["running", "cancelled"]
    assert jobs.get(db, queued.id).trials_done == 1
