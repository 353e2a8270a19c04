"""Lets a product's rule take a gated product: in one kernel where the hint fits that, and else in two.

In one kernel, the columns of a hint's tiles count both sums: the first half is of one `b`, and the second
half of the other. So a hint takes the same registers and shared memory either way.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import cachetools

from tunery_core.devices import Device
from tunery_core.nodes import Stmt, Var
from tunery_rules.cuda.hints import stage_rule
from tunery_rules.cuda.stages import Stage
from tunery_rules.hints import InvalidHint, Rule, RuleHint


def product_rule(
    name: str,
    kind: type[RuleHint],
    propose: Callable[[Stage, Device], Iterable[RuleHint]],
    estimate: Callable[[Stage, Device, RuleHint], float],
    kernels: Callable[[Stage, Device, RuleHint, dict[Var, Var]], list[Stmt]],
    packed: Callable[[Stage, Device, RuleHint], list[Var]] = lambda *_: [],
) -> Rule[RuleHint]:
    """As `stage_rule`. For a gated stage, `estimate` refuses a hint that one kernel can't follow."""
    Part = tuple[Stage, Any, float]

    def fitting(stage: Stage, device: Device, hints: Iterable[RuleHint]) -> Iterable[Part]:
        for hint in hints:
            with contextlib.suppress(InvalidHint):
                yield stage, hint, estimate(stage, device, hint)

    @cachetools.cached(cachetools.LRUCache(8), key=lambda stage, device: (stage, device.model_dump_json()))
    def first_pick(stage: Stage, device: Device) -> Part | None:
        plain = (hint for hint in propose(stage, device) if not hint.packs)
        return min(fitting(stage, device, plain), key=lambda part: part[2], default=None)

    def parts(stage: Stage, device: Device, hint: RuleHint) -> list[Part]:
        if not stage.is_gated:
            return [(stage, hint, estimate(stage, device, hint))]
        if fused := list(fitting(stage, device, [hint])):
            return fused
        # A hint may fit only one of the two, as when only that one's weight can be packed.
        own = {part[0]: part for half in stage.apart for part in fitting(half, device, [hint])}
        found = (own.get(half) or (first_pick(half, device) if own else None) for half in stage.apart)
        pairs = zip(stage.apart, found, strict=True)
        return [part or (half, hint, estimate(half, device, hint)) for half, part in pairs]

    def all_hints(stage: Stage, device: Device) -> Iterable[RuleHint]:
        stages = (stage, *stage.apart) if stage.is_gated else (stage,)
        return itertools.chain.from_iterable(propose(own, device) for own in stages)

    def all_packed(stage: Stage, device: Device, hint: RuleHint) -> list[Var]:
        return [param for own, how, _ in parts(stage, device, hint) for param in packed(own, device, how)]

    def all_kernels(stage: Stage, device: Device, hint: RuleHint, views: dict[Var, Var]) -> list[Stmt]:
        packers, others = list[Stmt](), list[Stmt]()
        for own, how, _ in parts(stage, device, hint):
            found, count = kernels(own, device, how, views), len(packed(own, device, how))
            packers += found[:count]
            others += found[count:]
        return packers + others

    def seconds(stage: Stage, device: Device, hint: RuleHint) -> float:
        return sum(part[2] for part in parts(stage, device, hint))

    return stage_rule(name, kind, all_hints, seconds, all_kernels, all_packed)
