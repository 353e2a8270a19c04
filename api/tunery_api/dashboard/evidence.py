"""Why a winner won: its final, then its heat, then the other trials. Only a race's times are compared."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunery_api.dashboard.trials import cost, passed
from tunery_core.races import Races, Reason, Standings
from tunery_core.wire import Json
from tunery_db.records import digest
from tunery_db.views.history import TrialLine, Unserved

_ROWS = 8
_REASONS: dict[Reason, str] = {
    "fastest": "It was the fastest in the final, where the leaders ran in turns.",
    "standing": "It was the best already, and no finalist was 3% faster than it in three rounds of four.",
    "quiet": "The machine was busy in the final, so those with a timing from a quiet one went by that.",
    "asked": "The job named its hints, and this was the fastest of those. The standing best stays the best.",
}


@dataclass(frozen=True)
class Row:
    hint: Json
    # None if it was pruned, or is another search's.
    trial: TrialLine | None
    final_ms: float | None
    heat_ms: float | None
    # Why its schedule is not served.
    unserved: str | None


@dataclass(frozen=True)
class Evidence:
    winner: Json | None
    races: Races | None
    rows: list[Row]

    @property
    def reason(self) -> str | None:
        if self.races and self.races.why == "fastest" and len(self.races.final.entrants) == 1:
            return "It was alone in the final: no other candidate that passed came near it."
        return _REASONS[self.races.why] if self.races else None


def unserved_hints(
    trials: Sequence[TrialLine], unserved: Sequence[Unserved], winner: Json | None
) -> dict[str, str]:
    """By a hint's digest, why its schedule is not served. Another hint may give the same code."""
    notes = {digest(one.hint): one.why for one in unserved if one.is_banned and one.hint != winner}
    if notes:
        codes = {t.code: why for t in trials if t.code and (why := notes.get(digest(t.hint)))}
        notes |= {digest(t.hint): codes[t.code] for t in trials if t.code in codes and t.hint != winner}
    return notes


def evidence(
    winner: Json | None, races: Races | None, trials: Sequence[TrialLine], unserved: dict[str, str]
) -> Evidence:
    """The winner comes first, whatever its trial took."""
    final, heat = (races.final, races.heat) if races else (None, None)
    raced = [entrant.hint for race in (final, heat) if race for entrant in race.entrants]
    latest = {digest(trial.hint): trial for trial in trials}
    leaders = sorted(passed(list(latest.values())), key=cost)
    hints = {digest(hint): hint for hint in filter(None, [winner, *raced])}
    for trial in leaders:
        if len(hints) >= _ROWS:
            break
        hints.setdefault(digest(trial.hint), trial.hint)

    rows = [
        Row(hint, latest.get(key), _ms(final, hint), _ms(heat, hint), unserved.get(key))
        for key, hint in hints.items()
    ]
    return Evidence(winner, races, rows)


def _ms(race: Standings | None, hint: Json) -> float | None:
    return race.ms_of(hint) if race else None
