"""What is known of each kernel so far."""

import math
from collections import Counter
from collections.abc import Sequence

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
        self._trials: Counter[Kernel] = Counter()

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
        self._trials[kernel] += job.trials_done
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
        self._trials[kernel] += job.trials_done
        if job.best is not None:
            self.add_if_faster(kernel, job.best)
            if self.results.get(kernel) is job.best:
                self._jobs[kernel] = job

    @property
    def found(self) -> set[str]:
        """The module's functions that have a result."""
        return {name for kernel in self.results for name in kernel.functions}

    def shares(self) -> dict[Kernel, float]:
        times = {k: k.calls * (r.latency_ms or r.estimated_ms or 0) for k, r in self.results.items()}
        total = sum(times.values())
        return {kernel: time / total if total else 0 for kernel, time in times.items()}

    def report(self) -> ModelReport:
        shares = self.shares()

        def row(kernel: Kernel) -> KernelReport:
            result = self.results.get(kernel)
            return KernelReport(
                functions=kernel.functions,
                output=kernel.output,
                calls=kernel.calls,
                share=shares.get(kernel),
                result=Result.of(result) if result else None,
                problem=None if result else self.problems[kernel],
                job=self._jobs.get(kernel),
                trials=self._trials[kernel],
            )

        return ModelReport(tuple(map(row, sorted(self.kernels, key=lambda k: -shares.get(k, -1)))))
