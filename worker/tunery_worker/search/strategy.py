"""From what has been measured to the next round's hints. `docs/explanation/search.md` has an outline."""

import functools
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tunery_core.plans import Candidate
from tunery_core.wire import Json
from tunery_db.history import Precedent
from tunery_worker.search.space import Floats, Space

if TYPE_CHECKING:
    from tunery_worker.search.model import Model

_FIRST_ROUND = 8
_LARGEST_ROUND = 64
_LEARNS_FROM = 6
_FITTED = 256
_LEADERS = 3
# A rule whose best estimate is within this factor of the best of all has a place in the first round.
_RIVAL = 5
# What these last trials taught could no longer be used, so they don't explore.
_LAST = 8
_ALWAYS_SPENT = 16
_PATIENCE = 12
_GAIN = 1.02

_key = json.JSONEncoder(sort_keys=True).encode


class Timing(Protocol):
    """All that is seen of a trial. It has no `latency_ms` if it failed, or if nothing is timed."""

    @property
    def hint(self) -> Json: ...
    @property
    def status(self) -> str: ...
    @property
    def latency_ms(self) -> float | None: ...


def round_size(budget: int, spent: int, least: int = 4) -> int:
    """Small rounds learn best. `least` is what keeps the workers busy."""
    size = max(budget // 16, min(least, math.ceil(budget / 2)), 4 if spent else _FIRST_ROUND)
    return min(size, _LARGEST_ROUND, budget - spent)


class Search:
    """Among `ranked`, the policy's candidates. `precedents` are similar workloads, the nearest first."""

    def __init__(self, ranked: Sequence[Candidate], precedents: Sequence[Precedent] = ()) -> None:
        # A trial is known by its hint, so a hint's second place would stay untried for ever.
        distinct: dict[str, Candidate] = {}
        for candidate in ranked:
            distinct.setdefault(_key(candidate.hint), candidate)
        self.ranked = list(distinct.values())
        self._precedents = precedents
        self._positions = {key: position for position, key in enumerate(distinct)}

    def spent(self, known: Sequence[Timing]) -> int:
        return len(self._own(known))

    def next_round(self, known: Sequence[Timing], budget: int, least: int = 4) -> list[Candidate]:
        """`known` is in the order of trying. No hints are left once the budget is spent, or gains stop."""
        own, budget = self._own(known), min(budget, len(self.ranked))
        if (count := round_size(budget, len(own), least)) <= 0:
            return []
        if sum(bool(timing.latency_ms) for timing in own.values()) >= _LEARNS_FROM:
            chosen = self._learned(own, budget, count)
        else:
            chosen = self._opening(own, count)
        return [self.ranked[position] for position in chosen]

    def _own(self, known: Sequence[Timing]) -> dict[int, Timing]:
        placed = ((self._positions.get(_key(timing.hint)), timing) for timing in known)
        return {position: timing for position, timing in placed if position is not None}

    def _opening(self, own: dict[int, Timing], count: int) -> list[int]:
        """What won elsewhere, the policy's favourite, the best of each rival rule, and then the ranking."""
        fresh = [position for position in range(len(self.ranked)) if position not in own]
        rules = set(map(self._rule, own))
        firsts = sorted({self._rule(position): position for position in fresh[::-1]}.values())
        firsts = [position for position in firsts if self._rule(position) not in rules]
        if own and not any(timing.status == "ok" for timing in own.values()):
            return list(dict.fromkeys([*firsts, *fresh]))[:count]
        rivals = [at for at in firsts if self._is_plausible(at) and at != fresh[0]][: max(1, count // 3)]
        winners = [position for position in self._winners if position not in own][: max(1, count // 2)]
        heads = [*winners[:1], fresh[0]]
        if winners and _is_far(self._precedents[0]):
            heads.reverse()
        if count == 2 and rivals and len(set(map(self._rule, heads))) == 1:
            # What fails one hint of a rule may fail them all.
            heads = heads[:1]
        chosen = dict.fromkeys([*heads, *rivals, *winners])
        if len(chosen) < count and self._winners:
            fresh.sort(key=(-self._prior).item)
        return list(chosen | dict.fromkeys(fresh))[:count]

    def _learned(self, own: dict[int, Timing], budget: int, count: int) -> list[int]:
        from tunery_worker.search.model import Model, one_thread

        latencies = {position: timing.latency_ms for position, timing in own.items() if timing.latency_ms}
        fastest = sorted(latencies, key=latencies.__getitem__)
        # By speed and not by time, the model spends nothing on telling the slow from the very slow.
        speeds = {position: latencies[fastest[0]] / ms for position, ms in latencies.items()}
        failure = 0.8 * min(speeds.values())
        fitted = list(dict.fromkeys([*fastest[: _FITTED // 2], *reversed(own)]))[:_FITTED]
        prior = np.minimum(self._prior / max(self._prior[fastest].max(), 1e-12), 1.25)
        with one_thread():
            model = Model(self._space, prior, fitted, [speeds.get(position, failure) for position in fitted])
            if _gains_have_stopped(model, {position: speeds.get(position, 0) for position in own}, budget):
                return []
            return model.pick(list(own), fastest[0], count, budget - len(own) > max(count, _LAST))

    @functools.cached_property
    def _space(self) -> Space:
        return Space([candidate.hint for candidate in self.ranked])

    @functools.cached_property
    def _estimated_speed(self) -> Floats:
        """As a share of the best. A hint without an estimate is taken to be as good as any."""
        estimates = [candidate.estimated_ms for candidate in self.ranked]
        least = min(filter(None, estimates), default=1)
        return np.array([least / (ms or least) for ms in estimates])

    @functools.cached_property
    def _winners(self) -> list[int]:
        """Each precedent's winner, adapted, and then their runners-up."""
        lines = [[self._adapted(hint, p) for hint, _ in p.speeds[:_LEADERS]] for p in self._precedents]
        placed = [line[place] for place in range(_LEADERS) for line in lines if place < len(line)]
        return [position for position in dict.fromkeys(placed) if position is not None]

    @functools.cached_property
    def _prior(self) -> Floats:
        """The policy's estimates, corrected by the precedents' timings."""
        adapted = [(self._adapted(hint, p), s, p.distance) for p in self._precedents for hint, s in p.speeds]
        lessons = [(at, speed, (1 + far) ** 2) for at, speed, far in adapted if at is not None][:_FITTED]
        if len(lessons) < _LEARNS_FROM:
            return self._estimated_speed
        from tunery_worker.search.model import Model, one_thread

        with one_thread():
            return Model(self._space, self._estimated_speed, *zip(*lessons, strict=True)).speed

    def _adapted(self, hint: Json, precedent: Precedent) -> int | None:
        """None if it says nothing about this shape."""
        key = _key(hint)
        position = self._positions[key] if key in self._positions else self._space.nearest(hint)
        return (
            None
            if position is None or (_is_far(precedent) and not self._is_plausible(position))
            else position
        )

    def _is_plausible(self, position: int) -> bool:
        return bool(self._estimated_speed[position] * _RIVAL >= 1)

    def _rule(self, position: int) -> str:
        return self.ranked[position].hint["rule"]


def _is_far(precedent: Precedent) -> bool:
    """Where a near one contradicts the policy, the policy is wrong. With a far one, the sizes explain it."""
    return precedent.distance > math.log2(_RIVAL)


def _gains_have_stopped(model: "Model", speeds: dict[int, float], budget: int) -> bool:
    """The latest trials brought no gain, and the model has no hope of one. The leader's speed is 1."""
    earlier = list(speeds.values())[: -max(_PATIENCE, budget // 4)]
    hopes = np.delete(model.hope, list(speeds))
    return len(speeds) >= _ALWAYS_SPENT and max(earlier, default=0) * _GAIN >= 1 and hopes.max() <= _GAIN
