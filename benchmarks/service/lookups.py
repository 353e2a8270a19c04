"""A best lookup among 100,000 and 1,000,000 trials, beside /healthz, and while 500 polls wait."""

import asyncio
import contextlib
import json
import random
import statistics
from dataclasses import dataclass, replace

import psutil

from benchmarks.service.load import connection, rate
from tests.support import servers
from tunery_core.devices import cpu_device
from tunery_core.upkeep import TokenRequest
from tunery_core.versions import tvm_version
from tunery_core.wire import Workload
from tunery_db import fleet, jobs, tokens
from tunery_db.database import Database
from tunery_db.ledger import Ledger
from tunery_db.records import Order, Winner

TRIALS_EACH = 100
CLIENTS = 16
POLLS = 500
ROUNDS = 7
ROUND_SECONDS = 1.5
DEVICE = cpu_device("Benchmark", "avx2", 4)
ORDER = Order(Workload(key="0", name="f", symbols=(), script="x" * 2000), (), DEVICE, tvm_version(), 1, 100)
# As large as a tuned matmul's.
WINNER = Winner({"rule": "r"}, 1.0, 1.0, "device", "x" * 8000, [1], None, {}, {}, "x" * 60_000)

# Copies of the one real job, each with a workload, a result, a best and trials of its own.
_COPIES = """
CREATE TEMPORARY TABLE n AS SELECT generate_series(1, {workloads} - 1)::text AS n;
INSERT INTO workloads SELECT (jsonb_populate_record(w, jsonb_build_object('key', n))).* FROM workloads w, n;
INSERT INTO names SELECT (jsonb_populate_record(m, jsonb_build_object('workload', n))).* FROM names m, n;
INSERT INTO results SELECT (jsonb_populate_record(r, jsonb_build_object('id', n, 'workload', n))).*
    FROM results r, n;
INSERT INTO bests SELECT (jsonb_populate_record(b, jsonb_build_object(
    'result', n, 'summarized', n, 'workload', n))).* FROM bests b, n;
INSERT INTO jobs SELECT (jsonb_populate_record(j, jsonb_build_object(
    'number', -n::int, 'id', n, 'workload', n, 'result', n))).* FROM jobs j, n;
INSERT INTO trials (job, hint_key, hint, status, latency_ms, timings_ms, worker, versions, created_at)
    SELECT id, md5(t::text), '{{"rule": "r"}}', 'ok', t, '[1, 1, 1]', 'w', '{{}}', 0
    FROM jobs, generate_series(1, {each}) t;
ANALYZE;
"""


@dataclass
class Site:
    db: Database
    api: servers.Server
    workloads: int
    tokens: list[str]

    def best(self) -> str:
        return f"/v1/workloads/{random.randrange(self.workloads)}/best?target=cpu"

    def tune(self, latency_ms: float) -> None:
        jobs.submit(self.db, replace(ORDER, retune=True, priority=1))
        worker = Ledger(self.db, "w", DEVICE.name, {"tvm": tvm_version(), "rules": "1"})
        task = worker.claim()
        assert task is not None
        worker.succeed(
            task,
            replace(WINNER, latency_ms=latency_ms, script=f"{WINNER.script}{latency_ms}"),
            True,
            None,
            TRIALS_EACH,
        )


def run() -> None:
    with contextlib.ExitStack() as stack:
        postgresql, redis = (
            stack.enter_context(servers.postgresql()),
            stack.enter_context(servers.redis_server()),
        )
        sites = [new_site(stack, postgresql, redis, count, TRIALS_EACH) for count in (1000, 10_000)]
        asyncio.run(_measure(*sites))


def new_site(
    stack: contextlib.ExitStack, postgresql: str, redis: str, workloads: int, trials_each: int
) -> Site:
    with contextlib.closing(Database(f"{postgresql}/postgres")) as main, main.read() as sql:
        sql.exec_driver_sql(f"CREATE DATABASE of{workloads}")
    url = f"{postgresql}/of{workloads}"
    db = stack.enter_context(contextlib.closing(Database(url)))
    secrets = [
        str(tokens.create(db, TokenRequest(name=f"user{n}", role="read")).secret) for n in range(CLIENTS)
    ]
    api = stack.enter_context(servers.api_process({"TUNERY_DATABASE_URL": url, "TUNERY_REDIS_URL": redis}))
    site = Site(db, api, workloads, secrets)
    fleet.heartbeat(db, "w", DEVICE, {}, False)
    site.tune(1.0)
    with db.write() as sql:
        sql.exec_driver_sql(_COPIES.format(workloads=site.workloads, each=trials_each))
    return site


async def _measure(small: Site, large: Site) -> None:
    async def lookups(site: Site, clients: int = CLIENTS) -> float:
        return await rate(site.api.url, site.tokens[:clients], site.best, ROUND_SECONDS)

    async def health(clients: int = CLIENTS) -> float:
        return await rate(large.api.url, large.tokens[:clients], lambda: "/healthz", ROUND_SECONDS)

    rounds = [
        (
            await lookups(small, 1),
            await lookups(large, 1),
            await health(1),
            await lookups(large),
            await health(),
        )
        for _ in range(ROUNDS)
    ]
    few, many, one_health, busy, healthz = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"  a lookup: {1e3 / few:.2f} ms among 10^5 trials, {1e3 / many:.2f} ms among 10^6: {few / many:.2f}x"
    )
    print(f"  1 client: {many:.0f} lookups/s, /healthz {one_health:.0f}/s: {many / one_health:.0%}")
    print(f"  {CLIENTS} clients: {busy:.0f} lookups/s, /healthz {healthz:.0f}/s: {busy / healthz:.0%}")

    async def poll(job: str) -> str:
        async with connection(large.api.url, large.tokens[0]) as get:
            return json.loads(await get(f"/v1/jobs/{job}?wait=120"))["status"]

    waiting = [jobs.submit(large.db, replace(ORDER, trials=1000 + n)).id for n in range(POLLS)]
    polls = asyncio.gather(*map(poll, waiting))
    await asyncio.sleep(5)
    beside = statistics.median([await lookups(large) for _ in range(ROUNDS)])
    print(f"  while {POLLS} polls wait: {beside:.0f} lookups/s: {beside / busy:.0%} of the rate without them")
    for job in waiting:
        jobs.cancel(large.db, job)
    print(f"  polls that saw their job end: {(await polls).count('cancelled')}")

    noise = asyncio.create_task(rate(large.api.url, large.tokens, lambda: "/v1/workloads/0/best", 5))
    stale = changes = 0
    async with connection(large.api.url, large.tokens[0]) as get:
        while not noise.done():
            changes += 1
            await asyncio.to_thread(large.tune, latency_ms := 1 / (1 + changes))
            stale += json.loads(await get("/v1/workloads/0/best"))["latency_ms"] != latency_ms
    await noise
    print(f"  stale answers, right after each of {changes} new bests under load: {stale}")
    print(f"  the API process afterwards: {psutil.Process(large.api.process.pid).memory_info().rss >> 20} MB")
