"""How busy 64 workers stay. The loop, the ledger, the search and the queue are real; a trial is a sleep."""

import contextlib
import multiprocessing
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

from benchmarks.service.lookups import DEVICE, ORDER
from tests.support import servers
from tunery_core.plans import Candidate, Plan
from tunery_core.queue import open_delivery
from tunery_core.wire import Json
from tunery_db import jobs
from tunery_db.database import Database
from tunery_db.records import Build, Outcome
from tunery_db.views.activity import latest_jobs
from tunery_rules import RULES_VERSION
from tunery_worker import calls, worker
from tunery_worker.examiner import Race

WORKERS = 64
PROCESSES = 8
JOBS = 200
TRIALS = 32
TRIAL_SECONDS = 1.0
WARM_UP_SECONDS = 20
SECONDS = 40
_RANKED = [Candidate(hint={"rule": "r", "tile": n}, estimated_ms=1 + n / 100) for n in range(1, 201)]


class Simulated:
    """In place of the Examiner. Only a trial takes time, and only a trial counts as being busy."""

    device = DEVICE

    def __init__(self, starts: list[float]) -> None:
        self._starts = starts

    def trial(self, *_: object) -> tuple[Outcome, Build]:
        self._starts.append(time.time())
        time.sleep(TRIAL_SECONDS)
        return Outcome("ok", latency_ms=1 + random.random()), Build()

    def computing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def plan(self) -> Plan:
        return Plan(candidates=_RANKED, not_applicable={}, groups=[])

    def schedule(self, hint: Json) -> tuple[calls.Kernel, None]:
        return calls.Kernel(script=str(hint), pass_config={}), None

    def cases(self) -> calls.Cases:
        return calls.Cases(for_all=[calls.Case(kind="random", sizes=())], for_finalists=[])

    def check(self, *_: object) -> calls.Verdict:
        return calls.Verdict(coverage=1)

    def race(self, kernels: Sequence[calls.Kernel], rounds: int, *_: object) -> Race:
        return Race([[1.0] * rounds for _ in kernels], contended=False)

    def artifacts(self, hint: Json) -> calls.Artifacts:
        return calls.Artifacts(outputs=[0], trace=None, packing=None)

    def source(self, kernel: calls.Kernel) -> str:
        return ""

    def compile_ahead(self, *_: object) -> None:
        pass

    build = forget = compile_ahead
    draft = schedule


def run() -> None:
    # With fsync, as a real server has it.
    with servers.postgresql_process("-c", "fsync=on") as postgresql, servers.redis_server() as redis:
        url = f"{postgresql.url}/postgres"
        with servers.api_process({"TUNERY_DATABASE_URL": url, "TUNERY_REDIS_URL": redis}):
            with contextlib.closing(Database(url)) as db:
                for n in range(JOBS):
                    asked = replace(ORDER, trials=TRIALS, rules_version=RULES_VERSION, sender=f"user{n % 4}")
                    jobs.submit(
                        db, replace(asked, workload=ORDER.workload.model_copy(update={"key": str(n)}))
                    )
            begin = time.time() + WARM_UP_SECONDS
            with multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
                parts = pool.starmap(_work, [(url, redis, begin + SECONDS)] * PROCESSES, 1)
            with contextlib.closing(Database(url)) as db:
                ended = Counter(job.error or job.status for job in latest_jobs(db, None, None, JOBS))
    # A worker whose jobs fail at once would look merely idle.
    assert ended.keys() <= {"queued", "running", "succeeded"}, ended
    starts = [start - begin for part in parts for start in part]
    busy = sum(max(0, min(start + TRIAL_SECONDS, SECONDS) - max(start, 0)) for start in starts)
    print(f"  {WORKERS} workers were in a trial for {busy / WORKERS / SECONDS:.1%} of {SECONDS} s")


def _work(url: str, redis: str, until: float) -> list[float]:
    starts: list[float] = []
    with _without_children(starts), contextlib.ExitStack() as stack:
        for _ in range(WORKERS // PROCESSES):
            one = worker.Worker(Database(url, connections=1), open_delivery(redis), DEVICE)
            stack.enter_context(one.running())
        time.sleep(until - time.time())
    return starts


@contextlib.contextmanager
def _without_children(starts: list[float]) -> Iterator[None]:
    def sandbox(*_: object) -> Any:
        versions = calls.Versions(versions={"llvm": "none"}, rules=[])
        return mock.Mock(confinement=(), interrupted=threading.Event(), call=lambda *_: versions)

    with mock.patch.multiple(
        worker, Sandbox=sandbox, DeviceLock=mock.MagicMock(), Examiner=lambda *_: Simulated(starts)
    ):
        yield
