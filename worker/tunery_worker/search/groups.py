"""Shares a budget among a function's groups. They run in turn, so each is searched with the others held."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tunery_core.hint_json import group_hints
from tunery_core.plans import Candidate, Group, Plan
from tunery_core.wire import Json
from tunery_db.history import Precedent
from tunery_worker.search.strategy import Search, Timing

# The main group's part of the budget, at least: the rules that take the whole function compete there too.
_MAIN_PART = 1 / 4
_FEWEST_TRIALS = 2


@dataclass(frozen=True)
class _Seen:
    """A trial, under its hint for one group."""

    hint: Json
    status: str
    latency_ms: float | None


class GroupSearch:
    """First the flat hints; then, the costliest first, each other group under the fastest hint so far.

    Only the `rules` are tried, if any are named.
    """

    def __init__(
        self, plan: Plan, precedents: Sequence[Precedent], rules: Collection[str] | None = None
    ) -> None:
        def wanted(candidates: list[Candidate]) -> list[Candidate]:
            return [candidate for candidate in candidates if rules is None or candidate.hint["rule"] in rules]

        self._flat, self._plan = Search(wanted(plan.candidates), precedents), plan
        others = sorted(
            (g for g in plan.groups if plan.main not in (None, g.name)), key=lambda g: -_ms(g.default)
        )
        self._others = [(group, own) for group in others if (own := wanted(group.candidates))]
        self._searches: dict[str, Search] = {}
        # How many hints there are to try.
        self.size = len(self._flat.ranked) + sum(len(own) for _, own in self._others)

    def spent(self, known: Sequence[Timing]) -> int:
        return self._flat.spent([t for t in known if "groups" not in t.hint]) + sum(
            "groups" in t.hint for t in known
        ) * bool(self._others)

    def next_round(self, known: Sequence[Timing], budget: int, least: int = 4) -> list[Candidate]:
        """No hints are left once the budget is spent, or gains stop."""
        return next(filter(None, self._rounds(known, budget, least)), [])

    def _rounds(self, known: Sequence[Timing], budget: int, least: int) -> Iterator[list[Candidate]]:
        total, shares = sum(_ms(group.default) for group in self._plan.groups), dict[str, int]()
        for group, _ in self._others:
            left = budget - math.ceil(_MAIN_PART * budget) - sum(shares.values())
            if (share := min(left, round(budget * _ms(group.default) / total))) >= _FEWEST_TRIALS:
                shares[group.name] = share
        yield self._flat.next_round(known, budget - sum(shares.values()), least)
        flat = ((c, t) for t in known if t.latency_ms for c in self._plan.candidates if c.hint == t.hint)
        leaders = [(c, t) for c, t in flat if c.group in (None, self._plan.main)]
        start, base = min(leaders, key=lambda pair: pair[1].latency_ms or 0, default=(None, None))
        own_rules = {
            c.hint["rule"] for g in self._plan.groups if g.name == self._plan.main for c in g.candidates
        }
        if start is None or base is None or base.hint["rule"] not in own_rules:
            # Nothing is timed, or the leader's rule takes only the whole function.
            yield self._flat.next_round(known, budget, least)
            return
        for group, candidates in (pair for pair in self._others if pair[0].name in shares):
            varied = [
                trial
                for trial in known
                if group.name in group_hints(trial.hint)
                and _varied(base.hint, group.name, trial.hint["groups"][group.name]) == trial.hint
            ]
            # Under a hint for the whole function, the group has not had its default yet.
            has_default = start.group is not None or "groups" in base.hint
            seen = [_Seen(group.default.hint, base.status, base.latency_ms)] * has_default
            seen += (_Seen(t.hint["groups"][group.name], t.status, t.latency_ms) for t in varied)
            search = self._search_of(group, candidates, total)
            yield [
                Candidate(
                    hint=_varied(base.hint, group.name, c.hint),
                    estimated_ms=c.estimated_ms,
                    group=self._plan.main,
                )
                for c in search.next_round(seen, shares[group.name] + has_default, least)
            ]
            base = min([base, *varied], key=lambda trial: trial.latency_ms or math.inf)

    def _search_of(self, group: Group, candidates: list[Candidate], total_ms: float) -> Search:
        """Its estimates are for the whole function, as its timings are."""
        if group.name not in self._searches:
            rest = total_ms - _ms(group.default)
            self._searches[group.name] = Search(
                [Candidate(hint=c.hint, estimated_ms=rest + _ms(c)) for c in (group.default, *candidates)]
            )
        return self._searches[group.name]


def _varied(hint: Json, group: str, own: Json) -> Json:
    return hint | {"groups": dict(sorted((group_hints(hint) | {group: own}).items()))}


def _ms(candidate: Candidate) -> float:
    return candidate.estimated_ms or 0
