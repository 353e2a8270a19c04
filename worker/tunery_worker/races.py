"""Times a job's leaders in turns: a heat among those that their trials can't tell apart, and the final."""

import itertools
import operator
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tunery_core.races import Entrant, Standings
from tunery_core.wire import Json, Trial
from tunery_worker.blame import Rejected
from tunery_worker.calls import Kernel
from tunery_worker.examiner import Examiner, Race

# Trials are timed seconds apart. A core loses this much whenever its other hardware thread has work.
DRIFT = 1.5
_HEAT_SIZE = 10
_HEAT_ROUNDS = 7
_FINAL_ROUNDS = 15
_LEAST_ROUNDS = 3
_LEAST_ROUND_MS = 6
# A race runs in stages of so many rounds, and each may settle it. The first has the shortest rounds.
_HEAT_STAGE, _FINAL_STAGE = 3, 5
# A leader that is within this factor of a rival in every round would cost nothing if it were the slower.
_LEVEL = 1.02
# The same code differs by up to this much from one loading to the next, however often it is timed.
_CLEAR = 1.03
# Within this factor of what it took at another time, a timing is not that of a slow spell.
_CONFIRMED = 1.05
# A brief race would catch one moment of that drift. Its length grows with the search's, so it stays a small
# share of the job.
_MS_PER_TRIAL = 100
_MOST_MS = 3000


class _Length(NamedTuple):
    stage: int
    rounds: int
    total_ms: float


def after_heat(examiner: Examiner, leaders: list[Trial], places: int) -> tuple[list[Trial], Standings | None]:
    """`leaders` in a surer order, if more of them are level than the final has `places`; and the heat."""
    seen_ms = [trial.latency_ms for trial in leaders[:_HEAT_SIZE] if trial.latency_ms]
    expected_ms = [
        ms
        for ms, round_ms in zip(seen_ms, itertools.accumulate(seen_ms), strict=True)
        if ms <= DRIFT * seen_ms[0] and 2 * round_ms * _LEAST_ROUNDS <= _MOST_MS
    ]
    if len(level := leaders[: len(expected_ms)]) <= places:
        return leaders, None
    try:
        examiner.compile_ahead([trial.hint for trial in level])
        kernels = [examiner.draft(trial.hint)[0] for trial in level]
        heat = _raced(examiner, kernels, expected_ms, _Length(_HEAT_STAGE, _HEAT_ROUNDS, 0), places)
    except Rejected:
        # If the one at fault reaches the final, it is named there.
        return leaders, None
    if heat.contended and not all(trial.contended for trial in level):
        return leaders, None
    order = sorted(range(len(level)), key=paced(heat).__getitem__)
    return [level[at] for at in order] + leaders[len(level) :], standings(heat, [t.hint for t in level])


def final_race(
    examiner: Examiner, kernels: Sequence[Kernel], expected_ms: Sequence[float], trials: int
) -> Race:
    """After a search of so many `trials`."""
    length = _Length(_FINAL_STAGE, _FINAL_ROUNDS, min(_MS_PER_TRIAL * trials, _MOST_MS))
    return _raced(examiner, kernels, expected_ms, length, 1)


def duel(examiner: Examiner, kernels: Sequence[Kernel], expected_ms: Sequence[float]) -> Race:
    """Brief, since it only measures a gain."""
    return _raced(examiner, kernels, expected_ms, _Length(_LEAST_ROUNDS, _LEAST_ROUNDS, 0), 1)


def standings(race: Race, hints: Sequence[Json]) -> Standings:
    each = zip(hints, paced(race), race.timings, strict=True)
    entrants = [Entrant(hint=hint, ms=ms, rounds_ms=rounds) for hint, ms, rounds in each]
    return Standings(entrants=sorted(entrants, key=lambda entrant: entrant.ms), contended=race.contended)


def wins_clearly(own_ms: Sequence[float], rival_ms: Sequence[float]) -> bool:
    """By more than the noise: by a margin, in three of every four rounds that they ran side by side."""
    won = sum(own * _CLEAR < rival for own, rival in zip(own_ms, rival_ms, strict=True))
    return won >= 0.75 * len(own_ms)


def _raced(
    examiner: Examiner, kernels: Sequence[Kernel], expected_ms: Sequence[float], length: _Length, places: int
) -> Race:
    # A round may run each kernel twice. Slow kernels vary little from run to run, and get fewer.
    rounds = max(_LEAST_ROUNDS, min(length.rounds, int(_MOST_MS / 2 / max(sum(expected_ms), 1e-6))))
    later_ms = max(_LEAST_ROUND_MS, length.total_ms / rounds / len(kernels))
    earlier = [length.stage] * (round(rounds / length.stage) - 1)
    race, seen_ms = None, [expected_ms]
    for count in (*earlier, rounds - sum(earlier)):
        stage = examiner.race(kernels, count, later_ms if race else _LEAST_ROUND_MS)
        race = _joined(race, stage) if race else stage
        if _is_settled(stage, seen_ms, places):
            break
        seen_ms.append(paced(stage))
    assert race is not None
    return race


def _joined(race: Race, stage: Race) -> Race:
    """Timings from a quiet machine are not mixed with those from a busy one."""
    if race.contended != stage.contended:
        return stage if race.contended else race
    return Race(list(map(operator.add, race.timings, stage.timings)), race.contended)


def paced(race: Race) -> list[float]:
    """Each timing counts against its own round's, so a slow spell favours no kernel."""
    paces = list(map(statistics.fmean, zip(*race.timings, strict=True)))
    usual = statistics.median(paces)
    return [usual * statistics.median(map(operator.truediv, own, paces)) for own in race.timings]


def _is_settled(race: Race, seen_ms: Sequence[Sequence[float]], places: int) -> bool:
    """The leader took what it had taken before, and lost no round to a kernel that gets no place."""
    ms = paced(race)
    order = sorted(range(len(ms)), key=ms.__getitem__)
    leader = order[0]
    confirmed = any(seen[leader] / _CONFIRMED <= ms[leader] <= seen[leader] * _CONFIRMED for seen in seen_ms)
    duels = (zip(race.timings[leader], race.timings[rival], strict=True) for rival in order[places:])
    return confirmed and not race.contended and all(a <= _LEVEL * b for duel in duels for a, b in duel)
