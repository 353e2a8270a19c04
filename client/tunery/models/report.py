"""What became of a model's kernels."""

from dataclasses import dataclass

from tunery.result import Result
from tunery_core.wire import Job


@dataclass(frozen=True)
class KernelReport:
    """Either `result` is what the model now uses for it, or `problem` says why it is as it was."""

    # The module's functions that are this kernel.
    functions: tuple[str, ...]
    # Its output's shape.
    output: str
    # How often one run of the model calls it.
    calls: int
    # Of the time of all kernels that have a result: by estimate, where nothing was timed. With
    # several tuned shapes it is the mean over them.
    share: float | None
    result: Result | None
    problem: str | None
    # Its last job, or one that failed. A lookup has none.
    job: Job | None
    # How many trials this call's jobs made.
    trials: int
    # All that it picks among when it runs. `result` is the one for the largest sizes.
    results: tuple[Result, ...] = ()
    # At how many of the tuned shapes a job could give it a result, and none has.
    lacking: int = 0

    @property
    def name(self) -> str:
        """That of its first function."""
        return self.functions[0]


@dataclass(frozen=True)
class ModelReport:
    """What `report` is called with."""

    # The slowest first.
    kernels: tuple[KernelReport, ...]
    # Spent on comparing the model with its source.
    check_seconds: float = 0
    # Of its record, as in /v1/models/ID. A lookup stores none.
    id: str | None = None

    @property
    def misses(self) -> tuple[KernelReport, ...]:
        """The kernels that have no result."""
        return tuple(kernel for kernel in self.kernels if kernel.result is None)

    @property
    def trials(self) -> int:
        """How many trials this call made."""
        return sum(kernel.trials for kernel in self.kernels)
