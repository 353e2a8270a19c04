"""Finds the results of a model's kernels: by spending trials where its time goes, or by lookup alone.

Every kernel gets a first job. Then each gets the budget that its share of the time earns, until none is owed
more. So the run ends on the shares that the stored results give, and a second run asks for nothing new.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence

from tunery import display
from tunery.backend import Backend, follow, submitted
from tunery.models.tally import Tally
from tunery.pins.pinned import Pinned
from tunery_core import limits
from tunery_core.wire import Job, JobRequest, LookupRequest, Question
from tunery_models.kernels import Kernel

# From this share of the time, this part of the full budget.
_TIERS = ((0.08, 1), (0.02, 1 / 2), (0.005, 1 / 4), (0, 1 / 8))
# Each job also plans and holds a final, so a smaller one would save little, if it may have to be followed up.
_FEWEST = 4
# A kernel that is both guessed and measured to be below the first keeps its one job.
_LIGHT, _NEGLIGIBLE = 0.02, 0.005
# With a time limit, a server gets this many jobs at once, so that later budgets can follow the clock.
_AT_ONCE = 8


def budget(share: float, most: int, guessed: bool = False) -> int:
    """`guessed` says that the kernel's work was known beforehand, so that no job is needed to weigh it."""
    if guessed and share < _LIGHT:
        return min(most, max(1, most // 32) * (1 if share < _NEGLIGIBLE else 2))
    part = next(part for least, part in _TIERS if share >= least)
    return min(most, max(_FEWEST, math.ceil(most * part)))


def search(
    backend: Backend,
    tally: Tally,
    asked: JobRequest,
    *,
    rivals: bool = True,
    tick: Callable[[], None] = lambda: None,
) -> None:
    """In `asked`, `trials` is the most for one kernel, and `seconds` is for the whole model.

    With `rivals`, a kernel whose weights may be packed is also tuned as it is.
    `tick` is called again and again while a job runs.
    """
    kernels = [kernel for kernel in tally.kernels if not kernel.problem]
    jobs = _Jobs(backend, tally, asked, tick)
    if asked.emulate:
        # Nothing is timed, so more trials would find nothing faster.
        jobs.run(dict.fromkeys(kernels, asked.trials or limits.DEFAULT_EMULATED_TRIALS), asked.retune)
        return
    most, guesses = asked.trials or limits.DEFAULT_TRIALS, tally.guessed_shares()

    def earned(kernel: Kernel, share: float) -> int:
        return budget(share, max(min(most, _FEWEST), math.ceil(most * kernel.effort)), kernel in guesses)

    given = {k: earned(k, guesses.get(k, 0)) for k in kernels}
    jobs.run(given, retune=False)
    if retune := asked.retune:
        given = dict.fromkeys(kernels, 0)
    while owed := {
        k: trials
        for k, share in tally.shares().items()
        if (trials := earned(k, share)) > given[k] and (share >= _LIGHT or k not in guesses or retune)
    }:
        jobs.run(owed, retune, needed=False)
        given, retune = given | owed, False
    # Without its marks a kernel is another workload: the one that an export, a model with its weights as
    # parameters and the first release ask for. It keeps a result, which may be the faster.
    if rivals:
        jobs.run({kernel: 1 for kernel in kernels if kernel.packable}, retune=False, pack=False)


class _Jobs:
    """Runs rounds of jobs within the model's time limit, and puts what they find into the tally."""

    def __init__(self, backend: Backend, tally: Tally, asked: JobRequest, tick: Callable[[], None]) -> None:
        self._backend, self._tally, self._asked, self._tick = backend, tally, asked, tick
        self._deadline = asked.seconds and time.monotonic() + asked.seconds
        # What a job takes whatever its budget, as far as the quickest so far shows.
        self._overhead: float | None = None

    def run(
        self, budgets: Mapping[Kernel, int], retune: bool, needed: bool = True, pack: bool = True
    ) -> None:
        """With the time nearly spent, a `needed` job gets one trial, and any other is dropped."""
        twins: dict[object, list[Kernel]] = {}
        for kernel in sorted(budgets, key=lambda kernel: -budgets[kernel]):
            alike = kernel.script, kernel.packable, tuple((kernel.shape or {}).items())
            twins.setdefault(alike, []).append(kernel)
        groups = list(twins.values())
        at_once = (1 if self._backend.works_itself else _AT_ONCE) if self._deadline else len(groups) or 1
        for first in range(0, len(groups), at_once):
            start, rest = time.monotonic(), [group[0] for group in groups[first:]]
            trials, seconds = [budgets[kernel] for kernel in rest], None
            if self._deadline:
                reserved = (self._overhead or 0) * (len(rest) if needed else 1)
                if (spare := self._deadline - start - reserved) > 0:
                    seconds = spare / sum(trials)
                elif needed:
                    trials = [1] * len(rest)
                else:
                    return
            requests = [
                self._request(kernel, count, seconds and seconds * count, retune, pack)
                for kernel, count in zip(rest[:at_once], trials, strict=False)
            ]
            if made := self._finish(groups, first, requests, pack):
                self._overhead = min(self._overhead or math.inf, (time.monotonic() - start) / made)

    def _request(
        self, kernel: Kernel, trials: int, seconds: float | None, retune: bool, pack: bool
    ) -> JobRequest:
        marked = kernel.packable if pack else None
        function = {"script": marked or kernel.script, "pack": bool(marked), "shape": kernel.shape}
        return self._asked.model_copy(
            update=function | {"trials": trials, "seconds": seconds, "retune": retune}
        )

    def _finish(
        self, groups: Sequence[Sequence[Kernel]], first: int, requests: Sequence[JobRequest], pack: bool
    ) -> int:
        """The requests are for the groups from `first` on. Returns how many jobs made trials."""
        add, made = self._tally.add_job if pack else self._tally.add_rival, 0
        with contextlib.ExitStack() as stack:
            # One by one, or each would be checked by a request of its own first.
            jobs = [stack.enter_context(submitted(self._backend, [request]))[0] for request in requests]
            for job, group in zip(jobs, groups[first:], strict=False) if pack else ():
                self._tally.latest_jobs |= dict.fromkeys(group, job)
            for number, (job, request) in enumerate(zip(jobs, requests, strict=True), first):
                kernel, *twins = groups[number]
                ended = self._follow(
                    job, f"kernel {number + 1} of {len(groups)}, {kernel.name[:40]}", request
                )
                add(kernel, ended)
                for twin in twins:
                    add(twin, ended.model_copy(update={"trials_done": 0}))
                made += ended.trials_done > 0
        return made

    def _follow(self, job: Job, label: str, request: JobRequest) -> Job:
        backend = self._backend
        if job.ended:
            return follow(backend, job)
        if not display.err.is_terminal:
            waiting = f"; waiting, since {job.stalled}" if job.stalled and not backend.works_itself else ""
            display.err.print(f"{label}: up to {display.counted(request.trials or 0, 'trial')}{waiting}")
        with display.progress(label) as show:

            def on_progress(now: Job) -> None:
                show(now)
                self._tick()

            return follow(backend, job, on_progress)


def look_up(backend: Backend | Pinned, tally: Tally, question: Question) -> None:
    """Puts the stored results into the tally, and makes no job."""
    kernels = [kernel for kernel in tally.kernels if not kernel.problem]
    absent = "it has no result for this target yet"
    why = backend.absent if isinstance(backend, Pinned) else f"{absent}; tuning the model finds one"
    tally.problems |= dict.fromkeys(kernels, why)
    packable = {kernel: kernel.packable for kernel in kernels if kernel.packable}
    for scripts, pack in (packable, True), ({kernel: kernel.script for kernel in kernels}, False):
        # The embedded default remembers what it has read by script and shape, so it is asked as a job asks.
        for shape, some in _by_shape(list(scripts), merge=not backend.works_itself):
            fields = {**dict(question), "pack": pack, "shape": shape, "scripts": [scripts[k] for k in some]}
            found = backend.looked_up(LookupRequest.checked(fields))
            for kernel, result, elsewhere in zip(some, found.results, found.elsewhere, strict=True):
                if result:
                    tally.add_if_faster(kernel, result)
                elif elsewhere:
                    tally.problems[kernel] = f"{absent}; {elsewhere}"


def _by_shape(kernels: Sequence[Kernel], merge: bool) -> list[tuple[dict[str, int], list[Kernel]]]:
    """A lookup has one shape for all its scripts. With `merge`, that may have names that some don't use."""
    requests: list[tuple[dict[str, int], list[Kernel]]] = []
    for kernel in kernels:
        own = dict(kernel.shape or {})
        for shape, some in requests:
            if len(some) < limits.LOOKUP_SCRIPTS and (shape | own == own | shape if merge else shape == own):
                shape.update(own)
                some.append(kernel)
                break
        else:
            requests.append((own, [kernel]))
    return requests
