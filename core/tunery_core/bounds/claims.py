"""What must hold for the accesses whose indices depend on sizes alone. A read and a call test the same."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tvm import ir, tirx

from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.integers import (
    DIVISIONS,
    INT32_MAX,
    INT32_MIN,
    Span,
    Widener,
    int64,
    proves,
    span_of,
    steps_fit,
)
from tunery_core.evaluate import evaluate
from tunery_core.ir import Access, Loop, accesses, call_name, find, is_constant, same, scalars, substitute
from tunery_core.nodes import Expr, PrimFunc, Var

# The least and the greatest value of each size.
SizeBounds = Mapping[Var, tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Claim:
    """That `value` lies within `ends` at every point of `loops` where the `guards` hold. All is in int64.

    `fault` is "index", or else what would spoil the index: "overflow" or "division".
    """

    access: Access
    axis: int
    fault: str
    value: Expr
    ends: Span
    loops: tuple[Loop, ...]
    guards: tuple[Expr, ...]

    @property
    def parts(self) -> list[Expr]:
        ranges = [end for loop in self.loops for end in (loop.start, loop.extent)]
        return [self.value, *self.ends, *ranges, *self.guards]

    @property
    def spans(self) -> dict[Var, Span]:
        return {loop.var: (loop.start, loop.start + loop.extent - 1) for loop in self.loops}

    def at(self, sizes: Mapping[Var, Expr]) -> "Claim":
        loops = tuple(Loop(loop.var, *substitute([loop.start, loop.extent], sizes)) for loop in self.loops)
        value, low, high, *guards = substitute([self.value, *self.ends, *self.guards], sizes)
        return Claim(self.access, self.axis, self.fault, value, (low, high), loops, tuple(guards))

    def is_proved(self, sizes: SizeBounds) -> bool:
        facts = [fact for var, (low, high) in self.spans.items() for fact in (var >= low, var <= high)]
        goals = self.value >= self.ends[0], self.value <= self.ends[1]
        return all(proves(goal, [*facts, *self.guards], sizes) for goal in goals)

    def always_holds(self, sizes: SizeBounds) -> bool:
        """By its ends, which is quick, or else by a proof."""
        conditions = self.sufficient(sizes)
        plain = conditions and not scalars(conditions) and all(evaluate(c, {}) for c in conditions)
        return bool(plain) or self.is_proved(sizes)

    def sufficient(self, sizes: SizeBounds) -> list[Expr] | None:
        """Conditions on the sizes, to be tested in turn, that imply the claim."""
        if (span := span_of(self.value, self.spans, sizes)) is None:
            return None
        return [*steps_fit(span), span[0] >= self.ends[0], span[1] <= self.ends[1]]


def claims_of(func: PrimFunc, widen: Widener, flow: DataFlow) -> list[Claim]:
    """A guard that depends on data is taken to hold."""
    found, seen = list[Claim](), set()
    for access in accesses(func.body):
        for axis, (index, size) in enumerate(zip(access.indices, access.buffer.shape, strict=True)):
            if (key := (index, size, access.guards)) not in seen and not _plainly_inside(access, axis):
                seen.add(key)
                found += claims_on(access, axis, widen, flow)
    return found


def loops_of(access: Access, parts: list[Expr]) -> list[Loop]:
    """The loops that bear on these expressions, by themselves or through another loop's range."""
    needed = set(scalars(parts))
    for loop in reversed(access.loops):
        needed.update(scalars([loop.start, loop.extent]) if loop.var in needed else ())
    return [loop for loop in access.loops if loop.var in needed]


def _plainly_inside(access: Access, axis: int) -> bool:
    index, size = access.indices[axis], access.buffer.shape[axis]
    if isinstance(index, tirx.IntImm) and isinstance(size, tirx.IntImm):
        return bool(0 <= index.value < size.value)
    return isinstance(index, ir.Var) and any(
        loop.var.same_as(index) and is_constant(loop.start, 0) and same(loop.extent, size)
        for loop in access.loops
    )


def _facts(guard: Expr, holds: bool = True) -> list[Expr]:
    """What is known where it holds, or doesn't. Only those that sizes decide are safe to work out apart."""
    if isinstance(guard, tirx.Not):
        return _facts(guard.a, not holds)
    if isinstance(guard, tirx.And if holds else tirx.Or):
        return _facts(guard.a, holds) + _facts(guard.b, holds)
    if call_name(guard) == "if_then_else" and is_constant(guard.args[2 if holds else 1], int(not holds)):
        return _facts(guard.args[0], holds) + _facts(guard.args[1 if holds else 2], holds)
    return [guard if holds else tirx.Not(guard)]


def claims_on(access: Access, axis: int, widen: Widener, flow: DataFlow) -> Iterator[Claim]:
    index = access.indices[axis]
    if _plainly_inside(access, axis) or flow.is_data(index):
        return
    tests = [part for guard in access.guards for part in _facts(guard) if not flow.is_data(part)]
    own = loops_of(access, [index, *tests])
    widen.operands = []
    loops = tuple(Loop(widen(loop.var), widen.exact(loop.start), widen.exact(loop.extent)) for loop in own)
    guards = tuple(map(widen, tests))
    value, last = widen(index), widen(access.buffer.shape[axis]) - 1
    claim = functools.partial(Claim, access, axis)

    def loops_for(part: Expr) -> tuple[Loop, ...]:
        """One that is part of a loop's range is worked out before that loop."""
        used = set(scalars(widen.computable(part)))
        return loops[: max((n + 1 for n, loop in enumerate(loops) if loop.var in used), default=0)]

    for operand in widen.operands:
        yield claim("overflow", operand, (int64(INT32_MIN), int64(INT32_MAX)), loops_for(operand), ())
    for division in find([value, [[loop.start, loop.extent] for loop in loops]], DIVISIONS):
        if not isinstance(division.b, tirx.IntImm):
            size = tirx.Max(division.b, -division.b)
            yield claim("division", size, (int64(1), int64(2**62)), loops, guards)
    yield claim("index", value, (int64(0), last), loops, guards)
