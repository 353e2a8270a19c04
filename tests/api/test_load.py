"""What keeps one caller's requests from holding up another's."""

import asyncio
import contextlib
import threading

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.orders import DEVICE, ORDER, PASSED, candidate, finish, ledger, order
from tests.support.samples import sample
from tunery_api.app import create_app
from tunery_api.fresh import Fresh
from tunery_api.service import Service
from tunery_core import limits
from tunery_core.queue import LocalDelivery
from tunery_core.upkeep import TokenRequest
from tunery_core.versions import tvm_version
from tunery_db import fleet, jobs, tokens
from tunery_db.database import Database
from tunery_db.records import Outcome

pytestmark = pytest.mark.usefixtures("own_account")


def serving(db, scenario, client="127.0.0.1"):
    """Runs `scenario(http)` against an application in this process."""

    async def main():
        with contextlib.closing(Service(db, LocalDelivery())) as service:
            app = create_app(service)
            transport = httpx.ASGITransport(app, client=(client, 1))
            watching = asyncio.create_task(app.state.watch.run())
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
                outcome = await scenario(http)
            watching.cancel()
            return outcome

    return asyncio.run(main())


@pytest.fixture
def sqlite(tmp_path):
    return Database(f"sqlite:///{tmp_path / 'tunery.db'}")


def test_fifty_identical_requests_at_once_make_one_job(postgresql_url):
    db = Database(postgresql_url)
    fleet.heartbeat(db, "worker", DEVICE, {}, False)

    async def scenario(http):
        return await asyncio.gather(*(http.post("/v1/jobs", content=sample("sum_rows")) for _ in range(50)))

    (job,) = {reply.json()["id"] for reply in serving(db, scenario)}
    assert [(listed.id, listed.callers) for listed in jobs.list_jobs(db, 10, None).items] == [(job, 50)]


def test_waiting_polls_hold_no_thread_and_all_see_the_end(sqlite):
    job = jobs.submit(sqlite, ORDER).id

    async def scenario(http):
        polls = [asyncio.create_task(http.get(f"/v1/jobs/{job}?wait=200")) for _ in range(100)]
        await asyncio.sleep(0.5)
        assert (await http.get(f"/v1/jobs/{job}?wait=0.1")).json()["status"] == "queued"
        assert not any(poll.done() for poll in polls)
        await http.post(f"/v1/jobs/{job}/cancel")
        return {reply.json()["status"] for reply in await asyncio.gather(*polls)}

    assert serving(sqlite, scenario) == {"cancelled"}


def test_a_lookup_is_never_stale(sqlite):
    asked = order(tvm_version=tvm_version(), retune=True)

    async def scenario(http):
        seen = []
        for latency_ms in (3.0, 2.0, 1.0):
            jobs.submit(sqlite, asked)
            finish(sqlite, latency_ms=latency_ms, tvm=tvm_version())
            reply = await http.get(f"/v1/workloads/{ORDER.workload.key}/best?shape=m=16&target={DEVICE.name}")
            seen.append(reply.json()["latency_ms"])
        return seen

    assert serving(sqlite, scenario) == [3.0, 2.0, 1.0]


def test_a_shared_query_begins_after_each_request_that_it_answers():
    state, begun, may_end = [0], threading.Event(), threading.Event()

    def fetch():
        seen = state[0]
        begun.set()
        may_end.wait()
        return seen

    async def main():
        fresh = Fresh(fetch)
        early = asyncio.create_task(fresh())
        await asyncio.to_thread(begun.wait)
        state[0] = 1
        late = [asyncio.create_task(fresh()) for _ in range(3)]
        await asyncio.sleep(0)
        may_end.set()
        return await asyncio.gather(early, *late)

    assert asyncio.run(main()) == [0, 1, 1, 1]


def test_past_the_rate_limit_one_user_gets_429_and_another_does_not(sqlite, monkeypatch):
    monkeypatch.setattr(limits, "READ_RATE", (3, 0.01))
    busy, calm = (tokens.create(sqlite, TokenRequest(name=name, role="read")).secret for name in "ab")

    async def scenario(http):
        return [
            await http.get("/v1/jobs", headers={"Authorization": f"Bearer {t}"}) for t in [busy] * 4 + [calm]
        ]

    replies = serving(sqlite, scenario)
    assert [reply.status_code for reply in replies] == [200, 200, 200, 429, 200]
    assert 1 < int(replies[3].headers["retry-after"]) <= 100


def test_bodies_in_hand_are_limited_together(sqlite, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES_AT_ONCE", 1000)

    async def scenario(http):
        return [(await http.post("/v1/prune", content=b" " * size)).status_code for size in (501, 400, 400)]

    assert serving(sqlite, scenario) == [429, 422, 422]


def test_without_tokens_another_machine_is_refused_whatever_its_headers(sqlite):
    assert serving(sqlite, lambda http: http.get("/v1/jobs"), client="192.0.2.1").status_code == 403


def test_metrics_tell_of_the_queue_the_waits_and_the_trials(sqlite):
    for size in (1, 2, 3):
        jobs.submit(sqlite, order(sizes=(size,)))
    worker = ledger(sqlite)
    task = worker.claim()
    for number, outcome in enumerate([PASSED, PASSED, Outcome("crashed", "no"), PASSED]):
        worker.add_trial(task, candidate(number % 3), outcome)
    text = serving(sqlite, lambda http: http.get("/metrics")).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(s.name, s.labels.get("status") or s.labels.get("statistic")): s.value for s in samples}
    assert {sample.labels["device"] for sample in samples} == {DEVICE.name}
    assert (values["tunery_queue_depth", None], values["tunery_jobs", "running"]) == (2, 1)
    assert (values["tunery_trials_total", "ok"], values["tunery_trials_total", "crashed"]) == (2, 1)
    assert min(values["tunery_queue_oldest_seconds", None], values["tunery_job_wait_seconds", "max"]) > 0


def test_a_stalled_upload_ends_and_holds_up_no_other_user(sqlite, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES_AT_ONCE", 1000)
    monkeypatch.setattr(limits, "BODY_SECONDS", 1)
    slow, other = (
        {"Authorization": f"Bearer {tokens.create(sqlite, TokenRequest(name=name, role='admin')).secret}"}
        for name in "ab"
    )

    async def stalling():
        yield b" " * 450
        await asyncio.sleep(60)

    async def scenario(http):
        uploads = [
            asyncio.create_task(http.post("/v1/prune", content=stalling(), headers=slow)) for _ in "ab"
        ]
        await asyncio.wait(uploads, return_when=asyncio.FIRST_COMPLETED)
        beside = await http.post("/v1/prune", json={"older_than_days": 1}, headers=other)
        return beside.status_code, sorted(reply.status_code for reply in await asyncio.gather(*uploads))

    assert serving(sqlite, scenario) == (200, [422, 429])
