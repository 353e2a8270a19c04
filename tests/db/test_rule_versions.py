from dataclasses import replace

from tests.support.orders import ORDER, winner
from tunery_core.plans import Candidate, RuleInfo
from tunery_db import fleet, jobs
from tunery_db.ledger import Ledger
from tunery_db.records import Outcome
from tunery_db.trials import slot_trials

VERSIONS = {"tvm": ORDER.tvm_version, "rules": str(ORDER.rules_version)}


def offered(**versions):
    return [RuleInfo(name=n, backend="cpu", package="p", version=v, fields=[]) for n, v in versions.items()]


def ledger(db, **versions):
    return Ledger(db, str(versions), ORDER.device.name, VERSIONS, rules=offered(**versions))


def test_a_worker_takes_the_tasks_whose_rules_it_has(db):
    job = jobs.submit(db, replace(ORDER, rules={"own": 1, "plugin": 2}))
    plain, older, able = ledger(db, own=1), ledger(db, own=1, plugin=1), ledger(db, own=1, plugin=2, more=1)
    assert plain.claim() is None and older.claim() is None
    fleet.heartbeat(db, "older", ORDER.device, VERSIONS, False, rules=older.rules)
    assert jobs.get(db, job.id).stalled.endswith("has all of its rules: plugin 2")

    grouped = {"rule": "own", "groups": {"b1": {"rule": "plugin"}}}
    able.finish_plan(able.claim(), [[Candidate(hint=grouped)], [Candidate(hint={"rule": "own"})]], 2)
    assert plain.claim().candidates[0].hint == {"rule": "own"} and plain.claim() is None
    assert able.claim().candidates[0].hint == grouped


def test_a_new_version_of_one_rule_keeps_the_others_trials(db):
    order, worker = replace(ORDER, rules={"own": 1, "plugin": 1}), ledger(db, own=1, plugin=1)
    jobs.submit(db, order)
    task = worker.claim()
    for name in order.rules:
        worker.add_trial(task, Candidate(hint={"rule": name}), Outcome("ok", latency_ms=1))
    worker.succeed(task, winner(1.0), True, None, order.trials)

    assert jobs.is_answered(db, order) and jobs.is_answered(db, replace(order, rules={"own": 1}))
    newer = replace(order, rules={"own": 1, "plugin": 2})
    assert not jobs.is_answered(db, newer)
    assert [trial.rule for trial in slot_trials(db, newer)] == ["own"]
