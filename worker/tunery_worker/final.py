"""The final: the leaders and the standing best face the further checks, then are timed again, in turns.

For an emulated device nothing is timed, and they are ranked by their estimates.
"""

from collections import Counter
from dataclasses import replace

from tunery_core import limits
from tunery_core.devices import target_for
from tunery_core.races import Races
from tunery_core.wire import Result, Trial
from tunery_db import results
from tunery_db.ledger import Ledger
from tunery_db.records import Rival, Task, Winner
from tunery_worker.blame import Rejected
from tunery_worker.calls import weakest
from tunery_worker.examiner import Examiner, Race
from tunery_worker.finalists import Finalist, Qualifier, stored_kernel
from tunery_worker.races import DRIFT, after_heat, duel, standings, wins_clearly
from tunery_worker.ranking import Ranking, Timing, promise, rank
from tunery_worker.rounds import known_trials, search_of, searched_rules

_FINALISTS = 3


def run_final(ledger: Ledger, task: Task, examiner: Examiner) -> None:
    slot, symbols, emulated = task.order.slot, task.order.workload.symbols, task.order.device.emulated
    # Estimates don't change in a final, so there the first leader to pass its checks is the winner.
    known, count = known_trials(ledger, task), 1 if emulated else _FINALISTS
    waiting, heat = after_heat(examiner, leaders := _leaders(known), count)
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

    def ranked() -> Ranking:
        # A job that names its hints is answered with one of them, even if the standing best stays ahead.
        eligible = own if task.order.hints else finalists
        return rank(examiner, qualifier, finalists, eligible, standing, len(known))

    ranking = ranked()
    first = None if task.order.hints else _first_candidate(known_trials(ledger, task), leaders)
    met = None if emulated or not first else _duel(examiner, ranking.winner, first, finalists)
    # Its trial met a slow moment, so it gets the place in the final that it missed.
    if first and met and wins_clearly(met.timings[1], met.timings[0]):
        if late := qualifier.qualify([first]):
            finalists += late
            ranking = ranked()
        # No gain is over a candidate that has just failed.
        first, met = first if late else None, None
    winner, holder, latency = ranking.winner, ranking.holder, ranking.latency
    races = ranking.race and Races(
        heat=heat,
        final=standings(ranking.race, [finalist.entry.hint for finalist in finalists]),
        duel=standings(met, [winner.entry.hint, first.hint]) if met and first else None,
        winner=winner.entry.hint,
        why=ranking.why,
        latency_ms=latency[winner].ms,
        standing=holder and holder.entry.hint,
        first=first and first.hint,
    )
    raced = (latency[winner].raced_ms, latency[holder].raced_ms) if holder and latency else ()
    described = replace(
        _describe(examiner, task, winner, latency.get(winner)), gain=races.gain if races else None
    )
    searched = None if apart or task.order.hints else _searched(ledger, task, examiner)
    examiner.forget()
    # The standing best may be here under another hint, and doesn't give way to itself.
    is_best = ranking.why != "asked" and not (winner is holder and task.order.hints)
    rival = Rival(standing.id, *raced) if standing else None
    ledger.succeed(task, described, is_best, rival, searched, races or None)


def _first_candidate(known: list[Trial], leaders: list[Trial]) -> Trial | None:
    """What a gain is over: the first that still counts as passed, as the leader that has its code."""
    first = next((trial.code or trial.id for trial in known if trial.status == "ok"), None)
    return next((trial for trial in leaders if (trial.code or trial.id) == first), None)


def _duel(examiner: Examiner, winner: Finalist, first: Trial, finalists: list[Finalist]) -> Race | None:
    """None if the two have met in the final, or can't be timed."""
    if any(finalist.entry.hint == first.hint for finalist in finalists):
        return None
    try:
        kernels = [winner.kernel, examiner.draft(first.hint)[0]]
        return duel(examiner, kernels, [winner.entry.latency_ms or 0, first.latency_ms or 0])
    except Rejected:
        return None


def _leaders(trials: list[Trial]) -> list[Trial]:
    """Those that passed, the best first, and each code once."""
    distinct: dict[str | int, Trial] = {}
    for trial in sorted(
        trials, key=lambda t: (t.latency_ms or 0, t.contended, promise(t.resources, t.estimated_ms))
    ):
        if trial.status == "ok":
            distinct.setdefault(trial.code or trial.id, trial)
    return list(distinct.values())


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
