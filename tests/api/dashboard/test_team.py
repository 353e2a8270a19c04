"""The choice of a project, and the pages of a team's upkeep."""

import re
from dataclasses import replace

import pytest

from tests.support import orders
from tests.support.orders import DEVICE
from tests.support.pages import one_database, part, words
from tests.support.samples import sample, workload
from tests.support.stocked import VERSIONS, matmul, model_of, stock
from tunery_core.devices import cpu_device
from tunery_db import fleet, jobs, models
from tunery_db.records import LOCAL, Rival

NEW = cpu_device("New", "avx2", 2)


@pytest.mark.every(2)
def test_a_chosen_project_narrows_every_list_and_a_link_to_another_still_opens(db, browser):
    made = {
        name: stock(db, workload(matmul(8 + n, name=f"{name}_fn")), [1.0], project=name)
        for n, name in enumerate("abc")
    }
    for name, job in made.items():
        models.save(db, model_of(f"{name}_model", (job, 1)), LOCAL)
    browser.sign_in(db, "ada", "submit", projects=["a", "b"])

    def named(path):
        return set(re.findall(r">(\w)_(?:fn|model)<", browser.page(path)))

    lists = ("/", "/results", "/jobs", "/models")
    assert re.findall(r'<button name="project" value="(\w*)"', browser.page("/")) == ["", "a", "b"]
    assert [named(path) for path in lists] == [{"a", "b"}] * 4 and 'class="project"' in browser.page("/jobs")
    chosen = browser.send_form("/project?next=/results%3Fq=fn%26after=1%26project=a", {"project": "b"})
    assert chosen.url.raw_path == b"/results?q=fn"
    assert [named(path) for path in lists] == [{"b"}] * 4 and named("/jobs?project=a") == {"a"}
    assert "<option selected>b<" in browser.page("/submit")
    assert all(
        "a_fn" in browser.page(path) for path in (f"/jobs/{made['a'].id}", f"/workloads/{made['a'].workload}")
    )
    other = stock(db, workload(matmul(9, name="b_fn")), [7.0], NEW, project="a")
    assert part(browser.page(f"/workloads/{other.workload}?device={NEW.name}"), "latency") == "7.00 ms"
    browser.cookies.set("tunery_project", "c", "localhost.local")
    assert named("/jobs") == {"a", "b"}


@one_database
def test_a_worker_that_is_busy_for_another_project_counts_as_busy(db, browser):
    jobs.submit(db, orders.order(project="a"))
    worker = orders.ledger(db, "w")
    fleet.heartbeat(db, "w", DEVICE, VERSIONS, False)
    assert worker.claim() and "Busy workers 1 of 1" in words(browser.page("/?project=b"))


@one_database
def test_what_a_retune_changed_and_what_is_stale_and_retuning_that(db, browser):
    old = stock(db, workload(matmul(8)), [3.0])
    jobs.submit(
        db,
        orders.order(
            workload=workload(matmul(8)),
            sizes=(),
            tvm_version=VERSIONS["tvm"],
            rules_version=int(VERSIONS["rules"]),
            retune=True,
        ),
    )
    worker = orders.ledger(db, **VERSIONS)
    won = replace(orders.winner(1.0), hint=old.best.hint | {"tile": [64, 4], "prefetch": 16})
    worker.succeed(worker.claim(), won, True, Rival(old.best.id, 1.25, 2.5), 8)
    changed = words(browser.page("/changes")).replace("\N{MULTIPLICATION SIGN}", "x")
    assert "matmul 2.50 ms 1.25 ms 2.00x tile 8x4 → 64x4 prefetch not set → 16" in changed
    fleet.heartbeat(db, "w", NEW, VERSIONS, False)
    assert f"matmul it has a result only for {DEVICE.name}" in words(browser.page("/stale"))
    browser.send_form(f"/stale?device={NEW.name}")
    assert [(job.device, job.priority) for job in jobs.list_jobs(db, 9, None, status=["queued"]).items] == [
        (NEW.name, -50)
    ]
    for size in (16, 2):
        stock(db, workload(sample("matmul_f16_dynamic"), m=size), [1.0], sizes=(size,))
    assert re.findall(r"m=(\d+)", words(browser.page("/stale"))) == ["2", "16"]


@one_database
def test_the_audit_log_is_for_admins_of_every_project(db, browser):
    browser.sign_in(db, "partial", "admin", projects=["a"])
    assert browser.get("/audit").status_code == 403 and "/audit" not in browser.page("/")
    browser.sign_in(db, "root", "admin")
    assert "partial" in part(browser.page("/audit?action=token_create"), "main")
    assert "partial" not in browser.page("/audit?action=prune")
