"""Charts as data. `static/charts.js` hands them to uPlot."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from tunery_api.dashboard.evidence import Evidence
from tunery_api.dashboard.formats import duration
from tunery_api.dashboard.trials import Field, cost, described, passed
from tunery_core.wire import Frozen, Json
from tunery_db.records import digest
from tunery_db.views.history import TrialLine

# The width over which the trials of one value are spread, so that none hides another.
_SCATTER = 0.36


class Point(Frozen):
    x: float
    y: float
    tip: str | None = None
    link: str | None = None


class Series(Frozen):
    """`look` names a mark and a colour."""

    label: str
    look: Literal["trial", "other", "winner", "round", "failed", "withdrawn", "steps", "roof", "guide"]
    points: list[Point]


class Axis(Frozen):
    label: str = ""
    unit: Literal["count", "ms", "number"] = "number"
    # Of the values 0, 1, 2 and so on.
    names: list[str] | None = None
    range: tuple[float, float] | None = None


class Chart(Frozen):
    description: str
    x: Axis
    y: Axis
    series: list[Series]


Link = Callable[[TrialLine], str]


def progress(
    trials: Sequence[TrialLine],
    total: int,
    timed: bool,
    winner: Json | None,
    link: Link,
    unserved: Collection[str],
) -> Chart:
    """Every trial in turn. A failed one has no time, and is drawn along the top.

    `unserved` are the digests of hints whose schedules are not served.
    """
    barred = {trial.id for trial in passed(trials) if unserved and digest(trial.hint) in unserved}
    good = {trial.id for trial in passed(trials)} - barred
    points = [_point(place, trial, timed, link) for place, trial in enumerate(trials, 1)]
    times = [point for point, trial in zip(points, trials, strict=True) if trial.id in good]
    withdrawn = [point for point, trial in zip(points, trials, strict=True) if trial.id in barred]
    low, high = _range(times + withdrawn)
    leading = list(itertools.accumulate((point.y for point in times), min))
    steps = [Point(x=point.x, y=y) for point, y in zip(times, leading, strict=True)]
    steps += [Point(x=len(trials), y=last) for last in leading[-1:]]
    failed = [
        point.model_copy(update={"y": high * (low / high) ** 0.04})
        for point, trial in zip(points, trials, strict=True)
        if trial.status != "ok"
    ]
    won = [p for p, trial in zip(points, trials, strict=True) if trial.hint == winner and trial.id in good]
    is_plan = all(trial.is_unchecked for trial in passed(trials))
    outcome = f"the lowest is {duration(leading[-1])}" if leading else "none has passed"
    return Chart(
        description=f"{_quantity(timed)} of {len(trials)} trials, in order: {outcome}",
        x=Axis(label="trials, in order", unit="count", range=(0.5, max(total, len(trials), 1) + 0.5)),
        y=Axis(label=_quantity(timed), unit="ms", range=(low, high)),
        series=[
            Series(label="best so far" if timed else "best estimate so far", look="steps", points=steps),
            Series(
                label="only compiled" if is_plan else "passed",
                look="other" if is_plan else "trial",
                points=times,
            ),
            Series(label="withdrawn", look="withdrawn", points=withdrawn),
            Series(label="failed, so no time", look="failed", points=failed),
            Series(label="winner", look="winner", points=won),
        ],
    )


def by_value(field: Field, timed: bool, winner: Json | None, link: Link, unserved: Collection[str]) -> Chart:
    points, won, withdrawn, fastest = [], [], [], []
    for place, (value, group) in enumerate(field.groups.items()):
        for turn, trial in enumerate(group):
            offset = _SCATTER * ((turn + 0.5) / len(group) - 0.5)
            points.append(_point(place + offset, trial, timed, link, brief=f"{field.name} {value}"))
            won += points[-1:] * (trial.hint == winner)
            withdrawn += points[-1:] * bool(unserved and digest(trial.hint) in unserved)
        fastest.append(f"{value}: {duration(min(map(cost, group)))}")
    return Chart(
        description=f"{_quantity(timed)} by {field.name}, at best: {'; '.join(fastest)}",
        x=Axis(names=list(field.groups), range=(-0.5, len(field.groups) - 0.5)),
        y=Axis(unit="ms", range=_range(points)),
        series=[
            Series(label="trial", look="trial", points=points),
            Series(label="withdrawn", look="withdrawn", points=withdrawn),
            Series(label="winner", look="winner", points=won),
        ],
    )


def rounds(evidence: Evidence) -> Chart | None:
    """Each finalist's time in each round of the final."""
    if evidence.races is None:
        return None
    entrants, names, points = evidence.races.final.entrants, [], {True: list[Point](), False: list[Point]()}
    for place, entrant in enumerate(entrants):
        trial = next(row.trial for row in evidence.rows if row.hint == entrant.hint)
        names.append(f"#{trial.id}" if trial else "earlier")
        for turn, ms in enumerate(filter(None, entrant.rounds_ms)):
            x = place + _SCATTER * ((turn + 0.5) / len(entrant.rounds_ms) - 0.5)
            points[entrant.hint == evidence.winner].append(
                Point(x=x, y=ms, tip=f"Round {turn + 1}: {duration(ms)}")
            )
    medians = (f"{name}: {duration(entrant.ms)}" for name, entrant in zip(names, entrants, strict=True))
    return Chart(
        description=f"The rounds of the final, with medians of {'; '.join(medians)}",
        x=Axis(label="finalists, each round by round", names=names, range=(-0.5, len(names) - 0.5)),
        y=Axis(label="latency", unit="ms", range=_range(points[True] + points[False])),
        series=[
            Series(label="a rival's round", look="trial", points=points[False]),
            Series(label="the winner's", look="round", points=points[True]),
        ],
    )


def _quantity(timed: bool) -> str:
    return "latency" if timed else "estimate, not timed"


def _point(x: float, trial: TrialLine, timed: bool, link: Link, brief: str | None = None) -> Point:
    outcome = duration(cost(trial)) + ", estimated" * (not timed)
    outcome += ", not checked" * trial.is_unchecked
    outcome = outcome if trial.status == "ok" else trial.status.replace("_", " ")
    tip = f"Trial #{trial.id}: {outcome}\n{brief or described(trial)}"
    return Point(x=x, y=cost(trial), tip=tip, link=link(trial))


def _range(points: Sequence[Point]) -> tuple[float, float]:
    times = [point.y for point in points] or [1.0]
    margin = max(1.1, (max(times) / min(times)) ** 0.12)
    return min(times) / margin, max(times) * margin
