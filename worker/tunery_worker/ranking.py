"""Times the finalists in turns, and says which of them wins and why. Emulated ones go by their estimates."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from tunery_core.races import Reason
from tunery_core.wire import Resources, Result
from tunery_worker.blame import Mishap, Rejected
from tunery_worker.examiner import Examiner, Race
from tunery_worker.finalists import Finalist, Qualifier, stored_kernel
from tunery_worker.races import final_race, paced, wins_clearly


class Timing(NamedTuple):
    """They sort by `ms`. Load only slows a kernel, so one that leads despite it is the faster."""

    ms: float
    contended: bool
    # From this final, however busy the machine was: its latency, and its time in each round.
    raced_ms: float
    rounds: list[float]


@dataclass(frozen=True)
class Ranking:
    winner: Finalist
    why: Reason
    # The standing best, if it passed.
    holder: Finalist | None
    # Nothing is timed for an emulated device.
    race: Race | None
    latency: dict[Finalist, Timing]


def rank(
    examiner: Examiner,
    qualifier: Qualifier,
    finalists: list[Finalist],
    eligible: Collection[Finalist],
    standing: Result | None,
    trials: int,
) -> Ranking:
    """After a search of so many `trials`. The winner is the first that is `eligible`."""
    emulated = examiner.device.emulated
    try:
        race, latency = (None, {}) if emulated else _time(examiner, finalists, trials, standing)
    except Rejected as rejected:
        # Alone, each shows whether it was the cause.
        for finalist in finalists:
            try:
                _time(examiner, [finalist], trials, standing)
            except Rejected as own_fault:
                qualifier.reject(finalist.entry, finalist.kernel, own_fault)
        raise Mishap(str(rejected)) from None
    ranked = sorted(finalists, key=lambda f: _promise_of(examiner, f) if emulated else latency[f])
    ranked.sort(key=lambda finalist: finalist.is_plan)
    leader = ranked[0]
    holder = next((f for f in finalists if standing and f.kernel == stored_kernel(standing)), None)
    if holder and not _unseats(examiner, leader, holder, latency):
        ranked.sort(key=lambda finalist: finalist is not holder)
    winner = next(finalist for finalist in ranked if finalist in eligible)
    reasons: dict[Reason, bool] = {
        "asked": winner is not ranked[0],
        "standing": winner is not leader,
        "quiet": any(timing.raced_ms < latency[winner].raced_ms for timing in latency.values()),
        "fastest": True,
    }
    return Ranking(winner, next(why for why, holds in reasons.items() if holds), holder, race, latency)


def promise(resources: Resources | None, estimated_ms: float | None) -> tuple[bool, float]:
    """The order of what was not timed. An estimate knows nothing of spills."""
    return bool(resources and resources.spill_bytes), estimated_ms or math.inf


def _unseats(examiner: Examiner, leader: Finalist, holder: Finalist, latency: dict[Finalist, Timing]) -> bool:
    """A team's builds change with the best, so a newcomer must be better beyond doubt."""
    if leader.is_plan != holder.is_plan:
        return holder.is_plan
    if not latency:
        return _promise_of(examiner, leader) < _promise_of(examiner, holder)
    return wins_clearly(latency[leader].rounds, latency[holder].rounds)


def _promise_of(examiner: Examiner, finalist: Finalist) -> tuple[bool, float]:
    """Worked out afresh, since the standing best may have an older policy's estimate."""
    (built,), (candidate,) = examiner.build([finalist.kernel]), examiner.estimate([finalist.entry.hint])
    return promise(built.resources, candidate.estimated_ms)


def _time(
    examiner: Examiner, finalists: list[Finalist], trials: int, standing: Result | None
) -> tuple[Race, dict[Finalist, Timing]]:
    """On a busy machine, whoever has a timing from a quiet one keeps that."""
    kernels, expected_ms = [f.kernel for f in finalists], [f.entry.latency_ms or 0 for f in finalists]
    race = final_race(examiner, kernels, expected_ms, trials)
    # The load may have ended during the race.
    if race.contended and not examiner.time(kernels[0], expected_ms[0] / 2).contended:
        race = final_race(examiner, kernels, expected_ms, trials)
    each = zip(finalists, paced(race), race.timings, strict=True)
    timings = {finalist: Timing(ms, race.contended, ms, rounds) for finalist, ms, rounds in each}
    for finalist in finalists if race.contended else ():
        same = [standing] if standing and stored_kernel(standing) == finalist.kernel else []
        quiet = (entry.latency_ms for entry in (*same, finalist.entry) if not entry.contended)
        if (ms := next(quiet, None)) is not None:
            timings[finalist] = timings[finalist]._replace(contended=False, ms=ms)
    return race, timings
