"""Puts a check before each access whose index depends on data, and on a CPU before each risky division.

On a CPU a failed check is noted, and raised when the function ends. TVM's thread pool counts a task as done
before it records the task's error, and can lose that.
"""

import tvm
from tvm import ir, s_tir, tirx

from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.faults import STATEMENTS, Fault, FaultFinder
from tunery_core.bounds.hoisting import marked, marker, unless_any, unswitched, with_checks_before
from tunery_core.bounds.stops import device_assertion, in_turn, raising, trap, when
from tunery_core.ir import dtype_of, find, rewrite, rewritten
from tunery_core.nodes import Expr, PrimFunc, Stmt

# Of a CPU's record: the number of a check that has failed, then room for each one's figures.
_FIGURES = 2


def with_index_checks(func: PrimFunc, on_gpu: bool) -> PrimFunc:
    """Returns `func` itself if it needs none. A failed check raises on a CPU, and stops a GPU's kernel."""
    if not FaultFinder(func, on_gpu).finds_any():
        return func
    # These take only blocks that hold nothing but their reduction.
    lower = [s_tir.transform.LowerCrossThreadReduction(), s_tir.transform.LowerInitBlock()]
    lowered = tvm.transform.Sequential(lower)(ir.IRModule({"main": func}))["main"]
    if on_gpu:
        return _stopping(lowered)
    flow = DataFlow(lowered)
    return _raising_at_the_end(rewritten(lowered, tirx.For, lambda loop: unswitched(loop, flow)))


def _stopping(func: PrimFunc) -> PrimFunc:
    # The assembler runs each wgmma on its own in a kernel that calls a function.
    finder, silent = FaultFinder(func, on_gpu=True), "wgmma" in func.script()

    def checked(stmt: Stmt) -> Stmt:
        stops = (
            when(f.happens, trap() if silent else device_assertion(f.summary)) for f in finder.before(stmt)
        )
        return in_turn(*stops, _in_lanes_if_safe(stmt))

    return func.with_body(rewrite(func.body, STATEMENTS, checked))


def _raising_at_the_end(func: PrimFunc) -> PrimFunc:
    """A statement that would go wrong is noted and left out.

    To leave at once would leak the intermediates, and TVM's thread pool can lose the error of a task.
    """
    finder, flow, faults = FaultFinder(func, on_gpu=False), DataFlow(func), list[Fault]()
    count = sum(len(finder.before(stmt)) for stmt in find(func.body, STATEMENTS))
    # A pipeline that narrows a model's integers to 32 bits refuses a buffer of int64.
    record = tirx.decl_buffer([1 + _FIGURES * count], "uint64", "faults")
    none_yet = record[0] == _word(0)

    def checked(stmt: Stmt) -> Stmt:
        own = finder.before(stmt)
        checks = [(f.happens, marker(number, f.figures)) for number, f in enumerate(own, len(faults))]
        faults.extend(own)
        if isinstance(stmt, tirx.Bind) and checks:
            value = stmt.value
            for fails, _ in reversed(checks):
                value = tirx.if_then_else(fails, tirx.const(0, dtype_of(value)), value)
            return in_turn(unless_any(checks, in_turn()), tirx.Bind(stmt.var, value))
        if not isinstance(stmt, tirx.For):
            return unless_any(checks, stmt)
        loop = with_checks_before(_in_lanes_if_safe(stmt), flow)
        # A wrong length may be billions.
        return unless_any(checks, when(none_yet, loop) if flow.is_data(stmt.extent) else loop)

    def places(number: int) -> range:
        return range(1 + _FIGURES * number, 1 + _FIGURES * number + len(faults[number].figures))

    def noted(stmt: Stmt) -> Stmt:
        if (found := marked(stmt)) is None:
            return stmt
        number, figures = found
        stores = (
            tirx.BufferStore(record, f.astype("uint64"), [p])
            for f, p in zip(figures, places(number), strict=True)
        )
        return in_turn(*stores, tirx.BufferStore(record, _word(1 + number), [0]))

    # The `if` is always taken. It ends the life of the intermediates before anything is raised.
    work = when(none_yet, rewrite(rewrite(func.body, STATEMENTS, checked), tirx.Evaluate, noted))
    reports = (
        when(record[0] == _word(1 + n), raising(fault.kind, fault.template, *(record[p] for p in places(n))))
        for n, fault in enumerate(faults)
    )
    body = in_turn(tirx.AllocBuffer(record), tirx.BufferStore(record, _word(0), [0]), work, *reports)
    return func.with_body(s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "checked", body)))


def _word(value: int) -> Expr:
    return tirx.const(value, "uint64")


def _in_lanes_if_safe(stmt: Stmt) -> Stmt:
    """TVM takes a check out of a vectorized loop lane by lane, where a named vector would be undefined."""
    vectorized = isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.VECTORIZED
    if not (vectorized and find(stmt.body, tirx.IfThenElse) and find(stmt.body, tirx.Bind)):
        return stmt
    return tirx.For(stmt.loop_var, stmt.min, stmt.extent, tirx.ForKind.UNROLLED, stmt.body)
