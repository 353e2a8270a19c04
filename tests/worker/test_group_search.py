"""On made-up plans, whose every group has one hint that is twice as fast as its estimate says."""

from types import SimpleNamespace

from tunery_core.plans import Candidate, Group, Plan
from tunery_worker.search.groups import GroupSearch

MILLISECONDS = {"main": 5.0, "second": 4.9, "tiny": 0.1}


def hints(name, rest=0, rule="tiled"):
    return [
        Candidate(
            hint={"rule": rule, "tile": n}, estimated_ms=rest + MILLISECONDS[name] * (1 + n / 50), group=name
        )
        for n in range(1, 41)
    ]


def plan(*more):
    groups = [
        Group(name=name, blocks=[], default=hints(name)[0], candidates=hints(name)) for name in MILLISECONDS
    ]
    return Plan(candidates=[*hints("main", 5), *more], not_applicable={}, groups=groups, main="main")


def latency(hint):
    if hint["rule"] == "whole":
        return 1.0
    tiles = {"main": hint["tile"]} | {name: own["tile"] for name, own in hint.get("groups", {}).items()}
    return sum(ms / (2 if tiles.get(name) == 3 else 1) for name, ms in MILLISECONDS.items())


def searched(search, budget, timed=True):
    known = []
    while chosen := search.next_round(known, budget):
        known += [
            SimpleNamespace(hint=c.hint, status="ok", latency_ms=latency(c.hint) if timed else None)
            for c in chosen
        ]
    assert search.spent(known) == len(known) <= budget
    return known


def test_the_trials_go_where_the_time_does_and_the_gains_add_up():
    known = searched(GroupSearch(plan(), []), 16)
    assert [list(trial.hint.get("groups", {})) for trial in known] == [[]] * 8 + [["second"]] * 8
    assert min(trial.latency_ms for trial in known) == 2.5 + 2.45 + 0.1


def test_the_budget_stays_with_flat_hints_if_the_whole_function_leads_or_nothing_is_timed():
    whole = Candidate(hint={"rule": "whole"}, estimated_ms=11)
    for known in (
        searched(GroupSearch(plan(whole), []), 12),
        searched(GroupSearch(plan(), []), 12, timed=False),
    ):
        assert len(known) == 12 and not any("groups" in trial.hint for trial in known)


def test_a_leader_for_the_whole_function_gets_other_groups_hints_if_it_also_takes_the_main_one():
    whole = plan()
    flat = [candidate.model_copy(update={"group": None}) for candidate in whole.candidates]
    known = searched(GroupSearch(whole.model_copy(update={"candidates": flat}), []), 16)
    assert min(trial.latency_ms for trial in known) == 2.5 + 2.45 + 0.1


def test_a_new_rule_for_a_lesser_group_is_tried_under_the_earlier_leader():
    earlier, (main, second, tiny) = searched(GroupSearch(plan(), []), 16), plan().groups
    second = second.model_copy(update={"candidates": [*second.candidates, *hints("second", rule="new")]})
    search = GroupSearch(plan().model_copy(update={"groups": [main, second, tiny]}), [], {"new"})
    chosen = search.next_round(earlier, 16)
    assert chosen and all(c.hint["tile"] == 3 and c.hint["groups"]["second"]["rule"] == "new" for c in chosen)
