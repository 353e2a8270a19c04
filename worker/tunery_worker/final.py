"""The final: the leaders and the standing best face the further checks, then are timed again, in turns.

For an emulated device nothing is timed, and they are ranked by their estimates.
"""

import math
from collections import Counter
from typing import NamedTuple

from tunery_core import limits
from tunery_core.devices import target_for
from tunery_core.wire import Resources, Result, Trial
from tunery_db import results
from tunery_db.ledger import Ledger
from tunery_db.records import Rival, Task, Winner
from tunery_worker.blame import Mishap, Rejected
from tunery_worker.calls import weakest
from tunery_worker.examiner import Examiner
from tunery_worker.finalists import Finalist, Qualifier, stored_kernel
from tunery_worker.races import DRIFT, after_heat, final_race, paced, wins_clearly
from tunery_worker.rounds import known_trials, search_of, searched_rules

_FINALISTS = 3


class Timing(NamedTuple):
    """In their order, the quiet come first."""

    contended: bool
    ms: float
    # From this final, however busy the machine was: its latency, and its time in each round.
    raced_ms: float
    rounds: list[float]


def run_final(ledger: Ledger, task: Task, examiner: Examiner) -> None:
    slot, symbols, emulated = task.order.slot, task.order.workload.symbols, task.order.device.emulated
    # Estimates don't change in a final, so there the first leader to pass its checks is the winner.
    known, count = known_trials(ledger, task), 1 if emulated else _FINALISTS
    waiting = after_heat(examiner, _leaders(known), count)
    qualifier, finalists = Qualifier(ledger, task, examiner), list[Finalist]()
    while waiting and all(finalist.is_plan for finalist in finalists):
        close = [t for t in waiting[:count] if (t.latency_ms or 0) <= DRIFT * (waiting[0].latency_ms or 0)]
        finalists += qualifier.qualify(list(close))
        waiting = waiting[len(close) :]
    own = list(finalists)
    # Only now, since a leader that failed may have taken the best with it.
    apart = task.order.given_inputs
    standing = None if apart else results.best(ledger.db, slot, symbols)
    challenger = None if apart or task.order.hints else results.challenger(ledger.db, slot, symbols)
    for stored in filter(None, (standing, challenger)):
        if not any(finalist.kernel == stored_kernel(stored) for finalist in finalists):
            finalists += qualifier.qualify([stored])
    if not own:
        ledger.fail(task, _why_nothing_passed(known_trials(ledger, task)))
        return

    try:
        latency = {} if emulated else _time(examiner, finalists, len(known), standing)
    except Rejected as rejected:
        # Alone, each shows whether it was the cause.
        for finalist in finalists:
            try:
                _time(examiner, [finalist], len(known), standing)
            except Rejected as own_fault:
                qualifier.reject(finalist.entry, finalist.kernel, own_fault)
        raise Mishap(str(rejected)) from None
    ranked = sorted(finalists, key=lambda f: _promise_of(examiner, f) if emulated else latency[f])
    ranked.sort(key=lambda finalist: finalist.is_plan)
    holder = next((f for f in finalists if standing and f.kernel == stored_kernel(standing)), None)
    if holder and not _unseats(examiner, ranked[0], holder, latency):
        ranked.sort(key=lambda finalist: finalist is not holder)
    # A job that names its hints is answered with one of them, even if the standing best stays ahead.
    winner = next(finalist for finalist in ranked if finalist in own or not task.order.hints)
    raced = (latency[winner].raced_ms, latency[holder].raced_ms) if holder and latency else ()
    described = _describe(examiner, task, winner, latency.get(winner))
    searched = None if apart or task.order.hints else _searched(ledger, task, examiner)
    examiner.forget()
    # The standing best may be here under another hint, and doesn't give way to itself.
    is_best = winner is ranked[0] and not (winner is holder and task.order.hints)
    ledger.succeed(task, described, is_best, Rival(standing.id, *raced) if standing else None, searched)


def _unseats(examiner: Examiner, leader: Finalist, holder: Finalist, latency: dict[Finalist, Timing]) -> bool:
    """A team's builds change with the best, so a newcomer must be better beyond doubt."""
    if leader.is_plan != holder.is_plan:
        return holder.is_plan
    if not latency:
        return _promise_of(examiner, leader) < _promise_of(examiner, holder)
    return wins_clearly(latency[leader].rounds, latency[holder].rounds)


def _leaders(trials: list[Trial]) -> list[Trial]:
    """Those that passed, the best first, and each code once."""
    distinct: dict[str | int, Trial] = {}
    for trial in sorted(
        trials, key=lambda t: (t.contended, t.latency_ms or 0, _promise(t.resources, t.estimated_ms))
    ):
        if trial.status == "ok":
            distinct.setdefault(trial.code or trial.id, trial)
    return list(distinct.values())


def _promise(resources: Resources | None, estimated_ms: float | None) -> tuple[bool, float]:
    """The order of what was not timed. An estimate knows nothing of spills."""
    return bool(resources and resources.spill_bytes), estimated_ms or math.inf


def _promise_of(examiner: Examiner, finalist: Finalist) -> tuple[bool, float]:
    """Worked out afresh, since the standing best may have an older policy's estimate."""
    (built,), (candidate,) = examiner.build([finalist.kernel]), examiner.estimate([finalist.entry.hint])
    return _promise(built.resources, candidate.estimated_ms)


def _time(
    examiner: Examiner, finalists: list[Finalist], trials: int, standing: Result | None
) -> dict[Finalist, Timing]:
    """On a busy machine, whoever has a timing from a quiet one keeps that."""
    kernels, expected_ms = [f.kernel for f in finalists], [f.entry.latency_ms or 0 for f in finalists]
    race = final_race(examiner, kernels, expected_ms, trials)
    # The load may have ended during the race.
    if race.contended and not examiner.time(kernels[0], expected_ms[0] / 2).contended:
        race = final_race(examiner, kernels, expected_ms, trials)
    each = zip(finalists, paced(race), race.timings, strict=True)
    timings = {finalist: Timing(race.contended, ms, ms, rounds) for finalist, ms, rounds in each}
    for finalist in finalists if race.contended else ():
        same = [standing] if standing and stored_kernel(standing) == finalist.kernel else []
        quiet = (entry.latency_ms for entry in (*same, finalist.entry) if not entry.contended)
        if (ms := next(quiet, None)) is not None:
            timings[finalist] = timings[finalist]._replace(contended=False, ms=ms)
    return timings


def _describe(examiner: Examiner, task: Task, winner: Finalist, timing: Timing | None) -> Winner:
    entry = winner.entry
    made = entry if isinstance(entry, Result) else examiner.artifacts(entry.hint)
    verdict = weakest(winner.verdicts)
    return Winner(
        hint=entry.hint,
        latency_ms=timing.ms if timing else None,
        contended=bool(timing and timing.contended),
        estimated_ms=entry.estimated_ms,
        verified_on=None if winner.is_plan else "emulator" if examiner.device.emulated else "device",
        coverage=verdict.coverage,
        why_unchecked=verdict.why_unchecked,
        script=winner.kernel.script,
        outputs=made.outputs,
        trace=made.trace,
        target=target_for(winner.kernel.script, examiner.device.target),
        pass_config=winner.kernel.pass_config,
        source=examiner.source(winner.kernel),
        packing=made.packing,
        cleared=winner.twins or None,
    )


def _searched(ledger: Ledger, task: Task, examiner: Examiner) -> int:
    """The budget that the search stands for: any, if it has tried every hint that there is."""
    search = search_of(ledger, task, examiner)
    spent = search.spent(known_trials(ledger, task))
    if spent >= search.size:
        own = limits.TRIALS
    else:
        # One that stopped for want of gains has done all that its budget would.
        own = spent if ledger.out_of_time(task) else max(spent, task.order.trials)
    # It stands for the rules that it left out only as far as their own searches do.
    return min([own, *searched_rules(ledger, task).values()])


def _why_nothing_passed(trials: list[Trial]) -> str:
    counts = Counter(trial.status for trial in trials)
    examples = {trial.status: trial for trial in reversed(trials)}
    causes = (
        f"{count} {status}, such as: {examples[status].message}" for status, count in counts.most_common()
    )
    return f"none of the {len(trials)} candidates passed. " + "; ".join(causes)
