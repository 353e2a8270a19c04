"""A stored result that fails its checks never returns, and one that waits for a check gets it."""

import pytest
import sqlalchemy as sa

import tunery
from tests.support.indexed import SCALE
from tunery.backend import default_backend, follow
from tunery_core.upkeep import PruneRequest, WithdrawRequest
from tunery_db.tables import results
from tunery_worker.examiner import Examiner

HINTS = [{"rule": "cpu_general", "parallel": False}]
ONLY_AT_16 = "T.if_then_else(n0 == 16, T.float32(3), T.float32(2.0))"


def tune(n, **options):
    return tunery.tune(SCALE, "cpu", shape={"n": n}, **options or {"hints": HINTS})


def best(n):
    return tunery.best(SCALE, "cpu", shape={"n": n})


def best_and_others(count):
    """So many results of one shape. They are about as fast, so any of them may be the best."""
    stored = [tune(16, hints=[HINTS[0] | {"step": 2**power}], retune=True) for power in range(count)]
    standing = best(16)
    others = [result for result in stored if result.id != standing.id]
    assert len({result.id for result in others}) == count - 1
    return standing, *others


def change(result, **columns):
    """As if an earlier release, or another machine, had stored it so."""
    with default_backend().db.write() as connection:
        connection.execute(results.update().where(results.c.id == result.id).values(columns))


def with_factor(result, factor):
    assert "T.float32(2.0)" in result.script
    return result.script.replace("T.float32(2.0)", factor)


def withdraw(result):
    backend = default_backend()
    backend.withdraw(result.id, WithdrawRequest(reason="suspect"))
    for job in backend.jobs(10):
        follow(backend, job)


def notes_of(result):
    with default_backend().db.read() as connection:
        return connection.execute(
            sa.select(results.c["withdrawn", "set_aside"]).where(results.c.id == result.id)
        ).one()


@pytest.mark.thorough
def test_a_best_that_fails_in_a_final_is_withdrawn_at_every_size_and_stays_so():
    wrong, twin = tune(16), tune(40)
    for result in (wrong, twin):
        change(result, script=with_factor(wrong, ONLY_AT_16), latency_ms=1e-9)
    successor = tune(16, retune=True, trials=1)
    assert (
        best(16) == successor and best(40) is None and "whose checks it failed" in notes_of(wrong).withdrawn
    )
    withdraw(successor)
    assert ONLY_AT_16 not in best(16).script


def test_a_best_that_no_longer_compiles_is_set_aside():
    broken = tune(16)
    change(broken, script=with_factor(broken, "T.no_such_thing()"), latency_ms=1e-9)
    successor = tune(16, retune=True, trials=1)
    assert best(16) == successor and "compiling failed" in notes_of(broken).set_aside


@pytest.mark.parametrize("wrong", [True, False])
@pytest.mark.thorough
def test_a_script_that_is_withdrawn_at_one_size_is_checked_at_that_size_for_another(wrong):
    first, twin = tune(16), tune(40)
    script = with_factor(first, ONLY_AT_16) if wrong else first.script
    for result in (first, twin):
        change(result, script=script, latency_ms=1e-9)
    default_backend().withdraw(first.id, WithdrawRequest(reason="suspect"))
    assert best(40) is None
    again = tune(40, trials=1)
    assert best(40) == again != twin and bool(notes_of(twin).withdrawn) == wrong


def test_a_script_that_a_trial_found_wrong_at_one_size_wins_at_no_other(monkeypatch):
    schedule = Examiner.schedule

    def planted(examiner, hint):
        kernel, facts = schedule(examiner, hint)
        return kernel.model_copy(update={"script": with_factor(kernel, ONLY_AT_16)}), facts

    monkeypatch.setattr(Examiner, "schedule", planted)
    for n in (16, 24):
        with pytest.raises(tunery.TuningFailed, match="wrong_result"):
            tune(n)
        default_backend().prune(PruneRequest(older_than_days=0))


@pytest.mark.thorough
def test_no_loaded_result_stands_in_ahead_of_one_that_has_just_passed():
    for number, result in enumerate(best_and_others(3)):
        wrong = with_factor(result, f"T.float32({3 + number})")
        change(result, script=wrong, latency_ms=1e-9, loaded=number > 0)
    assert tune(16, retune=True, trials=1) == best(16)


@pytest.mark.thorough
def test_a_loaded_result_that_claims_to_be_faster_meets_the_checks_first():
    own, loaded = best_and_others(2)
    change(loaded, script=with_factor(loaded, "T.float32(3)"), latency_ms=1e-9, contended=False, loaded=True)
    assert best(16) == own
    assert "T.float32(3)" not in tune(16, retune=True, trials=1).script and notes_of(loaded).withdrawn
