"""Tuned models: their records, their pages, and what becomes of them."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import httpx
import pytest

from tests.support import orders
from tests.support.orders import ROOT_USER
from tests.support.pages import (
    Browser,
    one_database,
    part,
    the_stricter_database,
)
from tests.support.samples import workload
from tests.support.stocked import VERSIONS, matmul, model_of, stock
from tunery.remote import Remote
from tunery_core.errors import Unavailable
from tunery_core.gpus import catalogue_device
from tunery_core.tuned_models import Model
from tunery_core.wire import every_item
from tunery_db import care, deletion, dumping, jobs, loading, models, tables
from tunery_db.database import Database
from tunery_db.ledger import order_of
from tunery_db.records import Outcome

H100 = catalogue_device("h100", emulated=True)


@pytest.fixture
def tuned(db):
    """The slower kernel is called once, and the faster six times."""
    return stock(db, workload(matmul(8, name="slower")), [2.0]), stock(
        db, workload(matmul(9, name="faster")), [1.0]
    )


def send(browser, request, id=None):
    method, path = ("PUT", f"/v1/models/{id}") if id else ("POST", "/v1/models")
    return browser.request(method, path, json=request.model_dump())


def classifier(browser, tuned, **fields):
    request = model_of(
        "classifier", (tuned[0], 1), (tuned[1], 6), {"name": "sort", "problem": "TVM writes it"}, **fields
    )
    return send(browser, request).raise_for_status().json()["id"]


@pytest.mark.every(2)
def test_a_model_is_found_by_its_name_and_its_time_goes_by_calls(db, browser, tuned):
    assert browser.rows("q=classifier") == []
    id = classifier(browser, tuned, left=[{"name": "linalg_qr", "why": "no formula"}])
    model = Model.model_validate(browser.get(f"/v1/models/{id}").json())
    assert [(k.name, k.share) for k in model.kernels] == [("faster", 0.75), ("slower", 0.25), ("sort", None)]
    assert (model.total_ms, model.tuned_count, model.kernel_count) == (8.0, 2, 3)
    page = browser.page(f"/models/{id}")
    assert "faster 75.0% 6 1.00 ms 6.00 ms text slower 25.0% 1 2.00 ms" in part(page, "time")
    assert re.search("sort .* TVM writes it linalg_qr .* no formula", part(page, "untuned"))
    assert "2 of 3 kernels ran on" in part(page, "checked") and "tuned model matched ONNX Runtime" in page
    assert {row["name"] for row in browser.rows("q=classifier")} == {"faster", "slower"}
    assert all(
        f"/models/{id}" in browser.page(path) for path in ("/", "/results?q=Classif", "/models?q=classif")
    )
    assert "classifier calls it 6 times" in part(browser.page(f"/workloads/{tuned[1].workload}"), "models")
    assert [one["id"] for one in browser.get(f"/v1/models?workload={tuned[0].workload}").json()["items"]] == [
        id
    ]
    care.withdraw(db, tuned[1].best.id, ROOT_USER, "wrong", lambda order: order)
    assert "text withdrawn slower" in part(browser.page(f"/models/{id}"), "time")
    browser.delete(f"/v1/models/{id}").raise_for_status()
    assert browser.rows("q=classifier") == [] and len(browser.rows()) == 1


@one_database
def test_a_search_follows_a_record_that_is_renamed_or_loses_a_kernel(browser, tuned):
    id = classifier(browser, tuned)
    for name, kept in ("classifier", tuned), ("renamed", tuned), ("renamed", tuned[:1]):
        send(browser, model_of(name, *((job, 1) for job in kept)), id).raise_for_status()
        assert {row["name"] for row in browser.rows(f"q={name}")} == {job.name for job in kept}
    assert browser.rows("q=classifier") == []


@the_stricter_database
def test_of_tunings_that_are_stored_at_once_one_is_the_latest(db, tuned):
    request = model_of("net", (tuned[0], 1)).model_copy(update={"kernels": []})
    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            list(pool.map(lambda _: models.save(db, request, ROOT_USER), range(4)))
            assert len(models.list_models(db, 9, None, latest=True).items) == 1


@one_database
def test_only_the_last_record_waits_for_a_server_that_is_busy(browser, tuned, monkeypatch):
    remote, refusals = Remote("http://localhost"), []

    def answer(method, path, **content):
        return refusals.pop() if refusals else browser.request(method, path, **content)

    monkeypatch.setattr(remote, "_http", mock.Mock(request=answer))
    monkeypatch.setattr("tunery.remote.time", mock.Mock(monotonic=lambda: 0))
    id = remote.save_model(running := model_of("net", (tuned[0], 1), status="running")).id
    refusals += [httpx.Response(status, text="try later") for status in (429, 502, 503)]
    with pytest.raises(Unavailable):
        remote.save_model(running, id)
    assert remote.save_model(model_of("net", (tuned[0], 1)), id).status == "succeeded"


@one_database
def test_while_it_tunes_its_page_follows_the_trials(db, browser, tuned):
    with db.read() as connection:
        flying = jobs.submit(db, replace(order_of(connection, tuned[1].id), trials=9))
    begun = send(browser, model_of("begun", (flying, 6), status="running")).json()["id"]
    assert "faster" in part(browser.page(f"/models/{begun}"), "time")
    request = model_of("live", (tuned[0], 1), (flying, 6), {"name": "later"}, status="running", check=None)
    id, worker = send(browser, request).json()["id"], orders.ledger(db, **VERSIONS)
    worker.add_trial(worker.claim(), orders.candidate(1), Outcome("ok", latency_ms=3.0))
    page = browser.page(f"/models/{id}")
    assert re.search(r"faster 90.0% .* 1 of 9 slower 10.0% .* later .* waiting", part(page, "time"))
    assert part(page, "total") == "20.0 ms so far" and "has not been compared" in part(page, "checked")
    with db.write() as connection:
        connection.execute(tables.models.update().values(updated_at=tables.models.c.updated_at - 600))
    assert "silent for 10 min" in browser.page("/models")
    assert (
        send(browser, request.model_copy(update={"status": "cancelled"}), id).json()["status"] == "cancelled"
    )


@pytest.mark.every(2)
def test_devices_stand_side_by_side_and_the_history_has_what_was_new(db, browser, tuned):
    first, repeat = classifier(browser, tuned), classifier(browser, tuned, trials=0)
    last = classifier(browser, (tuned[0], stock(db, workload(matmul(9, name="faster")), [0.5])))
    on_gpu = [stock(db, workload(matmul(8 + n, name=job.name)), [0.25], H100) for n, job in enumerate(tuned)]
    emulated = classifier(
        browser, on_gpu, check={"peer": "ONNX Runtime", "compared": "graph", "inputs": "seeded"}
    )
    page = browser.page(f"/models/{last}")
    assert "faster 500 µs ≈ 250 µs estimate" in part(page, "devices")
    assert re.findall(r"/models/(\w+)", page.partition('id="history"')[2]) == [emulated, last, first]
    assert f'{last}">tuned again' in browser.page(f"/models/{repeat}")
    listed = browser.get("/v1/models?latest=true").json()["items"]
    assert [(one["id"], one["total_ms"]) for one in listed] == [(emulated, None), (last, 5.0)]
    assert "nothing was timed" in (said := part(browser.page(f"/models/{emulated}"), "checked"))
    assert "has not run with these kernels" in said
    browser.delete(f"/v1/models/{last}")
    care.prune(db, 0)
    assert browser.get(f"/v1/models/{repeat}").json()["latest"]
    again = classifier(browser, tuned, trials=0)
    care.prune(db, 0)
    assert [one["id"] for one in browser.get("/v1/models").json()["items"]] == [again, emulated, first]


@the_stricter_database
def test_a_record_names_only_its_projects_jobs_and_only_its_sender_changes_it(db, browser, tuned):
    request = model_of("net", (tuned[0], 1))
    faults = [
        {"project": "other"},
        {"device": "another"},
        {"name": "a\0"},
        {"kernels": [{"name": "k", "calls": 1, "point": 1}]},
    ]
    faults.append({"kernels": [{"name": "k", "calls": 1, "latency_ms": 0.1}]})
    for fault in faults:
        assert browser.post("/v1/models", json=request.model_dump() | fault).status_code == 422, fault
    id = models.save(db, request, ROOT_USER).id
    assert send(browser, request, id).status_code == 403


@pytest.mark.every(2)
def test_a_dump_carries_models_and_a_deleted_kernel_leaves_no_name_in_one(db, browser, tuned, tmp_path):
    id = classifier(browser, tuned, status="failed", error="first at slower")
    entries = every_item(lambda cursor: dumping.dump_page(db, cursor))
    with contextlib.closing(Database(f"sqlite:///{tmp_path / 'other.db'}")) as other:
        assert [loading.load(other, entries).models for _ in range(2)] == [1, 0]
        assert models.get(other, id, None) == models.get(db, id, None)
        path = f"/workloads/{tuned[0].workload}"
        for section in ("models", "why"):
            assert part(Browser(other).page(path), section) == part(browser.page(path), section)
    deletion.delete(db, tuned[0].workload, None, "root")
    left = browser.get(f"/v1/models/{id}").text + browser.page(f"/models/{id}")
    assert "faster" in left and not re.search(f"slower|{tuned[0].workload}|{tuned[0].id}", left)
    ended = send(browser, model_of("classifier", (tuned[0], 1), (tuned[1], 6)), id).json()
    assert ended["status"] == "succeeded" and "slower" not in browser.get(f"/v1/models/{id}").text
    deletion.delete(db, tuned[1].workload, None, "root")
    assert browser.get("/v1/models").json()["items"] == []
