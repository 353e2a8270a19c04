"""A thread for each chunk of columns of each iteration, wherever the script's result allows that."""

import math
from collections.abc import Iterator
from typing import Literal

from pydantic import StrictBool
from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import accesses, constant, find, itemsize, loads, same, scalars, sequence, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import costly, distinct
from tunery_rules.analysis.polynomials import step_of, term_of
from tunery_rules.analysis.updates.loops import allocated_in, workspace
from tunery_rules.analysis.updates.tables import with_tables
from tunery_rules.analysis.updates.update import SEGMENT_STEPS, Update, count_of, updates_of
from tunery_rules.cuda import cost
from tunery_rules.cuda.combine import exchanged
from tunery_rules.cuda.hints import Lanes, Splits
from tunery_rules.cuda.update import duplicates
from tunery_rules.cuda.update.chunks import add_chunk
from tunery_rules.cuda.update.segments import add_warp, segments_for_warps, terms_of
from tunery_rules.cuda.update.threads import each_point, extent_of, fits_32_bits, in_memory_order
from tunery_rules.hints import Hint, InvalidHint, NotApplicable, Rule, schedule_of
from tunery_rules.writing.code import VECTOR_BYTES, WARP, Code, ceil_div, function_of, integer, product

Method = Literal["serial", "search", "sort"]

# Where the number of iterations is symbolic, a call with up to so many searches, and one with more sorts.
_FEW = 64
# The sort is then laid out for at least so many.
_MANY = 1 << 14


class UpdateHint(Hint):
    """Scatters, updates in place, stores under a condition and segment sums.

    One element's terms are never shared among threads, so a histogram with few bins can't fill a card. With a
    symbolic number of iterations, a small call searches for duplicates and a large one sorts.
    """

    # Threads in a block.
    thread: Literal[32, 64, 128, 256, 512, 1024] = 128
    # Consecutive columns that a thread takes at once, as far as that divides their number.
    vectorize: Lanes = 1
    # How stores to one element keep their order. `search`: each thread looks through all indices. `sort`: a
    # merge sort comes first, with a kernel for every factor of 32. `serial`: one thread runs all iterations
    # of its columns.
    duplicates: Method = "sort"
    # How many warps share the search for the last store under a condition.
    split_k: Splits = 1
    # For single elements: `warp` loads 32 terms of a segment at once, and `thread` gives each segment one
    # thread.
    segments: Literal["thread", "warp"] = "thread"
    # Compute a function such as `sin` once, in a kernel of its own, where iterations share its argument.
    tables: StrictBool = False


def _updates(analysis: Analysis, tables: bool = False) -> list[Update]:
    if isinstance(found := updates_of(analysis), str):
        raise NotApplicable(found)
    return with_tables(found, analysis.sizes) if tables else found


def propose(analysis: Analysis, device: Device) -> Iterator[UpdateHint]:
    updates = _updates(analysis)
    methods: list[Method] = ["serial"]
    if ordered := [update for update in updates if update.ordered]:
        # A kernel for a symbolic number of iterations may be called with many more.
        grows = any(constant(duplicates.length_of(update)) is None for update in ordered if update.key)
        fixed = (constant(product([loop.extent for loop in update.independent])) or 0 for update in ordered)
        fits = all(fits_32_bits(update, [extent_of(x) for x in update.ordered]) for update in ordered)
        offered: dict[Method, bool] = {
            "serial": not grows or not fits or min(fixed) >= 1 << 15,
            "search": fits,
            "sort": fits and any(update.key for update in ordered),
        }
        methods = [method for method, applies in offered.items() if applies]
    stores = [
        use for u in updates if u.columns is not None for use in accesses(u.body) if use.value is not None
    ]
    widths = {VECTOR_BYTES // itemsize(use.buffer) // half for use in stores for half in (1, 2)}
    lanes = {max(_lanes(update, width) for update in updates) for width in (1, *widths)}
    searches = [count_of([duplicates.length_of(u)], analysis.sizes) for u in ordered if not u.key]
    splits = [n for n in (1, 8, 32, 128, 512) if n == 1 or 4 * WARP * n <= max(searches, default=0)]
    tables = {False, len(_updates(analysis, True)) > len(updates)}
    segments = ["thread", "warp"][: 1 + any(map(segments_for_warps, updates))]
    for method in methods:
        own = splits if method != "serial" else [1]
        yield from UpdateHint.each(
            thread=(32, 128, 256),
            vectorize=sorted(lanes),
            duplicates=[method],
            split_k=own,
            segments=segments,
            tables=tables,
        )


def estimate(analysis: Analysis, device: Device, hint: UpdateHint) -> float:
    updates = _updates(analysis, hint.tables)
    return sum(_seconds(update, analysis, device, hint, 1 / len(_updates(analysis))) for update in updates)


def schedule(analysis: Analysis, device: Device, hint: UpdateHint) -> Schedule:
    kernels = [
        kernel for update in _updates(analysis, hint.tables) for kernel in _kernels(update, analysis, hint)
    ]
    return schedule_of(function_of(analysis.func, kernels, {}))


def _lanes(update: Update, most: int) -> int:
    columns = update.columns
    if columns is None or any(columns.same_as(loop) for loop in update.batch if update.ordered):
        return 1
    return math.gcd(most, term_of(columns.extent).scale)


def _kernels(update: Update, analysis: Analysis, hint: UpdateHint) -> list[Stmt]:
    if hint.segments == "warp" and segments_for_warps(update):
        code, extents = Code({}), [*map(extent_of, update.loops), integer(WARP)]
        with each_point(code, update, extents, hint.thread) as (*rows, lane):
            add_warp(code, update, {x.loop_var: row for x, row in zip(update.loops, rows, strict=True)}, lane)
        return [code.kernel()]
    if not update.ordered or hint.duplicates == "serial":
        return [_kernel(update.serial, hint)]
    if not update.key:
        return _last_store(update, hint)
    length = duplicates.length_of(update)
    tuned, is_fixed = count_of([length], analysis.sizes), constant(length) is not None
    if is_fixed and hint.duplicates == "search":
        return [_kernel(update, hint)]
    passes = duplicates.passes_for(tuned if is_fixed else max(tuned, _MANY))
    sorting, entries = duplicates.sorted_list(update, passes, hint.thread)
    kernels = [*sorting, _kernel(update, hint, entries)]
    if is_fixed:
        return kernels
    few = max(tuned, _FEW) if hint.duplicates == "search" else min(tuned - 1, _FEW)
    return [tirx.IfThenElse(length <= few, _kernel(update, hint), sequence(kernels))]


def _kernel(update: Update, hint: UpdateHint, entries: duplicates.SortedList | None = None) -> Stmt:
    code, lanes, loops = Code({}), _lanes(update, hint.vectorize), in_memory_order(update, update.loops)
    column = None if update.columns is None else update.columns.loop_var
    extents = [extent_of(loop) // (lanes if loop.same_as(update.columns) else 1) for loop in loops]
    with each_point(code, update, [code.simplify(extent) for extent in extents], hint.thread) as places:
        point = {loop.loop_var: place for loop, place in zip(loops, places, strict=True)}

        def write(number: Expr | None) -> None:
            own = point | ({} if number is None else duplicates.iteration(update, number))
            first = integer(0) if column is None else own.pop(column) * lanes
            add_chunk(
                code, substitute(update.guarded if number is None else update.body, own), column, first, lanes
            )

        if not update.ordered:
            write(None)
        elif entries is None:
            duplicates.by_search(code, update, point, write)
        else:
            entries.write(code, point, write)
    return code.kernel()


def _last_store(update: Update, hint: UpdateHint) -> list[Stmt]:
    """Warps find the last iteration whose guards hold, and one thread runs it."""
    extents = [extent_of(loop) for loop in update.independent]
    partial = workspace("last", [*extents, integer(hint.split_k)], "int32")
    kernels = []
    for splits, merges in [(hint.split_k, False), (1, True)][: 1 + (hint.split_k > 1)]:
        code = Code({})
        with each_point(code, update, [*extents, integer(splits), integer(WARP)], hint.thread) as places:
            *rows, split, lane = places
            point = {loop.loop_var: row for loop, row in zip(update.independent, rows, strict=True)}
            length = integer(hint.split_k) if merges else duplicates.length_of(update)
            code.store(last := code.array("last", 1, "int32"), 0, integer(-1))
            with code.loop("step", ceil_div(length, splits * WARP)) as step:
                number = (step * splits + split) * WARP + lane
                with code.when(number < length):
                    found = duplicates.holds(update, number, integer(-1))
                    found = substitute(found, point | duplicates.iteration(update, number))
                    code.store(last, 0, tirx.max(last[0], partial[*rows, number] if merges else found))
            with code.unrolled("level", WARP.bit_length() - 1) as level:
                code.store(last, 0, tirx.max(last[0], exchanged(last[0], 1 << level)))
            with code.when(tirx.EQ(lane, 0)):
                if splits > 1:
                    code.store(partial, [*rows, split], last[0])
                else:
                    with code.when(last[0] >= 0):
                        body = substitute(update.body, point | duplicates.iteration(update, last[0]))
                        add_chunk(code, body, None, integer(0), 1)
        kernels.append(code.kernel())
    return kernels


def _seconds(update: Update, analysis: Analysis, device: Device, hint: UpdateHint, share: float) -> float:
    def count(loops: list[Stmt]) -> int:
        return count_of([loop.extent for loop in loops], analysis.sizes)

    def launch(threads: int, moved: float, steps: float, trips: float) -> float:
        """The counts are one thread's."""
        blocks, total = math.ceil(threads / hint.thread), threads * moved
        dram_bytes = min(total, analysis.bytes * share)
        return cost.seconds(
            device,
            blocks,
            hint.thread,
            32,
            dram_bytes=dram_bytes,
            l2_bytes=total,
            instructions=steps,
            round_trips=trips,
        )

    if hint.segments == "warp" and (segments := segments_for_warps(update)):
        terms = [(term, loop.loop_var) for loop in segments for term in terms_of(loop, update.body)]
        moved = sum(_bytes(term.source, list(term.indices), step, 1) for term, step in terms)
        return launch(count(list(update.loops)) * WARP, moved, 20 + SEGMENT_STEPS * (1 + len(terms)) / 2, 3)
    update = update.serial if hint.duplicates == "serial" else update
    length, rows = count(list(update.ordered)), count(update.independent)
    if update.ordered and not fits_32_bits(update, [extent_of(x) for x in update.ordered]):
        raise InvalidHint("the number of its iterations may not fit 32 bits, so `duplicates` must be serial")
    if update.ordered and not update.key:
        along = update.ordered[-1].loop_var
        moved = sum(_bytes(x.source, list(x.indices), along, 1) for x in distinct(loads(list(update.guards))))
        each = math.ceil(length / WARP / hint.split_k)
        merging = launch(rows * WARP, 4, 40, 2) if hint.split_k > 1 else 0
        return launch(rows * hint.split_k * WARP, moved * each, 30 + 6 * each, 1.5 + each / 8) + merging
    lanes = _lanes(update, hint.vectorize)
    moved, steps, trips = _counts(update, lanes, analysis)
    threads = max(1, length * rows // lanes)
    if not update.ordered:
        return launch(threads, moved, steps, trips)
    if hint.duplicates == "search":
        scans = length * (1 if update.overwrites else 1.5)
        return launch(threads, moved, steps + scans * (4 + 2 * len(update.key)), trips + scans / 64)
    passes, sorting = duplicates.passes_for(length), 0.0
    for at in range(passes):
        run = duplicates.FAN_IN**at
        probes = (math.ceil(length / run) if at == passes - 1 else duplicates.FAN_IN) * run.bit_length()
        sorting += launch(length * count(update.batch), 48, 20 + 8 * probes, 1 + probes / 32)
    return sorting + launch(threads, moved + 2, steps + 30, trips + 2)


def _counts(update: Update, lanes: int, analysis: Analysis) -> tuple[float, float, float]:
    """A thread's bytes, instructions and waits for memory, from the code that it would run."""
    code, loops = Code({}), in_memory_order(update, update.loops)
    along, chunk = loops[-1].loop_var if loops else None, code.variable("chunk", 1 << 20)
    column = None if update.columns is None else along
    body = (
        update.guarded if column is not None or along is None else substitute(update.guarded, {along: chunk})
    )
    add_chunk(code, body, column, chunk * lanes, lanes)
    kernel = code.kernel()
    kinds = {loop.loop_var: loop.kind for loop in find(kernel, tirx.For)}
    moved, steps, trips, seen = 0.0, 15.0, 1.5, list[list[Expr]]()
    for use in accesses(kernel):
        vector, unrolled, serial = (
            count_of([loop.extent for loop in use.loops if kinds[loop.var] == kind], analysis.sizes)
            for kind in (tirx.ForKind.VECTORIZED, tirx.ForKind.UNROLLED, tirx.ForKind.SERIAL)
        )
        steps += (
            0 if use.value is None else serial * unrolled * (1 + cost.CALL_INSTRUCTIONS * costly([use.value]))
        )
        place = [use.buffer, *use.indices, integer(int(use.value is None))]
        if use.buffer in allocated_in(kernel) or any(same(place, known) for known in seen):
            continue
        seen.append(place)
        used = set(scalars(list(use.indices)))
        own = (x.extent for x in use.loops if kinds[x.var] == tirx.ForKind.UNROLLED and x.var in used)
        times = serial * count_of(list(own), analysis.sizes)
        moved += times * _bytes(use.buffer, list(use.indices), chunk, vector)
        steps += 3 * times
        trips += (serial > 1) * serial / 4
    return moved, steps, trips


def _bytes(buffer: Var, indices: list[Expr], along: Var, width: int) -> float:
    """What one access moves for each thread. Neighbouring threads take neighbouring values of `along`."""
    if along not in set(scalars(indices)):
        return cost.SECTOR_BYTES / WARP
    step = None if along in set(scalars([indices[:-1], loads(indices)])) else step_of(indices[-1], along) or 1
    # Where threads are far apart, the cache saves about half of their sectors.
    most = min(cost.SECTOR_BYTES, max(cost.SECTOR_BYTES / 2, 2 * width * itemsize(buffer)))
    return min(most, max(abs(step or WARP), width) * itemsize(buffer))


RULE = Rule("cuda_update", "cuda", UpdateHint, propose, estimate, schedule)
