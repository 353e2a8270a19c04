"""A timing on a busy machine is noticed, made again where that helps, and otherwise marked."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

from tests.support.indexed import F, script
from tests.support.samples import CPU, workload
from tests.support.servers import wait_until
from tunery_core.queue import LocalDelivery
from tunery_core.versions import tvm_version
from tunery_db import jobs, results
from tunery_db.database import Database
from tunery_db.records import Order
from tunery_db.trials import job_trials, races_of
from tunery_db.views import activity
from tunery_rules import RULES_VERSION
from tunery_worker import calls, contention
from tunery_worker.contention import Watch
from tunery_worker.examiner import Examiner, Race
from tunery_worker.finalists import Qualifier
from tunery_worker.worker import Worker

DOUBLE = script({"x": ("4096", F), "out": ("4096", F)}, ("4096", "S", "out[i] = x[i] + x[i]"))
# No real timing of it comes near.
SLOWED_MS = 1000


@contextlib.contextmanager
def spinning(cpu):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {cpu})
            yield process.pid
        finally:
            process.kill()


def test_a_process_that_waits_for_its_core_is_noticed():
    cpu = min(os.sched_getaffinity(0))
    with spinning(cpu) as timed, spinning(cpu):
        assert Watch(lambda: timed).quietly(lambda: time.sleep(0.3))[1]


def test_so_is_work_on_its_cores_other_thread(monkeypatch):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    monkeypatch.setattr(contention, "_siblings", lambda _: frozenset(cpus))
    with spinning(cpus[0]) as timed, spinning(cpus[-1]):
        assert Watch(lambda: timed).quietly(lambda: time.sleep(0.3))[1]


def test_a_process_that_has_nothing_to_wait_for_is_quiet():
    with subprocess.Popen(["sleep", "60"]) as idle:
        time.sleep(0.5)
        assert not Watch(lambda: idle.pid).quietly(lambda: time.sleep(0.05))[1]
        idle.kill()


def test_a_burst_is_waited_out_and_a_lasting_load_only_once(monkeypatch):
    watch, states = Watch(lambda: None), iter([1, 0, 1, 1, 1, 1, 0])
    monkeypatch.setattr(watch, "_watched", lambda measure: (measure(), bool(next(states))))
    assert [watch.quietly(int)[1] for _ in range(4)] == [False, True, True, False]


@pytest.fixture(scope="module")
def tuner(tmp_path_factory):
    db = Database(f"sqlite:///{tmp_path_factory.mktemp('contention')}/tunery.db")
    with contextlib.closing(Worker(db, LocalDelivery(), CPU)) as worker:
        yield db, worker


@pytest.fixture
def tune(tuner, monkeypatch, request):
    """`busy` says of the job's n-th timing whether it is slowed. Each test has a function of its own."""
    (db, worker), text = tuner, DOUBLE.replace("4096", str(4096 + len(request.node.name)))

    def run(busy, **options):
        count = iter(range(1000))

        def quietly(measure):
            slowed, each = busy(next(count)), measure().milliseconds
            return calls.Timings(milliseconds=[[t + SLOWED_MS * slowed for t in own] for own in each]), slowed

        monkeypatch.setattr(worker._watch, "quietly", quietly)
        order = Order(workload(text), (), CPU, tvm_version(), RULES_VERSION, 2, **options)
        job = jobs.submit(db, order).id
        with worker.running(only_job=job):
            wait_until(lambda: jobs.get(db, job).ended, 200)
        return results.best(db, order.slot, []), job_trials(db, job)

    return run


def test_trials_are_timed_again_once_it_is_quiet(tune):
    best, trials = tune(lambda number: number < 1)
    assert not any(timed.contended or timed.latency_ms >= SLOWED_MS for timed in (best, *trials))


def test_a_busy_final_leaves_the_trials_own_timings_standing(tune):
    best, trials = tune(lambda number: number > 0)
    assert (best.hint, best.latency_ms, best.contended) == (trials[0].hint, trials[0].latency_ms, False)


def test_a_busy_job_is_marked_and_replaced_by_a_quiet_one_and_never_the_other_way_round(tune):
    best, trials = tune(lambda _: True)
    assert all(timed.contended for timed in (best, *trials))
    quiet, _ = tune(lambda _: False, retune=True)
    assert not quiet.contended and quiet.latency_ms < SLOWED_MS
    again, _ = tune(lambda _: True, retune=True)
    assert (again.script, again.latency_ms, again.contended) == (quiet.script, quiet.latency_ms, False)


@pytest.fixture
def staged(tuner, monkeypatch, request):
    """Tunes with made-up times. A kernel is numbered as its trial is, and takes its own time there only."""
    (db, worker), text = tuner, DOUBLE.replace("4096", str(8192 + 64 * len(request.node.name)))

    def run(alone, beside, busy=lambda numbers: False, trials=None):
        scripts = []

        def race(self, kernels, rounds, round_ms, hopeless_ms=None):
            new = [kernel.script for kernel in kernels if kernel.script not in scripts]
            scripts.extend(new)
            numbers = [scripts.index(kernel.script) for kernel in kernels]
            return Race(
                [[(alone if len(kernels) == 1 else beside)[n]] * rounds for n in numbers], busy(numbers)
            )

        def tune(trials):
            job = jobs.submit(db, Order(workload(text), (), CPU, tvm_version(), RULES_VERSION, trials)).id
            with worker.running(only_job=job):
                wait_until(lambda: jobs.get(db, job).ended, 200)
            return job

        monkeypatch.setattr(Examiner, "race", race)
        *_, job = map(tune, trials or [len(alone)])
        return activity.job_line(db, job, None), races_of(db, [job])[job]

    return run


def test_a_later_search_counts_the_earlier_trials_and_takes_its_gain_from_a_race(staged):
    job, races = staged(alone=[9.0, 1.0], beside=[3.0, 1.5], trials=[1, 2])
    assert (job.tried, job.planned, job.trials_before, races.gain) == (2, 2, 1, 2.0)


def test_a_first_candidate_whose_trial_was_unlucky_still_wins(staged):
    job, races = staged(alone=[9.0, 2.0], beside=[1.0, 2.0])
    assert (job.leading_ms, races.winner, races.gain, races.duel) == (1.0, races.first, 1.0, None)


def test_no_gain_is_over_a_first_candidate_that_then_fails_the_finals_checks(staged, monkeypatch):
    qualify, asked = Qualifier.qualify, []

    def only_the_leader(self, entries):
        asked.append(entries)
        return qualify(self, entries) if len(asked) == 1 else []

    monkeypatch.setattr(Qualifier, "qualify", only_the_leader)
    job, races = staged(alone=[9.0, 2.0], beside=[1.0, 2.0])
    assert (job.leading_ms, races.first, races.gain, races.duel) == (2.0, None, None, None)


def test_a_kernel_that_is_faster_despite_the_load_beats_one_with_a_quiet_timing(staged):
    job, races = staged(alone=[5.0, 1.0], beside=[6.0, 1.2], busy=lambda numbers: 1 in numbers)
    assert (job.leading_ms, races.why, races.duel.ms_of(races.first), races.gain) == (
        1.0,
        "fastest",
        6.0,
        5.0,
    )
