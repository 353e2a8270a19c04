"""Recognises a running sum, product or extreme, by what a step does to the value that it carries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, sym, tirx

from tunery_core.evaluate import Undecidable
from tunery_core.extremes import choice_of, is_nan
from tunery_core.halves import HALVES
from tunery_core.ir import (
    accesses,
    call_name,
    dtype_of,
    find,
    is_float,
    loads,
    replaced,
    rewrite,
    same,
    scalars,
    sequence,
    slope,
    sources,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import distinct, remembered
from tunery_rules.analysis.polynomials import are_equal
from tunery_rules.analysis.rows import Rows, Unrecognised, analyzer_of, rows_of, steps_of

_TESTS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_ON_BOOLS = {tirx.Or: tirx.BitwiseOr, tirx.And: tirx.BitwiseAnd, tirx.NE: tirx.BitwiseXor}
_OPERATORS = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min, tirx.BitwiseOr, tirx.BitwiseAnd, tirx.BitwiseXor)
_MOST_NODES = 2000


@dataclass(frozen=True, eq=False)
class Scan:
    """A row is `head`; for each `step`, `after = before <operator> term` and `stores`; and `tail`."""

    rows: Rows
    head: Stmt
    # The first `before`, once `head` has run.
    start: Expr
    step: Var
    # It may be negative.
    length: Expr
    operator: Any
    term: Expr
    before: Var
    after: Var
    stores: tuple[Stmt, ...]
    # It expects the last `after` in `before`.
    tail: Stmt | None
    # How many elements of the row lie ahead of the first step's.
    lead: int

    @property
    def dtype(self) -> str:
        """Of the accumulator. Narrow integers wrap alike in a wider one."""
        own = dtype_of(self.before)
        return "float32" if own in HALVES else own if own.endswith(("32", "64")) else "int32"

    @property
    def may_regroup(self) -> bool:
        """The factors after a 0 may overflow among themselves, and would make a NaN of it."""
        return not (self.operator is tirx.Mul and is_float(self.dtype))

    @property
    def stride(self) -> int:
        return self.rows.stride([self.term, *self.stores], self.step)

    @property
    def identity(self) -> Expr:
        if self.operator in (tirx.Max, tirx.Min):
            return extreme(self.dtype, greatest=self.operator is tirx.Min)
        if self.operator is tirx.BitwiseAnd:
            return extreme(self.dtype, greatest=True) if self.dtype[0] == "u" else tirx.const(-1, self.dtype)
        if self.operator is tirx.Add and is_float(self.dtype):
            # To add +0 would turn -0 into +0.
            return tirx.FloatImm(self.dtype, -0.0)
        return tirx.const(int(self.operator is tirx.Mul), self.dtype)

    def term_at(self, step: Expr) -> Expr:
        return substitute(self.term, {self.step: step.astype(dtype_of(self.step))}).astype(self.dtype)

    def stores_at(self, step: Expr, before: Expr, after: Expr) -> Stmt:
        values = {self.step: step, self.before: before, self.after: after}
        return substitute(
            sequence(self.stores), {x: value.astype(dtype_of(x)) for x, value in values.items()}
        )

    def tail_with(self, total: Expr) -> Stmt:
        return substitute(self.tail or sequence([]), {self.before: total.astype(dtype_of(self.before))})


def extreme(dtype: str, greatest: bool) -> Expr:
    if is_float(dtype):
        return tirx.FloatImm(dtype, math.inf if greatest else -math.inf)
    return tirx.const(int(np.iinfo(dtype).max if greatest else np.iinfo(dtype).min), dtype)


@remembered
def scan_of(analysis: Analysis) -> Scan | str:
    """Or why it is none."""
    if not analysis.no_normal_form:
        return "no loop carries a running value from one element to the next"
    try:
        rows = rows_of(analysis.func, analysis.sizes)
        parts = steps_of(rows.body)
        loops = [at for at, part in enumerate(parts) if isinstance(part, tirx.For)]
        if len(loops) != 1:
            raise Unrecognised("a row is not one loop, with plain stores before and after it")
        scan = _scan(rows, parts[: loops[0]], parts[loops[0]], parts[loops[0] + 1 :])
        rows.size(scan.length)
    except Unrecognised as reason:
        return str(reason)
    except Undecidable:
        return "the length of a row is not known ahead"
    return scan


def _scan(rows: Rows, head: list[Stmt], loop: Stmt, tail: list[Stmt]) -> Scan:
    step, length, body, lead = loop.loop_var, loop.extent, loop.body, 0
    analyzer = analyzer_of(rows.func)
    later = _decided(substitute(body, {step: step + 1}), step, length - 1, rows)
    if _tests(later) < _tests(_decided(body, step, length, rows)) and analyzer.can_prove(length > 0):
        first = _decided(substitute(body, {step: tirx.const(0, dtype_of(step))}), step, length, rows)
        head, body, length, lead = [*head, first], later, analyzer.simplify(length - 1), 1
    head = [_decided(stmt, step, length, rows) for stmt in head]
    writes = _effects(_decided(body, step, length, rows))
    changed = {write.buffer for write in writes}
    # An element may be read by the step that overwrites it.
    moving = [write for write in writes if _moves(write, step)]
    read = [x for x in loads([w.value for w in writes]) if x.source in changed]
    carried = distinct([x for x in read if not any(_is_at(x, write) for write in moving)])
    if len(carried) != 1:
        raise Unrecognised(f"a step takes {len(carried)} values from earlier ones, and a scan takes one")
    (carry,), scratch = carried, set(rows.scratch)
    own = next(write for write in writes if write.buffer.same_as(carry.source))
    if not _is_at(substitute(carry, {step: step + 1}), own):
        raise Unrecognised("a step reads an element that the step before it didn't write")
    uses = (use for use in accesses(sequence([*head, body])) if use.buffer.same_as(carry.source))
    if carry.source not in scratch and not _moves(own, step) and all(use.guards for use in uses):
        raise Unrecognised(f"a row uses its element of {carry.source.name} only under a condition")
    before, after = (tirx.Var(name, dtype_of(carry)) for name in ("before", "after"))
    update = replaced(own.value, carry, before)
    operator, term = _operation(update, before)
    stores, start = [], substitute(carry, {step: tirx.const(0, dtype_of(step))})
    for write in writes:
        if _moves(write, step) and write.buffer not in scratch:
            value = replaced(replaced(write.value, carry, before), update, after)
            stores.append(tirx.BufferStore(write.buffer, value, write.indices))
        elif step in set(scalars(list(write.indices))) or not (write is own or write.buffer in scratch):
            raise Unrecognised(f"its steps don't each store an element of their own of {write.buffer.name}")
    if not stores:
        raise Unrecognised("only the last value is stored, as in a reduction")
    values = [term, *(store.value for store in stores)]
    _check_apart(head, values, stores, start, tail, scratch, carry if _moves(own, step) else None)
    if not _moves(own, step) and (own.buffer not in scratch or own.buffer in sources(tail)):
        tail = [tirx.BufferStore(own.buffer, before, own.indices), *tail]
    if _moves(own, step) and not analyzer.can_prove(length > 0):
        start = tirx.if_then_else(length > 0, start, tirx.const(0, dtype_of(start)))
    lead, ending = max(lead, _moves(own, step)), sequence(tail) if tail else None
    parts = operator, term, before, after, tuple(map(_where_changed, stores)), ending, int(lead)
    return Scan(rows, sequence(head), start, step, length.astype("int32"), *parts)


def _check_apart(
    head: list[Stmt],
    values: list[Expr],
    stores: list[Stmt],
    start: Expr,
    tail: list[Stmt],
    scratch: set[Var],
    carry: Expr | None,
) -> None:
    """The steps may run beside each other and beside the head, and the tail in another thread."""
    results, read = stored_in(stores), sources(values)
    for store in stores:
        others = results - {store.buffer}
        if sources(store.value) & others or sources(list(store.indices)) & (results | scratch):
            raise Unrecognised("one of its results is worked out from what another overwrites")
    for store in find(head, tirx.BufferStore):
        if store.buffer in read | results and not (carry is not None and _is_at(start, store)):
            ahead = next((x for x in stores if x.buffer.same_as(store.buffer)), None)
            if ahead is None or not _is_ahead(store, ahead):
                raise Unrecognised(f"its steps use {store.buffer.name}, which the row has set before them")
    names = {bind.var for bind in find(head, tirx.Bind)}
    held = (sources(tail) & scratch) - {start.source}
    if read & scratch or held or names & set(scalars([*stores, *values, *tail])):
        raise Unrecognised("a row keeps more than its running value")


def _is_ahead(store: Stmt, stepping: Stmt) -> bool:
    """Is it where the step before the first would store?"""
    for var in set(scalars(list(stepping.indices))) - set(scalars(list(store.indices))):
        earlier = substitute(list(stepping.indices), {var: tirx.const(-1, dtype_of(var))})
        if all(map(are_equal, store.indices, earlier)):
            return True
    return False


def _moves(store: Stmt, step: Var) -> bool:
    return any(not loads(index) and slope(index, step) for index in store.indices)


def _is_at(load: Expr, store: Stmt) -> bool:
    return bool(load.source.same_as(store.buffer)) and all(map(are_equal, load.indices, store.indices))


def _tests(code: Stmt) -> int:
    return sum(not loads(test) for test in find(code, _TESTS))


def _decided(body: Stmt, step: Var, length: Expr, rows: Rows) -> Stmt:
    """Without the branches that no step takes, and the indices that only those would need."""
    analyzer = analyzer_of(rows.func)
    analyzer.bind(step, ir.Range(tirx.const(0, dtype_of(step)), tirx.max(length, 2)))

    def plain(index: Expr) -> Expr:
        return index if loads(index) or is_float(dtype_of(index)) else analyzer.simplify(index)

    def chosen(node: Any) -> Any:
        is_branch = isinstance(node, tirx.IfThenElse)
        arms = (
            (node.condition, node.then_case, node.else_case or sequence([])) if is_branch else choice_of(node)
        )
        if arms is None or any(is_float(dtype_of(test.a)) for test in find(arms[0], _TESTS)):
            return node
        return arms[2 - bool(test.value)] if isinstance(test := plain(arms[0]), tirx.IntImm) else node

    body = rewrite(body, (tirx.IfThenElse, tirx.Select, ir.Call), chosen)
    body = rewrite(body, ir.TensorLoad, lambda x: tirx.BufferLoad(x.source, list(map(plain, x.indices))))
    return rewrite(
        body, tirx.BufferStore, lambda x: tirx.BufferStore(x.buffer, x.value, list(map(plain, x.indices)))
    )


def _effects(body: Stmt, earlier: Sequence[Stmt] = (), names: dict[Var, Expr] | None = None) -> list[Stmt]:
    """One store for each buffer, in terms of the buffers as they were before the step."""
    stores, names = {store.buffer: store for store in earlier}, dict(names or {})

    def now(expr: Expr) -> Expr:
        def loaded(x: Expr) -> Expr:
            if x.source not in stores:
                return x
            if _is_at(x, stores[x.source]):
                return stores[x.source].value
            gaps = (
                a.astype("int64") - b.astype("int64")
                for a, b in zip(x.indices, stores[x.source].indices, strict=True)
            )
            if not any(sym.Analyzer().can_prove(gap != 0) for gap in gaps):
                raise Unrecognised(f"a step may read an element of {x.source.name} that it has just stored")
            return x

        if len(find(found := substitute(rewrite(expr, ir.TensorLoad, loaded), names), ir.Expr)) > _MOST_NODES:
            raise Unrecognised("a step is too long to follow")
        return found

    for stmt in steps_of(body):
        if isinstance(stmt, tirx.Bind):
            names[stmt.var] = now(stmt.value)
        elif isinstance(stmt, tirx.BufferStore):
            store = tirx.BufferStore(stmt.buffer, now(stmt.value), list(map(now, stmt.indices)))
            if loads(list(store.indices)) or not _is_at(_element(store), stores.get(stmt.buffer, store)):
                raise Unrecognised(f"a step doesn't store one known element of {stmt.buffer.name}")
            stores[stmt.buffer] = store
        elif isinstance(stmt, tirx.IfThenElse):
            test, arms = now(stmt.condition), (stmt.then_case, stmt.else_case or sequence([]))
            yes, no = ({x.buffer: x for x in _effects(arm, list(stores.values()), names)} for arm in arms)
            for buffer, store in (yes | no).items():
                if not _is_at(_element(store), yes.get(buffer, store)):
                    raise Unrecognised(f"a step doesn't store one known element of {buffer.name}")
                one, other = (arm[buffer].value if buffer in arm else _element(store) for arm in (yes, no))
                value = one if same(one, other) else tirx.if_then_else(test, one, other)
                stores[buffer] = tirx.BufferStore(buffer, value, store.indices)
        else:
            raise Unrecognised("a step has a loop of its own")
    return list(stores.values())


def _element(store: Stmt) -> Expr:
    return tirx.BufferLoad(store.buffer, store.indices)


def _where_changed(store: Stmt) -> Stmt:
    """Under its conditions again, since they may be all that keeps it inside its buffer."""
    if same(store.value, _element(store)):
        return tirx.Evaluate(0)
    if (choice := choice_of(store.value)) is None:
        return store
    arms = [_where_changed(tirx.BufferStore(store.buffer, arm, store.indices)) for arm in choice[1:]]
    is_certain = all(isinstance(arm, tirx.BufferStore) for arm in arms)
    return store if is_certain else tirx.IfThenElse(choice[0], *arms)


def _operation(update: Expr, before: Var) -> tuple[Any, Expr]:
    def is_free(expr: Expr) -> bool:
        return before not in set(scalars(expr))

    dtype, kind = dtype_of(before), type(update)
    kind = _ON_BOOLS.get(kind, kind) if dtype == "bool" else kind
    if kind in _OPERATORS and not (dtype == "bool" and kind in (tirx.Add, tirx.Mul)):
        for own, term in ((update.a, update.b), (update.b, update.a)):
            if own.same_as(before) and is_free(term):
                return kind, term
    if kind is tirx.Sub and dtype != "bool" and update.a.same_as(before) and is_free(update.b):
        return tirx.Add, tirx.Sub(tirx.const(0, dtype), update.b)
    if (choice := choice_of(update)) and any(arm.same_as(before) for arm in choice[1:]):
        test, keeps = choice[0], choice[1].same_as(before)
        new = choice[1 + keeps]
        if is_free(test):
            operator, term = _operation(new, before)
            if operator in (tirx.Add, tirx.Mul):
                idle = tirx.const(int(operator is tirx.Mul), dtype)
                pick = tirx.if_then_else if call_name(update) else tirx.Select
                return operator, pick(test, *((idle, term) if keeps else (term, idle)))
        elif (
            is_free(new)
            and isinstance(test, _TESTS[2:])
            and dtype != "bool"
            and not (keeps and is_float(dtype))
        ):
            for sides, swapped in (([new, before], False), ([before, new], True)):
                if same([test.a, test.b], sides):
                    greatest = isinstance(test, tirx.GT | tirx.GE) ^ swapped ^ keeps
                    # A NaN loses the comparison, and so changes nothing.
                    term = (
                        tirx.Select(is_nan(new), extreme(dtype, not greatest), new)
                        if is_float(dtype)
                        else new
                    )
                    return tirx.Max if greatest else tirx.Min, term
    raise Unrecognised("a step is no sum, product, maximum or minimum of the last value and a new term")
