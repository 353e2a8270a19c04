import contextlib
from dataclasses import replace
from typing import get_args

import pytest
import sqlalchemy as sa

from tests.support import planted
from tests.support.orders import ROOT_USER, winner
from tests.support.pages import Browser, words
from tests.support.samples import CPU, sample, workload
from tests.support.servers import wait_until
from tunery_core.queue import LocalDelivery
from tunery_core.sandbox.parent import ChildCrashed, Sandbox
from tunery_core.versions import tvm_version
from tunery_core.wire import TrialStatus
from tunery_db import care, jobs, results
from tunery_db.database import Database
from tunery_db.ledger import Ledger
from tunery_db.records import Order
from tunery_db.tables import tasks
from tunery_db.trials import job_trials
from tunery_rules import RULES_VERSION
from tunery_worker.examiner import TimeLimits
from tunery_worker.worker import Worker

SUM_ROWS = sample("sum_rows")
SLOW = {"rule": "cpu_general", "parallel": False, "step": 1}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    db = Database(f"sqlite:///{tmp_path_factory.mktemp('worker') / 'tunery.db'}")
    limits = TimeLimits(run=3, per_reference=5)
    with contextlib.closing(Worker(db, LocalDelivery(), CPU, "tests.support.planted", limits)) as started:
        yield started, db


@pytest.fixture
def submit(worker):
    def submit(script, **options):
        order = Order(workload(script), (), CPU, tvm_version(), RULES_VERSION, **{"trials": 8} | options)
        return jobs.submit(worker[1], order), order

    return submit


@pytest.fixture
def finish(worker):
    def finish(job):
        started, db = worker
        with started.running(only_job=job.id):
            wait_until(lambda: jobs.get(db, job.id).ended, 200)
        return jobs.get(db, job.id), job_trials(db, job.id)

    return finish


def rows(count):
    """A workload of a test's own."""
    return SUM_ROWS.replace("64", str(count))


def test_planted_candidates_lose_with_their_cause_and_the_job_succeeds(submit, finish, worker, own_account):
    job, trials = finish(submit(planted.SCRIPT, trials=len(planted.FAULTS) + 2)[0])
    lost = {trial.hint["fault"]: trial for trial in trials if trial.rule == "planted"}
    expected = {
        "wrong_value": ("wrong_result", "on random inputs, p2[0] is"),
        "partly_written": ("wrong_result", "p1[3] was never written"),
        "dropped_element": ("wrong_result", "on small integer inputs, p1[2] is"),
        "zero_padded_max": ("wrong_result", "on negative inputs, p2[0] is 0.0"),
        "changed_input": ("wrong_result", "changed its input p0"),
        "overrun": ("wrong_result", "wrote outside parameter 2"),
        "build_error": ("build_error", "tvm_warp_activemask"),
        "segfault": ("crashed", "SIGSEGV"),
        "hang": ("timeout", "running did not finish within"),
    }
    for fault, (status, cause) in expected.items():
        assert (lost[fault].status, lost[fault].latency_ms) == (status, None), fault
        assert cause in lost[fault].message and "\n" not in lost[fault].message
    assert (job.status, job.best.verified_on) == ("succeeded", "device") and job.best.rule != "planted"
    assert {"tvm", "llvm"} <= trials[0].versions.keys()
    _, (unfit,) = finish(submit(planted.SCRIPT, hints=[{"rule": "cpu_panels"}])[0])
    browser, failed = Browser(worker[1]), [*lost.values(), unfit]
    assert {trial.status for trial in failed} >= set(get_args(TrialStatus)) - {"ok"}
    listed, own = (words(browser.page(path)) for path in (f"/workloads/{job.workload}", f"/jobs/{job.id}"))
    for trial in (trial for trial in failed if trial.status != "ok"):
        cause = " ".join(trial.message.split())
        assert f"{trial.status.replace('_', ' ')} {cause} Trial #{trial.id}" in listed and (
            cause in own or trial is unfit
        )


def test_a_finalist_that_fails_is_overturned_and_the_next_wins(submit, finish):
    wrong, slow = ({"rule": "planted", "fault": fault} for fault in ("wrong_when_large", "slow"))
    job, trials = finish(submit(planted.SCRIPT, hints=[wrong, slow])[0])
    assert (trials[0].status, trials[0].latency_ms) == ("wrong_result", None)
    assert "on large inputs" in trials[0].message
    assert job.best.hint == slow


def test_a_job_in_which_nothing_passes_fails_and_says_why(submit, finish):
    hints = [{"rule": "planted", "fault": fault} for fault in ("partly_written", "segfault")]
    job, _ = finish(
        submit(planted.SCRIPT, hints=[*hints, {"rule": "cpu_elementwise", "vectorize": 4, "block": [1, 8]}])[
            0
        ]
    )
    assert (job.status, job.best) == ("failed", None)
    for cause in ("none of the 3", "never written", "SIGSEGV", "1 invalid", "is a reduction"):
        assert cause in job.error


def test_a_larger_budget_goes_on_from_the_stored_trials(submit, finish):
    _, first = finish(submit(rows(65), trials=3)[0])
    job, more = finish(submit(rows(65), trials=5)[0])
    assert (len(first), job.trials_done, job.trials_total, job.cached) == (3, 2, 2, False)
    assert not [trial for trial in more if trial.hint in [earlier.hint for earlier in first]]
    assert submit(rows(65), trials=5)[0].cached
    assert finish(submit(rows(65), trials=2, retune=True)[0])[0].trials_done == 2


@pytest.mark.thorough
def test_a_search_of_every_hint_answers_any_budget(submit, finish):
    job, _ = finish(submit(sample("gemv_tiny"), trials=32)[0])
    assert job.trials_done == job.trials_total < 32
    assert submit(sample("gemv_tiny"), trials=1000)[0].cached


def test_hints_are_answered_with_one_of_them_and_a_slow_one_does_not_become_the_best(worker, submit, finish):
    queued, order = submit(rows(66), trials=2)
    searched, _ = finish(queued)
    hinted, trials = finish(submit(rows(66), hints=[SLOW])[0])
    assert [trial.hint for trial in trials] == [hinted.best.hint] == [SLOW]
    assert results.best(worker[1], order.slot, []).id == searched.best.id


def test_seconds_cut_a_search_short(submit, finish):
    job, _ = finish(submit(rows(67), trials=30, seconds=0.001)[0])
    assert (job.status, job.trials_done, job.trials_total) == ("succeeded", 1, 1)
    assert not submit(rows(67), trials=30)[0].cached


def test_a_cancel_ends_a_hanging_trial(worker, submit):
    started, db = worker
    job, _ = submit(planted.SCRIPT, hints=[SLOW, {"rule": "planted", "fault": "hang"}], priority=1)
    with started.running(only_job=job.id):
        wait_until(lambda: jobs.get(db, job.id).trials_done)
        jobs.cancel(db, job.id)
    assert [trial.status for trial in job_trials(db, job.id)] == ["ok"]


@pytest.mark.parametrize(("deaths", "status"), [(1, "succeeded"), (4, "failed")])
def test_a_dead_workers_task_is_taken_up_but_not_for_ever(worker, submit, finish, deaths, status):
    job, _ = submit(rows(70 + deaths), trials=1)
    versions = {"tvm": tvm_version(), "rules": str(RULES_VERSION)}
    for _ in range(deaths):
        Ledger(worker[1], "dead", CPU.name, versions, lease_seconds=-1).claim(job.id)
    assert finish(job)[0].status == status


def test_a_draining_worker_finishes_its_task_and_takes_no_other(worker, submit):
    started, db = worker
    job, _ = submit(rows(81), trials=16)
    with started.running(only_job=job.id):
        wait_until(lambda: jobs.get(db, job.id).trials_done)
        started.drain()
        with db.read() as connection:
            attempts = connection.execute(sa.select(tasks.c.attempt).where(tasks.c.job == job.id)).scalars()
            assert set(attempts) == {0}
    assert jobs.cancel(db, job.id).trials_done in (4, 8)


def test_a_withdrawn_winner_gives_way_to_the_runner_up_for_good(worker, submit, finish):
    job, order = submit(rows(82), trials=3)
    first = finish(job)[0].best
    second = finish(care.withdraw(worker[1], first.id, ROOT_USER, "no", lambda order: order).job)[0]
    assert second.best.script != first.script and second.trials_done == 1
    assert results.best(worker[1], order.slot, ()) == second.best
    assert "withdrawn" in finish(submit(rows(82), hints=[first.hint])[0])[0].error


def test_after_an_upgrade_the_earlier_winner_is_tried_first(worker, submit, finish):
    db, script = worker[1], rows(83)
    jobs.submit(db, Order(workload(script), (), CPU, "0.1", RULES_VERSION, 8))
    old = Ledger(db, "old", CPU.name, {"tvm": "0.1", "rules": str(RULES_VERSION)})
    old.succeed(old.claim(), replace(winner(), hint=SLOW), True, None, 8)
    job, trials = finish(submit(script, trials=2)[0])
    assert not job.cached and job.best.tvm_version == tvm_version()
    assert [trial.hint == SLOW for trial in trials] == [True, False]


@pytest.mark.parametrize(
    ("call", "deaths", "error"),
    [("plan", 1, None), ("race", 1, None), ("forget", 1, None), ("plan", 9, "while planning, it was killed")],
)
def test_a_child_that_dies_between_trials_costs_an_attempt_and_not_the_job(
    submit, finish, monkeypatch, call, deaths, error
):
    real, left = Sandbox.call, iter(range(deaths))

    def dying(self, asked, question, seconds):
        in_a_trial = asked.name == "race" and len(question.kernels) == 1
        if asked.name == call and not in_a_trial and next(left, None) is not None:
            raise ChildCrashed("it was killed")
        return real(self, asked, question, seconds)

    monkeypatch.setattr(Sandbox, "call", dying)
    job, trials = finish(
        submit(rows(84), hints=[SLOW, SLOW | {"step": 4}] if call != "plan" else None, trials=2, retune=True)[
            0
        ]
    )
    assert job.error == error and [trial.status for trial in trials] == ["ok"] * (0 if error else 2)
