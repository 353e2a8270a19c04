"""The timings by which a job's winner was chosen. Only those of one race were made side by side."""

from typing import Annotated, Literal

from pydantic import Field

from tunery_core.wire import Frozen, Json

Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# It was the fastest in the final; it was the standing best, and nothing beat it clearly; the machine was
# busy, and its timing from a quiet one counted; or the job named its hints, and the standing best stays.
Reason = Literal["fastest", "standing", "quiet", "asked"]


class Entrant(Frozen):
    hint: Json
    # Its median, with each round's time counted against that round's pace.
    ms: Milliseconds
    rounds_ms: list[Milliseconds]


class Standings(Frozen):
    """One race, the fastest first."""

    entrants: list[Entrant] = Field(min_length=1)
    contended: bool

    def ms_of(self, hint: Json | None) -> float | None:
        return next((entrant.ms for entrant in self.entrants if entrant.hint == hint), None)


class Races(Frozen):
    """`winner` is a hint, as are `standing`, the best before, and `first`, the first candidate."""

    # Among leaders whose trials were too close to tell apart.
    heat: Standings | None = None
    final: Standings
    # Between the winner and the first candidate, if that was not in the final.
    duel: Standings | None = None
    winner: Json
    why: Reason
    # What the winner was ranked by.
    latency_ms: Milliseconds
    standing: Json | None = None
    first: Json | None = None

    def side_by_side(self, one: Json | None, other: Json | None) -> tuple[float, float] | None:
        """Their times in a race that both ran in."""
        for race in filter(None, (self.final, self.duel, self.heat)):
            if (own := race.ms_of(one)) and (theirs := race.ms_of(other)):
                return own, theirs
        return None

    @property
    def gain(self) -> float | None:
        times = self.side_by_side(self.first, self.winner)
        return times[0] / times[1] if times else None
