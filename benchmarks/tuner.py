"""What the benchmarks of the search share: a warm worker, a few operators, and a race of built kernels."""

import contextlib
import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa
from tvm import te, topi

import tunery
from tunery_core import limits
from tunery_core.devices import local_cpu
from tunery_core.evaluate import shape_of
from tunery_core.ir import symbols
from tunery_core.queue import LocalDelivery
from tunery_core.script.parse import parse
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_core.tensors import Array
from tunery_core.versions import tvm_version
from tunery_core.wire import Trial
from tunery_db import jobs, tables
from tunery_db.database import Database
from tunery_db.records import Order
from tunery_db.trials import job_trials
from tunery_rules import RULES_VERSION
from tunery_worker.worker import Worker

_ROUNDS = 15
_ROUND_SECONDS = 0.05


def script_of(compute: Callable[..., Any], *shapes: tuple[int, ...]) -> str:
    inputs = [te.placeholder(shape, "float32", f"x{position}") for position, shape in enumerate(shapes)]
    return str(te.create_prim_func([*inputs, compute(*inputs)]).script())


def matmul(rows: int, columns: int, length: int) -> str:
    return script_of(topi.matmul, (rows, length), (length, columns))


def convolution(channels: int, side: int) -> str:
    """ResNet's: NCHW, 3 by 3, and padded to keep its size."""
    shapes = (1, channels, side, side), (channels, channels, 3, 3)
    return script_of(lambda image, weights: topi.nn.conv2d_nchw(image, weights, 1, 1, 1), *shapes)


def softmax(rows: int, length: int) -> str:
    return script_of(topi.nn.softmax, (rows, length))


@dataclass(frozen=True)
class Tuned:
    """`stored` holds the seconds after the request at which each trial was stored."""

    result: tunery.Result
    seconds: float
    trials: list[Trial]
    stored: list[float]


class Tuner:
    """A worker for this CPU, and a database of its own."""

    def __init__(self, db: Database, threads: int) -> None:
        self.device = local_cpu(threads)
        self.worker = Worker(db, LocalDelivery(), self.device)
        self._db = db

    def tune(
        self, script: str, trials: int = limits.DEFAULT_TRIALS, pack: bool = False, **shape: int
    ) -> Tuned:
        start = time.time()
        workload, sizes = read(prepare(script), shape)
        order = Order(workload, sizes, self.device, tvm_version(), RULES_VERSION, trials, pack=pack)
        job = jobs.submit(self._db, order)
        with self.worker.running(only_job=job.id):
            while jobs.in_flight(self._db, [job.id]):
                time.sleep(0.05)
            seconds = time.time() - start
        if (job := jobs.get(self._db, job.id)).best is None:
            raise SystemExit(f"tuning failed: {job.error}")
        times = sa.select(tables.trials.c.created_at).where(tables.trials.c.job == job.id)
        with self._db.read() as connection:
            stored = [at - start for at in connection.execute(times.order_by(tables.trials.c.id)).scalars()]
        result = tunery.Result.model_validate(dict(job.best))
        return Tuned(result, seconds, job_trials(self._db, job.id), stored)


@contextlib.contextmanager
def fresh_tuner(threads: int) -> Iterator[Tuner]:
    """Its database has no history, but that of one tiny job which warms the worker."""
    importlib.import_module("tunery_worker.search.model")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Database(f"sqlite:///{folder}/tunery.db")) as db,
    ):
        tuner = Tuner(db, threads)
        with contextlib.closing(tuner.worker):
            tuner.tune(script_of(topi.negative, (4,)), 1)
            yield tuner


def use_threads(threads: int) -> None:
    os.environ["TVM_NUM_THREADS"] = str(threads)


def random_arguments(script: str, **shape: int) -> list[Array]:
    (workload, sizes), rng = read(prepare(script), shape), np.random.default_rng(0)
    values = dict(zip(symbols(func := parse(workload.script)), sizes, strict=True))

    def drawn(shape: tuple[int, ...], dtype: str) -> Array:
        floats = "float" in dtype
        return np.asarray(
            rng.standard_normal(shape, np.float32) if floats else rng.integers(256, size=shape)
        ).astype(dtype)

    return [drawn(shape_of(p, values), str(p.dtype)) for p in func.params]


def race(contenders: Sequence[Callable[[], object]]) -> list[float]:
    """They take turns. Returns each one's median, in milliseconds."""
    cores = os.sched_getaffinity(0)
    rounds = [list(map(_milliseconds, contenders)) for _ in range(_ROUNDS)]
    # TVM pins the calling thread, and a worker that is started later would inherit that.
    os.sched_setaffinity(0, cores)
    return [statistics.median(timings) for timings in zip(*rounds, strict=True)]


def _milliseconds(call: Callable[[], object]) -> float:
    call()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS:
        call()
        calls += 1
    return 1e3 * elapsed / calls
