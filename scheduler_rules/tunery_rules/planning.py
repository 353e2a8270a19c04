"""The library's way in: rank the hints for a function, and turn one into a schedule."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.errors import BadInput
from tunery_core.evaluate import Undecidable, shape_of
from tunery_core.hint_json import group_hints, own_fields
from tunery_core.ir import buffers
from tunery_core.nodes import PrimFunc
from tunery_core.plans import Candidate, Group, Plan
from tunery_core.script.read import check_storage, fits_storage
from tunery_core.wire import Json
from tunery_rules.analysis.function import Analysis
from tunery_rules.groups import Choice, Groups, groups_of
from tunery_rules.hints import Hint, InvalidHint, NotApplicable, Rule, schedule_of
from tunery_rules.imported.rules import TraceHint
from tunery_rules.passes.compaction import compacted
from tunery_rules.passes.starting_values import with_given_starts
from tunery_rules.registry import RULE_SETS, rules
from tunery_rules.writing.code import joined

# Each earlier pick that shares a field's value makes a hint count as this much slower.
_SAMENESS = 0.004
_DIVERSIFIED = 64
# A share of the iterations that is not worth a rule of its own.
_LITTLE = 0.05


def plan(analysis: Analysis, device: Device, *, pack: bool = False) -> Plan:
    """With `pack`, hints that want a constant operand in another layout take part."""
    groups, candidates, not_applicable = groups_of(analysis, device), list[Candidate](), {}
    proposing = [r for r in rules().values() if r.device_kind == device.kind and r.hint is not TraceHint]
    rankings: dict[str, list[Choice]] = {}
    for rule in proposing:
        try:
            ranked = groups.ranked(rule, groups.main(rule), pack)
            if _may_store_too_much(analysis):
                schedule(analysis, device, hint_data(rule, ranked[0].hint))
            rankings[rule.name] = ranked
        except (NotApplicable, InvalidHint) as reason:
            not_applicable[rule.name] = str(reason)
    if _is_all_but_general(analysis, groups, device):
        for minor in [ranked[0] for ranked in rankings.values() if ranked[0].scope is not analysis]:
            del rankings[minor.rule.name]
            not_applicable[minor.rule.name] = f"it takes only {minor.scope.name}, which is little of the work"
    scopes = (ranked[0].scope for ranked in rankings.values() if ranked[0].scope is not analysis)
    main = max(scopes, key=lambda group: groups.default(group).seconds, default=None)
    for first, *rest in rankings.values():
        others = [] if first.scope is analysis else [g for g in groups.named.values() if g is not first.scope]
        beside = sum(groups.default(group, first.rule).seconds for group in others)
        # A search varies a lesser group's hint under `groups`.
        offered = [first, *rest] if first.scope in (analysis, main) else [first]
        candidates += (_candidate(choice, beside, first.scope.name if others else None) for choice in offered)
    planned = [_group(groups, group, proposing, pack) for group in groups.named.values()]
    ranked_hints, name = _diversified(candidates), main and main.name
    return Plan(candidates=ranked_hints, not_applicable=not_applicable, groups=planned, main=name)


def _is_all_but_general(analysis: Analysis, groups: Groups, device: Device) -> bool:
    """A result would then bear the name of a rule that made next to none of it."""
    general, named = RULE_SETS[device.kind].general, groups.named.values()
    if not analysis.no_normal_form or not named:
        return False
    rules_of = {g: {r.name for r in rules().values() if groups.applies(r, g)} for g in named}
    steps = {group: sum(block.count for block in group.blocks) for group in named}
    return sum(steps[g] for g in named if rules_of[g] != {general}) < _LITTLE * sum(steps.values())


def _group(groups: Groups, group: Analysis, proposing: Iterable[Rule[Any]], pack: bool) -> Group:
    own: list[Candidate] = []
    for rule in proposing:
        with contextlib.suppress(NotApplicable):
            own += map(_candidate, groups.ranked(rule, group, pack))
    blocks, default = [block.name for block in group.blocks], _candidate(groups.default(group))
    return Group(name=group.name, blocks=blocks, default=default, candidates=_diversified(own))


def parse_hint(data: Json) -> tuple[Rule[Any], Hint]:
    """Its flat part."""
    name = data.get("rule")
    if not isinstance(name, str) or name not in rules():
        raise BadInput(f"a hint needs a `rule`, one of {', '.join(rules())}; this one has {str(name)[:80]}")
    try:
        return rules()[name], rules()[name].hint.checked(own_fields(data))
    except BadInput as error:
        raise BadInput(f"hint for {name}: {error}") from None


def hint_data(rule: Rule[Any], hint: Hint) -> Json:
    return {"rule": rule.name, **hint.model_dump(mode="json", exclude_none=True)}


def estimate(analysis: Analysis, device: Device, data: Json) -> float:
    """Seconds, for the whole function. Raises InvalidHint."""
    return sum(choice.seconds for choice in _choices(analysis, device, data))


def schedule(analysis: Analysis, device: Device, data: Json) -> Schedule:
    """Raises InvalidHint, with the reason, for a hint that doesn't fit the function or the device."""
    sch, *others = (choice.schedule() for choice in _choices(analysis, device, data))
    func = joined(analysis.func, [part.mod["main"] for part in (sch, *others)]) if others else sch.mod["main"]
    func = with_given_starts(func, analysis.func)
    if _may_store_too_much(analysis):
        _check_stored(func, analysis)
    return schedule_of(RULE_SETS[device.kind].checked(func, device), sch)


def plain_schedule(analysis: Analysis, device: Device) -> Schedule:
    """Independent loops in parallel, and all arithmetic in the script's order."""
    rule = rules()[RULE_SETS[device.kind].general]
    hint = min(rule.propose(analysis, device), key=lambda hint: rule.estimate(analysis, device, hint))
    return rule.schedule(analysis, device, hint)


def _choices(analysis: Analysis, device: Device, data: Json) -> list[Choice]:
    (rule, hint), given = parse_hint(data), {name: parse_hint(own) for name, own in group_hints(data).items()}
    for r, _ in ((rule, hint), *given.values()):
        if r.device_kind != device.kind:
            raise InvalidHint(f"{r.name} is a rule for {r.device_kind}, and {device.name} is a {device.kind}")
    if isinstance(hint, TraceHint) and not given:
        return [Choice(rule, analysis, device, hint, math.nan)]
    return groups_of(analysis, device).choices(rule, hint, given)


def _candidate(choice: Choice, rest: float = 0, group: str | None = None) -> Candidate:
    estimated_ms = 1e3 * (float(choice.seconds) + float(rest))
    return Candidate(hint=hint_data(choice.rule, choice.hint), estimated_ms=estimated_ms, group=group)


def _may_store_too_much(analysis: Analysis) -> bool:
    """A function may name more than the limits allow, as long as its schedule doesn't store it all."""
    return not fits_storage({buffer: shape_of(buffer, analysis.sizes) for buffer in buffers(analysis.func)})


def _check_stored(scheduled: PrimFunc, analysis: Analysis) -> None:
    shapes = {}
    for buffer in buffers(compacted(scheduled)):
        # A size that varies with a loop is a tile's.
        with contextlib.suppress(Undecidable):
            shapes[buffer] = shape_of(buffer, analysis.sizes)
    try:
        check_storage(shapes)
    except BadInput as error:
        raise InvalidHint(f"it stores too much: {error.cause}") from None


def _diversified(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Estimates are rough, so the first hints should differ from each other and not be neighbours."""
    waiting = sorted(candidates, key=lambda candidate: candidate.estimated_ms or 0)
    pool, rest = waiting[: 8 * _DIVERSIFIED], waiting[8 * _DIVERSIFIED :]
    traits = {id(c): [(field, str(value)) for field, value in c.hint.items()] for c in pool}
    weights = {name: rule.hint.sameness for name, rule in rules().items()}
    seen: Counter[tuple[str, str]] = Counter()

    def score(candidate: Candidate) -> float:
        weight = weights[candidate.hint["rule"]]
        sameness = sum(seen[trait] * weight.get(trait[0], 1) for trait in traits[id(candidate)])
        return math.log(candidate.estimated_ms or 1e-9) + _SAMENESS * sameness

    picked: list[Candidate] = []
    while pool and len(picked) < _DIVERSIFIED:
        picked.append(pool.pop(min(range(len(pool)), key=lambda position: score(pool[position]))))
        seen.update(traits[id(picked[-1])])
    return picked + pool + rest
