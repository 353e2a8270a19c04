"""Projects share a workload's tuning, and nothing else."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tests.support.orders import ORDER, PASSED, candidate, finish, ledger, order
from tunery_core.errors import NotFound
from tunery_core.wire import every_item
from tunery_db import batches, deletion, dumping, jobs, loading, names, results, tables
from tunery_db.database import Database
from tunery_db.records import Caller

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
    first = jobs.submit(db, sent("a"))
    finish(db)
    kept = jobs.submit(db, sent("b"))
    jobs.submit(db, sent("a", given_inputs=True), b"secret arrays")
    worker = ledger(db)
    worker.add_trial(worker.claim(), candidate(1), PASSED)
    batch = batches.create(db, [first])

    assert dict(deletion.delete(db, KEY, A, "root")) == {"jobs": 2, "trials": 1, "results": 0}
    assert (
        "f_of_a" not in everything(db) and "m_of_a" not in everything(db) and "secret" not in everything(db)
    )
    assert batches.get(db, batch, A, brief=False).status == "cancelled"
    assert results.best(db, ORDER.slot, "m", projects=B).id == kept.best.id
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
