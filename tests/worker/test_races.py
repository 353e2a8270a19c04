from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tunery_worker.blame import Rejected
from tunery_worker.examiner import Race
from tunery_worker.races import after_heat, final_race, paced, wins_clearly


class Track:
    """An examiner whose kernels are their own true times."""

    def __init__(self, busy=False):
        self.races, self.busy = [], busy

    def compile_ahead(self, hints):
        pass

    def draft(self, hint):
        return hint["ms"], None

    def race(self, kernels, rounds, round_ms):
        if None in kernels:
            raise Rejected("crashed", "it crashed")
        self.races.append((len(kernels), rounds, round_ms))
        return Race([[9 * ms] + [ms] * (rounds - 1) for ms in kernels], self.busy)


def leaders(*times):
    return [SimpleNamespace(latency_ms=seen, hint={"ms": true}, contended=False) for seen, true in times]


def test_a_heat_brings_forward_a_kernel_whose_trial_met_a_slow_moment():
    trials = leaders((1.0, 1.1), (1.01, 1.2), (1.02, 1.05), (1.4, 0.9), (1.6, 0.1))
    assert after_heat(Track(), trials, 3)[0] == [trials[position] for position in (3, 2, 0, 1, 4)]
    assert after_heat(Track(busy=True), trials, 3)[0] == trials


@pytest.mark.parametrize(
    "trials",
    [
        [],
        leaders((1.0, 3), (1.01, 2), (1.02, 1), (1.6, 0.5)),
        leaders((900, 4), (901, 3), (902, 2), (903, 1)),
        leaders((None, 4), (None, 3), (None, 2), (None, 1)),
        leaders((1.0, 4), (1.0, 3), (1.0, None), (1.0, 1)),
    ],
    ids=["none", "all have a place", "too slow", "emulated", "one crashes"],
)
def test_the_order_stands_where_a_heat_can_tell_nothing(trials):
    track = Track()
    assert after_heat(track, trials, 3)[0] == trials
    assert track.races == []


def test_a_heat_of_slow_kernels_takes_as_many_as_it_has_time_for():
    trials = leaders(*((100 + place, 100 - place) for place in range(8)))
    assert after_heat(Track(), trials, 3)[0] == [*trials[3::-1], *trials[4:]]


def test_a_slow_spell_that_begins_in_the_middle_of_a_race_does_not_turn_it():
    # The faster one has met the spell three times in five, and the other twice.
    timings = [[1.1, 1.1, 1.1, 1.65, 1.65], [1.0, 1.0, 1.5, 1.5, 1.5]]
    slower, faster = paced(
        final_race(SimpleNamespace(race=lambda *_: Race(timings, False)), "ab", [1.0, 1.0], 4)
    )
    assert slower / faster == pytest.approx(1.1)


def test_a_final_grows_with_its_search_up_to_a_limit():
    track = Track()
    for trials in (4, 16, 1000):
        assert paced(final_race(track, [2.0, 1.0], [2.0, 1.2], trials)) == pytest.approx([2.0, 1.0])
    assert track.races[::2] == [(2, 5, 6)] * 3
    assert [2 * 15 * ms for _, _, ms in track.races[1::2]] == pytest.approx([400, 1600, 3000])


@pytest.mark.parametrize(
    ("rival", "seen_ms", "busy", "races"),
    [
        ([1.2] * 5, 1.02, False, 1),
        ([1.01, 0.99, 1.01, 1.01, 0.99], 1.0, False, 1),
        ([1.2, 1.2, 0.9, 1.2, 1.2], 1.0, False, 3),
        ([1.2] * 5, 0.8, False, 2),
        ([1.2] * 5, 1.0, True, 3),
    ],
    ids=["clear", "level", "a lost round", "unlike its trial", "busy"],
)
def test_a_final_ends_early_only_if_a_stage_leaves_no_doubt(rival, seen_ms, busy, races):
    race = Mock(return_value=Race([[1.0] * 5, rival], busy))
    final_race(SimpleNamespace(race=race), "ab", [seen_ms, 1.2], 8)
    assert race.call_count == races


@pytest.mark.parametrize(
    ("own_ms", "wins"),
    [([0.9] * 5, True), ([0.9] * 4 + [3], True), ([0.98] * 15, False), ([0.5, 0.5, 0.5, 1.1, 1.1], False)],
)
def test_a_newcomer_wins_only_by_a_margin_that_most_rounds_show(own_ms, wins):
    assert wins_clearly(own_ms, [1.0] * len(own_ms)) == wins
