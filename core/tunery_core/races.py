"""The timings by which a job's winner was chosen. Only those of one race were made side by side.

A job keeps its races, and its result only the gain: results are shared between projects, and a search's hints
are not.
"""

from typing import Annotated, Literal

from pydantic import Field

from tunery_core.wire import Frozen, Json

Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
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
    """The timings by which a job's winner was chosen."""

    # Among leaders whose trials were too close to tell apart.
    heat: Standings | None = None
    final: Standings
    # Between the winner and the first candidate, if that was not in the final.
    duel: Standings | None = None
    # The winner's hint.
    winner: Json
    # It was the `fastest`; it was the `standing` best, and nothing beat it clearly; its timing from a `quiet`
    # machine counted; or the job `asked` for certain hints, and the standing best stays.
    why: Reason
    # What the winner was ranked by.
    latency_ms: Milliseconds
    # The hint of the best before.
    standing: Json | None = None
    # The hint of the search's first candidate.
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
