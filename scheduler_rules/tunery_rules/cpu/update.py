"""Scatters, updates in place, stores under a condition and segment sums, with vectors along the columns.

Each element meets the script's operations in the script's order, on any number of threads.
"""

import contextlib
import functools
from collections.abc import Iterator

from pydantic import StrictBool
from tvm import ir, tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import (
    accesses,
    call_name,
    constant,
    dtype_of,
    find,
    guarded_loads,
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
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.loops import defined_in
from tunery_rules.analysis.operation import distinct
from tunery_rules.analysis.polynomials import step_of
from tunery_rules.analysis.updates.loops import allocated_in, clipped, with_bodies
from tunery_rules.analysis.updates.tables import with_tables
from tunery_rules.analysis.updates.update import DIVISIONS, Update, count_of, under, updates_of
from tunery_rules.cpu import machine
from tunery_rules.cpu.hints import CpuHint, Lanes, exp_choices
from tunery_rules.cpu.tiled.vectors import stretches
from tunery_rules.hints import Extent, InvalidHint, NotApplicable, Rule, schedule_of
from tunery_rules.passes.inline_exp import inline_exp
from tunery_rules.passes.prefetch import LINE_BYTES, prefetched
from tunery_rules.writing.code import Code, ceil_div, function_of, integer, product, unravel
from tunery_rules.writing.columns import has_state, spread, with_arrays, with_own_names

# TVM keeps a smaller array on the stack, from where LLVM moves it to registers.
_STACK_BYTES = 1024
# A search for the last store tests so many iterations at once.
_TESTS = 128
# A thread takes only the rows of its own keys if a row is at least this long.
_OWNED_COLUMNS = 32


class UpdateHint(CpuHint):
    """Scatters, updates in place, stores under a condition and segment sums.

    A scatter of single elements with no independent loop has one thread.
    """

    # The lanes of a vector. With 1, the loops are left for LLVM to vectorize.
    vectorize: Lanes = 1
    # How many columns of a segment's sum are held in registers.
    block: Extent = 64
    # How many steps ahead a segment prefetches the rows that it gathers.
    prefetch: Extent | None = None
    # Compute a function such as `sin` once, where several iterations share its argument.
    tables: StrictBool = False


def _updates(analysis: Analysis, tables: bool = False) -> list[Update]:
    if isinstance(found := updates_of(analysis), str):
        raise NotApplicable(found)
    # LLVM vectorizes an inner loop where it stands.
    whole = list(dict.fromkeys(update.together or update for update in found))
    return with_tables(whole, analysis.sizes) if tables else whole


def propose(analysis: Analysis, device: Device) -> Iterator[UpdateHint]:
    updates, lanes = _updates(analysis), machine.lanes(device, "float32")
    rows = [update for update in updates if update.columns is not None]
    held = any(has_state(update.body) for update in rows)
    return UpdateHint.each(
        vectorize=(lanes, lanes // 2, 1) if rows else (1,),
        prefetch=(None, 16, 32) if held and analysis.bytes > device.l2_bytes else (None,),
        block=(8 * lanes, 4 * lanes) if held else (64,),
        parallel=machine.thread_choices(device) if any(u.independent for u in updates) else (False,),
        tables={False, len(_updates(analysis, True)) > len(updates)},
        inline_exp=exp_choices(analysis),
    )


def estimate(analysis: Analysis, device: Device, hint: UpdateHint) -> float:
    cycles, steps, moved = 0.0, 0, 0
    for update in _updates(analysis):
        held = [itemsize(cell) for cell in allocated_in(update.body) if update.columns is not None]
        if (needed := hint.block * max(held, default=0)) > _STACK_BYTES:
            raise InvalidHint(f"a block of sums takes {needed} B, and at most {_STACK_BYTES} B are held")
        uses, outer = accesses(update.guarded), [loop.extent for loop in update.loops]
        counts = [count_of([*outer, *(loop.extent for loop in use.loops)], analysis.sizes) for use in uses]
        moved += sum(count * itemsize(use.buffer) for count, use in zip(counts, uses, strict=True))
        lanes = 1.0
        if update.columns is not None:
            # LLVM's own vectors are about half as wide as the device's.
            lanes = hint.vectorize if hint.vectorize > 1 else machine.lanes(device, "float32") / 2.5
            lanes = min(lanes, count_of([update.columns.extent], analysis.sizes))
        elif (update.overwrites and not update.key) or _has_plain_loops(update):
            lanes = machine.lanes(device, "float32")
        again = 8 / hint.block if held else 0
        cycles, steps = cycles + max(counts) * (1.5 + again) / max(lanes, 1), steps + max(counts)
    # No segment is longer than a buffer.
    cycles *= min(1, max(analysis.flops, 1) / steps) * 0.5 ** (hint.inline_exp + hint.tables)
    work = cycles * machine.ARITHMETIC + machine.traffic(device, min(moved, analysis.bytes), analysis.bytes)
    # A row from beyond the caches is worth asking for.
    work *= 0.9 if hint.prefetch == (32 if analysis.bytes > 8 * device.l2_bytes else None) else 1
    return machine.seconds(device, work, device.threads, hint.parallel)


def _has_plain_loops(update: Update) -> bool:
    return any(not loads([loop.min, loop.extent]) for loop in find(update.body, tirx.For))


def schedule(analysis: Analysis, device: Device, hint: UpdateHint) -> Schedule:
    nests = [_nest(update, analysis, device.threads, hint) for update in _updates(analysis, hint.tables)]
    func = function_of(analysis.func, nests, {})
    return schedule_of(inline_exp(func) if hint.inline_exp else func)


def _nest(update: Update, analysis: Analysis, threads: int, hint: UpdateHint) -> Stmt:
    if update.columns is not None and not update.key:
        update = update.serial
    columns, code = update.columns, Code({})
    searches = update.overwrites and not update.key
    rest = [loop for loop in (update.independent if searches else update.loops) if not loop.same_as(columns)]
    body, place = update.guarded, dict[Var, Expr]()
    start, length = integer(0), None if columns is None else columns.extent

    def count(loops: list[Stmt]) -> int:
        return count_of([loop.extent for loop in loops], analysis.sizes)

    with contextlib.ExitStack() as scopes:
        free = [loop for loop in rest if any(loop.same_as(other) for other in update.independent)]
        leading = [loop for loop, own in zip(rest, free, strict=False) if loop.same_as(own)]
        by_key = update.key and columns is not None and count([columns]) >= _OWNED_COLUMNS
        by_key = by_key and not any(columns.same_as(loop) for loop in update.batch)  # type: ignore[union-attr]
        shared = leading if count(leading) >= 4 * threads else [] if by_key else free
        if hint.parallel and shared and (count(shared) >= threads or columns is None):
            extents = [clipped(loop.extent) for loop in shared]
            task = scopes.enter_context(code.loop("task", product(extents), tirx.ForKind.PARALLEL))
            for loop, at in zip(shared, unravel(task, extents), strict=True):
                place[loop.loop_var] = code.named("row", at, loop.extent)
        elif hint.parallel and by_key:
            # Iterations that meet have the same key, and so the same thread.
            task = scopes.enter_context(code.loop("task", threads, tirx.ForKind.PARALLEL))
            owner = sum(index.astype("uint32") for index, _ in update.key) % tirx.const(threads, "uint32")
            body = under((*update.guards, tirx.EQ(owner, task.astype("uint32"))), update.body)
        elif hint.parallel and length is not None:
            share = code.simplify(ceil_div(length, 32 * threads) * 32)
            start = share * scopes.enter_context(code.loop("task", threads, tirx.ForKind.PARALLEL))
            length = share if constant(share * threads - length) == 0 else tirx.min(share, length - start)
        for loop in (loop for loop in rest if loop.loop_var not in place):
            place[loop.loop_var] = scopes.enter_context(code.loop("i", loop.extent))
        if searches:
            _last_store(code, update, place)
        elif columns is None or length is None:
            code.add(_with_stack_cells(substitute(body, place)))
        else:
            _row(code, substitute(body, place), columns.loop_var, start, length, hint)
    return code.kernel()


def _on_stack(code: Code, count: int, name: str, dtype: str) -> Var:
    """Allocated here, so that each thread has its own."""
    code.add(tirx.AllocBuffer(array := tirx.decl_buffer([count], dtype, name)))
    return array


def _with_stack_cells(body: Stmt) -> Stmt:
    cells = {cell: tirx.decl_buffer(cell.shape, dtype_of(cell), cell.name) for cell in allocated_in(body)}
    return with_own_names(substitute(body, cells))


def _last_store(code: Code, update: Update, place: dict[Var, Expr]) -> None:
    """From the end: the first stretch in which a test holds runs as the script has it, and no other."""
    extents = [clipped(loop.extent) for loop in update.ordered]
    *outer, length = extents
    found = _on_stack(code, 2, "found", "int32")
    code.store(found, 0, integer(0))
    with code.nested("back", [*outer, ceil_div(length, _TESTS)]) as back, code.when(found[0] == 0):
        rows = [extent - 1 - step for extent, step in zip(outer, back, strict=False)]
        end = length - back[-1] * _TESTS
        first = tirx.max(end - _TESTS, 0)

        def at(step: Expr) -> dict[Var, Expr]:
            own = zip(update.ordered, [*rows, first + step], strict=True)
            return place | {loop.loop_var: value for loop, value in own}

        with code.loop("test", end - first) as step:
            code.store(found, 0, found[0] | substitute(_holds(update.guards), at(step)).astype("int32"))
        with code.when(found[0] != 0), code.loop("step", end - first) as step:
            code.add(_with_stack_cells(substitute(update.guarded, at(step))))


def _holds(guards: tuple[Expr, ...]) -> Expr:
    """An index from data is checked at its first use. Another check, under a test, would stay in the loop."""
    first = (use for use in guarded_loads(guards[0]) if not use.guards)
    checked = [
        [x, n] for use in first for x, n in zip(use.indices, use.buffer.shape, strict=True) if loads(x)
    ]

    def unchecked(load: Expr) -> Expr:
        own = zip(load.indices, load.source.shape, strict=True)
        place = [_clamped(x, n) if any(same([x, n], known) for known in checked) else x for x, n in own]
        return tirx.BufferLoad(load.source, place)

    later = [rewrite(guard, ir.TensorLoad, unchecked) for guard in guards[1:]]
    return functools.reduce(lambda a, b: tirx.if_then_else(a, b, False), later, guards[0])


def _clamped(index: Expr, extent: Expr) -> Expr:
    if dtype_of(index) not in ("int32", "int64"):
        return index
    return tirx.max(tirx.min(index, (extent - 1).astype(dtype_of(index))), 0)


def _row(code: Code, body: Stmt, column: Var, start: Expr, length: Expr, hint: UpdateHint) -> None:
    known = constant(length) if constant(start) == 0 else None
    for first, last, part in stretches(body, column, known) if known else [(0, length, body)]:
        count, own = code.simplify(integer(last - first)), _decided(code, part)
        if not has_state(own):
            _columns(code, own, column, start + first, count, hint)
            continue
        count = count if constant(count) is not None else tirx.max(count, 0)
        whole, rest = code.simplify(count // hint.block), code.simplify(count % hint.block)
        if constant(whole) != 0:
            with code.loop("block", whole) as block:
                _columns(code, own, column, start + first + block * hint.block, integer(hint.block), hint)
        with code.when(*[rest > 0] * (constant(rest) is None)):
            if constant(rest) != 0:
                _columns(code, own, column, start + first + whole * hint.block, rest, hint)


def _decided(code: Code, body: Stmt) -> Stmt:
    """Without the branches that a constant rules out."""

    def taken(test: Stmt) -> Stmt:
        holds = None if loads(test.condition) else constant(code.simplify(test.condition))
        if holds is None:
            return test
        return test.then_case if holds else tirx.Evaluate(0) if test.else_case is None else test.else_case

    return rewrite(body, tirx.IfThenElse, taken)


def _columns(code: Code, body: Stmt, column: Var, start: Expr, count: Expr, hint: UpdateHint) -> None:
    lane, is_held = tirx.Var("lane", "int32"), has_state(body)
    body = with_own_names(substitute(body, {column: start + lane}))
    if hint.prefetch:
        ahead = functools.partial(_with_prefetches, lane, constant(count) or hint.block, hint.prefetch)
        body = rewrite(body, tirx.For, ahead)
    body = with_arrays(body, lane, functools.partial(_on_stack, code, constant(count) or hint.block))
    for step in statements(spread(body, lane, functools.partial(_run, lane, count, hint.vectorize, is_held))):
        code.add(step)


def _with_prefetches(lane: Var, count: int, distance: int, segment: Stmt) -> Stmt:
    """The step that it looks at may belong to another segment, or to none, so every index is clamped."""

    def clamped(load: Expr) -> Expr:
        return tirx.BufferLoad(load.source, list(map(_clamped, load.indices, load.source.shape)))

    step, wanted = segment.loop_var, []
    for load in distinct(loads(segment.body)):
        *row, column = list(load.indices) or [integer(0)]
        gathers = (
            step in set(scalars(loads(row))) and lane not in set(scalars(row)) and step_of(column, lane) == 1
        )
        plain = all(dtype_of(x) in ("int32", "int64") for x in loads(row)) and not find(row, DIVISIONS)
        if (
            gathers
            and plain
            and defined_in(segment.body).isdisjoint(scalars(load))
            and stored_in(segment).isdisjoint(sources(row))
        ):
            # One more, since a row need not begin with a line.
            for offset in [*range(0, count, LINE_BYTES // itemsize(load)), count - 1]:
                later = substitute(load, {step: step + distance, lane: integer(offset)})
                wanted.append(prefetched(rewrite(later, ir.TensorLoad, clamped), cache=1))
    return with_bodies(segment, [sequence([*wanted, *statements(segment.body)])])


def _run(lane: Var, count: Expr, width: int, is_held: bool, body: Stmt) -> Stmt:
    """Whole vectors, and then one by one. Arrays stay in registers only if their loops are unrolled."""
    code, body = Code({}), rewrite(body, tirx.BufferStore, _eager)
    whole = (
        code.simplify(tirx.max(count, 0) // width) if width > 1 and _fits_vectors(body, lane, width) else 0
    )
    if constant(whole) != 0:
        kind = tirx.ForKind.UNROLLED if is_held and constant(whole) else tirx.ForKind.SERIAL
        with code.loop("piece", whole, kind) as piece, code.vectorized(width) as own:
            code.add(with_own_names(substitute(body, {lane: piece * width + own})))
    if constant(rest := code.simplify(count - whole * width)) != 0:
        with code.loop("rest", rest) as own:
            code.add(with_own_names(substitute(body, {lane: whole * width + own})))
    return code.kernel()


def _eager(store: Stmt) -> Stmt:
    """A choice between values that are safe to load needs no branch, as in `x = if_then_else(keep, x, 0)`."""
    safe = [[use.buffer, list(use.indices)] for use in accesses(store) if not use.guards]

    def chosen(call: Expr) -> Expr:
        if call_name(call) != "if_then_else":
            return call
        arms = list(call.args[1:])
        divisors = [x.b for x in find(arms, DIVISIONS)]
        cheap = not find(arms, ir.Call) and all("float" in dtype_of(x) or constant(x) for x in divisors)
        known = all(any(same([x.source, list(x.indices)], place) for place in safe) for x in loads(arms))
        return tirx.Select(*call.args) if cheap and known else call

    return tirx.BufferStore(store.buffer, rewrite(store.value, ir.Call, chosen), store.indices)


def _fits_vectors(body: Stmt, lane: Var, width: int) -> bool:
    """Straight-line code whose accesses are each one run of memory, or one element."""
    if not all(isinstance(step, tirx.Bind | tirx.BufferStore) for step in statements(body)):
        return False
    tests = [call.args[0] for call in find(body, ir.Call) if call_name(call) == "if_then_else"]
    names = {bind.var for bind in find(body, tirx.Bind)}
    if (names | {lane}).intersection(scalars(tests)) or (names and tests):
        return False
    code = Code({})
    for use in accesses(body):
        if dtype_of(use.buffer) in ("bool", "bfloat16") or "float8" in dtype_of(use.buffer):
            return False
        if not use.indices or lane not in set(scalars(list(use.indices))):
            continue
        *outer, last = use.indices
        if lane in set(scalars([outer, loads(last)])):
            return False
        own = code.variable("own", width)
        within = code.simplify(substitute(last, {lane: code.variable("piece", 1 << 20) * width + own}))
        if step_of(within, own) not in (0, 1):
            return False
    return True


RULE = Rule("cpu_update", "cpu", UpdateHint, propose, estimate, schedule)
