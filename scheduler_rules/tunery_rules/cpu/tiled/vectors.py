"""Loops of vectors: their ragged ends, the edges of a padding, and squares transposed in registers."""

import itertools
from collections.abc import Callable, Iterator

from tvm import ir, sym, tirx

from tunery_core.ir import (
    Nodes,
    call_name,
    constant,
    dtype_of,
    find,
    loads,
    replaced,
    rewrite,
    same,
    scalars,
    slope,
    substitute,
)
from tunery_core.nodes import Expr, Var
from tunery_rules.writing.code import Code, integer

_INEQUALITIES = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_WIDEST_STRIDE = 4


def pieces(code: Code, length: Expr | int, width: int) -> Iterator[tuple[Expr, int]]:
    """The start and lanes of whole vectors, then of a narrower one. A symbolic end goes one by one."""
    length = code.simplify(integer(length))
    whole, rest = code.simplify(length // width), code.simplify(length % width)
    if constant(whole) != 0:
        with code.loop("piece", whole) as piece:
            yield piece * width, width
    if (lanes := constant(rest)) is None:
        with code.loop("rest", rest) as place:
            yield whole * width + place, 1
    elif lanes:
        yield whole * width, lanes


def along(code: Code, length: Expr | int, width: int) -> Iterator[Expr]:
    """Every place in `range(length)`, in vectors."""
    for start, lanes in pieces(code, length, width):
        with code.vectorized(lanes) as lane:
            yield start + lane


def copy_row(code: Code, value: Expr, place: Var, length: Expr, width: int, to: Var, at: Expr) -> None:
    """`to[at + place] = value` for each place; where the length is known, without a test in any vector."""
    known = constant(length)
    for first, last, formula in stretches(value, place, known) if known else [(0, length, value)]:
        for start, lanes in pieces(code, last - first, width):
            lane_of = _without_strides(code, formula, place, first + start, lanes)
            with code.vectorized(lanes) as lane:
                code.store(to, at + first + start + lane, lane_of(lane))


def transpose(code: Code, square: Var, side: int) -> None:
    """In place. Each round swaps one bit of the row's number with that bit of the lane's."""
    pair = code.array("pair", 2 * side, dtype_of(square))

    def row(buffer: Var, number: Expr | int) -> list[Expr]:
        return [tirx.Ramp(integer(number) * side, 1, side)]

    for bit in (1 << power for power in range(side.bit_length() - 1)):
        with code.unrolled("swap", side // 2) as swap:
            upper = swap // bit * 2 * bit + swap % bit
            rows = [upper, upper + bit]
            code.store(pair, row(pair, 0), tirx.BufferLoad(square, row(square, rows[0])))
            code.store(pair, row(pair, 1), tirx.BufferLoad(square, row(square, rows[1])))
            both = [tirx.BufferLoad(pair, row(pair, half)) for half in (0, 1)]
            for half, number in enumerate(rows):
                picks = [bool(lane & bit) * side + (lane & ~bit) + half * bit for lane in range(side)]
                code.store(square, row(square, number), tirx.Shuffle(both, picks))


def stretches(value: Nodes, place: Var, length: int) -> Iterator[tuple[int, int, Nodes]]:
    """Cuts the row wherever a test of the place alone changes, and decides those tests."""
    analyzer = sym.Analyzer()
    tests = (test for test in find(value, _INEQUALITIES) if not loads(test) and "int" in dtype_of(test.a))
    cuts, linear = {0, length}, []
    for test in (test for test in tests if same(scalars(test), [place])):
        line = [constant(x) for x in sym.detect_linear_equation(test.a - test.b, [place])]
        if len(line) == 2 and line[0] and line[1] is not None:
            cuts |= {min(max(-line[1] // line[0] + step, 0), length) for step in (0, 1)}
            linear.append(test)

    def outcomes(at: int) -> list[bool]:
        return [bool(analyzer.simplify(substitute(test, {place: integer(at)})).value) for test in linear]

    for outcome, group in itertools.groupby(itertools.pairwise(sorted(cuts)), lambda ends: outcomes(ends[0])):
        ends = list(group)
        yield ends[0][0], ends[-1][1], _decided(value, list(zip(linear, outcome, strict=True)))


def _decided(value: Nodes, outcomes: list[tuple[Expr, bool]]) -> Nodes:
    def known(test: Expr) -> Expr:
        return next((tirx.const(holds) for other, holds in outcomes if same(other, test)), test)

    def chosen(call: Expr) -> Expr:
        if call_name(call) != "if_then_else" or loads(call.args[0]):
            return call
        return tirx.if_then_else(sym.Analyzer().simplify(call.args[0]), *call.args[1:])

    return rewrite(rewrite(value, _INEQUALITIES, known), ir.Call, chosen)


def _without_strides(code: Code, value: Expr, place: Var, start: Expr, lanes: int) -> Callable[[Expr], Expr]:
    """A strided load becomes whole vectors in a small array, from which LLVM picks by shuffles."""
    guards = []
    inner = value
    while call_name(inner) == "if_then_else" and place not in set(scalars(inner.args[0])):
        guards.append(inner.args[0])
        inner = inner.args[1]
    load = inner.value if isinstance(inner, tirx.Cast) else inner
    *outer, last = list(load.indices) if isinstance(load, ir.TensorLoad) and load.indices else [integer(0)]
    stride = None if loads([*outer, last]) or place in set(scalars(outer)) else slope(last, place)
    if not stride or not 1 < stride <= _WIDEST_STRIDE or lanes == 1:
        return lambda lane: substitute(value, {place: start + lane})
    span = stride * (lanes - 1) + 1
    near = code.array("near", span, dtype_of(load))
    first = substitute(last, {place: start})
    with code.when(*guards):
        # The last vector overlaps the one before, since it may not reach past the last element.
        for offset in (min(offset, span - lanes) for offset in range(0, span, lanes)):
            with code.vectorized(lanes) as lane:
                code.store(near, offset + lane, load.source[*outer, first + offset + lane])

    def picked(lane: Expr) -> Expr:
        return substitute(replaced(value, load, near[stride * lane]), {place: start + lane})

    return picked
