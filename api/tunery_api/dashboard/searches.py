"""What a workload's page shows of its searches: the plots, the pair that is compared, and the failures."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from tunery_api.dashboard import charts
from tunery_api.dashboard.evidence import Evidence
from tunery_api.dashboard.rendering import workload_url
from tunery_api.dashboard.trials import cost, differences, passed, varied_fields
from tunery_core.races import Races
from tunery_core.wire import Input, Json
from tunery_db.records import Slot
from tunery_db.views.history import TrialLine

_CHOICES = 200
_FAILURES = 50


class TrialOptions(Input):
    rule: str | None = None
    # The two trials to compare.
    a: int | None = None
    b: int | None = None
    # How many failed trials to pass over.
    skip: int = Field(default=0, ge=0)


def of_trials(
    trials: list[TrialLine],
    slot: Slot,
    timed: bool,
    hint: Json | None,
    options: TrialOptions,
    told: Evidence,
    raced: Sequence[Races],
    unserved: dict[str, str],
) -> dict[str, Any]:
    """A retune repeats hints, so the trials and the race that the page has `told` of come first."""
    good, failed = passed(trials), [trial for trial in trials if trial.status != "ok"]
    leaders = sorted(good, key=cost)
    named = [*passed([row.trial for row in told.rows if row.trial]), *leaders]
    winner = next((trial for trial in named if trial.hint == hint), None)
    opening = [trial for trial in named if told.races and trial.hint == told.races.first][:1] or good[:1]
    rules = list(dict.fromkeys(str(trial.hint["rule"]) for trial in [*filter(None, [winner]), *leaders]))
    rule = options.rule if options.rule and options.rule in rules else next(iter(rules), "")
    by_id = {trial.id: trial for trial in trials}
    left = by_id.get(options.a or 0) or winner or next(iter(leaders + failed), None)
    right = by_id.get(options.b or 0) or next((t for t in opening + leaders + failed if t != left), None)
    pair = [left, right] if left and right else []
    met = (races.side_by_side(pair[0].hint, pair[1].hint) for races in (told.races, *raced) if races and pair)
    causes: dict[tuple[str, str | None], list[TrialLine]] = defaultdict(list)
    for trial in failed[options.skip : options.skip + _FAILURES]:
        causes[trial.status, trial.message].append(trial)
    page = workload_url(slot)

    def link(trial: TrialLine) -> str:
        return f"{page}&b={trial.id}#compare"

    return {
        "trials": len(trials),
        "winner": winner,
        "any_passed": bool(good),
        "first": next(iter(opening), None),
        "progress": charts.progress(trials, len(trials), timed, hint, link, unserved),
        "rules": rules,
        "rule": rule,
        "fields": [
            (field, charts.by_value(field, timed, hint, link, unserved))
            for field in varied_fields(trials, rule)
        ],
        "pair": [(trial, cost(trial) if trial.status == "ok" else None) for trial in pair],
        "absent": [id for id in (options.a, options.b) if id and id not in by_id],
        "side_by_side": next(filter(None, met), None),
        "differences": differences(*pair) if pair else [],
        "choices": {t.id: (t, cost(t)) for t in leaders[:_CHOICES] + failed[:_CHOICES] + pair}.values(),
        "failures": len(failed),
        "causes": causes,
        "more_failures": options.skip + _FAILURES if options.skip + _FAILURES < len(failed) else None,
    }
