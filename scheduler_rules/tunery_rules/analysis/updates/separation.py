"""Proves that a loop's iterations touch different elements of what its nest writes.

It knows more than `dependence.py`, on which the reference relies: pairs such as `d` and `d + 32`, flat
indices such as `rows[t] * 64 + d`, and places that never meet.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tunery_core.ir import Access, accesses, constant, loads, same, scalars
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.loops import defined_in
from tunery_rules.analysis.polynomials import (
    Factor,
    Term,
    difference,
    number_of,
    term_of,
    terms_of,
)

_MOST_STEPS = 1 << 22


@dataclass(frozen=True)
class _Index:
    """`step` times the loop's variable, plus the `fixed` terms, plus those that vary in some other way."""

    step: list[Term]
    fixed: list[Term]
    # Each one's constant part, and how many values from 0 its other part takes, if that is known.
    varying: list[tuple[Term, Expr | None]]


def uses_of(nest: Stmt, private: Collection[Var]) -> dict[Var, list[Access]]:
    """The accesses to each buffer that it writes."""
    found = accesses(nest)
    written = dict.fromkeys(a.buffer for a in found if a.value is not None and a.buffer not in set(private))
    return {buffer: [a for a in found if a.buffer.same_as(buffer)] for buffer in written}


def is_independent(loop: Stmt, nest: Stmt, uses: Mapping[Var, list[Access]]) -> bool:
    """Two of its iterations share no element, whatever the other loops do. It counts from 0."""
    local = defined_in(nest)
    for found in uses.values():
        places: list[Access] = []
        for use in found:
            places += [use] * (not any(same(list(use.indices), list(x.indices)) for x in places))
        read = [[_read(index, loop.loop_var, local, use) for index in use.indices] for use in places]
        for a, b in itertools.combinations_with_replacement(read, 2):
            if not any(_separates(x, y, loop.extent) for x, y in zip(a, b, strict=True)):
                return False
    return True


def _read(index: Expr, var: Var, local: set[Var], use: Access) -> _Index:
    def varies(part: Expr | list[Expr]) -> bool:
        return bool(loads(part)) or not local.isdisjoint(scalars(part))

    counts = {x.var: x.extent for x in use.loops if constant(x.start) == 0 and not varies(x.extent)}
    found = _Index([], [], [])
    for term in terms_of(index):
        moving = [part for part in term.parts if varies(part)]
        rest = Term(term.scale, term.factors - Counter(map(Factor, moving)))
        if not moving:
            found.fixed.append(term)
        elif same(moving, [var]):
            found.step.append(rest)
        elif len(moving) == 1 and isinstance(part := moving[0], tirx.FloorMod):
            found.varying.append((rest, part.b if (constant(part.b) or 0) > 0 else None))
        else:
            found.varying.append((rest, next((n for x, n in counts.items() if same(moving, [x])), None)))
    return found


def _separates(a: _Index, b: _Index, extent: Expr) -> bool:
    """Can the two be equal only within one iteration?"""
    gap, varying = difference(a.fixed, b.fixed), a.varying + b.varying
    if not a.step and not b.step:
        return bool(number_of(gap)) and not varying
    if difference(a.step, b.step) or len(a.step) != 1:
        return False
    (step,), length = a.step, terms_of(extent)
    if number_of(a.step) == 1:
        # `d` beside `d + n`, and `row * n + d`.
        if not varying and not (difference(gap, length) and difference(difference([], gap), length)):
            return True
        if not gap and all(part.over(term_of(extent)) for part, _ in varying):
            return True
    if step.factors:
        # `i * n + d`.
        columns = (number_of([part]) == 1 and n is not None and term_of(n) == step for part, n in varying)
        return not gap and len(a.varying) == len(b.varying) == 1 and all(columns)
    return (offset := number_of(gap)) is not None and _never_meet(a, b, step.scale, offset, constant(extent))


def _never_meet(a: _Index, b: _Index, step: int, offset: int, count: int | None) -> bool:
    """What varies in small steps spans an interval. The rest moves by multiples of one period."""
    period, low, high = 0, offset, offset
    for sign, index in ((1, a), (-1, b)):
        for part, values in index.varying:
            known = None if values is None or part.factors else constant(values)
            if known is None or abs(part.scale) > abs(step):
                period = math.gcd(period, part.scale)
            else:
                reach = sign * part.scale * max(known - 1, 0)
                low, high = low + min(reach, 0), high + max(reach, 0)
    if not period:
        first, last = -(-low // abs(step)), high // abs(step)
        if count is not None:
            first, last = max(first, 1 - count), min(last, count - 1)
        return first > last or first == last == 0
    if count is None or count > _MOST_STEPS:
        return False
    moves = abs(step) * np.concatenate([np.arange(1 - count, 0), np.arange(1, count)])
    return not np.any((moves + high) // period * period >= moves + low)
