import gzip
import itertools
import math
import random
import statistics
import subprocess
import sys

import pytest

from benchmarks import replay
from benchmarks.replay import Timing
from tunery_core.plans import Candidate
from tunery_db.history import Precedent
from tunery_worker.search.space import Space
from tunery_worker.search.strategy import Search, round_size

# The policy prefers small tiles. The device, unknown to it, wants `packed`.
RANKED = [
    Candidate(hint={"rule": "r", "tile": tile, "packed": packed}, estimated_ms=1 + tile / 100)
    for tile, packed in itertools.product(range(1, 21), [False, True])
]
GRID = [
    Candidate(hint={"rule": "r", "block": [rows, columns], "inner": {"step": step}, "staged": staged})
    for rows, columns, step in itertools.product([4, 8, 16, 32, 64, 128, 256], repeat=3)
    for staged in ([], ["a"], ["a", "b"])
]


def valley(hint):
    """1 at best. Only 7 of the grid's 1,029 hints are within 10%."""
    misses = map(math.log2, (hint["block"][0] / 64, hint["block"][1] / 16, hint["inner"]["step"] / 32))
    return (1 + 0.08 * sum(miss**2 for miss in misses)) * (1.4, 1.2, 1)[len(hint["staged"])]


def tried(candidate, latency_ms):
    return Timing(candidate.hint, "ok" if latency_ms else "crashed", latency_ms)


def run(search, budget, time):
    known = []
    while chosen := search.next_round(known, budget):
        known += [tried(candidate, time(candidate.hint)) for candidate in chosen]
    assert len({str(timing.hint) for timing in known}) == len(known)
    return known


def best_of(known):
    return min(timing.latency_ms for timing in known if timing.latency_ms)


def shuffled(seed):
    return random.Random(seed).sample(GRID, len(GRID))


def test_the_first_round_follows_the_policy_and_loads_no_model():
    assert Search(RANKED).next_round([], 32) == RANKED[:8]
    code = """if True:
        import sys, tunery_worker.rounds as rounds
        assert "numpy" not in sys.modules
        from tunery_core.plans import Candidate
        from tunery_worker.search.strategy import Search
        assert Search([Candidate(hint={"rule": "r"})]).next_round([], 8)
        assert "sklearn" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_later_rounds_learn_what_the_policy_does_not_know():
    known = [tried(candidate, 1.0 if candidate.hint["packed"] else 3.0) for candidate in RANKED[:8]]
    chosen = Search(RANKED).next_round(known, 12)
    assert [candidate.hint["packed"] and candidate not in RANKED[:8] for candidate in chosen] == [True] * 4


def test_it_finds_in_48_trials_what_as_many_random_picks_miss():
    found = [best_of(run(Search(shuffled(seed)), 48, valley)) for seed in range(5)]
    picked = [min(valley(candidate.hint) for candidate in shuffled(seed)[:48]) for seed in range(5)]
    assert max(found) < 1.1 < statistics.median(picked)


def test_a_round_has_a_neighbour_of_the_leader():
    known = [tried(candidate, valley(candidate.hint)) for candidate in shuffled(0)[:8]]
    leader = min(known, key=lambda timing: timing.latency_ms).hint
    first = Search(shuffled(0)).next_round(known, 32)[0].hint
    assert sum(first[field] != leader[field] for field in first) == 1


def test_it_steers_clear_of_what_fails():
    known = run(Search(shuffled(1)), 40, lambda hint: None if hint["block"][1] > 32 else valley(hint))
    assert best_of(known) < 1.1 and sum(timing.status != "ok" for timing in known[8:]) <= len(known[8:]) / 4


@pytest.mark.parametrize(("budget", "made"), [(5, 5), (16, 16), (32, 16)])
def test_it_stops_when_gains_do_but_spends_a_small_budget(budget, made):
    assert len(run(Search(RANKED), budget, lambda hint: 1 + hint["tile"] / 100)) == made


def test_it_goes_on_while_there_are_gains():
    clock = itertools.count()
    assert len(run(Search(RANKED), 32, lambda _: 0.99 ** next(clock))) == 32


def test_each_rival_rule_has_a_place_in_the_first_round_and_a_hopeless_one_has_none():
    rival, hopeless = (Candidate(hint={"rule": r}, estimated_ms=ms) for r, ms in (("mma", 3), ("plain", 99)))
    for budget in (2, 4, 32):
        chosen = Search([*RANKED, rival, hopeless]).next_round([], budget)
        assert chosen[:2] == [RANKED[0], rival] and hopeless not in chosen


def test_when_all_has_failed_another_rule_comes_first():
    fallback = Candidate(hint={"rule": "general"}, estimated_ms=99)
    assert Search([*RANKED, fallback]).next_round([tried(RANKED[0], None)], 3) == [fallback, RANKED[1]]


def test_what_is_not_timed_follows_the_policy_and_foreign_hints_cost_no_budget():
    known = [Timing(candidate.hint, "ok", None) for candidate in RANKED[:8]]
    known.append(Timing({"rule": "imported", "trace": [[1, "x"], None]}, "ok", 0.1))
    assert Search(RANKED).next_round(known, 12) == RANKED[8:12]


def test_a_precedents_winner_is_adapted_and_tried_first():
    theirs = {"rule": "r", "block": [70, 14], "inner": {"step": 30}, "staged": ["a", "b"], "unknown": 3}
    precedents = [Precedent([({"rule": "gone"}, 1)]), Precedent([(theirs, 1)])]
    first, second = Search(GRID, precedents).next_round([], 2)
    assert (valley(first.hint), second) == (1, GRID[0])


def test_a_precedents_timings_point_beyond_its_winner():
    rough = [(c.hint, 1 / valley(c.hint)) for c in shuffled(7)[:100] if valley(c.hint) > 1.2]
    precedent = Precedent(sorted(rough, key=lambda pair: -pair[1]))
    assert best_of(run(Search(shuffled(0), [precedent]), 8, valley)) < 1.1


def test_a_far_precedent_gives_way_to_the_policy_and_a_near_one_does_not():
    hopeless = Candidate(hint={"rule": "serial"}, estimated_ms=99)

    def first_round(budget, winner, distance):
        return Search([*RANKED, hopeless], [Precedent([(winner.hint, 1)], distance)]).next_round([], budget)

    assert first_round(1, hopeless, 1) == [hopeless] and first_round(8, hopeless, 9) == RANKED[:8]
    assert first_round(2, RANKED[9], 9) == [RANKED[0], RANKED[9]]


def test_a_precedent_leaves_room_for_a_rival_rule():
    rival = Candidate(hint={"rule": "mma"}, estimated_ms=3)
    search = Search([*RANKED, rival], [Precedent([(RANKED[9].hint, 1)])])
    assert search.next_round([], 2) == [RANKED[9], rival]
    assert search.next_round([], 3) == [RANKED[9], RANKED[0], rival]


def test_a_hint_that_is_ranked_twice_is_tried_once():
    search = Search(RANKED[:3] * 2)
    assert search.next_round([], 8) == RANKED[:3]
    assert search.next_round([tried(candidate, 1) for candidate in RANKED[:3]], 8) == []


def test_hints_that_differ_lie_apart_whatever_their_fields():
    fields = [{}, {"n": 0}, {"n": 1}, {"n": -2}, {"n": "x"}, {"n": [1, 2]}, {"n": [2, 1]}, {"n": {"m": True}}]
    fields += [{"n": 0.1}, {"n": 0.25}]
    space = Space([{"rule": "r", **some} for some in fields])
    assert [space.nearest({"rule": "r", **some}) for some in fields] == list(range(len(fields)))


def test_rounds_spend_the_budget_exactly():
    for budget, least in itertools.product((1, 2, 5, 32, 1000), (4, 128)):
        spent = 0
        while spent < budget:
            spent += round_size(budget, spent, least)
        assert spent == budget


def test_the_replay_takes_any_columns_and_failed_rows(tmp_path):
    rows = [
        f"{c.hint['block'][0]},{c.hint['block'][1]},{c.hint['inner']['step']},x{len(c.hint['staged'])},"
        + ("failed" if c.hint["block"][0] == 4 else str(valley(c.hint)))
        for c in GRID
    ]
    (path := tmp_path / "card.csv").write_text("\r\n".join(["\ufeffp,q,r,kind,took", *rows, ""]))
    recording = replay.Recording(path)
    row = replay.measure(recording, recording, budget=12, given=128, seeds=3)
    assert row["best, over the optimum"] < 1.1 < row["random picks"]


@pytest.mark.parametrize(
    "saved",
    [
        b"a,b,time_ms\n1,x,1\n2,x,\n1,x,1.5\n1,x,9\n1,x,nan\n",
        b",a,b,took,\n0,1,x,1.5,\n1,2,x,-1,\n,,,,\n",
        b"\na, Time_ms, b\n1, 1.5, x \n2, failed, x",
        b"a;b;took\r\n1;x;1,5\r\n2;x\r\n",
        "a\tb\ttook\r\n1\tx\t1.5\r\n2\tx\t\r\n".encode("utf-8-sig"),
    ],
    ids=["repeated", "indexed", "spaced", "semicolons", "tabs"],
)
def test_a_recording_is_the_same_however_it_was_saved(saved, tmp_path):
    (path := tmp_path / "card.csv").write_bytes(saved)
    recording = replay.Recording(path)
    found = [(timing.hint["row"], timing.latency_ms) for timing in map(recording.time, recording.candidates)]
    assert found == [({"a": 1, "b": "x"}, 1.5), ({"a": 2, "b": "x"}, None)]


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (gzip.compress(b"a,took\n1,2\n1,2,3"), "line 3 has 3 values for 2"),
        (gzip.compress(b"a,took\n1,2")[:-9], "ended before"),
        (gzip.compress("a,took\n1,2".encode("utf-16")), "utf-8"),
    ],
    ids=["ragged", "cut short", "utf-16"],
)
def test_a_damaged_recording_is_named(saved, reason, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "card.csv.gz").write_bytes(saved)
    monkeypatch.setattr(sys, "argv", ["replay", str(path)])
    with pytest.raises(SystemExit):
        replay.main()
    assert reason in capsys.readouterr().err
