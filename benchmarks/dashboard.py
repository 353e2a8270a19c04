"""Each page with 10,000 workloads, 1,000 models and 1,000,000 trials, beside a hundredth of that.

python -m benchmarks.dashboard [--workloads N] [--only sqlite|postgresql]
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from urllib.parse import quote

import httpx
import sqlalchemy as sa

from tests.support import servers
from tests.support.samples import workload
from tests.support.stocked import VERSIONS, matmul
from tunery_core.devices import cpu_device
from tunery_core.gpus import catalogue_device
from tunery_core.races import Entrant, Races, Standings
from tunery_core.upkeep import TokenRequest
from tunery_db import fleet, tables, tokens
from tunery_db.database import Database
from tunery_db.records import Projects, digest, projects_of
from tunery_db.views import bests
from tunery_db.words import in_natural_order, searchable

LIMIT = 2
TRIALS_EACH = 100
WORKERS = 16
ROUNDS = 15
# The oldest workloads are a project of their own, which a list that begins with the newest finds last.
SMALL = 100
VISITORS = {"all": ["*"], "both": ["default", "small"], "small": ["small"]}
DEVICES = [cpu_device(f"Benchmark {n}", "avx2", 4) for n in range(3)] + [catalogue_device("h100", True)]
OPERATORS = ["gemm", "gemv", "convolution", "reduction", "elementwise"]
DTYPES = ["float32", "float16 float32", "int8 int32"]
SORTS = {name: name for name in ("operator", "device", "gflops", "gbs", "gain")}
SORTS |= {"name": "rank", "latency": "ms", "tuned": "created_at", "dtype": "dtypes"}
# Of each hundred jobs. The others succeeded.
UNFINISHED = {96: "failed", 97: "cancelled", 98: "running", 99: "queued"}

# Every job gets the trials of the first, in the order in which a fleet would store them.
_TRIALS = """
INSERT INTO trials (job, hint_key, hint, status, latency_ms, estimated_ms, timings_ms, message, worker,
    versions, created_at)
SELECT j.id, t.hint_key, t.hint, t.status, t.latency_ms, t.estimated_ms, t.timings_ms, t.message, t.worker,
    t.versions, t.created_at
FROM (SELECT id FROM jobs WHERE id <> 'job0' AND status <> 'queued' ORDER BY number) j CROSS JOIN first t
"""


def fill(db: Database, count: int) -> None:
    script, chance, now = workload(matmul(64)).script, random.Random(0), time.time()
    rows: dict[sa.Table, list[dict[str, object]]] = {
        tables.metadata.tables[name]: []
        for name in (
            "workloads",
            "names",
            "results",
            "bests",
            "summaries",
            "jobs",
            "tasks",
            "trials",
            "races",
            "models",
            "uses",
            "shapes",
            "changes",
            "audit",
        )
    }
    for n in range(count):
        device, status, at = DEVICES[n % 4], UNFINISHED.get(n % 100, "succeeded"), now - count + n
        ms, name, won = chance.uniform(0.1, 9), f"layer_{chance.randrange(10**6)}_{n}_", status == "succeeded"
        slot = {"workload": digest(n), "sizes": "", "device": device.name, "tvm_version": VERSIONS["tvm"]}
        slot |= {"pack": False}
        made = {"name": name, "symbols": [], "created_at": at}
        rows[tables.workloads].append({"key": digest(n), "script": script, "family": "", **made})
        own = {"project": "small" if n < SMALL else "default"}
        rows[tables.names].append({"workload": digest(n), **made, **own})
        rows[tables.jobs].append(
            {
                **slot,
                **made,
                **own,
                "id": f"job{n}",
                "status": status,
                "result": f"result{n}" if won else None,
            }
            | {"rules_version": 1, "trials": TRIALS_EACH, "trials_total": TRIALS_EACH, "retune": False}
            | {"priority": 0, "sender": "ada", "payer": "ada", "cached": False, "callers": 1, "worked": 0}
            | {"in_flight": str(n) if n % 100 > 97 else None, "ended_at": None if n % 100 > 97 else at}
        )
        if n % 100 > 97:
            task = {"kind": "plan", "candidates": [], "attempt": 0, "abandoned": 0, "created_at": at}
            rows[tables.tasks].append({"job": f"job{n}", **task})
        if not won:
            continue
        verified = {
            "verified_on": "emulator" if device.emulated else "device",
            "coverage": 1,
            "created_at": at,
        }
        rows[tables.results].append(
            {**slot, **verified, "id": f"result{n}", "hint": _hint(1), "rules_version": 1, "outputs": [2]}
            | {"latency_ms": None if device.emulated else ms, "estimated_ms": ms}
            | {"script": script * 4, "source": "nop\n" * 1000, "target": {}, "pass_config": {}}
        )
        rows[tables.bests].append({**slot, "result": f"result{n}", "summarized": f"result{n}"})
        texts = {"name": name, "shape": "", "operator": OPERATORS[n % 5], "dtypes": DTYPES[n % 3]}
        texts |= {"shapes": f"{n}x1024, 1024x1024 to {n}x1024", "rule": "benchmark_rule"}
        rows[tables.summaries].append(
            {**slot, **verified, **texts, "result": f"result{n}", "timed": not device.emulated, "ms": ms}
            | dict.fromkeys(
                ["words", "indexed_words"], searchable([device.name, *texts.values(), f"net_{n // 40}_"])
            )
            | {"rank": f"{in_natural_order(name)} result{n}", **own}
            | {figure: chance.uniform(1, 99) for figure in ("gflops", "gbs", "gain")}
        )
        shape = {name: slot[name] for name in ("workload", "sizes", "pack")}
        editions = [[device.name, VERSIONS["tvm"], 1, {}]]
        rows[tables.shapes].append({**shape, **own, "editions": editions, "digest": digest(editions)})
        replaced = {"result": f"result{n}", "replaced": f"result{n}", "latency_ms": ms, "replaced_ms": 2 * ms}
        rows[tables.changes].append({**slot, **own, **replaced, "cause": "final", "created_at": at})
        rows[tables.audit].append({"created_at": at, "actor": "ada", "action": "load", "detail": "1 jobs"})
        rows[tables.races] += [{"job": f"job{n}", "timings": _races(ms)}] * (not device.emulated)
    _add_models(rows, count, now)
    for n in range(TRIALS_EACH):
        ms = chance.uniform(1, 9) if n % 20 else None
        rows[tables.trials].append(
            {"job": "job0", "hint_key": digest(_hint(n)), "hint": _hint(n), "latency_ms": ms}
            | {"status": "ok" if ms else "invalid", "message": None if ms else "too large", "worker": "w"}
            | {"estimated_ms": 1.0, "timings_ms": [1.0] * 3, "versions": VERSIONS, "created_at": now}
        )
    for n in range(WORKERS):
        fleet.heartbeat(db, f"worker{n}", DEVICES[n % 3], VERSIONS, True)
    with db.write() as sql:
        fleet.add_device(db, sql, DEVICES[3])
    for table, values in rows.items():
        for start in range(0, len(values), 1000):
            with db.write() as sql:
                sql.execute(table.insert(), values[start : start + 1000])
    with db.write() as sql:
        sql.exec_driver_sql("CREATE TEMPORARY TABLE first AS SELECT * FROM trials")
        sql.exec_driver_sql(_TRIALS)
    if db.engine.name == "postgresql":
        # As autovacuum would have by now. Nothing analyses a SQLite file.
        with db.read() as sql:
            sql.exec_driver_sql("VACUUM ANALYZE")


def _races(ms: float) -> dict[str, object]:
    entrants = [Entrant(hint=_hint(n), ms=n * ms, rounds_ms=[n * ms] * 10) for n in (1, 2, 3)]
    final = Standings(entrants=entrants, contended=False)
    return Races(final=final, winner=_hint(1), why="fastest", latency_ms=ms, first=_hint(2)).model_dump()


def _add_models(rows: dict[sa.Table, list[dict[str, object]]], count: int, now: float) -> None:
    """One for each ten workloads. Four have a name in common, and a device each."""
    for n in range(count // 10):
        device, own = DEVICES[n % 4], range(10 * n, 10 * n + 10)
        kernels = [
            {"name": f"kernel{k % 10}", "calls": 2, "workload": digest(k), "tvm_version": VERSIONS["tvm"]}
            | {"result": f"result{k}", "estimated_ms" if device.emulated else "latency_ms": 1.0 + k % 10}
            for k in own
        ]
        rows[tables.models].append(
            {"id": f"model{n}", "project": "small" if own[0] < SMALL else "default", "name": f"net_{n // 4}_"}
            | {
                "graph": "abc123",
                "front_end": "onnx",
                "device": device.name,
                "status": "succeeded",
                "trials": 9,
            }
            | {"sender": "ada", "words": searchable([f"net_{n // 4}_", "onnx", device.name]), "latest": True}
            | {
                "kernel_count": 10,
                "tuned_count": 10,
                "shapes": [{}],
                "inputs": [],
                "left": [],
                "kernels": kernels,
            }
            | dict.fromkeys(["created_at", "updated_at"], now - count + own[0])
        )
        use = {"model": f"model{n}", "sizes": "", "latest": True, "calls": 2, "share": 0.1}
        rows[tables.uses] += [{"workload": digest(k), **use} for k in own]


def _hint(n: int) -> dict[str, object]:
    return {"rule": "benchmark_rule", "tile": [8 << n % 4, 8 << n // 4 % 5], "stages": n // 20}


def pages(db: Database, count: int, projects: Projects) -> dict[str, str]:
    """By a name that is the same at both sizes. The projects have `count` workloads."""
    middle, device = count // 200 * 100 + 4, DEVICES[1].name
    paths = ["/", "/workers", "/submit", "/jobs", "/jobs?status=failed", "/jobs?status=queued", "/results"]
    paths += ["/models", "/models?q=net", "/models?q=nothing", "/changes", "/stale", "/docs"]
    paths += ["/audit", "/audit?action=prune"] * (projects is None)
    queries = ["kind=emulated", "q=layer", "q=gemm+int8", "q=nothing", "q=nothing&sort=gflops", "q=%23ab"]
    queries += ["q=gemm+gemv", "q=1234&sort=name", "q=net_1_", "q=abcdef"]
    queries += [f"device={device}", "operator=gemv&sort=latency", "dtype=int8&sort=gain", "operator=none"]
    queries += [f"device={device}&operator=gemm&dtype=float16&q=layer&sort=gbs"]
    found = {path: path for path in paths + [f"/results?{query}" for query in queries]}
    for sort, column in SORTS.items():
        selection = bests.Selection(projects, sort=column, descending=False)
        deep = bests.select(db, selection, count)[-41]
        found[f"/results?sort={sort}"] = f"/results?sort={sort}"
        after = quote(json.dumps(selection.position_of(deep)))
        found[f"/results?sort={sort}, the last page"] = f"/results?sort={sort}&order=asc&after={after}"
    return found | {
        "/results?q=(one name)": f"/results?q=_{middle}_",
        "/results.csv?q=(one name)": f"/results.csv?q=_{middle}_",
        "/models/(one)": f"/models/model{middle // 10}",
        "/jobs, the last page": "/jobs?before=41",
        "/jobs/(ended)": f"/jobs/job{middle}",
        "/jobs/(running)": "/jobs/job98",
        "/workloads/(timed)": f"/workloads/{digest(middle)}",
        "/workloads/(timed)?code=source": f"/workloads/{digest(middle)}?code=source",
        "/workloads/(emulated)": f"/workloads/{digest(middle + 3)}",
        "/workloads/(failed)": f"/workloads/{digest(96)}",
    }


def compare(urls: list[str], counts: list[int], redis: str) -> float:
    """Returns the worst ratio. The two servers are asked in turns, by a browser that has signed in."""
    with contextlib.ExitStack() as stack:
        sites = []
        for url, count in zip(urls, counts, strict=True):
            with contextlib.closing(Database(url)) as db:
                fill(db, count)
                paths = {}
                for name, projects in VISITORS.items():
                    token = tokens.create(db, TokenRequest(name=name, role="admin", projects=projects)).secret
                    tokens.open_session(db, name, tokens.digest_of(str(token)))
                    found = pages(db, SMALL if name == "small" else count, projects_of(projects))
                    paths |= {(name, page): path for page, path in found.items()}
            settings = {"TUNERY_DATABASE_URL": url, "TUNERY_REDIS_URL": redis}
            api = stack.enter_context(servers.api_process(settings))
            client = httpx.Client(base_url=api.url, trust_env=False, timeout=120)
            sites.append((stack.enter_context(client), paths))
        for client, paths in sites:
            for (visitor, _), path in paths.items():
                _ms(client, visitor, path)
        worst = 0.0
        for name in sites[0][1]:
            rounds = [[_ms(client, name[0], paths[name]) for client, paths in sites] for _ in range(ROUNDS)]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            worst = max(worst, large / small)
            print(
                f"  {small:6.1f} ms {large:6.1f} ms {large / small:5.2f}x  {name[0]:5} {name[1]}", flush=True
            )
    return worst


def _ms(client: httpx.Client, visitor: str, path: str) -> float:
    start = time.perf_counter()
    client.get(path, headers={"Cookie": f"tunery_session={visitor}"}).raise_for_status()
    return (time.perf_counter() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", type=int, default=10_000, help="in the large database; the small has 100"
    )
    parser.add_argument("--only", choices=["sqlite", "postgresql"])
    arguments = parser.parse_args()
    counts, worst = [SMALL, arguments.workloads], {}
    for kind in [arguments.only] if arguments.only else ["sqlite", "postgresql"]:
        print(f"{kind}: {counts[0]} and {counts[1]:,} workloads, with {TRIALS_EACH} trials each", flush=True)
        with contextlib.ExitStack() as stack:
            if kind == "sqlite":
                base = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}"
            else:
                base = stack.enter_context(servers.postgresql())
                with contextlib.closing(Database(f"{base}/postgres")) as db, db.read() as sql:
                    for name in ("small", "large"):
                        sql.exec_driver_sql(f"CREATE DATABASE {name}")
            redis = stack.enter_context(servers.redis_server())
            worst[kind] = compare([f"{base}/small", f"{base}/large"], counts, redis)
    for kind, ratio in worst.items():
        print(f"{kind}: the worst page takes {ratio:.2f} times as long; the limit is {LIMIT}")
    sys.exit(max(worst.values()) > LIMIT)


if __name__ == "__main__":
    main()
