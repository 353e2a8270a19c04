"""A lookup, and a page of `changes` and of `stale`, among 1,000 and 100,000 workloads."""

import contextlib
import json
import statistics
import time
from collections.abc import Callable
from datetime import UTC, datetime

import httpx

from benchmarks.service.lookups import DEVICE, Site, new_site
from tests.support import servers
from tunery_core.devices import cpu_device
from tunery_core.upkeep import TokenRequest
from tunery_core.versions import tvm_version
from tunery_db import fleet, tokens
from tunery_rules import RULES_VERSION, built_in_versions

ROUNDS = 60
NEW = cpu_device("New", "avx2", 4)
SINCE = 1_000_000_000
# Each workload has had a change, one a second. The oldest 150 are a small project's, and by older rules.
_HISTORY = """
UPDATE names SET project = 'small' WHERE workload::int < 150;
DELETE FROM shapes;
INSERT INTO shapes (workload, project, sizes, pack, editions, digest)
    SELECT workload, project, '', false,
        (CASE project WHEN 'small' THEN '{old}' ELSE '{new}' END)::json, project
    FROM names;
INSERT INTO changes (project, workload, sizes, device, tvm_version, pack, cause, result, replaced, latency_ms,
        replaced_ms, created_at)
    SELECT project, workload, '', device, tvm_version, pack, 'final', result, result, 1, 2,
        {since} - {count} + workload::int
    FROM bests JOIN names USING (workload) WHERE NOT pack ORDER BY workload::int;
ANALYZE;
"""
_RECENT = datetime.fromtimestamp(SINCE - 20, UTC).strftime("%Y-%m-%dT%H:%M:%S")
# By what is asked: the token's project, the path, and how many items the page must have.
PAGES = {
    "changes": ("*", "/v1/changes", 100),
    "changes, of the last 20": ("*", f"/v1/changes?since={_RECENT}", 20),
    "changes, since long ago": ("default", "/v1/changes?since=1990-01-01", 100),
    "changes, of a small and old project": ("small", "/v1/changes", 100),
    "stale, where all is": ("*", f"/v1/stale?target={NEW.name}", 100),
    "stale, where few are": ("*", f"/v1/stale?target={DEVICE.name}", 100),
    "stale, where none is": ("default", f"/v1/stale?target={DEVICE.name}", 0),
}


def run() -> None:
    with contextlib.ExitStack() as stack:
        postgresql, redis = (stack.enter_context(one()) for one in (servers.postgresql, servers.redis_server))
        sites = [new_site(stack, postgresql, redis, count, 1) for count in (1000, 100_000)]
        asking = [_with_history(site, stack.enter_context(httpx.Client(trust_env=False))) for site in sites]
        for name, (project, path, count) in PAGES.items():
            assert [len(ask(project, path).json()["items"]) for ask in asking] == [count] * 2, name
            _compare(name, [lambda ask=ask, p=project, at=path: ask(p, at) for ask in asking])
        paths = [lambda site=site: site.best().replace("cpu", DEVICE.name) for site in sites]
        _compare("a lookup", [lambda a=a, p=p: a("*", p()) for a, p in zip(asking, paths, strict=True)])


def _with_history(site: Site, http: httpx.Client) -> Callable[[str, str], httpx.Response]:
    fleet.heartbeat(site.db, "new", NEW, {}, False)
    old, new = (
        json.dumps([[DEVICE.name, tvm_version(), version, built_in_versions("cpu")]])
        for version in (1, RULES_VERSION)
    )
    with site.db.write() as sql:
        sql.exec_driver_sql(_HISTORY.format(old=old, new=new, since=SINCE, count=site.workloads))
    secrets = {
        project: tokens.create(site.db, TokenRequest(name="reader", role="read", projects=[project])).secret
        for project in ("*", "default", "small")
    }

    def ask(project: str, path: str) -> httpx.Response:
        headers = {"Authorization": f"Bearer {secrets[project]}"}
        return http.get(site.api.url + path, headers=headers).raise_for_status()

    return ask


def _compare(name: str, calls: list[Callable[[], object]]) -> None:
    def ms(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    few, many = map(
        statistics.median, zip(*([ms(call) for call in calls] for _ in range(ROUNDS)), strict=True)
    )
    print(f"  {name}: {few:.2f} ms among 1,000, {many:.2f} ms among 100,000: {many / few:.2f}x", flush=True)
