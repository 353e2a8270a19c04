"""What the back end tells its user."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from tunery import display
from tunery.models.report import ModelReport
from tunery.models.table import show_table
from tunery.pytorch.options import Options


class FallbackWarning(UserWarning):
    """A whole graph runs in PyTorch."""


@dataclass(frozen=True)
class GraphReport(ModelReport):
    """A `ModelReport` for one graph of `torch.compile`."""

    # By each operator that stays in PyTorch, the reason.
    in_pytorch: Mapping[str, str] = field(default_factory=dict)


def warn(cause: str) -> None:
    warnings.warn(f"Tunery leaves a graph to PyTorch, since {cause}", FallbackWarning, stacklevel=2)


def announce(report: GraphReport, options: Options) -> None:
    """Says nothing of a graph that was all found."""
    if callable(options.report):
        options.report(report)
        return
    if options.report:
        show_table(report)
    elif report.trials:
        kernels, trials = _counted(len(report.kernels), "kernel"), _counted(report.trials, "trial")
        display.err.print(f"Tunery tuned a graph of {kernels} in {trials}")
    left = Counter((operator.split()[0], why) for operator, why in report.in_pytorch.items())
    for (operator, why), times in left.items():
        display.err.print(f"{operator}{f' ({times} times)' * (times > 1)} stays in PyTorch: {why}")


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
