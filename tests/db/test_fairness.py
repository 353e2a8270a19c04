from tests.support.orders import DEVICE, ORDER, PASSED, candidate, ledger, order
from tunery_core import limits
from tunery_core.wire import every_item
from tunery_db import fleet, jobs


def flood(db, count=20):
    return [jobs.submit(db, order(sizes=(size,), sender="many")).id for size in range(count)]


def served(worker):
    task = worker.claim()
    worker.fail(task, "done")
    return task


def test_one_job_is_not_held_up_by_anothers_many(db):
    flood(db)
    worker = ledger(db)
    served(worker)
    for size in (100, 101):
        jobs.submit(db, order(sizes=(size,), sender="few"))
    assert [served(worker).order.sender for _ in range(5)] == ["few", "many", "few", "many", "many"]


def test_the_user_with_the_fewest_workers_gets_the_next(db):
    flood(db)
    for _ in range(3):
        ledger(db).claim()
    for size in range(100, 110):
        jobs.submit(db, order(sizes=(size,), sender="few"))
    assert [ledger(db).claim().order.sender for _ in range(5)] == ["few", "few", "few", "many", "few"]


def test_priority_comes_before_shares(db):
    urgent = [jobs.submit(db, order(sizes=(size,), sender="many", priority=1)).id for size in (1, 2)]
    jobs.submit(db, order(sender="few"))
    assert [ledger(db).claim().job for _ in urgent] == urgent


def test_joining_the_last_of_many_jobs_does_not_mean_waiting_for_them_all(db):
    last = flood(db)[-1]
    served(ledger(db))
    assert jobs.submit(db, order(sizes=(19,), sender="few")).id == last == ledger(db).claim().job


def test_a_job_says_when_no_worker_can_take_it(db):
    job = jobs.submit(db, ORDER)
    assert job.stalled == f"there is no live worker for {DEVICE.name}"
    fleet.heartbeat(db, "new", DEVICE, {"tvm": "2.0", "rules": "1"}, False)
    assert "has TVM 1.0 and version 1 of the rules" in jobs.get(db, job.id).stalled
    fleet.heartbeat(db, "one", DEVICE, {"tvm": "1.0", "rules": "1"}, False, ["files"])
    assert jobs.get(db, job.id).stalled is None
    ledger(db).claim()
    listed = fleet.list_workers(db, 10, None).items
    assert [(w.id, w.job, w.confinement) for w in listed] == [("new", None, None), ("one", job.id, ["files"])]


def test_deaths_count_against_a_task_only_while_it_gets_nowhere(db):
    jobs.submit(db, ORDER)
    dying = ledger(db, lease_seconds=-1)
    tasks = [dying.claim() for _ in range(3)]
    dying.add_trial(tasks[-1], candidate(1), PASSED)
    assert [task.abandoned for task in (*tasks, dying.claim())] == [0, 1, 2, 1]


def test_a_page_of_large_items_ends_early_and_misses_none(db, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_BYTES", 1000)
    submitted = flood(db, 7)
    assert len(jobs.list_jobs(db, 100, None).items) < 7
    assert [job.id for job in every_item(lambda cursor: jobs.list_jobs(db, 100, cursor))] == submitted[::-1]
