"""Projects share a workload's tuning, and nothing else."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tests.support.orders import DEVICE, ORDER, PASSED, ROOT_USER, candidate, finish, ledger, order
from tunery_core.devices import cpu_device
from tunery_core.errors import NotFound
from tunery_core.upkeep import DeviceRequest
from tunery_core.wire import every_item
from tunery_db import (
    batches,
    care,
    deletion,
    dumping,
    fleet_care,
    jobs,
    libraries,
    loading,
    names,
    results,
    summaries,
    tables,
)
from tunery_db.database import Database
from tunery_db.records import Caller, Outcome
from tunery_db.views import activity, bests

KEY = ORDER.workload.key
A, B = frozenset("a"), frozenset("b")


def sent(project, **changes):
    named = ORDER.workload.model_copy(update={"name": f"f_of_{project}", "symbols": (f"m_of_{project}",)})
    return order(workload=named, project=project, sender=f"user_of_{project}", **changes)


def everything(db):
    with db.read() as connection:
        kept = (table for table in tables.metadata.tables.values())
        return repr([connection.execute(sa.select(table)).all() for table in kept])


def test_the_same_request_of_several_projects_is_tuned_once_under_each_ones_names(db):
    first, second, again, third = (jobs.submit(db, sent(project)) for project in "abbc")
    assert len({first.id, second.id, third.id}) == 3
    assert (again.id, again.callers, jobs.get(db, first.id).callers) == (second.id, 2, 1)
    finish(db)
    assert ledger(db).claim() is None
    ended = [jobs.get(db, job.id) for job in (first, second, third)]
    assert [(job.status, job.cached) for job in ended] == [("succeeded", False), *[("succeeded", True)] * 2]
    assert len({job.best.id for job in ended}) == 1 and ended[1].best.shape == {"m_of_b": 16}
    assert jobs.submit(db, sent("d")).cached
    for project in "abcd":
        own = frozenset(project)
        assert names.get_workload(db, KEY, own).name == f"f_of_{project}"
        assert [w.key for w in names.list_workloads(db, f"f_of_{project}", 9, None).items] == [KEY]
        assert bool(names.list_workloads(db, "f_of_a", 9, None, own).items) == (project == "a")
    assert results.best(db, ORDER.slot, "m", projects=frozenset("e")) is None


def test_a_follower_goes_on_when_its_leader_is_cancelled_and_fails_with_it(db):
    first, second, third = (jobs.submit(db, sent(project)) for project in "abc")
    with pytest.raises(NotFound):
        jobs.cancel(db, first.id, Caller("user_of_a", "admin", B))
    jobs.cancel(db, first.id, Caller("user_of_a", "submit", A))
    assert jobs.submit(db, sent("b")).id == second.id
    task = (worker := ledger(db)).claim(only_job=third.id)
    assert task.job == second.id and jobs.get(db, third.id).status == "running"
    worker.fail(task, "no luck")
    assert [(job.status, job.error) for job in (jobs.get(db, j.id) for j in (second, third))] == [
        ("failed", "no luck")
    ] * 2


def test_projects_that_send_at_once_still_make_one_search(db):
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda project: jobs.submit(db, sent(project)), "abcdabcd"))
    finish(db)
    assert ledger(db).claim() is None and {jobs.get(db, job.id).status for job in made} == {"succeeded"}


@pytest.mark.parametrize("projects", [B, None])
def test_a_dump_holds_its_projects_whole_and_no_other(db, tmp_path, projects):
    jobs.submit(db, sent("a"))
    finish(db)
    answered = jobs.submit(db, sent("b"))
    jobs.submit(db, order(workload=sent("c").workload, project="b"))
    entries = every_item(lambda cursor: dumping.dump_page(db, cursor, projects))
    assert ("of_a" in repr(entries)) == (projects is None)
    with contextlib.closing(Database(f"sqlite:///{tmp_path / 'other.db'}")) as other:
        assert loading.load(other, entries).results == 1
        assert results.best(other, ORDER.slot, ["m_of_b"], projects=B).id == answered.best.id
        assert [names.get_workload(other, KEY, B, name).symbols for name in ("f_of_b", "f_of_c")] == [
            ("m_of_b",),
            ("m_of_c",),
        ]
        assert not any(dict(loading.load(other, entries)).values())


def test_a_deletion_leaves_other_projects_their_result_and_the_last_leaves_nothing(db):
    jobs.submit(db, sent("a"), in_batch=(batch := "batch", 0))
    finish(db)
    kept = jobs.submit(db, sent("b"))
    jobs.submit(db, sent("a", given_inputs=True), b"secret arrays")
    worker = ledger(db)
    worker.add_trial(worker.claim(), candidate(1), PASSED)

    assert dict(deletion.delete(db, KEY, A, "root")) == {"jobs": 2, "trials": 1, "results": 0}
    assert (
        "f_of_a" not in everything(db) and "m_of_a" not in everything(db) and "secret" not in everything(db)
    )
    assert batches.get(db, batch, A, brief=False).status == "cancelled"
    assert results.best(db, ORDER.slot, "m", projects=B).id == kept.best.id
    assert jobs.is_answered(db, sent("b")) and not jobs.is_answered(db, sent("b", trials=9))
    dumped = every_item(lambda cursor: dumping.dump_page(db, cursor))
    assert [entry.result.id for entry in dumped if entry.kind == "job"] == [kept.best.id]
    with pytest.raises(NotFound):
        deletion.delete(db, KEY, A, "root")

    assert deletion.delete(db, KEY, None, "root").results == 1
    assert KEY not in everything(db) and "f_of" not in everything(db)
    assert not jobs.submit(db, sent("b")).cached


def test_a_deletion_among_submissions_fails_none(db):
    def step(number):
        with contextlib.suppress(NotFound):
            return deletion.delete(db, KEY, None, "root") if number % 3 else None
        return None

    with ThreadPoolExecutor(4) as pool:
        work = [
            pool.submit(*call)
            for n in range(24)
            for call in ((jobs.submit, db, sent("ab"[n % 2])), (step, n))
        ]
        assert sum(hasattr(done.result(), "status") for done in work) == 24


@pytest.mark.parametrize("deleted", [False, True])
def test_a_dump_holds_the_best_and_the_withdrawals_that_another_project_found(db, tmp_path, deleted):
    jobs.submit(db, sent("b"))
    finish(db, latency_ms=3.0)
    for ms in (2.0, 1.5):
        jobs.submit(db, sent("a", retune=True))
        finish(db, latency_ms=ms)
    wrong = results.best(db, ORDER.slot, "m").id
    jobs.cancel(db, care.withdraw(db, wrong, ROOT_USER, "wrong", lambda asked: asked).job.id, ROOT_USER)
    jobs.submit(db, elsewhere := sent("a", sizes=(6163,), device=(new := cpu_device("New", "avx2", 2))))
    finish(db, latency_ms=5.0, device=new)
    if deleted:
        deletion.delete(db, KEY, A, "root")
    entries = every_item(lambda cursor: dumping.dump_page(db, cursor, None if deleted else B))
    assert "of_a" not in repr(entries) and ("sizes=[6163]" in repr(entries)) == deleted
    assert not any(dict(loading.load(db, entries)).values())
    with contextlib.closing(Database(f"sqlite:///{tmp_path / 'other.db'}")) as other:
        loading.load(other, entries)
        assert results.best(other, ORDER.slot, "m", projects=B) == results.best(db, ORDER.slot, "m")
        assert list(results.why_unserved(other, [wrong], B).reasons) == [wrong]
        assert bool(results.best(other, elsewhere.slot, "m", projects=B)) == deleted
        again = every_item(lambda cursor: dumping.dump_page(other, cursor))
        assert {e.id for e in again if e.kind == "job"} == {e.id for e in entries if e.kind == "job"}


def test_a_deletion_or_a_prune_leaves_another_projects_library(db):
    jobs.submit(db, sent("a"))
    finish(db)
    result = jobs.submit(db, sent("b")).best.id
    ours, theirs = (libraries.naming_of(db, sent(p).workload, frozenset(p)) for p in "ab")
    for naming in (ours, theirs):
        libraries.ask_for(db, result, naming)
        libraries.finish(db, libraries.claim(db, DEVICE.name, False, "1.0"), b"zip")
    care.prune(db, 0, Caller("root", "admin", A))
    assert [libraries.fetch(db, result, naming) for naming in (ours, theirs)] == [None, b"zip"]
    libraries.ask_for(db, result, ours)
    deletion.delete(db, KEY, A, "root")
    assert libraries.fetch(db, result, theirs) == b"zip" and "f_of_a" not in everything(db)
    with pytest.raises(NotFound):
        libraries.ask_for(db, result, ours)


def test_a_best_is_listed_for_a_project_that_gets_it_after_its_finder_was_deleted(db):
    def listed():
        while stale := summaries.next_stale(db):
            summaries.summarize(db, stale, summaries.Work())
        return [row.project for row in bests.select(db, bests.Selection(None), 9)]

    jobs.cancel(db, jobs.submit(db, sent("b")).id, ROOT_USER)
    jobs.submit(db, sent("a"))
    finish(db)
    deletion.delete(db, KEY, A, "root")
    assert listed() == []
    jobs.submit(db, sent("b", any_best=True))
    assert listed() == ["b"]


def test_a_withdrawal_queues_nothing_for_a_retired_device(db):
    job = jobs.submit(db, ORDER)
    finish(db)
    fleet_care.set_device(db, DEVICE.name, DeviceRequest(retired=True), "root")
    again = care.withdraw(db, jobs.get(db, job.id).best.id, ROOT_USER, "wrong", lambda asked: asked).job
    assert (again.status, again.error) == ("failed", f"its device {DEVICE.name} was retired")


def test_a_project_sees_its_own_failed_trials_the_latest_first(db):
    worker = ledger(db)
    for project in "ab":
        jobs.submit(db, sent(project, trials=ord(project)))
        task = worker.claim()
        for number in range(3):
            worker.add_trial(task, candidate(number), Outcome("crashed", f"{project}{number}"))
    assert [trial.message for trial in activity.latest_failed_trials(db, A, 2)] == ["a2", "a1"]
