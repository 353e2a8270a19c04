import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.orders import DEVICE, ORDER, PASSED, candidate, ledger, order, winner
from tunery_core.devices import cpu_device
from tunery_core.gpus import catalogue_device
from tunery_core.queue import EMULATION_QUEUE
from tunery_core.wire import Resources
from tunery_db import fleet, jobs
from tunery_db.ledger import LeaseLost, waiting_tasks
from tunery_db.records import Build, Outcome
from tunery_db.trials import job_trials


def test_a_task_carries_its_order(db):
    asked = order(seconds=2.5, hints=[candidate(3).hint], priority=4)
    job = jobs.submit(db, asked)
    task = ledger(db).claim()
    assert (task.kind, task.order, jobs.get(db, job.id).status) == ("plan", asked, "running")


def test_a_worker_takes_only_its_own_device_and_versions(db):
    job = jobs.submit(db, ORDER)
    others = [ledger(db, device=cpu_device("Other", "avx2", 4)), ledger(db, tvm="2.0"), ledger(db, rules="2")]
    assert [other.claim() for other in others] == [None] * 3
    assert ledger(db).claim(only_job="another") is None
    assert ledger(db).claim(only_job=job.id).job == job.id


def test_any_worker_that_emulates_takes_an_emulated_job_and_no_other_does(db):
    emulated = [catalogue_device(name, emulated=True) for name in ("t4", "h100")]
    for device in (*emulated, catalogue_device("a100")):
        jobs.submit(db, order(device=device))
    assert waiting_tasks(db) == {EMULATION_QUEUE: 2, "a100": 1}
    assert ledger(db).claim() is None
    able = ledger(db, emulates=True)
    assert [able.claim().order.device, able.claim().order.device, able.claim()] == [*emulated, None]
    for name, emulates in (("one", False), ("two", True)):
        fleet.heartbeat(db, name, DEVICE, {}, emulates)
    assert (fleet.live_workers(db, DEVICE), fleet.live_workers(db, emulated[0])) == (2, 1)


def test_a_trial_keeps_its_resources_and_facts_even_when_overturned(db):
    job, worker = jobs.submit(db, ORDER), ledger(db)
    task, resources = worker.claim(), Resources(registers=40, spill_bytes=8, local_bytes=16, shared_bytes=512)
    worker.add_trial(task, candidate(1), PASSED, Build(code="c", resources=resources, facts=[{"m": 16}]))
    worker.overturn_trial(task, job_trials(db, job.id)[0].id, Outcome("wrong_result", "no"))
    (trial,) = job_trials(db, job.id)
    assert trial.status == "wrong_result"
    assert (trial.code, trial.resources, trial.facts) == ("c", resources, [{"m": 16}])


def test_tasks_go_by_priority_and_then_by_age(db):
    ids = [
        jobs.submit(db, order(sizes=(size,), priority=priority)).id for size, priority in enumerate([0, 5, 0])
    ]
    assert [ledger(db).claim().job for _ in ids] == [ids[1], ids[0], ids[2]]


def test_racing_workers_take_each_task_once_and_plan_once(db):
    job = jobs.submit(db, ORDER)
    ledger(db).finish_plan(ledger(db).claim(), [[candidate(n)] for n in range(40)], 40)

    def work(name):
        worker, taken = ledger(db, name), []
        while task := worker.claim():
            taken.append(task.kind)
            if task.kind == "trials":
                worker.add_trial(task, task.candidates[0], PASSED)
                worker.finish_batch(task)
        return taken

    with ThreadPoolExecutor(6) as pool:
        taken = [kind for kinds in pool.map(work, "abcdef") for kind in kinds]
    assert (taken.count("trials"), taken.count("plan"), jobs.get(db, job.id).trials_done) == (40, 1, 40)


def test_an_expired_lease_passes_on_and_its_holder_can_write_nothing(db):
    job = jobs.submit(db, ORDER)
    frozen, healthy = ledger(db, "frozen", lease_seconds=-1), ledger(db, "healthy")
    stale = frozen.claim()
    frozen.add_trial(stale, candidate(1), PASSED)
    assert waiting_tasks(db) == {DEVICE.name: 1}
    resumed = healthy.claim()
    assert (resumed.id, resumed.attempt, resumed.abandoned, waiting_tasks(db)) == (stale.id, 2, 1, {})
    for write in (
        frozen.renew,
        lambda task: frozen.add_trial(task, candidate(2), PASSED),
        lambda task: frozen.succeed(task, winner(), True, None, 8),
        lambda task: frozen.fail(task, "no"),
    ):
        with pytest.raises(LeaseLost):
            write(stale)
    healthy.add_trial(resumed, candidate(1), PASSED)
    assert [trial.worker for trial in job_trials(db, job.id)] == ["frozen"]


def test_a_released_task_is_free_at_once_and_not_held_against_the_job(db):
    jobs.submit(db, ORDER)
    ledger(db).release(ledger(db).claim())
    assert ledger(db, "two").claim().abandoned == 0


def test_a_cancel_takes_the_lease_away(db):
    job = jobs.submit(db, ORDER)
    task = ledger(db).claim()
    jobs.cancel(db, job.id)
    with pytest.raises(LeaseLost):
        ledger(db).renew(task)


def test_time_runs_out_only_once_a_trial_has_passed(db):
    jobs.submit(db, order(seconds=1e-9))
    worker = ledger(db)
    task = worker.claim()
    worker.add_trial(task, candidate(1), Outcome("crashed", "SIGSEGV"))
    assert not worker.out_of_time(task)
    worker.add_trial(task, candidate(2), PASSED)
    assert worker.out_of_time(task)


def test_a_device_outlives_its_workers(db):
    fleet.heartbeat(db, "one", DEVICE, {"tvm": "1.0"}, emulates=False)
    assert [worker.alive for worker in fleet.list_workers(db, 10, None, device=[DEVICE.name]).items] == [True]
    fleet.leave(db, "one")
    assert (fleet.known_devices(db), fleet.roster(db).live) == ([DEVICE], set())


def test_time_without_a_worker_is_not_taken_from_a_jobs_seconds(db):
    jobs.submit(db, order(seconds=1))
    worker = ledger(db)
    worker.add_trial(task := worker.claim(), candidate(1), PASSED)
    worker.release(task)
    time.sleep(1.1)
    worker.renew(task := worker.claim())
    assert not worker.out_of_time(task)
    time.sleep(1.1)
    worker.renew(task)
    assert worker.out_of_time(task)
