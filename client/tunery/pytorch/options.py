"""The `options` of `torch.compile`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from tunery.backend import Backend
from tunery.pins.file import read_lock
from tunery.pins.pinned import Pinned
from tunery.pins.withdrawals import check_standing
from tunery_core import limits
from tunery_core.tuned_models import Name
from tunery_core.wire import Input, Project, Target


class Options(Input):
    # The most for one kernel, by default 32. Each gets what its share of the time earns.
    trials: int | None = Field(default=None, ge=1, le=limits.TRIALS)
    # For all the graphs of one `torch.compile`. Every kernel gets one trial in any case.
    seconds: float | None = Field(default=None, gt=0, le=limits.SECONDS)
    # False only looks up. A kernel that has no result stays in PyTorch.
    tune: bool = True
    # A lock file, which alone gives the results. Nothing is tuned.
    pins: Path | None = None
    # Search afresh, whatever is known.
    retune: bool = False
    # Higher runs first.
    priority: int = Field(default=0, ge=-100, le=100)
    # The jobs' project.
    project: Project | None = None
    # Under which the dashboard lists it. By default, the module's class.
    name: Name | None = None
    # For a server with several devices that fit. By default, the device that the tensors are on.
    target: Target | None = None
    # Check the kernels for the GPU that `target` names, in the emulator. The graph then runs in PyTorch.
    emulate: bool = False
    # True prints each graph's table. It may also be a function, which is called with its `GraphReport`.
    report: bool | Callable[[Any], object] = False


class Request:
    """One `torch.compile`'s options and pins, and the time that its graphs have spent on tuning."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        # Held, so that its `id` stays its own.
        self.given, self.options, self.spent = given, Options.checked(dict(given or {})), 0.0
        self.pinned: Pinned | None = None
        self._database_answers = True

    def read_pins(self, backend: Callable[[], Backend]) -> None:
        """Before each graph: a caller may pass the same options again, long after."""
        if path := self.options.pins:
            lock = read_lock(path)
            self._database_answers = self._database_answers and check_standing(lock, path, backend)
            self.pinned = Pinned(lock.results, path)

    @property
    def seconds_left(self) -> float | None:
        """Never quite none: every kernel gets a trial in any case."""
        return self.options.seconds and max(self.options.seconds - self.spent, 1e-3)
