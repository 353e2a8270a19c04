"""Budgets and lookups, against a back end that answers as the database does."""

import io
from collections import Counter
from types import SimpleNamespace

import pytest
from rich.console import Console

from tunery.models import search
from tunery.models.table import show_table
from tunery.models.tally import Tally
from tunery_core.versions import tvm_version
from tunery_core.wire import Job, JobRequest, Lookup, Question, Result
from tunery_models.kernels import Kernel

BLANK = dict.fromkeys(["workload", "device", "rule", "script", "source"], "") | {
    "hint": {},
    "estimated_ms": None,
    "verified_on": "device",
    "outputs": [],
    "trace": None,
    "target": {},
    "pass_config": {},
    "tvm_version": tvm_version(),
}


class Scripted:
    """A latency is a function of the trials so far, times the size. A job takes 2 s, a trial 1 s."""

    elsewhere = None

    def __init__(self, works_itself=True, **latencies):
        self.works_itself, self.latencies = works_itself, latencies
        self.searched, self.requests, self.now = Counter(), [], 0

    def submit(self, request, inputs=None):
        slot = request.script, *request.shape.values()
        new = max(0, request.trials - self.searched[slot])
        self.searched[slot] += new
        self.requests.append((*slot, request.trials))
        self.now += new and 2 + new
        best = self._best(request.script, request.shape)
        return Job.model_construct(
            name="", shape=request.shape, status="succeeded", trials_done=new, best=best
        )

    def looked_up(self, request):
        self.requests.append(request)
        shapes = [{"n": request.shape["n"]} if script == "grows" else {} for script in request.scripts]
        results = list(map(self._best, request.scripts, shapes))
        return Lookup.model_construct(results=results, elsewhere=[self.elsewhere] * len(results))

    def _best(self, script, shape):
        if not (trials := self.searched[script, *shape.values()]):
            return None
        latency = self.latencies[script]
        ms = (latency(trials) if callable(latency) else latency) * shape.get("n", 1)
        return Result(id=f"{script}{shape}", shape=shape, latency_ms=ms, **BLANK)


def kernel(name, shape=None, **fields):
    return Kernel((name,), 1, "", name, shape or {}, **fields)


def searched(backend, kernels, rivals=True, **options):
    backend.requests.clear()
    search.search(backend, tally := Tally(kernels), JobRequest(script="", **options), rivals=rivals)
    return tally


def test_a_kernel_whose_share_grows_as_others_improve_is_served_in_the_same_run():
    backend = Scripted(improves=lambda n: 1000 if n < 32 else 20, flat=10, tiny=0.01)
    for _ in range(2):
        searched(backend, list(map(kernel, backend.latencies)))
        assert backend.searched == {("improves",): 32, ("flat",): 32, ("tiny",): 4}


def test_a_good_guess_saves_the_second_job_and_a_bad_one_is_made_good():
    backend = Scripted(heavy=70, light=1, slight=1.5, underrated=27)
    kernels = [kernel(name, work=w) for name, w in zip(backend.latencies, (98, 1, 0.1, 0.1), strict=True)]
    for trials in (32 + 2 + 1 + 32, 0):
        assert searched(backend, kernels).report().trials == trials
        assert backend.requests == [
            ("heavy", 32),
            ("light", 2),
            ("slight", 1),
            ("underrated", 1),
            ("underrated", 32),
        ]


def at_two_points():
    return [kernel("fixed"), *(kernel("grows", {"n": n}, point=at) for at, n in enumerate((1, 9000)))]


def test_each_point_has_its_own_shares_and_a_function_has_one_row():
    backend = Scripted(fixed=1, grows=0.03)
    report = searched(backend, at_two_points()).report()
    assert backend.searched == {("fixed",): 32, ("grows", 1): 16, ("grows", 9000): 32}
    grows, fixed = report.kernels
    assert [result.shape for result in grows.results] == [{"n": 1}, {"n": 9000}] and grows.trials == 48
    assert grows.result == grows.results[-1] and grows.share + fixed.share == pytest.approx(1)
    show_table(report, console := Console(file=io.StringIO(), width=100))
    assert "sizes" in console.file.getvalue() and "9000" in console.file.getvalue()


def test_points_at_which_a_function_has_the_same_sizes_share_a_job():
    backend = Scripted(grows=1)
    kernels = [kernel("grows", {"n": n}, point=at) for at, n in enumerate((5, 5, 7))]
    (row,) = searched(backend, kernels, trials=4).report().kernels
    assert len(backend.requests) == len(row.results) == 2 and row.trials == 8


@pytest.mark.parametrize(("works_itself", "requests"), [(True, 3), (False, 2)])
def test_a_lookup_finds_each_points_result(works_itself, requests):
    backend, kernels = Scripted(works_itself, fixed=1, grows=0.03), at_two_points()
    tuned = searched(backend, kernels)
    backend.requests.clear()
    search.look_up(backend, tally := Tally(kernels), Question())
    assert tally.results == tuned.results and len(backend.requests) == requests


def test_a_miss_says_where_there_is_a_result():
    backend = Scripted()
    backend.elsewhere = "it has one under TVM 0.1"
    search.look_up(backend, tally := Tally([kernel("plain")]), Question())
    assert tally.report().misses[0].problem.endswith("; it has one under TVM 0.1")


@pytest.mark.parametrize("rivals", [True, False])
def test_the_unpacked_twin_gets_a_job_only_as_a_rival(rivals):
    backend = Scripted(plain=2, marked=1)
    searched(backend, [kernel("plain", packable="marked", work=1)], rivals)
    assert backend.requests == [("marked", 32), *[("plain", 1)] * rivals]


def test_with_the_time_nearly_spent_the_rest_get_one_trial_each(monkeypatch):
    backend = Scripted(**dict.fromkeys("abcdef", 1))
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: backend.now))
    tally = searched(backend, [kernel(name, work=1) for name in "abcdef"], trials=8, seconds=16)
    assert [trials for _, trials in backend.requests] == [8, 1, 1, 1, 1, 1] and len(tally.results) == 6
