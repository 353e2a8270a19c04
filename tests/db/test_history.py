"""What a retune changed, what is stale, and what becomes of queued jobs in an upgrade."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.orders import DEVICE, ORDER, PASSED, ROOT_USER, candidate, finish, ledger, order, winner
from tunery_core.devices import cpu_device
from tunery_core.plans import RuleInfo
from tunery_core.wire import every_item
from tunery_db import care, changes, fleet, jobs, libraries, results, shapes, tables, upgrades
from tunery_db.ledger import Ledger
from tunery_db.records import Rival
from tunery_db.shapes import Edition

OTHER = cpu_device("Other CPU", "avx2", 8)


def tuned(db, asked, won=None, rival=None):
    job = jobs.submit(db, replace(asked, retune=True))
    rules = [
        RuleInfo(name=n, backend="cpu", package="p", version=v, fields=[]) for n, v in asked.rules.items()
    ]
    versions = {"tvm": asked.tvm_version, "rules": str(asked.rules_version)}
    worker = Ledger(db, "one", asked.device.name, versions, rules=rules)
    worker.succeed(worker.claim(job.id), won or winner(), True, rival, asked.trials)
    return jobs.get(db, job.id).best


def listed(db, projects=None, since=None):
    return every_item(lambda cursor: changes.list_changes(db, 1, cursor, projects, since))


def test_an_unchanged_schedule_keeps_its_id_and_its_timing_and_is_no_change(db):
    first = tuned(db, ORDER)
    assert tuned(db, ORDER, winner(3.0), Rival(first.id, 3.0, 3.0)) == first and listed(db) == []


def test_a_busy_machines_timing_gives_way_to_a_quiet_one_under_the_same_id(db):
    first = tuned(db, ORDER, replace(winner(3.0), contended=True))
    again = tuned(db, ORDER, winner(2.0), Rival(first.id))
    assert (again.id, again.latency_ms, again.contended) == (first.id, 2.0, False)


def test_a_change_has_the_ratio_from_its_final_and_a_withdrawal_has_none(db):
    first = tuned(db, ORDER)
    tuned(db, order(project="other", sizes=(1,)))
    # On a slower day than the first's.
    second = tuned(db, ORDER, replace(winner(2.0), script="new"), Rival(first.id, 2.0, 3.0))
    care.withdraw(db, second.id, ROOT_USER, "wrong", lambda order: order)
    assert [(c.cause, c.result, c.replaced, c.speedup, c.shape) for c in listed(db)] == [
        ("withdrawal", first.id, second.id, None, {"m": 16}),
        ("final", second.id, first.id, 1.5, {"m": 16}),
    ]
    assert listed(db, frozenset(["other"])) == []
    now = datetime.now(UTC)
    assert [len(listed(db, since=now + timedelta(hours=hours))) for hours in (-1, 1)] == [2, 0]


def test_stale_is_what_has_a_best_elsewhere_and_none_under_todays_versions(db, request):
    chance, had = random.Random(request.config.getoption("seed")), {}
    editions = [
        (device, tvm, shared, own)
        for device in (DEVICE, OTHER)
        for tvm in ("1.0", "2.0")
        for shared, own in ((1, 2), (2, 1), (2, 2))
    ]
    for size in range(14):
        for device, tvm, shared, own in chance.sample(editions, chance.randint(1, 3)):
            project = "ab"[size % 2]
            versions = {"tvm_version": tvm, "rules_version": shared, "rules": {"r": own}}
            tuned(db, order(sizes=(size,), device=device, project=project, **versions))
            had.setdefault((project, size), set()).add((device.name, tvm, shared, own))

    def why(own):
        alike = [
            sum(a == b for a, b in zip(e[:2], (DEVICE.name, "2.0"), strict=True))
            for e in own
            if e[0] == DEVICE.name
        ]
        return (
            None if (DEVICE.name, "2.0", 2, 2) in own else ["device", "tvm", "rules"][max(alike, default=0)]
        )

    today = Edition(DEVICE.name, "2.0", 2, {"r": 2})
    for projects, limit in ((None, 1), (None, 3), (frozenset("b"), 2), (frozenset("ab"), 100)):
        found = every_item(lambda cursor, p=projects, n=limit: shapes.list_stale(db, today, p, n, cursor))
        expected = [(*key, why(own)) for key, own in had.items() if why(own) and key[0] in (projects or "ab")]
        assert sorted((one.project, one.shape["m"], one.why) for one in found) == sorted(expected)


def test_a_withdrawn_result_and_a_search_that_packed_nothing_are_stale(db):
    today = Edition(DEVICE.name, "1.0", 1, {})
    tuned(db, order(pack=True, device=OTHER))
    best = tuned(db, ORDER, replace(winner(), script="own"))
    assert [(s.pack, s.why) for s in shapes.list_stale(db, today, None, 9, None).items] == [(True, "device")]
    tuned(db, order(sizes=(2,)), replace(winner(), script="bad"))
    care.withdraw(db, results.best(db, order(sizes=(2,)).slot, "m").id, ROOT_USER, "no", lambda order: order)
    assert {s.why for s in shapes.list_stale(db, today, None, 9, None).items} == {"device", "withdrawn"}
    assert results.best(db, ORDER.slot, "m") == best


def test_a_stale_shape_gets_its_old_budget_and_its_old_winner_first(db):
    old = tuned(db, order(trials=100, device=OTHER))
    again = upgrades.as_before(db, order(trials=32))
    assert (again.trials, results.earlier_winners(db, again)) == (100, [old.hint])


@pytest.mark.parametrize(
    ("live", "server", "moves"),
    [(["2.0"], "2.0", True), (["1.0", "2.0"], "2.0", False), ([], "2.0", False), (["0.9"], "0.9", False)],
)
def test_a_job_moves_on_to_a_later_release_once_only_that_has_workers(db, live, server, moves):
    job, follower = jobs.submit(db, ORDER), jobs.submit(db, order(project="other"))
    ledger(db).add_trial(ledger(db).claim(), candidate(7), PASSED)
    for version in live:
        fleet.heartbeat(db, version, DEVICE, {"tvm": version, "rules": "1"}, False)
    assert upgrades.carry_over(db, lambda old: old._replace(tvm_version=server)) == moves
    if moves:
        assert jobs.submit(db, order(tvm_version=server)).id == job.id
        worker = ledger(db, tvm=server)
        task = worker.claim()
        assert (task.job, task.order.first_hint) == (job.id, candidate(7).hint)
        worker.release(task)
        finish(db, tvm=server)
        assert {jobs.get(db, one.id).best.tvm_version for one in (job, follower)} == {server}


def test_a_best_that_a_retune_keeps_does_not_unseat_the_packed_one_that_beat_it(db):
    jobs.submit(db, order())
    finish(db, latency_ms=2.0)
    plain, packing = results.best(db, order().slot, "m").id, order(pack=True)
    jobs.submit(db, packing)
    # On a slower day.
    finish(db, latency_ms=2.5, rival=plain, packing={1: "packer"})
    jobs.submit(db, order(retune=True))
    finish(db, latency_ms=2.0, rival=plain)
    assert results.best(db, packing.slot, "m").latency_ms == 2.5


def test_a_loaded_result_that_wins_here_keeps_its_id_and_none_of_the_dumps_word(db):
    job = jobs.submit(db, order())
    finish(db)
    found = jobs.get(db, job.id).best
    with db.write() as connection:
        connection.execute(tables.results.update().values(loaded=True, outputs=[0], trace=[1], latency_ms=9))
    naming = libraries.naming_of(db, order().workload, None)
    libraries.ask_for(db, found.id, naming)
    libraries.finish(db, libraries.claim(db, found.device, False, "1.0"), b"zip")
    jobs.submit(db, order(retune=True))
    finish(db, rival=found.id)
    assert results.best(db, order().slot, "m") == found and libraries.fetch(db, found.id, naming) is None


def test_a_job_moves_on_even_if_the_new_release_has_queued_the_same(db):
    old, new = jobs.submit(db, ORDER), jobs.submit(db, order(tvm_version="2.0"))
    fleet.heartbeat(db, "one", DEVICE, {"tvm": "2.0", "rules": "1"}, False)
    assert upgrades.carry_over(db, lambda before: before._replace(tvm_version="2.0")) == 1
    for _ in range(2):
        finish(db, tvm="2.0")
    assert jobs.get(db, old.id).best.id == jobs.get(db, new.id).best.id
