"""A thread's chunk of neighbouring columns, which it moves through registers in wide accesses."""

import functools
import math
from dataclasses import dataclass, field

from tvm import ir, tirx

from tunery_core.ir import (
    accesses,
    dtype_of,
    find,
    itemsize,
    loads,
    rewrite,
    same,
    scalars,
    sequence,
    sources,
    statements,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.loops import defined_in
from tunery_rules.analysis.polynomials import distance, step_of
from tunery_rules.analysis.updates.update import WIDEST_STEP
from tunery_rules.writing.code import VECTOR_BYTES, Code, alignment, integer
from tunery_rules.writing.columns import spread, with_arrays, with_own_names


@dataclass(eq=False)
class _Run:
    """Elements of one row: from `first` on, `step` for each lane. An access takes one offset in each step."""

    buffer: Var
    row: list[Expr]
    first: Expr
    step: int
    nodes: list[tuple[Expr | Stmt, int]] = field(default_factory=list)
    # The offsets that are always accessed, and those that are always stored.
    accessed: set[int] = field(default_factory=set)
    stored: set[int] = field(default_factory=set)


def add_chunk(code: Code, body: Stmt, column: Var | None, first: Expr, lanes: int) -> None:
    """The body, for `lanes` columns from `first` on."""
    lane = code.variable("lane", lanes)
    body = with_own_names(substitute(body, {} if column is None else {column: first + lane}))
    body = with_arrays(body, lane, lambda name, dtype: code.array(f"{name}_", lanes, dtype))
    if lanes > 1:
        body = rewrite(body, (tirx.LT, tirx.LE, tirx.GT, tirx.GE), functools.partial(_simplified, code, lane))
    for step in statements(spread(body, lane, functools.partial(_in_registers, code, lane, lanes))):
        code.add(step)


def _simplified(code: Code, lane: Var, test: Expr) -> Expr:
    """Such as `chunk * 8 + lane < 64`, which all lanes answer alike."""
    is_plain = dtype_of(test.a) == "int32" and not loads(test) and lane in set(scalars(test))
    return code.simplify(test) if is_plain else test


def _in_registers(code: Code, lane: Var, lanes: int, body: Stmt) -> Stmt:
    own, runs = Code({}), _runs(code, body, lane, lanes)
    arrays = [code.array(f"{run.buffer.name}_", run.step * lanes, dtype_of(run.buffer)) for run in runs]

    def cell(node: Expr | Stmt) -> Expr | None:
        for run, array in zip(runs, arrays, strict=True):
            for known, offset in run.nodes:
                if same(_place(node), _place(known)):
                    return array[lane * run.step + offset]
        return None

    def stored(store: Stmt) -> Stmt:
        return (
            store
            if (held := cell(store)) is None
            else tirx.BufferStore(held.source, store.value, held.indices)
        )

    def copy(run: _Run, array: Var, outwards: bool) -> None:
        width = _width(run, lanes)
        with own.unrolled("part", run.step * lanes // width) as part, own.vectorized(width) as word:
            at, place = part * width + word, [*run.row, run.first + part * width + word]
            if outwards:
                own.store(run.buffer, place, array[at])
            else:
                own.store(array, at, tirx.BufferLoad(run.buffer, place))

    for run, array in zip(runs, arrays, strict=True):
        if len(run.stored) < run.step or any(isinstance(node, ir.TensorLoad) for node, _ in run.nodes):
            copy(run, array, outwards=False)
    body = rewrite(body, tirx.BufferStore, stored)
    body = rewrite(body, ir.TensorLoad, lambda load: load if (held := cell(load)) is None else held)
    with own.unrolled("lane", lanes) as number:
        own.add(substitute(body, {lane: number}))
    for run, array in zip(runs, arrays, strict=True):
        if any(isinstance(node, tirx.BufferStore) for node, _ in run.nodes):
            copy(run, array, outwards=True)
    return sequence(statements(own.kernel()))


def _buffer(node: Expr | Stmt) -> Var:
    return node.source if isinstance(node, ir.TensorLoad) else node.buffer


def _place(node: Expr | Stmt) -> list[Expr]:
    return [_buffer(node), *node.indices]


def _width(run: _Run, lanes: int) -> int:
    rows = alignment(run.buffer.shape[-1]) if run.row else 0
    widest = 1 if dtype_of(run.buffer) == "bool" else VECTOR_BYTES // itemsize(run.buffer)
    return math.gcd(run.step * lanes, alignment(run.first), rows, widest)


def _runs(code: Code, body: Stmt, lane: Var, lanes: int) -> list[_Run]:
    """Those that are safe to move whole, ahead of the body or after it, and that gain by it."""
    certain = [use for use in accesses(body) if not use.guards and not use.loops]
    unknown, written = defined_in(body), stored_in(body)
    runs: list[_Run] = []
    left: set[Var] = set()
    for node in find(body, (ir.TensorLoad, tirx.BufferStore)):
        buffer, indices = _buffer(node), list(node.indices)
        step = step_of(indices[-1], lane) if indices and buffer.scope() == "global" else None
        fixed = unknown.isdisjoint(scalars(indices)) and written.isdisjoint(sources(indices))
        if not step or not 0 < step <= WIDEST_STEP or not fixed or lane in set(scalars(indices[:-1])):
            left.add(buffer)
            continue
        start = substitute(indices[-1], {lane: integer(0)})
        # An index from data is checked as it stands, so it can't be respelled.
        offsets = (n for n in range(step) if not loads(start) and alignment(start - n) % step == 0)
        offset = next(offsets, 0)
        first = code.simplify(start - offset) if offset else start
        alike = (r for r in runs if r.buffer.same_as(buffer) and r.step == step and same(r.row, indices[:-1]))
        if (run := next((r for r in alike if distance(r.first, first) == 0), None)) is None:
            runs.append(run := _Run(buffer, indices[:-1], first, step))
        run.nodes.append((node, offset))
        for use in (use for use in certain if same([use.buffer, *use.indices], _place(node))):
            run.accessed.add(offset)
            run.stored |= {offset} if use.value is not None else set()
    gaining = [r for r in runs if len(r.accessed) == r.step and _width(r, lanes) > 1 and not loads(r.first)]
    # What is written must have one home: all of its accesses in registers, and none of them in two arrays.
    left |= {run.buffer for run in runs if run not in gaining}
    left |= {a.buffer for a in runs for b in runs if a is not b and _may_overlap(a, b, lanes)}
    return [run for run in gaining if run.buffer not in left & written]


def _may_overlap(a: _Run, b: _Run, lanes: int) -> bool:
    if not a.buffer.same_as(b.buffer) or any(map(distance, a.row, b.row)):
        return False
    return abs(distance(a.first, b.first) or 0) < max(a.step, b.step) * lanes
