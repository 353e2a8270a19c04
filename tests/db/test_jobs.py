from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.orders import ORDER, PASSED, candidate, finish, ledger, order
from tunery_core.devices import cpu_device
from tunery_core.errors import BadInput, NotFound
from tunery_db import jobs, results
from tunery_db.trials import slot_trials


@pytest.mark.parametrize(
    ("changes", "cached"),
    [
        ({}, True),
        ({"trials": 4}, True),
        ({"workload": ORDER.workload.model_copy(update={"name": "g", "symbols": ("rows",)})}, True),
        ({"trials": 9}, False),
        ({"sizes": (17,)}, False),
        ({"device": cpu_device("Test CPU", "avx2", 8)}, False),
        ({"tvm_version": "1.1"}, False),
        ({"rules_version": 2}, False),
        ({"retune": True}, False),
        ({"pack": True}, False),
        ({"hints": [candidate(1).hint]}, False),
    ],
)
def test_only_the_same_question_is_answered_from_the_database(db, changes, cached):
    jobs.submit(db, ORDER)
    finish(db, searched=8)
    asked = order(**changes)
    job = jobs.submit(db, asked)
    assert (job.cached, job.status, job.trials_done) == (cached, "succeeded" if cached else "queued", 0)
    assert (job.best and job.best.shape) == ({asked.workload.symbols[0]: 16} if cached else None)


def test_a_search_that_ran_out_of_time_answers_no_larger_budget(db):
    jobs.submit(db, order(trials=100, seconds=10))
    finish(db, searched=6)
    asked = [{"trials": 100, "seconds": 10}, {"trials": 6}, {"trials": 100, "seconds": 11}, {"trials": 7}]
    assert [jobs.submit(db, order(**budget)).cached for budget in asked] == [True, True, False, False]


def test_a_job_of_hints_is_no_search(db):
    jobs.submit(db, order(hints=[candidate(1).hint], trials=1))
    finish(db, searched=None)
    assert results.best(db, ORDER.slot, ["m"]) is not None
    assert not jobs.submit(db, order(trials=1)).cached


def test_identical_requests_at_once_make_one_job(db):
    with ThreadPoolExecutor(8) as pool:
        (job,) = {job.id for job in pool.map(lambda _: jobs.submit(db, ORDER), range(24))}
    assert jobs.get(db, job).callers == 24
    assert ledger(db).claim().job == job and ledger(db).claim() is None


def test_a_caller_who_joins_is_answered_in_their_own_names(db):
    first = jobs.submit(db, ORDER)
    second = jobs.submit(db, order(workload=ORDER.workload.model_copy(update={"symbols": ("rows",)})))
    assert (second.id, second.shape) == (first.id, {"rows": 16})


def test_a_job_ends_with_its_last_caller_and_keeps_its_trials(db):
    job = jobs.submit(db, ORDER).id
    jobs.submit(db, ORDER)
    ledger(db).add_trial(ledger(db).claim(), candidate(1), PASSED)
    assert [jobs.cancel(db, job).status for _ in range(3)] == ["running", "cancelled", "cancelled"]
    assert [trial.timings_ms for trial in slot_trials(db, ORDER)] == [[2.0, 2.1]]
    assert jobs.submit(db, ORDER).id != job


@pytest.mark.parametrize(
    ("met_it", "latency_ms", "best_ms"), [(True, 2.0, 2.0), (False, 2.0, 1.0), (False, 0.5, 0.5)]
)
def test_the_best_yields_to_one_that_beat_it_in_a_final_or_is_faster(db, met_it, latency_ms, best_ms):
    first = jobs.submit(db, ORDER)
    finish(db, latency_ms=1.0)
    jobs.submit(db, order(retune=True))
    finish(db, latency_ms=latency_ms, rival=jobs.get(db, first.id).best.id if met_it else None)
    assert results.best(db, ORDER.slot, ["m"]).latency_ms == best_ms
    assert jobs.get(db, first.id).best.latency_ms == 1.0


def test_pages_cover_every_job_once(db):
    submitted = [jobs.submit(db, order(sizes=(size,))).id for size in range(1, 7)]
    first = jobs.list_jobs(db, 3, None)
    second = jobs.list_jobs(db, 3, first.next)
    assert [job.id for job in first.items + second.items] == submitted[::-1] and second.next is None
    assert jobs.list_jobs(db, 3, None, status=["failed"]).items == []
    with pytest.raises(BadInput, match="cursor"):
        jobs.list_jobs(db, 3, "1; DROP TABLE jobs")
    with pytest.raises(NotFound):
        jobs.get(db, "' OR 1=1 --")


def test_a_packed_result_answers_only_those_who_allow_packing(db):
    def bests():
        found = (results.best(db, order(pack=pack).slot, ["m"]) for pack in (False, True))
        return [best and (best.latency_ms, best.packing) for best in found]

    packing = {1: "script"}
    jobs.submit(db, order(pack=True))
    finish(db, latency_ms=2.0, packing=packing)
    assert bests() == [None, (2.0, packing)]
    assert not jobs.submit(db, ORDER).cached
    finish(db, latency_ms=3.0)
    assert bests() == [(3.0, None), (2.0, packing)]
    assert [jobs.submit(db, order(pack=pack)).best.latency_ms for pack in (False, True)] == [3.0, 2.0]
    jobs.submit(db, order(retune=True))
    finish(db, latency_ms=1.0)
    assert bests() == [(1.0, None), (1.0, None)]
    assert jobs.submit(db, order(retune=True)).id != jobs.submit(db, order(retune=True, pack=True)).id
