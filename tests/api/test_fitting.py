"""A device's cost model is fitted to stored trials, which are made up here from known constants."""

import random
from dataclasses import replace

import pytest

from tests.support.orders import ORDER
from tunery_api.service import Service
from tunery_core.cost import counts_of
from tunery_core.cpu.cost import CpuCosts, LoopNest
from tunery_core.errors import BadInput
from tunery_core.plans import Candidate
from tunery_core.queue import LocalDelivery
from tunery_core.upkeep import FitRequest
from tunery_db import fleet, jobs
from tunery_db.ledger import Ledger, order_of
from tunery_db.records import Build, Outcome
from tunery_rules import RULES_VERSION

DEVICE, TRUTH = ORDER.device, {"clock_hz": 2e9, "dram_bytes_per_cycle": 15.0}
VERSIONS = {"tvm": ORDER.tvm_version, "rules": str(RULES_VERSION)}


def store_trials(db, sizes, rng, **outcome):
    job = jobs.submit(db, replace(ORDER, sizes=(sizes,), rules_version=RULES_VERSION))
    ledger = Ledger(db, "worker", DEVICE.name, VERSIONS)
    task = ledger.claim(job.id)
    for number in range(12):
        seconds = CpuCosts(DEVICE, **TRUTH).estimate(
            LoopNest(rng.uniform(1e4, 1e6), dram_bytes=rng.uniform(1e4, 1e7))
        )
        timed = Outcome(**{"status": "ok", "latency_ms": 1e3 * seconds * rng.gauss(1, 0.01)} | outcome)
        counts = counts_of(seconds) if number else [{"kind": "LoopNest", "arithmetic": "many"}]
        ledger.add_trial(task, Candidate(hint={"rule": "any", "n": number}), timed, Build(counts=counts))
    return job


def test_later_jobs_get_the_fitted_constants_until_they_are_reset(db):
    service, rng, request = Service(db, LocalDelivery()), random.Random(0), FitRequest(target=DEVICE.name)

    def costs():
        with db.read() as connection:
            return order_of(connection, job.id).device.costs

    job = store_trials(db, 1, rng)
    store_trials(db, 2, rng, latency_ms=99, contended=True)
    with pytest.raises(BadInput, match=r"needs 20 timings, and .* has 11"):
        service.fit(request)
    for sizes in range(3, 9):
        store_trials(db, sizes, rng)
    found = service.fit(request)
    assert found.timings == 77 and found.error[0] > 1.1 and found.error[1] < 1.02
    # A worker that joins describes its device anew.
    fleet.heartbeat(db, "new", DEVICE.model_copy(update={"l1_bytes": 1}), VERSIONS, False)
    assert costs() == pytest.approx(TRUTH, rel=0.05)
    service.fit(request.model_copy(update={"reset": True}))
    assert costs() is None
