"""Spends trials where a model's time goes.

Every kernel gets a few. Then each gets the budget that its share of the time earns, until none is owed more.
So the run ends on the shares that the stored results give, and a second run asks for nothing new.
"""

import math
import time
from collections.abc import Mapping, Sequence

from tunery import display
from tunery.backend import Backend, follow, submitted
from tunery.models.tally import Tally
from tunery_core import limits
from tunery_core.wire import JobRequest
from tunery_models.kernels import Kernel

# From this share of the time, this part of the full budget.
_TIERS = ((0.08, 1), (0.02, 1 / 2), (0.005, 1 / 4), (0, 1 / 8))
# Each job also plans and holds a final, so a smaller one would save little.
_FEWEST = 4


def budget(share: float, most: int) -> int:
    part = next(part for least, part in _TIERS if share >= least)
    return min(most, max(_FEWEST, math.ceil(most * part)))


def search(backend: Backend, tally: Tally, asked: JobRequest) -> None:
    """In `asked`, `trials` is the most for one kernel, and `seconds` is for the whole model."""
    kernels = [kernel for kernel in tally.kernels if not kernel.problem]
    if asked.emulate:
        # Nothing is timed, so more trials would find nothing faster.
        _run(backend, tally, asked, dict.fromkeys(kernels, asked.trials or limits.DEFAULT_EMULATED_TRIALS))
        return
    _spend(backend, tally, asked, kernels)
    # Without its marks a kernel is another workload: the one that an export, a model with its weights as
    # parameters and the first release ask for. It keeps a result, which may be the faster.
    if marked := [kernel for kernel in kernels if kernel.packable]:
        once = asked.model_copy(update={"retune": False, "seconds": None})
        _run(backend, tally, once, dict.fromkeys(marked, 1), pack=False)


def _spend(backend: Backend, tally: Tally, asked: JobRequest, kernels: Sequence[Kernel]) -> None:
    most, start = asked.trials or limits.DEFAULT_TRIALS, time.monotonic()
    given = dict.fromkeys(kernels, budget(0, most))
    _run(backend, tally, asked.model_copy(update={"retune": False, "seconds": None}), given)
    if retune := asked.retune:
        given = dict.fromkeys(kernels, 0)
    while owed := {k: n for k, share in tally.shares().items() if (n := budget(share, most)) > given[k]}:
        left = None if asked.seconds is None else asked.seconds - (time.monotonic() - start)
        if left is not None and left <= 0:
            return
        _run(backend, tally, asked.model_copy(update={"retune": retune, "seconds": left}), owed)
        given, retune = given | owed, False


def _run(
    backend: Backend, tally: Tally, asked: JobRequest, budgets: Mapping[Kernel, int], pack: bool = True
) -> None:
    total = sum(budgets.values())
    requests = [
        asked.model_copy(
            update={
                "script": (pack and kernel.packable) or kernel.script,
                "pack": bool(pack and kernel.packable),
                "shape": kernel.shape,
                "trials": trials,
                "seconds": asked.seconds and asked.seconds * trials / total,
            }
        )
        for kernel, trials in budgets.items()
    ]
    with submitted(backend, requests) as jobs:
        for number, (kernel, job) in enumerate(zip(budgets, jobs, strict=True), 1):
            label = f"kernel {number} of {len(jobs)}, {kernel.name[:40]}"
            if not job.ended and not display.err.is_terminal:
                waiting = (
                    f"; waiting, since {job.stalled}" if job.stalled and not backend.works_itself else ""
                )
                display.err.print(f"{label}: up to {budgets[kernel]} trials{waiting}")
            with display.progress(label) as show:
                (tally.add_job if pack else tally.add_rival)(kernel, follow(backend, job, show))
