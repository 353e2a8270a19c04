"""A function's own loops, with each innermost sum kept in the lanes of a vector.

It is for kernels that are written as one long recurrence, such as attention over a page table. Nothing but
the order of those sums' terms changes.
"""

from collections.abc import Iterator

from pydantic import StrictBool
from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.hoisting import unswitched
from tunery_core.devices import Device
from tunery_core.ir import (
    accumulator_of,
    constant,
    dtype_of,
    find,
    loads,
    rewrite,
    rewritten,
    scalars,
    sequence,
    sources,
    statements,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.function import Analysis, graph_of
from tunery_rules.analysis.updates.update import updates_of
from tunery_rules.cpu import general, machine
from tunery_rules.cpu.hints import Lanes
from tunery_rules.hints import Hint, NotApplicable, Rule, schedule_of
from tunery_rules.writing.columns import with_own_names

_LEAST_TERMS = 16


class InnerSumsHint(Hint):
    """Recurrences that are written as loops, such as TVM's attention over a page table.

    The loops stay, but an innermost sum of 16 or more float32 or float64 terms keeps a partial sum in each
    lane.
    """

    # Spread the work over the device's threads.
    parallel: StrictBool = False
    # How many partial sums there are.
    vectorize: Lanes = 8


def _sums(loop: Stmt) -> list[Stmt]:
    """The stores that add to one element at every step, where nothing else in the loop touches its buffer."""
    steps = statements(loop.body)
    if (constant(loop.extent) or 0) < _LEAST_TERMS or not all(
        isinstance(step, tirx.BufferStore | tirx.Bind) for step in steps
    ):
        return []
    stores = find(loop.body, tirx.BufferStore)
    varying = {loop.loop_var, *(bind.var for bind in find(loop.body, tirx.Bind))}
    used = [*(store.buffer for store in stores), *(load.source for load in loads(loop.body))]
    return [
        store
        for store in stores
        if isinstance(store.value, tirx.Add) and accumulator_of(store) is not None
        if dtype_of(store.buffer) in ("float32", "float64")
        if sum(store.buffer.same_as(buffer) for buffer in used) == 2
        if varying.isdisjoint(scalars(list(store.indices))) and not sources(list(store.indices))
    ]


def propose(analysis: Analysis, device: Device) -> Iterator[InnerSumsHint]:
    if not analysis.no_normal_form or not isinstance(updates_of(analysis), str):
        raise NotApplicable("it is for loops that carry values from step to step")
    if not any(map(_sums, find(analysis.func.body, tirx.For))):
        raise NotApplicable(f"no innermost loop sums a fixed number of float32 terms, {_LEAST_TERMS} or more")
    lanes = machine.lanes(device, "float32")
    parallel = tuple(dict.fromkeys(hint.parallel for hint in general.propose(analysis, device)))
    return InnerSumsHint.each(parallel=parallel, vectorize=(lanes, lanes // 2))


def estimate(analysis: Analysis, device: Device, hint: InnerSumsHint) -> float:
    # A serial sum waits for each addition, which is about half of such a kernel's time.
    plain = general.estimate(analysis, device, general.GeneralHint(parallel=hint.parallel))
    return plain * (0.5 + 0.5 / hint.vectorize)


def schedule(analysis: Analysis, device: Device, hint: InnerSumsHint) -> Schedule:
    flow = DataFlow(analysis.func)
    func = rewritten(analysis.func, tirx.For, lambda loop: unswitched(loop, flow))
    func = rewritten(func, tirx.For, lambda loop: _in_lanes(loop, hint.vectorize))
    threaded = general.GeneralHint(parallel=hint.parallel)
    return schedule_of(general.schedule(graph_of(func, analysis.sizes), device, threaded).mod["main"])


def _in_lanes(loop: Stmt, lanes: int) -> Stmt:
    """The steps keep their order, so LLVM makes vectors only where nothing else in them forbids it."""
    if not (sums := _sums(loop)):
        return loop
    parts = {store.buffer: tirx.decl_buffer([lanes], dtype_of(store.buffer), "parts") for store in sums}

    def steps(first: Expr, count: int) -> Stmt:
        lane = tirx.Var("lane", "int32")

        def apart(store: Stmt) -> Stmt:
            if (part := parts.get(store.buffer)) is None:
                return store
            value = store.value
            term = value.b if value.a.same_as(accumulator_of(store)) else value.a
            return tirx.BufferStore(part, part[lane] + term, [lane])

        body = substitute(rewrite(loop.body, tirx.BufferStore, apart), {loop.loop_var: first + lane})
        return tirx.For(lane, 0, count, tirx.ForKind.SERIAL, with_own_names(body))

    (whole, rest), piece = divmod(loop.extent.value, lanes), tirx.Var("piece", "int32")
    body = [step for part in parts.values() for step in _started(part, lanes)]
    body += [tirx.For(piece, 0, whole, tirx.ForKind.SERIAL, steps(loop.min + piece * lanes, lanes))] * bool(
        whole
    )
    body += [steps(loop.min + whole * lanes, rest)] if rest else []
    for store in sums:
        body += _folded(parts[store.buffer], lanes)
        total = tirx.BufferLoad(store.buffer, store.indices) + parts[store.buffer][0]
        body.append(tirx.BufferStore(store.buffer, total, store.indices))
    return sequence(body)


def _started(part: Var, lanes: int) -> list[Stmt]:
    lane = tirx.Var("lane", "int32")
    start = tirx.BufferStore(part, tirx.const(-0.0, dtype_of(part)), [lane])
    return [tirx.AllocBuffer(part), tirx.For(lane, 0, lanes, tirx.ForKind.VECTORIZED, start)]


def _folded(part: Var, count: int) -> list[Stmt]:
    """In halves, until the first lane has the total."""
    if count == 1:
        return []
    lane, kept = tirx.Var("lane", "int32"), (count + 1) // 2
    step = tirx.BufferStore(part, part[lane] + part[lane + kept], [lane])
    return [tirx.For(lane, 0, count - kept, tirx.ForKind.VECTORIZED, step), *_folded(part, kept)]


RULE = Rule("cpu_inner_sums", "cpu", InnerSumsHint, propose, estimate, schedule)
