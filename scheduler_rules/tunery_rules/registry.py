"""The rules: Tunery's own, and those that other packages register in the entry-point group `tunery.rules`."""

import functools
import math
import re
import traceback
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tunery_core.errors import Error, summarize
from tunery_core.plans import RuleInfo
from tunery_core.plugins import rule_entry_points
from tunery_rules import BUILT_IN
from tunery_rules.cpu import rules as cpu
from tunery_rules.cuda import rules as cuda
from tunery_rules.hints import InvalidHint, NotApplicable, Rule

RULE_SETS = {"cpu": cpu.RULE_SET, "cuda": cuda.RULE_SET}


@functools.cache
def rules() -> dict[str, Rule[Any]]:
    """By name. Raises Error for a package whose rule can't be used, rather than search without it."""
    found = {
        name: replace(resolve_name(f"tunery_rules.{at}"), version=v) for name, (at, v) in BUILT_IN.items()
    }
    found |= {name: _as_written(found[name]) for name in (own.general for own in RULE_SETS.values())}
    for point, package in rule_entry_points().items():
        try:
            _check(rule := point.load(), taken=found)
        except Exception as error:
            whose = f"the rule {point.value} of the package {package}"
            raise Error(f"{whose} can't be used: {error}; mend or uninstall it") from None
        found[rule.name] = _guarded(rule)
    return found


def described() -> list[RuleInfo]:
    found, packages = rules().values(), {point.load().name: p for point, p in rule_entry_points().items()}
    about = ((rule, packages.get(rule.name, "tunery"), list(rule.hint.model_fields)) for rule in found)
    return [
        RuleInfo(name=r.name, backend=r.device_kind, package=p, version=r.version, fields=f)
        for r, p, f in about
    ]


def _check(rule: object, taken: Collection[str]) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"it is a {type(rule).__name__}, and not a Rule")
    if rule.name in taken or not re.fullmatch(r"\w{1,64}", rule.name, re.ASCII):
        raise ValueError(f"its name {rule.name!r} is taken, or is more than 64 letters, digits and _")
    if rule.device_kind not in RULE_SETS:
        raise ValueError(f"its device {rule.device_kind!r} is none of {', '.join(RULE_SETS)}")
    if (
        type(rule.version) is not int
        or not 0 <= rule.version < 2**31
        or {"rule", "groups"} & set(rule.hint.model_fields)
    ):
        raise ValueError("its version must be an int from 0, and no field of its hint `rule` or `groups`")


def _as_written(rule: Rule[Any]) -> Rule[Any]:
    """A general rule schedules the reference, which must owe nothing to the flattening that it checks."""

    def unflattened(step: Callable[..., Any]) -> Callable[..., Any]:
        return lambda analysis, *others: step(analysis.as_written, *others)

    propose, estimate = unflattened(rule.propose), unflattened(rule.estimate)
    return replace(rule, propose=propose, estimate=estimate, schedule=unflattened(rule.schedule))


def _place(error: Exception, rule: Rule[Any]) -> str:
    """The last line of the rule's own files that led to the error."""
    modules = {getattr(step, "__module__", None) for step in (rule.propose, rule.estimate, rule.schedule)}
    own = [
        f" at line {line} of {Path(frame.f_code.co_filename).name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in modules
    ]
    return own[-1] if own else ""


def _guarded(rule: Rule[Any]) -> Rule[Any]:
    """Another package's fault is its own refusal, and spoils no other rule's search."""

    def refusing(refusal: type[Error], step: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            try:
                return step(*arguments)
            except refusal:
                raise
            except Exception as error:
                raise refusal(f"{rule.name} failed{_place(error, rule)}: {summarize(error)}") from None

        return guarded

    def estimate(*arguments: Any) -> float:
        if not 0 < (seconds := rule.estimate(*arguments)) < math.inf:
            raise ValueError(f"its estimate is {seconds} s")
        return seconds

    propose = refusing(NotApplicable, lambda *of: [rule.hint.model_validate(x) for x in rule.propose(*of)])
    schedule = refusing(InvalidHint, rule.schedule)
    return replace(rule, propose=propose, estimate=refusing(InvalidHint, estimate), schedule=schedule)
