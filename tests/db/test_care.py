from dataclasses import replace

import pytest

from tests.support.orders import ORDER, PASSED, ROOT_USER, candidate, finish, ledger, order, winner
from tunery_core.errors import NotFound
from tunery_db import care, jobs, results, withdrawals
from tunery_db.ledger import LeaseLost
from tunery_db.records import Outcome, Rival
from tunery_db.trials import job_trials


def tuned(db, script, latency_ms, **changes):
    job = jobs.submit(db, order(retune=True, **changes))
    finish(db, latency_ms=latency_ms, script=script, packing={1: "packer"} if changes.get("pack") else None)
    return jobs.get(db, job.id)


def withdraw(db, job):
    return care.withdraw(db, job.best.id, ROOT_USER, "it overflows", lambda order: order)


def test_the_next_best_takes_a_withdrawn_results_place(db):
    tuned(db, "slow", 5.0), tuned(db, "fair", 3.0), tuned(db, "packed", 2.0, pack=True)
    twin, bad = tuned(db, "bad", 1.1), tuned(db, "bad", 1.0)
    done = withdraw(db, bad)
    assert [results.best(db, order(pack=pack).slot, ["m"]).script for pack in (False, True)] == [
        "fair",
        "packed",
    ]
    assert (done.best.script, done.job.status, done.job.sender) == ("fair", "queued", "root")
    for job in (twin, bad):
        assert jobs.get(db, job.id).best is None
        assert jobs.get(db, job.id).error == "its result was withdrawn by root: it overflows"
    assert not jobs.submit(db, ORDER).cached and done.job.trials_total == 9
    with db.read() as connection:
        assert list(withdrawals.withdrawn_scripts(connection, order(tvm_version="2.0").slot)) == ["bad"]
    with pytest.raises(NotFound):
        care.withdraw(db, "nothing", ROOT_USER, "no", lambda order: order)


def test_a_final_in_flight_cannot_bring_a_withdrawn_result_back(db):
    bad, worker = tuned(db, "bad", 1.0), ledger(db)
    jobs.submit(db, order(retune=True))
    task = worker.claim()
    assert withdraw(db, bad).best is None
    with pytest.raises(LeaseLost, match="withdrawn"):
        worker.succeed(task, replace(winner(), script="bad"), True, Rival(bad.best.id), 8)
    assert results.best(db, ORDER.slot, ["m"]) is None


def test_a_withdrawn_script_is_served_at_no_other_size_until_it_has_passed_there_again(db):
    other = order(sizes=(17,))
    tuned(db, "fair", 3.0, sizes=(17,))
    twin, bad = tuned(db, "bad", 1.0, sizes=(17,)), tuned(db, "bad", 1.0)
    gone = bad.best.id
    jobs.cancel(db, withdraw(db, bad).job.id)
    assert results.best(db, other.slot, ["m"]).script == "fair" and jobs.get(db, twin.id).best is None
    assert results.challenger(db, other.slot, ["m"]) == twin.best
    worker = ledger(db)
    task, won = worker.claim(), replace(winner(), script="bad")
    assert task.order.sizes == (17,)
    with pytest.raises(LeaseLost, match="withdrawn"):
        worker.succeed(task, won, True, None, 8)
    worker.succeed(task, replace(won, cleared=[gone]), True, None, 8)
    assert results.best(db, other.slot, ["m"]).script == "bad"


def test_pruning_takes_only_the_losers_of_old_ended_jobs(db):
    worker, ids = ledger(db), []
    for size in (1, 2):
        ids.append(jobs.submit(db, order(sizes=(size,))).id)
        task = worker.claim()
        for number in range(8):
            worker.add_trial(task, candidate(number), replace(PASSED, latency_ms=10.0 - number))
        worker.add_trial(task, candidate(8), Outcome("crashed", "no"))
        if size == 1:
            worker.succeed(task, winner(), True, None, 8)
    before = jobs.get(db, ids[0])
    assert [care.prune(db, days) for days in (1, 0, 0)] == [0, 3, 0]
    left = [[trial.hint["tile"][0] for trial in job_trials(db, job)] for job in ids]
    assert left == [[0, 1, 4, 5, 6, 7], list(range(9))]
    assert jobs.get(db, ids[0]) == before
    assert jobs.submit(db, order(sizes=(1,))).cached


def test_another_version_of_tvm_gets_no_old_result_but_its_hint(db):
    tuned(db, "old", 1.0)
    upgraded = order(tvm_version="2.0")
    assert results.best(db, upgraded.slot, ["m"]) is None
    assert results.earlier_winners(db, upgraded) == [winner().hint]
    assert results.earlier_winners(db, ORDER) == results.earlier_winners(db, order(sizes=(1,))) == []
