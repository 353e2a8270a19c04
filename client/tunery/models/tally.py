"""What is known of each kernel so far."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from tunery.models.report import KernelReport, ModelReport
from tunery.result import Result
from tunery_core import wire
from tunery_core.coverage import why_a_plan
from tunery_core.versions import tvm_version
from tunery_models.kernels import Kernel

_CLEARLY = 0.9


class Tally:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels
        self.results: dict[Kernel, wire.Result] = {}
        self.problems = {kernel: kernel.problem for kernel in kernels if kernel.problem}
        self._jobs: dict[Kernel, wire.Job] = {}
        # Whether they have ended or not.
        self.latest_jobs: dict[Kernel, wire.Job] = {}
        self.trials_of: Counter[Kernel] = Counter()
        self._points = sorted({kernel.point for kernel in kernels})
        self._functions: dict[tuple[str, ...], list[Kernel]] = {}
        for kernel in kernels:
            self._functions.setdefault(kernel.functions, []).append(kernel)

    def add_result(self, kernel: Kernel, result: wire.Result) -> None:
        if result.verified_on is None:
            self.problems[kernel] = f"it has only a plan: that compiles, but {why_a_plan(result)}"
        elif result.tvm_version != tvm_version():
            self.problems[kernel] = f"its result is for TVM {result.tvm_version}, and this is {tvm_version()}"
        else:
            self.results[kernel] = result

    def add_if_faster(self, kernel: Kernel, result: wire.Result) -> None:
        """The two were not timed in turns, so it has to be clearly so."""
        known = self.results.get(kernel)
        to_beat = 0 if known is None or known.contended else _CLEARLY * (known.latency_ms or 0)
        if known is None or (result.latency_ms or math.inf) < to_beat:
            self.add_result(kernel, result)

    def add_job(self, kernel: Kernel, job: wire.Job) -> None:
        """Where a later job fails, the earlier result stands."""
        self.trials_of[kernel] += job.trials_done
        if job.best is not None or kernel not in self.results:
            self._jobs[kernel] = job
        if job.best is not None:
            self.add_result(kernel, job.best)
        else:
            self.problems[kernel] = f"job {job.id} " + (
                f"failed: {job.error}" if job.error else "was cancelled"
            )

    def add_rival(self, kernel: Kernel, job: wire.Job) -> None:
        """A job for another workload that computes the same."""
        self.trials_of[kernel] += job.trials_done
        if job.best is not None:
            self.add_if_faster(kernel, job.best)
            if self.results.get(kernel) is job.best:
                self._jobs[kernel] = self.latest_jobs[kernel] = job

    @property
    def found(self) -> set[str]:
        """The module's functions that have a result."""
        return {name for kernel in self.results for name in kernel.functions}

    @property
    def trials(self) -> int:
        return self.trials_of.total()

    @property
    def device(self) -> str | None:
        return next((job.device for job in self.latest_jobs.values()), None)

    def places(self, points: int) -> list[tuple[Kernel, int]]:
        """Each kernel with each point at which it runs."""
        return [
            (kernel, point)
            for point in range(points)
            for kernel in self.kernels
            if self._runs_at(kernel, point)
        ]

    def _runs_at(self, kernel: Kernel, point: int) -> bool:
        return kernel.point == point or len(self._functions[kernel.functions]) == 1

    def shares(self) -> dict[Kernel, float]:
        """Of the time at its own point. For a kernel that is the same at all points, the largest."""
        return {kernel: max(shares) for kernel, shares in self._by_point(self._times()).items()}

    def guessed_shares(self) -> dict[Kernel, float]:
        """The same before anything is timed, for the kernels whose work is known."""
        work = {k: k.work for k in self.kernels if k.work is not None and not k.problem}
        return {kernel: max(shares) for kernel, shares in self._by_point(work).items()}

    def _times(self) -> dict[Kernel, float]:
        return {k: r.latency_ms or r.estimated_ms or 0 for k, r in self.results.items()}

    def _by_point(self, each: Mapping[Kernel, float]) -> dict[Kernel, list[float]]:
        """From one call's time to the kernel's share at each point where it runs."""
        shares: dict[Kernel, list[float]] = {kernel: [] for kernel in each}
        for point in self._points:
            here = [k for k in each if self._runs_at(k, point)]
            total = sum(kernel.calls * each[kernel] for kernel in here)
            for kernel in here:
                shares[kernel].append(kernel.calls * each[kernel] / total if total else 0)
        return shares

    def report(self) -> ModelReport:
        shares = self._by_point(self._times())

        def row(kernels: Sequence[Kernel]) -> KernelReport:
            tuned = sorted((k for k in kernels if k in self.results), key=_size)
            found = {self.results[kernel].id: self.results[kernel] for kernel in tuned}
            results, last = tuple(map(Result.of, found.values())), (tuned or kernels)[-1]
            lacking = [kernel for kernel in kernels if kernel not in self.results and not kernel.problem]
            return KernelReport(
                functions=last.functions,
                output=last.output,
                calls=last.calls,
                share=sum(sum(shares[k]) for k in tuned) / len(self._points) if tuned else None,
                result=results[-1] if results else None,
                problem=None if results else self.problems[last],
                job=self._jobs.get([*lacking, last][0]),
                trials=sum(self.trials_of[kernel] for kernel in kernels),
                results=results,
                lacking=len(lacking),
            )

        rows = map(row, self._functions.values())
        return ModelReport(tuple(sorted(rows, key=lambda row: 1 if row.share is None else -row.share)))


def _size(kernel: Kernel) -> int:
    return math.prod((kernel.shape or {}).values())
