"""The sizes for which a result is valid: its function stays in bounds, and its schedule within 32 bits.

They are derived from the workload's script, and not stored, so results of earlier releases need no migration.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from tunery_backends.guard.arguments import all_in_turn, size_places
from tunery_core.bounds.claims import Claim, claims_of
from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.integers import (
    COMPARISONS,
    DIVISIONS,
    INT32_MAX,
    INT32_MIN,
    Span,
    Widener,
    int64,
    span_of,
    steps_fit,
)
from tunery_core.bounds.stops import MOST_NUMBERS, in_turn, raising, when
from tunery_core.evaluate import evaluate
from tunery_core.ir import accesses, buffers, dtype_of, find, is_float, same, scalars, substitute
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_rules.passes.compaction import compacted

_ANY = -(2**63) + 2, 2**63 - 2
# TVM simplifies each condition in the light of all those around it, which takes long if they are many.
_NESTED = 8


class Sizes:
    """`func` is the workload's own function, and no dimension is below `least`.

    The statements use `widen`'s variables for its sizes.
    """

    def __init__(self, func: PrimFunc, widen: Widener, least: int = 1) -> None:
        self._func, self._widen, self._flow = func, widen, DataFlow(func)
        self._places = {widen(symbol): place for symbol, place in size_places(func.params).items()}
        self._bounds = {
            widen(symbol): (least if axis is not None else INT32_MIN, INT32_MAX)
            if dtype_of(symbol) == "int32"
            else _ANY
            for symbol, (_, axis) in size_places(func.params).items()
        }

    def lengths_not_negative(self) -> list[Stmt]:
        lengths = [loop.extent for loop in find(self._func.body, tirx.For)]
        lengths += [extent for buffer in buffers(self._func) for extent in buffer.shape]
        return [
            when(test, self._refusal(test, "a length would be negative")) for test in self._below(0, lengths)
        ]

    def any_zero(self, lengths: Sequence[Expr]) -> Expr:
        return functools.reduce(tirx.Or, self._below(1, list(lengths)), tirx.const(False, "bool"))

    def nothing_to_do(self) -> Expr:
        """Is every store inside an empty loop? A schedule may then have no grid to launch."""
        # A set's order would follow addresses, and so would the library's bytes.
        nests = dict.fromkeys(a.loops for a in accesses(self._func.body) if a.value is not None)
        return all_in_turn([self.any_zero([loop.extent for loop in nest]) for nest in nests])

    def divisors_not_zero(self) -> list[Stmt]:
        """Those of conditions, which a schedule may work out anywhere. The kernel checks those of values."""
        tests = [guard for access in accesses(self._func.body) for guard in access.guards]
        divisors = [node.b for node in find(tests, DIVISIONS) if not is_float(dtype_of(node))]
        zeros = self._below(1, [tirx.Max(divisor, -divisor) for divisor in divisors])
        return [when(zero, self._refusal(zero, "a condition would divide by zero")) for zero in zeros]

    def in_bounds(self) -> list[Stmt]:
        steps, seen = [], list[Claim]()
        for claim in claims_of(self._func, self._widen, self._flow):
            if not any(same(claim.parts, other.parts) for other in seen):
                seen.append(claim)
                steps += self._test(claim)
        return steps

    def within_32_bits(self, scheduled: PrimFunc, tuned: Sequence[int]) -> list[Stmt]:
        """What overflows even at the `tuned` sizes has passed the checks so, and is left alone."""
        if not self._places:
            return []
        widen, named = Widener(), {size.name: size for size in self._places}
        widen.variables |= {var: named[var.name] for var in size_places(scheduled.params)}
        at_tuned, conditions = dict(zip(self._places, tuned, strict=True)), list[Expr]()
        spans = _spans_that_must_fit(compacted(scheduled), widen, self._bounds)
        for condition in _distinct(step for span in spans for step in steps_fit(span)):
            if scalars(condition) and evaluate(condition, at_tuned):
                conditions.append(condition)
        too_large = "the kernel's loops, indices or intermediate buffers would pass 2^31 - 1"
        groups = (conditions[at : at + _NESTED] for at in range(0, len(conditions), _NESTED))
        return [
            when(tirx.Not(all_in_turn(group)), self._refusal(list(self._places), too_large))
            for group in groups
        ]

    def _below(self, least: int, lengths: list[Expr]) -> list[Expr]:
        """For each distinct length that sizes alone decide, whether it is below `least`."""
        wide = {
            str(w): w for w in (self._widen(n) for n in lengths if scalars(n) and not self._flow.is_data(n))
        }
        fixed = [length for length in wide.values() if set(scalars(length)) <= set(self._places)]
        computable = map(self._widen.computable, fixed)
        return [all_in_turn([*steps_fit([length]), length < least]) for length in computable]

    def _test(self, claim: Claim) -> list[Stmt]:
        """Nothing if it holds at every size. Else it tests the sizes and, if that fails, each point."""
        sufficient = claim.sufficient(self._bounds)
        used = scalars([self._widen.computable(part) for part in claim.parts])
        sizes = [size for size in self._places if size in set(used)]
        if sufficient and not scalars(sufficient) and all(evaluate(c, {}) for c in sufficient):
            return []
        if (claim.fault != "overflow" or not sufficient) and claim.is_proved(self._bounds):
            return []
        value, low, high = map(self._widen.computable, (claim.value, *claim.ends))
        outside = all_in_turn(
            [*map(self._widen.computable, claim.guards), tirx.Or(value < low, value > high)]
        )
        search = when(outside, self._refusal(sizes, self._what_happens(claim)))
        for loop in reversed(claim.loops):
            start, extent = map(self._widen.computable, (loop.start, loop.extent))
            step = tirx.Var("step", "int64")
            search = tirx.For(
                step, int64(0), extent, tirx.ForKind.SERIAL, substitute(search, {loop.var: start + step})
            )
        once = self._unless_remembered(sizes, search) if claim.loops else search
        return [when(tirx.Not(all_in_turn(sufficient)), once) if sufficient else once]

    def _unless_remembered(self, sizes: list[Var], search: Stmt) -> Stmt:
        """The sizes that passed last are kept in one word, which threads can share without a lock."""
        if len(sizes) > 2 or any(self._bounds[size][1] > INT32_MAX for size in sizes):
            return search
        # The word begins as 0, so the one call whose sizes give that is searched every time.
        word = functools.reduce(
            lambda word, size: word << 32 | (size - INT32_MIN).astype("uint64"),
            sizes,
            tirx.const(1, "uint64"),
        )
        kept = tirx.decl_buffer([1], "uint64", "kept")
        address = tirx.call_intrin(kept.data.ty, "tirx.tvm_static_handle")
        known = tirx.And(kept[0] == word, word != tirx.const(0, "uint64"))
        return in_turn(
            tirx.DeclBuffer(kept, data=address),
            when(tirx.Not(known), search, tirx.BufferStore(kept, word, [0])),
        )

    def _what_happens(self, claim: Claim) -> str:
        buffer, params = claim.access.buffer, {param: n for n, param in enumerate(self._func.params)}
        name = f"argument {params[buffer]}" if buffer in params else "an intermediate buffer"
        if claim.fault == "index":
            deed = "read" if claim.access.value is None else "written"
            return f"{name} would be {deed} out of bounds on axis {claim.axis}"
        return f"an index of {name} would " + (
            "divide by zero" if claim.fault == "division" else "overflow int32"
        )

    def _refusal(self, cause: Any, outcome: str) -> Stmt:
        """It names the sizes that `cause` uses."""
        sizes = [size for size in self._places if size in set(scalars(cause))]
        told = [
            f"argument {position} " + ("is %lld" if axis is None else f"has %lld on axis {axis}")
            for position, axis in (self._places[size] for size in sizes[:MOST_NUMBERS])
        ]
        return raising("ValueError", " and ".join(told) + ": " * bool(told) + outcome, *sizes[:MOST_NUMBERS])


def _spans_that_must_fit(func: PrimFunc, widen: Widener, sizes: dict[Var, tuple[int, int]]) -> Iterator[Span]:
    """Of buffers' sizes, of loops, and of what is compared or divided. Sums within an index may wrap."""
    loops, flow = find(func.body, tirx.For), DataFlow(func)
    spans = {
        widen(loop.loop_var): (widen(loop.min), widen(loop.min) + widen(loop.extent) - 1) for loop in loops
    }
    for realize in find(func.body, s_tir.SBlockRealize):
        for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
            spans[widen(axis.var)] = (widen(value),) * 2
    for loop in loops:
        widen.exact(loop.extent)
    for node in find(func.body, (*COMPARISONS, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)):
        if dtype_of(node.a) == "int32" and not flow.is_data(node):
            widen(node)
    counts = [math.prod(map(widen, buffer.shape), start=int64(1)) for buffer in buffers(func)]
    for value in _distinct([*counts, *widen.operands]):
        if not isinstance(value, ir.Var) and (span := span_of(value, spans, sizes)):
            yield span


def _distinct(values: Iterable[Expr]) -> Iterator[Expr]:
    seen: dict[int, list[Expr]] = {}
    for value in values:
        alike = seen.setdefault(tvm_ffi.structural_hash(value), [])
        if not any(tvm_ffi.structural_equal(value, other) for other in alike):
            alike.append(value)
            yield value
