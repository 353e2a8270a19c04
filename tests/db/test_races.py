"""Everything that writes, at once, on a few workloads."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import sqlalchemy as sa

from tests.support.orders import DEVICE, ORDER, PASSED, ROOT_USER, candidate, ledger, order, winner
from tests.support.stocked import model_of
from tunery_core.errors import BadInput, NotFound
from tunery_core.upkeep import DeviceRequest
from tunery_core.wire import every_item
from tunery_db import (
    batches,
    care,
    changes,
    deletion,
    dumping,
    exportable,
    fleet,
    fleet_care,
    jobs,
    libraries,
    loading,
    models,
    names,
    results,
    shapes,
    summaries,
    tables,
    upgrades,
)
from tunery_db.ledger import LeaseLost
from tunery_db.records import Rival, new_id

KEYS = ("a" * 64, "b" * 64)
NAMING = libraries.Naming(project="p", name="f", parameters=(), symbols=("m",))


class Team:
    """Each public method is a step."""

    def __init__(self, db, seed):
        self.db, self.chance, self.name = db, random.Random(seed), f"user{seed}"

    def _any(self, column, *which):
        with self.db.read() as connection:
            return self.chance.choice(
                connection.execute(sa.select(column).where(*which)).scalars().all() or [""]
            )

    def _projects(self):
        return self.chance.choice([None, frozenset("p"), frozenset("q")])

    def submit(self, in_batch=None):
        pick = self.chance.choice
        named = ORDER.workload.model_copy(update={"key": pick(KEYS), "name": pick("fgh")})
        asked = {"project": pick("pqr"), "retune": pick([False, True]), "sizes": (pick([8, 16]),)}
        asked |= {"rules_version": pick([0, 1, 1]), "sender": self.name}
        return jobs.submit(self.db, order(workload=named, **asked), in_batch=in_batch)

    def batch(self):
        batch = new_id()
        for position in range(3):
            self.submit((batch, position))
        assert batches.get(self.db, batch, None, brief=True)

    def work(self):
        worker, ms = ledger(self.db, self.name), self.chance.randrange(1, 30)
        with contextlib.suppress(LeaseLost):
            if task := worker.claim():
                worker.add_trial(task, candidate(ms), PASSED)
                met = results.best(self.db, task.order.slot, "m")
                worker.succeed(task, replace(winner(ms), script=f"s{ms}"), True, met and Rival(met.id), 8)

    def cancel(self):
        with contextlib.suppress(NotFound):
            jobs.cancel(self.db, self._any(tables.jobs.c.id, tables.jobs.c.in_flight.is_not(None)), ROOT_USER)

    def delete(self):
        with contextlib.suppress(NotFound):
            deletion.delete(self.db, self.chance.choice(KEYS), self._projects(), "root")

    def model(self):
        """Some of one name share no workload, and so no workload's lock."""
        with contextlib.suppress(NotFound, BadInput):
            job = jobs.get(self.db, self._any(tables.jobs.c.id))
            request = model_of("net", (job, 1))
            id = models.save(self.db, request.model_copy(update={"kernels": []}), ROOT_USER).id
            models.save(self.db, request, ROOT_USER, id)
            if self.chance.random() < 0.3:
                models.delete(self.db, self._any(tables.models.c.id), ROOT_USER)

    def withdraw(self):
        with contextlib.suppress(NotFound, BadInput):
            care.withdraw(self.db, self._any(tables.results.c.id), ROOT_USER, "wrong", lambda asked: asked)

    def retire(self):
        for retired in (True, False):
            fleet_care.set_device(self.db, DEVICE.name, DeviceRequest(retired=retired), "root")

    def upgrade(self):
        fleet.heartbeat(self.db, self.name, DEVICE, {"tvm": "1.0", "rules": "1"}, False)
        upgrades.carry_over(self.db, lambda old: old._replace(rules_version=1))

    def summarize(self):
        if stale := summaries.next_stale(self.db):
            summaries.summarize(self.db, stale, summaries.Work())

    def restore(self):
        projects = self._projects()
        entries = every_item(lambda cursor: dumping.dump_page(self.db, cursor, projects))
        # A deletion may take a workload from between its entries.
        with contextlib.suppress(BadInput):
            loading.load(self.db, entries)

    def prune(self):
        care.prune(self.db, 0)

    def library(self):
        with contextlib.suppress(NotFound):
            libraries.ask_for(self.db, self._any(tables.results.c.id) or "none", NAMING)
        if wanted := libraries.claim(self.db, DEVICE.name, False, "1.0"):
            libraries.finish(self.db, wanted, b"zip")

    def read(self):
        jobs.list_jobs(self.db, 50, None)
        names.list_workloads(self.db, None, 9, None, self._projects())
        changes.list_changes(self.db, 9, None, None)
        exportable.list_exportable(self.db, DEVICE.name, "1.0", 1, None, self._projects())


STEPS = [step for name, step in vars(Team).items() if name[0] != "_"] + [Team.submit, Team.work] * 4


def check(db):
    def rows(table):
        return connection.execute(sa.select(table).order_by(*table.primary_key)).all()

    while stale := summaries.next_stale(db):
        summaries.summarize(db, stale, summaries.Work())
    with db.write() as connection:
        flying = {job.id: job for job in rows(tables.jobs) if job.in_flight}
        leaders = {job.id for job in flying.values() if not job.leader}
        assert {task.job for task in rows(tables.tasks)} == leaders
        assert {job.leader for job in flying.values()} <= {None, *leaders}
        stored = rows(tables.shapes)
        best = {(row.workload, row.sizes): row.result for row in rows(tables.bests) if not row.pack}
        listed = {
            (row.project, best[shape]) for row in stored if (shape := (row.workload, row.sizes)) in best
        }
        assert {(row.project, row.result) for row in rows(tables.summaries)} == listed
        tunings = rows(tables.models)
        assert sorted(row.project for row in tunings if row.latest) == sorted(
            {row.project for row in tunings}
        )
        connection.execute(tables.shapes.delete())
        shapes.refresh(connection, KEYS)
        assert rows(tables.shapes) == stored


def test_no_mix_of_steps_deadlocks_fails_or_strands_a_job(db):
    def live(team):
        while time.monotonic() < deadline:
            team.chance.choice(STEPS)(team)

    Team(db, 0).upgrade()
    deadline = time.monotonic() + 2
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(live, [Team(db, seed) for seed in range(8)]))
    check(db)
