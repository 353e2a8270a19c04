"""A team whose every connection to PostgreSQL goes through PgBouncer, in transaction mode."""

import contextlib

import pytest

from tests.support import commands, servers
from tests.support.commands import curl, run_json
from tests.support.orders import ORDER, PASSED, candidate, finish, ledger
from tests.support.samples import WORKLOADS
from tunery_core.wire import every_item
from tunery_db import dumping, jobs, loading, results
from tunery_db.database import Database


@pytest.fixture
def pooled_url(postgresql_url):
    with servers.pgbouncer(postgresql_url, connections=2) as url:
        yield url


@pytest.mark.thorough
def test_a_pooler_serves_a_whole_job(pooled_url, redis_url):
    team = {"TUNERY_DATABASE_URL": pooled_url, "TUNERY_REDIS_URL": redis_url}
    path = WORKLOADS / "check/sum_rows.py"
    with commands.server(**team) as url, commands.worker(**team):
        (job,) = run_json("tune", path, "--trials", 4, TUNERY_SERVER=url)
        assert (job["status"], job["trials_done"], job["best"]["verified_on"]) == ("succeeded", 4, "device")
        # psycopg would prepare a statement that it has run five times.
        answers = [curl(f"{url}/v1/workloads/{job['workload']}/best") for _ in range(12)]
        assert answers == [(200, job["best"])] * 12


def test_a_dump_is_loaded_through_a_pooler(pooled_url, tmp_path):
    with (
        contextlib.closing(Database(f"sqlite:///{tmp_path / 'source.db'}")) as source,
        contextlib.closing(Database(pooled_url, connections=1)) as db,
    ):
        job, worker = jobs.submit(source, ORDER), ledger(source)
        task = worker.claim()
        for number in range(12):
            worker.add_trial(task, candidate(number), PASSED)
        worker.release(task)
        finish(source)
        entries = every_item(lambda cursor: dumping.dump_page(source, cursor))
        assert [loading.load(db, entries).trials for _ in range(8)] == [12] + [0] * 7
        assert results.best(db, ORDER.slot, ["m"]) == jobs.get(source, job.id).best
