"""Jobs on the pages: taking them back, counting their trials, and seeing that they are stalled."""

import re

import pytest

from tests.support import orders
from tests.support.orders import DEVICE
from tests.support.pages import Browser, one_database, part, words
from tests.support.samples import workload
from tests.support.stocked import VERSIONS, matmul
from tunery_core import limits
from tunery_db import fleet
from tunery_db.ledger import Ledger

pytestmark = one_database
FORM = {"script": matmul(8), "trials": "8"}


@pytest.fixture(autouse=True)
def worker(db):
    fleet.heartbeat(db, "w", DEVICE, VERSIONS, False, rules=Browser(db).app.state.service.rules())


def test_withdrawing_takes_back_all_of_ones_own_requests_and_never_anothers(db, browser):
    browser.sign_in(db, "ada", "submit")
    (admin := Browser(db)).sign_in(db, "root", "admin")
    for sender in (browser, browser, admin):
        job = sender.send_form("/submit", FORM)
    assert "Stop it for everyone" in job.text and "Stop it" not in browser.page(job.url)
    for _ in range(2):
        page = admin.send_form(f"{job.url}/withdraw").text
    assert part(page, "status") == "queued" and "2 requests wait for this job, from ada" in page
    assert "Withdraw my request" not in page and browser.send_form(f"{job.url}/stop").status_code == 403
    page = browser.send_form(f"{job.url}/withdraw").text
    assert part(page, "status") == "cancelled"
    assert re.findall(r"(\w+) withdrew", part(page, "cancellations")) == ["root", "ada"]
    job = browser.send_form("/submit", FORM)
    admin.send_form(f"{job.url}/stop")
    assert part(browser.page(job.url), "cancellations").startswith("root stopped it for everyone")


def test_trials_count_as_their_sender_counts_them_and_the_api_keeps_its_own_count(db, browser):
    job = browser.send_form("/submit", FORM)
    rules = browser.app.state.service.rules()
    worker = Ledger(db, "w", DEVICE.name, VERSIONS, rules=rules)
    worker.finish_plan(worker.claim(), [[orders.candidate(1), orders.candidate(2)]], 2, 6)
    worker.add_trial(worker.claim(), orders.candidate(1), orders.PASSED)
    assert part(browser.page(job.url), "trials") == "7 of 8, 6 from earlier searches"
    found = browser.get(f"/v1{job.url.path}").json()
    assert (found["trials_done"], found["trials_total"]) == (1, 2)
    by_clock = browser.send_form("/submit", {"script": matmul(9), "seconds": "30"})
    assert part(by_clock.text, "trials") == "0 in 0 s of 30 s"
    listed = words(browser.page("/jobs"))
    assert "7 of 8" in listed and "0 in 0 s of 30 s" in listed and str(limits.TRIALS) not in listed


def test_a_job_that_no_worker_can_take_is_stalled_in_every_list(db, browser):
    job = browser.send_form("/submit", FORM)
    paths = ["/", "/jobs", job.url, f"/workloads/{workload(matmul(8)).key}"]
    assert not any(">stalled<" in browser.page(path) for path in paths)
    fleet.leave(db, "w")
    assert all(">stalled<" in browser.page(path) for path in paths)
