"""From one database's entries into another, which never looks inside a script."""

import contextlib
import time

import pytest
import sqlalchemy as sa

from tests.support.orders import ORDER, PASSED, ROOT_USER, candidate, finish, ledger, order
from tests.support.stocked import matmul
from tunery_core import limits
from tunery_core.dump.entries import JobEntry, Loaded, StoredResult, TrialEntry, WorkloadEntry
from tunery_core.errors import BadInput
from tunery_core.wire import every_item
from tunery_db import care, dumping, jobs, loading, results, spellings, tables
from tunery_db.database import Database


@pytest.fixture
def source(tmp_path):
    with contextlib.closing(Database(f"sqlite:///{tmp_path / 'source.db'}")) as database:
        yield database


def tuned(db, script, latency_ms, trials=1, rival=None, **changes):
    job, worker = jobs.submit(db, order(retune=True, **changes)), ledger(db)
    task = worker.claim()
    for number in range(trials):
        worker.add_trial(task, candidate(number + 1), PASSED)
    worker.release(task)
    packing = {1: "packer"} if changes.get("pack") else None
    finish(db, latency_ms=latency_ms, script=script, rival=rival, packing=packing)
    return jobs.get(db, job.id)


def withdraw(db, result):
    jobs.cancel(db, care.withdraw(db, result, ROOT_USER, "it overflows", lambda order: order).job.id)


def entries(db):
    return every_item(lambda cursor: dumping.dump_page(db, cursor))


def bests(db):
    return [getattr(results.best(db, order(pack=pack).slot, ["m"]), "script", None) for pack in (False, True)]


def test_a_load_restores_all_and_a_second_changes_nothing(source, db):
    first = tuned(source, "first", 1.0, trials=3)
    # The final found it faster than the first, whatever their stored latencies say.
    tuned(source, "second", 1.1, rival=first.best.id)
    tuned(source, "packed", 0.5, pack=True)
    spellings.remember(source, ORDER.workload.key, "default", [matmul(1)])
    assert jobs.submit(source, ORDER).cached and not jobs.submit(source, order(sizes=(5,))).ended

    dumped = entries(source)
    assert loading.load(db, dumped) == Loaded(workloads=1, jobs=3, trials=5, results=3, bests=2)
    assert (
        entries(db) == dumped
        and bests(db) == ["second", "packed"]
        and jobs.get(db, first.id).trials_done == 3
    )
    assert loading.load(db, dumped) == Loaded() and entries(db) == dumped
    assert jobs.submit(db, ORDER).cached and not jobs.submit(db, order(trials=9)).cached


def test_a_load_that_stops_anywhere_can_be_run_again(source, db):
    tuned(source, "slow", 2.0, trials=2), tuned(source, "fast", 1.0, trials=2)
    dumped = entries(source)
    for count in range(len(dumped) + 1):
        loading.load(db, dumped[:count])
    assert entries(db) == dumped


@pytest.mark.parametrize(("theirs", "challenges"), [(1.0, True), (3.0, False)])
def test_a_loaded_result_displaces_none_that_was_verified_here(source, db, theirs, challenges):
    loaded, _ = tuned(source, "theirs", theirs), tuned(db, "ours", 2.0)
    loading.load(db, entries(source))
    assert bests(db) == ["ours", "ours"] and jobs.submit(db, ORDER).cached != challenges
    assert results.challenger(db, ORDER.slot, ["m"]) == (loaded.best if challenges else None)


def test_of_loaded_results_the_faster_stays(source, db):
    tuned(source, "slow", 2.0)
    loading.load(db, entries(source))
    tuned(source, "fast", 1.0)
    loading.load(db, entries(source))
    assert bests(db) == ["fast", "fast"]


@pytest.mark.parametrize("withdrawn_here", [True, False])
def test_a_withdrawal_at_one_size_sets_aside_the_other_sides_twin(source, db, withdrawn_here):
    withdrawing, keeping = (db, source) if withdrawn_here else (source, db)
    withdraw(withdrawing, tuned(withdrawing, "bad", 1.0, sizes=(17,)).best.id)
    twin = tuned(keeping, "bad", 1.0)
    loading.load(db, entries(source))
    assert bests(db) == [None, None] and "set aside" in jobs.get(db, twin.id).error


def test_an_old_dump_undoes_neither_a_final_nor_a_prune(source, db):
    old = tuned(source, "old", 1.0, trials=7)
    loading.load(db, dumped := entries(source))
    tuned(db, "new", 1.2, rival=old.best.id)
    assert care.prune(db, 0) >= 2
    assert loading.load(db, dumped) == Loaded()
    assert bests(db) == ["new", "new"] and jobs.get(db, old.id).trials_done == 7


def test_a_prune_in_the_midst_of_a_dump_loses_only_what_it_took(source, db):
    job = tuned(source, "old", 1.0, trials=7)
    before = [entry for entry in entries(source) if not isinstance(entry, TrialEntry)]
    assert care.prune(source, 0) >= 2
    kept = [entry for entry in entries(source) if isinstance(entry, TrialEntry)]
    assert loading.load(db, before + kept).trials == len(kept) == jobs.get(db, job.id).trials_done > 0
    assert loading.load(db, entries(source)) == Loaded()


def test_a_schedule_that_was_withdrawn_here_is_not_revived(source, db):
    tuned(source, "fair", 3.0), tuned(source, "bad", 1.0)
    withdraw(db, tuned(db, "bad", 1.5).best.id)
    loading.load(db, entries(source))
    assert bests(db) == ["fair", "fair"]


def test_a_withdrawal_travels_with_a_dump(source, db):
    bad = tuned(source, "bad", 1.0)
    tuned(db, "fair", 3.0), tuned(db, "bad", 1.5)
    loading.load(db, before := entries(source))
    withdraw(source, bad.best.id)
    assert loading.load(db, entries(source)).withdrawals == 2
    assert loading.load(db, before) == loading.load(db, entries(source)) == Loaded()
    assert bests(db) == ["fair", "fair"] and not jobs.submit(db, ORDER).cached


def test_a_dump_is_of_the_moment_at_which_it_began(source, db):
    tuned(db, "slow", 3.0), tuned(db, "fair", 2.0)
    first = dumping.dump_page(db, None)
    # SQLite's clock counts milliseconds.
    time.sleep(0.01)
    tuned(db, "later", 1.0)
    loading.load(source, every_item(lambda cursor: dumping.dump_page(db, cursor) if cursor else first))
    assert bests(source) == ["fair", "fair"] and len(jobs.list_jobs(source, 9, None).items) == 2


def test_a_nul_in_a_message_stops_no_dump(source, db):
    tuned(source, "only", 1.0)
    with source.write() as connection:
        connection.execute(tables.trials.update().values(message="died\0"))
    assert loading.load(db, entries(source)).trials == 1


def test_a_job_without_its_workload_is_refused(source, db):
    tuned(source, "only", 1.0)
    with pytest.raises(BadInput, match="no entry before it"):
        loading.load(db, [entry for entry in entries(source) if entry.kind != "workload"])
    with pytest.raises(BadInput, match="cursor"):
        dumping.dump_page(db, "9:1.0:")


def test_the_latest_spelling_is_kept_and_a_load_pushes_none_out(source):
    tuned(source, "only", 1.0)
    key, sent = ORDER.workload.key, [matmul(size) for size in range(1, limits.SPELLINGS + 3)]
    for script in sent:
        spellings.remember(source, key, "default", [script], make_room=True)
    spellings.remember(source, key, "default", [matmul(99)])
    with source.read() as connection:
        kept = connection.execute(sa.select(tables.spellings.c.script)).scalars().all()
    assert len(kept) == limits.SPELLINGS and sent[-1] in kept and matmul(99) not in kept


def test_each_column_is_dumped_or_known_to_be_derived():
    slot = {"workload", "sizes", "device", "tvm_version", "pack", "rules_version"}
    derived = {
        tables.workloads: (WorkloadEntry, {"family"}),
        tables.jobs: (
            JobEntry,
            {"number", "payer", "in_flight", "cached", "callers", "worked_at", "leader", "first_hint"},
        ),
        tables.results: (StoredResult, slot | {"loaded", "owner"}),
        tables.trials: (TrialEntry, {"id", "hint_key"}),
    }
    for table, (entry, left_out) in derived.items():
        assert set(table.c.keys()) - entry.model_fields.keys() == left_out
