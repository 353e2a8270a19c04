"""Puts a check before each access whose index depends on data, and on a CPU before each risky division."""

import tvm
from tvm import ir, s_tir, tirx

from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.faults import STATEMENTS, Fault, FaultFinder
from tunery_core.bounds.integers import int64
from tunery_core.bounds.stops import device_assertion, in_turn, raising, trap, when
from tunery_core.ir import PrimFunc, Stmt, dtype_of, find, rewrite

# Of a CPU's record: the number of a check that has failed, then room for each one's figures.
_FIGURES = 2


def with_index_checks(func: PrimFunc, on_gpu: bool) -> PrimFunc:
    """Returns `func` itself if it needs none. A failed check raises on a CPU, and stops a GPU's kernel."""
    if not FaultFinder(func, on_gpu).finds_any():
        return func
    # These take only blocks that hold nothing but their reduction.
    lower = [s_tir.transform.LowerCrossThreadReduction(), s_tir.transform.LowerInitBlock()]
    lowered = tvm.transform.Sequential(lower)(ir.IRModule({"main": func}))["main"]
    return _stopping(lowered) if on_gpu else _raising_at_the_end(lowered)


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
    finder, flow = FaultFinder(func, on_gpu=False), DataFlow(func)
    count = sum(len(finder.before(stmt)) for stmt in find(func.body, STATEMENTS))
    record = tirx.decl_buffer([1 + _FIGURES * count], "int64", "faults")
    none_yet, reports = record[0] == int64(0), list[Stmt]()

    def noted(fault: Fault) -> Stmt:
        number, places = int64(len(reports) + 1), [1 + _FIGURES * len(reports) + n for n in range(_FIGURES)]
        figures = list(zip(places, fault.figures, strict=False))
        told = raising(fault.kind, fault.template, *(record[place] for place, _ in figures))
        reports.append(when(record[0] == number, told))
        stores = (tirx.BufferStore(record, figure.astype("int64"), [place]) for place, figure in figures)
        return in_turn(*stores, tirx.BufferStore(record, number, [0]))

    def checked(stmt: Stmt) -> Stmt:
        faults, guarded = finder.before(stmt), _in_lanes_if_safe(stmt)
        if isinstance(stmt, tirx.For) and flow.is_data(stmt.extent):
            # A wrong length may be billions.
            guarded = when(none_yet, guarded)
        if faults and isinstance(stmt, tirx.Bind):
            value, guarded = stmt.value, in_turn()
            for fault in reversed(faults):
                value = tirx.if_then_else(fault.happens, tirx.const(0, dtype_of(value)), value)
        for fault in reversed(faults):
            guarded = tirx.IfThenElse(fault.happens, noted(fault), guarded)
        return (
            in_turn(guarded, tirx.Bind(stmt.var, value))
            if faults and isinstance(stmt, tirx.Bind)
            else guarded
        )

    # The `if` is always taken. It ends the life of the intermediates before anything is raised.
    work = when(none_yet, rewrite(func.body, STATEMENTS, checked))
    body = in_turn(tirx.AllocBuffer(record), tirx.BufferStore(record, int64(0), [0]), work, *reports)
    return func.with_body(s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "checked", body)))


def _in_lanes_if_safe(stmt: Stmt) -> Stmt:
    """TVM takes a check out of a vectorized loop lane by lane, where a named vector would be undefined."""
    vectorized = isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.VECTORIZED
    if not (vectorized and find(stmt.body, tirx.IfThenElse) and find(stmt.body, tirx.Bind)):
        return stmt
    return tirx.For(stmt.loop_var, stmt.min, stmt.extent, tirx.ForKind.UNROLLED, stmt.body)
