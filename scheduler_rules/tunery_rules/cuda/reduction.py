"""Reductions, with whatever follows them row by row.

Where the reduced axis is contiguous, neighbouring threads share a row. Where a spatial axis is, they take
neighbouring rows, and `threadIdx.y` splits the reduction. Either way a warp reads consecutive addresses.
"""

import itertools
import math
from collections.abc import Iterator

from tvm import tirx

from tunery_core.devices import Device
from tunery_core.ir import constant, itemsize, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.access import Axes, size
from tunery_rules.cuda import cost
from tunery_rules.cuda.combine import ThreadGroup, combine
from tunery_rules.cuda.cost import chunk_cost, dram_waste, lane_choices
from tunery_rules.cuda.dots import dot_instructions, dots
from tunery_rules.cuda.gated import product_rule
from tunery_rules.cuda.hints import THREADS, Count, Lanes, Splits, Threads
from tunery_rules.cuda.rows import Rows
from tunery_rules.cuda.split import PART, split_stages
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.thread_slice import Span, ThreadSlice, most_lanes
from tunery_rules.hints import Hint, InvalidHint, NotApplicable
from tunery_rules.writing.code import WARP, Code, ceil_div, extent_of, integer

# Beyond this many points to a thread, the unrolled code outgrows the instruction cache.
_POINTS = 512
# Of a wider group of k, the compiler holds back the loads that it needs last.
_LIVE_OF_GROUP = 64
# A block's place is free only once its last warp is done, so large blocks leave memory idle for longer.
_IDLE_PER_THREAD = 0.02 / 1024


class ReductionHint(Hint):
    """Sums, products, extremes, argmax, GEMV and pooling, with whatever follows them row by row.

    There are no atomics, so results repeat exactly. A softmax or a norm keeps the first `reduce_thread` *
    `vectorize` * `unroll` elements of its row in registers, and reads the rest again for each sweep. In a
    quantised product a thread takes `unroll` whole groups at once, and sums 8-bit activations by `dp4a`.
    """

    # Thread groups in a block. With `reduce_thread` it must give whole warps.
    thread: Threads = 1
    # Threads in a thread group, which share its rows.
    reduce_thread: Threads = 32
    # Rows for each thread group, which then loads a GEMV's vector once for all of them. Where a spatial
    # axis is contiguous, it counts chunks of rows.
    step: Count = 1
    # Consecutive elements that a thread takes at once. It must divide the contiguous axis at every shape.
    vectorize: Lanes = 1
    # Such chunks that a thread loads before it computes.
    unroll: Count = 1
    # Blocks that share a row. A second kernel merges their results.
    split_k: Splits = 1


def along_rows(stage: Stage) -> bool:
    """Is the reduced axis the contiguous one?"""
    return stage.dominant.contiguous not in stage.rows


def propose(stage: Stage, device: Device) -> Iterator[ReductionHint]:
    if not stage.columns:
        raise NotApplicable("the function has no reduction")
    adjacent = along_rows(stage)
    for lanes in lane_choices(stage.dominant, stage.columns if adjacent else stage.rows, _most_lanes(stage)):
        rows, columns = _chunks(stage, stage.columns, lanes, adjacent)
        reuse = any(not set(read.strides) >= set(stage.rows) for read in stage.steps[0].reads)
        for group, block in itertools.product(THREADS, (32, 128, 256, 512, 1024)):
            groups = block // group
            fits = group < 2 * columns and (groups < 2 * rows or block == WARP) and groups
            if not fits or (group < min(8, columns // 8) if adjacent else groups < min(4, rows)):
                continue
            each = math.ceil(columns / group)
            unrolls = {min(each, 2), min(each, 4), min(each, 8), each if each <= 16 else 4}
            unrolls = {1, min(each, 2)} if stage.steps[0].inner else unrolls
            for step, unroll in itertools.product((1, 2, 4) if reuse else (1,), sorted(unrolls)):
                blocks = math.ceil(rows / groups / step)
                wanted = (device.card.multiprocessors * x / blocks for x in (1, 2048 / block, 8192 / block))
                splits = {min(1 << max(0, round(math.log2(w))), 1024) for w in wanted}
                fields = {"thread": groups, "reduce_thread": group, "step": step, "vectorize": lanes}
                for split in sorted({1} | {s for s in splits if each >= 2 * s * unroll}):
                    if step == 1 or groups * step <= rows:
                        yield ReductionHint.model_validate(fields | {"unroll": unroll, "split_k": split})


def estimate(stage: Stage, device: Device, hint: ReductionHint) -> float:
    hint = _by_whole_groups(stage, hint)
    if hint.thread * hint.reduce_thread % WARP:
        raise InvalidHint(f"thread times reduce_thread must be whole warps of {WARP}")
    if _most_lanes(stage) % hint.vectorize:
        raise InvalidHint(f"the contiguous axis is not a multiple of {hint.vectorize} at every shape")
    inner = stage.steps[0].inner
    if hint.step * hint.unroll * (inner.width // 2 if inner else hint.vectorize) > _POINTS:
        raise InvalidHint(f"step, unroll and vectorize give a thread more than {_POINTS} points at once")
    if hint.split_k > 1 and hint.split_k * size(stage.rows) >= 2**28:
        raise InvalidHint(f"there are too many rows for {hint.split_k} partial results of each")
    return sum(_seconds(device, *part) for part in _parts(stage, hint))


def kernels(stage: Stage, device: Device, hint: ReductionHint, views: dict[Var, Var]) -> list[Stmt]:
    return [_kernel(Code(views), *part) for part in _parts(stage, _by_whole_groups(stage, hint))]


def _by_whole_groups(stage: Stage, hint: ReductionHint) -> ReductionHint:
    """With a sum within each group of k, a chunk is one group. Vectors are rounded up to whole ones."""
    if (inner := stage.steps[0].inner) is None or hint.vectorize == 1:
        return hint
    groups = math.ceil(hint.unroll * hint.vectorize / inner.width)
    return hint.model_copy(update={"vectorize": 1, "unroll": groups})


def _kernel(code: Code, stage: Stage, hint: ReductionHint, adjacent: bool) -> Stmt:
    group = ThreadGroup(hint.reduce_thread, hint.thread, adjacent).bound(code)
    member, number = group.place
    row_lanes, column_lanes = (1, hint.vectorize) if adjacent else (hint.vectorize, 1)
    block = code.bind("blockIdx.x", ceil_div(extent_of(stage.rows) // row_lanes, hint.thread * hint.step))
    part = code.bind("blockIdx.y", hint.split_k) if hint.split_k > 1 else integer(0)
    span = Span(code, stage.rows, block * hint.thread * hint.step + number, hint.thread, hint.step, row_lanes)
    # No index guards a single row, so every group would load what the first one updates.
    busy = [number < 1] * (not stage.rows)
    leader = [tirx.EQ(member, 0), *busy]
    rows = Rows(code, stage, span, writer=leader)
    sweeps = [step for step in stage.steps if step.columns]
    held: dict[Axes, ThreadSlice] = {}

    def slices(columns: Axes) -> Iterator[ThreadSlice]:
        """The rounds of one sweep along the row."""
        reach = group.size * hint.unroll

        def thread_slice(round_: Expr) -> ThreadSlice:
            start = (round_ * hint.split_k + part) * reach + member
            own = Span(code, columns, start, group.size, hint.unroll, column_lanes)
            return ThreadSlice(code, span, own.only(*busy))

        rounds = code.simplify(ceil_div(extent_of(columns) // column_lanes, reach * hint.split_k))
        holds = len(sweeps) > 1 and columns == stage.columns
        if holds:
            yield held.setdefault(columns, thread_slice(integer(0)))
        if not (holds and constant(rounds) == 1):
            with code.loop("round", rounds - holds) as round_:
                yield thread_slice(round_ + holds)

    for step in stage.steps:
        operation, reducer = step.operation, step.reducer
        last = not any(later.columns for later in stage.steps[stage.steps.index(step) + 1 :])
        if not step.columns:
            with code.when(*leader * last):
                rows.compute(operation)
        elif reducer is None:
            for thread_slice in slices(step.columns):
                values = thread_slice.evaluated(
                    operation.writes, [rows.known(w.value) for w in operation.writes]
                )
                for write, value in zip(operation.writes, values, strict=True):
                    if write.buffer in stage.kept:
                        thread_slice.store(write.buffer, write.indices, value)
        else:
            partials = [rows.slice.registers("partial", dtype) for dtype in reducer.dtypes]
            rows.slice.set(partials, reducer.identities, inside=False)
            for thread_slice in slices(step.columns):
                terms = [rows.known(term) for term in reducer.terms]
                if step.inner:
                    terms = substitute(
                        terms, {step.inner.quantized.dot: dots(code, step.inner, thread_slice)}
                    )
                terms = thread_slice.fetch(terms)
                with thread_slice.each() as at:
                    thread_slice.merge(reducer.advance, partials, terms, at)
            combine(code, rows.slice, reducer, partials, group, *leader * last)
            writes = operation.changed(lambda expr: substitute(expr, {PART: part})).writes
            with code.when(*leader * last):
                rows.set(writes, reducer.finished(partials))
    return code.kernel()


def _parts(stage: Stage, hint: ReductionHint) -> Iterator[tuple[Stage, ReductionHint, bool]]:
    """A kernel each: its stage, its hint, and whether neighbouring threads share a row."""
    if hint.split_k == 1:
        yield stage, hint, along_rows(stage)
        return
    groups = min(WARP, 1 << (size(stage.rows) - 1).bit_length())
    group = max(WARP // groups, min(hint.split_k, 256 // groups))
    merging = ReductionHint(thread=groups, reduce_thread=group, unroll=min(8, -(-hint.split_k // group)))
    for part, merges in split_stages(stage, hint.split_k):
        yield (part, merging, False) if merges else (part, hint, along_rows(stage))


def _most_lanes(stage: Stage) -> int:
    # Lanes then run within a group.
    if stage.steps[0].inner:
        return 1
    if not along_rows(stage):
        return most_lanes(stage.rows)
    return min(most_lanes(step.columns) for step in stage.steps if step.columns)


def _chunks(stage: Stage, columns: Axes, lanes: int, adjacent: bool) -> tuple[int, int]:
    rows, length = max(1, size(stage.rows)), max(1, size(columns))
    return (rows, max(1, length // lanes)) if adjacent else (max(1, rows // lanes), length)


def _seconds(device: Device, stage: Stage, hint: ReductionHint, adjacent: bool) -> float:
    group = ThreadGroup(hint.reduce_thread, hint.thread, adjacent)
    threads, slots = group.size * group.count, hint.step * (1 if adjacent else hint.vectorize)
    rows = _chunks(stage, (), hint.vectorize, adjacent)[0]
    blocks = math.ceil(rows / group.count / hint.step) * hint.split_k
    sweeps = [step for step in stage.steps if step.columns]
    inside = {buffer.name for buffer in stage.written}
    instructions, l2_bytes, near_bytes, round_trips, held, streamed = 30.0, 0.0, 0.0, 1.0, 0.0, 0.0
    seen: set[str] = set()
    for step in sweeps:
        operation, columns = step.operation, step.columns
        length = _chunks(stage, columns, hint.vectorize, adjacent)[1]
        rounds = math.ceil(length / (group.size * hint.unroll * hint.split_k))
        # The part of the chunks that lie inside the row.
        busy = length / (group.size * hint.unroll * hint.split_k * rounds)
        points = hint.step * hint.unroll * hint.vectorize
        instructions += rounds * (points * operation.instructions + 4 + 2 * hint.unroll * (busy < 1))
        reads = [read for read in operation.reads if read.buffer not in inside]
        round_trips += rounds - all(read.buffer in seen for read in reads)
        live = 0.0
        for access in reads + ([] if step.reducer else operation.stores):
            by_row, by_column = (bool(set(axes) & set(access.strides)) for axes in (stage.rows, columns))
            axes, neighbours = (columns, group.size) if adjacent else (stage.rows, group.count)
            chunk = chunk_cost(access, axes, hint.vectorize, neighbours)
            chunks = hint.step**by_row * hint.unroll**by_column
            times = chunks * (rounds - (access.buffer in seen))
            instructions += times * (chunk.instructions + 1)
            near_bytes += times * chunk.bytes * chunk.waste * busy
            l2_bytes += times * chunk.bytes * chunk.waste * busy * group.count**by_row * group.size**by_column
            if len(sweeps) > 1 and step is not sweeps[-1] and access.buffer not in seen:
                held += chunks * chunk.registers
                seen.add(access.buffer)
            if rounds > 1 or access.buffer not in seen:
                # The compiler holds back what it needs last, where registers are short.
                live += chunks * chunk.registers * (1 if by_row or not stage.rows else 0.5)
        if step.inner:
            instructions += rounds * hint.unroll * dot_instructions(step.inner, hint.step)
            for access in (read for operand in step.inner_operands for read in operand.reads):
                by_row = any(axis.extent > 1 for axis in stage.rows if axis in access.strides)
                share = access.bytes / size([x for x in stage.rows + columns if x in access.strides])
                held_bytes = min(share, step.inner.width * access.itemsize) * hint.step**by_row * hint.unroll
                near_bytes += rounds * held_bytes * busy
                l2_bytes += rounds * held_bytes * busy * group.count**by_row * group.size
                live += held_bytes / 4 * min(1, _LIVE_OF_GROUP / step.inner.width)
        streamed = max(streamed, live)
    partials = slots * sum(len(step.reducer.terms) for step in sweeps if step.reducer)
    instructions += partials * 2 * (math.log2(group.in_warp) + group.warps - 1)
    instructions += slots * sum(step.operation.instructions for step in stage.steps if not step.columns)
    itemsizes = sum(itemsize(d) for step in sweeps if step.reducer for d in step.reducer.dtypes)
    reach = (stage.columns, group.size * hint.unroll) if adjacent else (stage.rows, group.count * hint.step)
    wasted = dram_waste(stage.dominant, reach[0], reach[1] * hint.vectorize)
    return cost.seconds(
        device,
        blocks=blocks,
        threads=threads,
        registers=20 + held + streamed + 1.5 * partials,
        dram_bytes=(stage.bytes + wasted) * (1 + _IDLE_PER_THREAD * threads),
        l2_bytes=l2_bytes * blocks,
        instructions=instructions,
        round_trips=round_trips,
        barriers=len(sweeps) * (group.warps > 1) + 0.4 * math.log2(group.in_warp) * len(sweeps),
        shared_bytes=slots * group.warps * group.count * itemsizes * (group.warps > 1),
        near_bytes=near_bytes,
    )


RULE = product_rule("cuda_reduction", ReductionHint, propose, estimate, kernels)
