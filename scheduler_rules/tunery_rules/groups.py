"""Gives each group of a function a rule and a hint.

A group that is tuned apart is a function of its own, and the parts are joined. So any rule can take a group,
and needn't know of the others.
"""

import contextlib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import cachetools
from tvm.s_tir import Schedule, ScheduleError

from tunery_core.devices import Device
from tunery_core.ir import top_level
from tunery_rules.analysis.attention import attentions_of, whole_attention
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.sections import sections_of
from tunery_rules.hints import Hint, InvalidHint, NotApplicable, Rule, RuleSet
from tunery_rules.registry import RULE_SETS, rules

# Each of TVM's primitives takes time in proportion to the function, so a larger one is not tried beforehand.
_MOST_NESTS = 48


@dataclass(frozen=True, eq=False)
class Choice:
    rule: Rule[Any]
    # A group, or the whole function.
    scope: Analysis
    device: Device
    hint: Hint
    seconds: float

    def schedule(self) -> Schedule:
        try:
            return self.rule.schedule(self.scope, self.device, self.hint)
        except ScheduleError as error:
            primitive = str(error).partition("\n")[0].rpartition("primitive ")[2].rstrip(".")
            cause = " ".join(str(error).rpartition("Error message: ")[2].split())
            raise InvalidHint(f"TVM refuses {primitive}: {cause[:300]}") from None


class Groups:
    """A function's groups on one device, by their names, in the order in which they run."""

    def __init__(self, analysis: Analysis, device: Device) -> None:
        self._analysis, self._device, self._set = analysis, device, RULE_SETS[device.kind]
        sections = sections_of(analysis) if analysis.no_normal_form else [analysis]
        found = [g for s in sections for g in ([s] if s.no_normal_form else _partition(s, self._set) or [s])]
        self.named = {group.name: group for group in found} if len(found) > 1 else {}
        self._estimates = functools.cache(self._estimated)
        self._refusal = functools.cache(self._why_not)
        self._default = functools.cache(self._least)

    def main(self, rule: Rule[Any], taken: Collection[str] = ()) -> Analysis:
        """What a flat hint governs: the function, if no group is taken; else the costliest that it fits."""
        if (refusal := self._refusal(rule, self._analysis)) is None and not taken:
            return self._analysis
        reasons = {g: self._refusal(rule, g) for name, g in self.named.items() if name not in taken}
        if self.named and not reasons:
            raise NotApplicable("`groups` leaves no group for the hint's own fields")
        if not (fitting := [group for group, reason in reasons.items() if reason is None]):
            # An attention's own rules have nothing to say of its unfused parts.
            causes = [refusal] * bool(whole_attention(self._analysis)) + list(reasons.values())
            raise NotApplicable("; ".join(list(dict.fromkeys(filter(None, causes)))[:3]) or refusal)
        return max(fitting, key=lambda group: self.default(group).seconds if len(fitting) > 1 else 0)

    def applies(self, rule: Rule[Any], group: Analysis) -> bool:
        return rule.device_kind == self._device.kind and self._refusal(rule, group) is None

    def ranked(self, rule: Rule[Any], scope: Analysis, pack: bool) -> list[Choice]:
        """Raises NotApplicable, also where TVM can't follow the rule: so no trial is spent on that."""
        fitting, refusal = self._estimates(rule, scope, pack)
        ranked = sorted(fitting, key=lambda choice: (choice.seconds, choice.hint.model_dump_json()))
        for choice in ranked[:: max(1, len(ranked) // 3)]:
            try:
                if len(top_level(scope.func)) <= _MOST_NESTS:
                    self._set.checked(choice.schedule().mod["main"], self._device)
                return ranked
            except (InvalidHint, RuntimeError, ValueError) as error:
                refusal = str(error).strip().partition("\n")[0]
        raise NotApplicable(refusal)

    def default(self, group: Analysis, beside: Rule[Any] | None = None) -> Choice:
        """The least estimate, among the usual rules and the one that the main group has."""
        return self._default(
            group, tuple(dict.fromkeys([*self._set.defaults, *([beside.name] if beside else [])]))
        )

    def choices(
        self, rule: Rule[Any], hint: Hint, given: Mapping[str, tuple[Rule[Any], Hint]]
    ) -> list[Choice]:
        """Raises InvalidHint."""
        if unknown := [name for name in given if name not in self.named]:
            known = f"its groups are {', '.join(self.named)}" if self.named else "it is one group"
            raise InvalidHint(f"the function has no group {unknown[0][:80]}; {known}")
        try:
            main = self._chosen(rule, self.main(rule, given), hint)
        except NotApplicable as reason:
            raise InvalidHint(f"{rule.name} doesn't apply: {reason}") from None
        if main.scope is self._analysis:
            return [main]
        found = {main.scope.name: main}
        for name, (own_rule, own_hint) in given.items():
            try:
                found[name] = self._chosen(own_rule, self.named[name], own_hint)
            except (InvalidHint, NotApplicable) as reason:
                raise InvalidHint(f"{own_rule.name} for group {name}: {reason}") from None
        return [found.get(name) or self._beside(main, group) for name, group in self.named.items()]

    def _beside(self, main: Choice, group: Analysis) -> Choice:
        with contextlib.suppress(InvalidHint, NotApplicable):
            if self._set.alike(main.scope, group):
                return self._chosen(main.rule, group, main.hint)
        return self.default(group, main.rule)

    def _chosen(self, rule: Rule[Any], scope: Analysis, hint: Hint) -> Choice:
        if reason := self._refusal(rule, scope):
            raise NotApplicable(reason)
        return Choice(rule, scope, self._device, hint, rule.estimate(scope, self._device, hint))

    def _why_not(self, rule: Rule[Any], scope: Analysis) -> str | None:
        try:
            next(iter(rule.propose(scope, self._device)), None)
        except NotApplicable as reason:
            return str(reason) or "it gives no reason"
        return None

    def _estimated(self, rule: Rule[Any], scope: Analysis, pack: bool) -> tuple[list[Choice], str]:
        """Those that fit, and what to say if none does."""
        fitting, refusal = [], self._refusal(rule, scope)
        for hint in dict.fromkeys(() if refusal else rule.propose(scope, self._device)):
            try:
                fitting += [self._chosen(rule, scope, hint)] if pack or not hint.packs else []
            except InvalidHint as error:
                refusal = f"no hint fits: {error}"
        return fitting, refusal or "it proposes no hint"

    def _least(self, group: Analysis, names: tuple[str, ...]) -> Choice:
        fitting = (self._estimates(rules()[name], group, False)[0] for name in names)
        bests = (min(choices, key=lambda choice: choice.seconds) for choices in fitting if choices)
        for choice in sorted(bests, key=lambda choice: choice.seconds):
            with contextlib.suppress(InvalidHint, RuntimeError, ValueError):
                if len(top_level(group.func)) <= _MOST_NESTS:
                    choice.schedule()
                return choice
        return self.ranked(rules()[self._set.general], group, False)[0]


def _partition(analysis: Analysis, rule_set: RuleSet) -> list[Analysis]:
    """An attention is a group on every device. Where it is the whole function, its unfused parts are."""
    attentions = {attention.mixing: attention for attention in attentions_of(analysis)}
    if not attentions or whole_attention(analysis):
        return rule_set.groups(analysis)
    fused = {block for attention in attentions.values() for block in attention.blocks}
    runs: list[list[Operation]] = [[]]
    for block in analysis.blocks:
        if block in attentions:
            runs += [list(attentions[block].blocks), []]
        elif block not in fused:
            runs[-1].append(block)
    parts = [analysis.part(run) for run in runs if run]
    return [g for part in parts for g in ([part] if part.blocks[0] in fused else rule_set.groups(part))]


@cachetools.cached(cachetools.LRUCache(2), key=lambda analysis, device: (analysis, device.model_dump_json()))
def groups_of(analysis: Analysis, device: Device) -> Groups:
    return Groups(analysis, device)
