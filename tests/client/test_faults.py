"""Real jobs, while workers are killed and frozen, Redis is wiped, and PostgreSQL and the API restart.

The full run: pytest tests/client/test_faults.py --fault-jobs 100 --seed 1 --capture no
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest
import redis
import sqlalchemy as sa
from tvm import topi

import tunery
from tests.support import commands, servers
from tests.support.orders import ORDER, ledger
from tests.support.samples import script_of
from tests.support.servers import wait_until
from tunery.backend import follow
from tunery.remote import Remote
from tunery_core.errors import Unavailable
from tunery_core.wire import JobRequest
from tunery_db import jobs, tables
from tunery_db.database import Database

TRIALS = 4
WORKERS = 2


class Team:
    def __init__(self, stack, folder, rng):
        self._stack, self._rng = stack, rng
        self.log = folder / "log"
        self._log = stack.enter_context(self.log.open("a"))
        self.postgresql = stack.enter_context(servers.postgresql_process())
        self.redis = stack.enter_context(servers.redis_process())
        self.settings = {
            "TUNERY_DATABASE_URL": f"{self.postgresql.url}/postgres",
            "TUNERY_REDIS_URL": self.redis.url,
            "TUNERY_LOG_FORMAT": "json",
            "TVM_NUM_THREADS": "1",
            **commands.NO_GPU,
        }
        self.workers, self.frozen, self.orphans = {}, [], {}
        # All at once, on an empty database.
        for _ in range(WORKERS):
            self._add_worker()
        self.api, self.replica = (
            stack.enter_context(servers.api_process(self.settings, stderr=self._log)) for _ in "ab"
        )

    def rows(self, query):
        def ask():
            with psycopg.connect(self.settings["TUNERY_DATABASE_URL"]) as connection:
                return [connection.execute(query).fetchall()]

        return wait_until(ask, ignoring=[psycopg.OperationalError])[0]

    def kill_a_worker(self):
        self._strike(signal.SIGKILL)

    def freeze_a_worker(self):
        self.frozen += self._strike(signal.SIGSTOP)

    def wipe_redis(self):
        redis.Redis.from_url(self.redis.url).flushall()

    def restart_redis(self):
        self.redis.restart(signal.SIGKILL, 1)

    def restart_postgresql(self):
        # SIGQUIT is a crash: it comes back by replaying its log.
        self.postgresql.restart(self._rng.choice([signal.SIGINT, signal.SIGQUIT]), 1)

    def restart_the_api(self):
        self.api.restart(self._rng.choice([signal.SIGKILL, signal.SIGTERM]), 0)

    def _add_worker(self):
        process = subprocess.Popen(
            [commands.TUNERY, "worker"], env=os.environ | self.settings, stderr=self._log
        )
        self.workers[process.pid] = process
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def _held(self):
        rows = self.rows("SELECT worker, id, attempt FROM tasks WHERE lease_until IS NOT NULL ORDER BY id")
        return [(int(worker.split("-")[-2]), (task, attempt)) for worker, task, attempt in rows]

    def _strike(self, how):
        """A worker that has a task, if any is left. Another is started in its place."""

        def busy():
            found = [pid for pid, _ in self._held() if pid in self.workers]
            return found or (not self.rows("SELECT id FROM tasks WHERE worker IS NULL") and [None])

        if (pid := self._rng.choice(wait_until(busy))) is None:
            return []
        victim = self.workers.pop(pid)
        victim.send_signal(how)
        self.orphans |= {lease: time.monotonic() for holder, lease in self._held() if holder == pid}
        self._add_worker()
        return [victim]

    def wait_for_the_workers(self):
        for pid in list(self.workers):
            wait_until(lambda pid=pid: f"-{pid}-" in self.log.read_text())


@pytest.mark.timeout(1800)
@pytest.mark.thorough
def test_no_job_and_no_trial_is_lost(request, tmp_path):
    count, rng = request.config.getoption("fault_jobs"), random.Random(request.config.getoption("seed"))
    with contextlib.ExitStack() as stack:
        team, seen, resumed, over = Team(stack, tmp_path, rng), set(), {}, threading.Event()
        kinds = [team.kill_a_worker, team.freeze_a_worker, team.wipe_redis, team.restart_redis]
        kinds += [team.restart_postgresql, team.restart_the_api]
        faults = [fault for _ in range(max(1, count // 25)) for fault in rng.sample(kinds, len(kinds))]
        # A worker is struck first, since the jobs may all have ended after the restarts.
        faults.insert(0, faults.pop(min(map(faults.index, kinds[:2]))))
        wait_until(lambda: team.rows("SELECT id FROM workers"))

        def observe():
            while not over.wait(0.2):
                orphans = dict(team.orphans)
                leases = set(team.rows("SELECT id, attempt FROM tasks"))
                seen.update(team.rows("SELECT id, job, hint_key FROM trials"))
                for lease in orphans.keys() - leases - resumed.keys():
                    resumed[lease] = time.monotonic() - orphans[lease]
                # A frozen worker wakes up to find that its task has moved on.
                while team.frozen and team.orphans.keys() == resumed.keys():
                    woken = team.frozen.pop()
                    woken.send_signal(signal.SIGCONT)
                    team.workers[woken.pid] = woken

        remotes = [Remote(team.api.url), Remote(team.replica.url)]
        scripts = [script_of(lambda x: topi.sum(x, 1), (8 + n, 64)) for n in range(count)]
        posted = [remotes[n % 2].submit(JobRequest(script=s, trials=TRIALS)) for n, s in enumerate(scripts)]
        with ThreadPoolExecutor(2) as pool:
            observer = pool.submit(observe)
            # A client that is in the middle of a call rides it all out.
            patient = pool.submit(follow, remotes[0], posted[-1])
            try:
                for number, fault in enumerate(faults):
                    due = 1 + number * count * TRIALS // (2 * len(faults))
                    wait_until(lambda due=due: len(seen) >= due, 300)
                    fault()
                wait_until(lambda: not team.rows("SELECT id FROM tasks"), 1200)
                wait_until(lambda: team.orphans.keys() == resumed.keys() and not team.frozen)
            finally:
                over.set()
            observer.result()
            assert patient.result().status == "succeeded"

        stored = team.rows("SELECT id, job, hint_key FROM trials")
        assert seen <= set(stored) and len({row[1:] for row in stored}) == len(stored) == count * TRIALS
        assert team.rows("SELECT DISTINCT status FROM trials") == [("ok",)]
        assert team.rows("SELECT count(*) FROM results") == [(count,)]
        for number, job in enumerate(posted):
            best = tunery.Result.model_validate(dict(remotes[0].job(job.id).best))
            rows, sums = (
                np.arange((8 + number) * 64, dtype="float32").reshape(-1, 64),
                np.zeros(8 + number, "float32"),
            )
            best.build()(rows, sums)
            assert best.verified_on == "device" and (sums == rows.sum(1)).all()
        print(f"{len(faults)} faults; tasks resumed after {sorted(map(round, resumed.values()))} s")
        assert resumed and max(resumed.values()) < 30

        # Every process that was left alone is still at work, and leaves tidily.
        team.wait_for_the_workers()
        for worker in team.workers.values():
            assert worker.poll() is None
            worker.terminate()
        assert {worker.wait(60) for worker in team.workers.values()} == {0}
        lines = [json.loads(line) for line in team.log.read_text().splitlines()]
        assert {job.id for job in posted} <= {line.get("job") for line in lines if "worker" in line}
        assert not [line for line in lines if "Traceback" in line["message"]]


@pytest.mark.thorough
def test_a_process_that_freezes_in_a_transaction_loses_its_locks(postgresql_url):
    frozen, healthy = Database(postgresql_url), Database(postgresql_url)
    job = jobs.submit(healthy, ORDER)
    with pytest.raises(Unavailable), frozen.write() as connection:
        connection.execute(sa.select(tables.jobs).with_for_update())
        assert ledger(healthy).claim().job == job.id
    frozen.ping()
