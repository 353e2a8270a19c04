"""The `options` of `torch.compile`."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field

from tunery_core import limits
from tunery_core.wire import Input, Target


class Options(Input):
    # The most for one kernel.
    trials: int | None = Field(default=None, ge=1, le=limits.TRIALS)
    # For all the graphs of one `torch.compile`.
    seconds: float | None = Field(default=None, gt=0, le=limits.SECONDS)
    tune: bool = True
    retune: bool = False
    priority: int = Field(default=0, ge=-100, le=100)
    # By default, the device that the tensors are on.
    target: Target | None = None
    emulate: bool = False
    # True prints each graph's table. A function is called with its `GraphReport`.
    report: bool | Callable[[Any], object] = False


class Request:
    """One `torch.compile`'s options, and the time that its graphs have spent on tuning."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        # Held, so that its `id` stays its own.
        self.given, self.options, self.spent = given, Options.checked(dict(given or {})), 0.0

    @property
    def seconds_left(self) -> float | None:
        """Never quite none: every kernel gets a trial in any case."""
        return self.options.seconds and max(self.options.seconds - self.spent, 1e-3)
