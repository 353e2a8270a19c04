"""A correct schedule for any function.

It moves and threads only loops whose iterations are independent, so each element is computed by the
same operations in the same order as in the script. The reference is scheduled by it for that reason.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping

from pydantic import StrictBool
from tvm import s_tir, tirx
from tvm.s_tir import Schedule, ScheduleError

from tunery_core.devices import Device
from tunery_core.evaluate import Undecidable, evaluate
from tunery_core.ir import accesses, find, nest_of, scalars, top_level
from tunery_core.nodes import Stmt, Var
from tunery_rules.analysis.access import Access, size
from tunery_rules.analysis.dependence import independent_loops
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.reading import operation_of
from tunery_rules.cpu import machine
from tunery_rules.cpu.loops import cut, fixed_extent, fuse, read_position
from tunery_rules.hints import Extent, Hint, Rule


class GeneralHint(Hint):
    """Any function. It never changes the order of the arithmetic.

    Loops that hold no block stay serial. Where no other rule applies, `tunery tune` says so on standard
    error, with each rule's reason, and `tunery.tune` logs a warning to the logger `tunery`.
    """

    # Spread the independent loops over the device's threads.
    parallel: StrictBool = False
    # How many results a reduction works on at once, in its innermost loop.
    step: Extent = 1


def propose(analysis: Analysis, device: Device) -> Iterator[GeneralHint]:
    steps = (1, 8, 2048) if any(block.reduced and block.spatial for block in analysis.blocks) else (1,)
    threaded = device.threads > 1 and any(_movable(stmt) for stmt in top_level(analysis.func))
    return GeneralHint.each(parallel=(False, True) if threaded else (False,), step=steps)


def estimate(analysis: Analysis, device: Device, hint: GeneralHint) -> float:
    # Without a normal form, a store mostly waits for an earlier one or for a test of data.
    each = 8.0 if analysis.no_normal_form else 2.0
    cycles = each * max(analysis.flops, sum(block.count for block in analysis.blocks))
    for block in (block for block in analysis.blocks if block.reduced and block.spatial):
        along = block.stores[0].contiguous
        strided = along is not None and any(
            read.step(along) > 1 and _axis_to_move(block, read) is None for read in block.reads
        )
        # Many results at once pay where they are neighbours in memory; otherwise a few do.
        cycles += block.count * (4 / hint.step + strided * hint.step / 64)
    work = cycles * machine.ARITHMETIC + machine.traffic(device, analysis.bytes, analysis.bytes)
    for block in analysis.blocks:
        work += block.count * machine.function_counts(block, inline_exp=False)[1] * machine.CALLS
    return machine.seconds(device, work, device.threads, hint.parallel)


def schedule(analysis: Analysis, device: Device, hint: GeneralHint) -> Schedule:
    nests = [(stmt, movable) for stmt in top_level(analysis.func) if (movable := _movable(stmt))]
    while True:
        # `independent_loops` stands in for TVM's checks, which trust the script and refuse in-place updates.
        sch = Schedule(analysis.func, enable_check=False)
        for position, (stmt, movable) in enumerate(nests):
            try:
                _schedule_nest(sch, stmt, movable, hint, analysis.sizes)
            except ScheduleError:
                # A step can't be undone, and to copy the schedule before each nest would take far longer.
                del nests[position]
                break
            if hint.step > 1 and not analysis.no_normal_form:
                with contextlib.suppress(ScheduleError):
                    _transpose_operands(sch, stmt, operation_of(stmt, analysis.sizes))
        else:
            return sch


def _axis_to_move(block: Operation, read: Access) -> int | None:
    """Where an operand that is read many times over has neighbouring results far apart."""
    along = block.stores[0].contiguous
    alone = sum(other.buffer == read.buffer for other in block.reads) == 1
    touched = min(math.prod(read.shape), size(list(read.strides)))
    if along is None or read.step(along) <= 1 or not alone or block.count < 16 * touched:
        return None
    axes = (axis for axis, index in enumerate(read.indices) if index.kind in ("plain", "shifted"))
    return next((axis for axis in axes if read.indices[axis].driver == along), None)


def _transpose_operands(sch: Schedule, stmt: Stmt, block: Operation) -> None:
    handle = sch.get_sblock(block.name)
    guarded = {access.buffer.name for access in accesses(stmt) if access.guards}
    for read in block.reads:
        if block.reduced and (axis := _axis_to_move(block, read)) is not None:
            position = read_position(sch, handle, read.buffer)
            if read.indices[axis].kind == "plain":
                sch.cache_read(handle, position, "global")
                indices = [tirx.Var(f"i{number}", "int32") for number in range(len(read.shape))]
                moved = tirx.IndexMap(indices, [*indices[:axis], *indices[axis + 1 :], indices[axis]], None)
                sch.transform_layout(handle, ("read", position), moved)
            elif read.buffer not in guarded:
                # `cache_read` would copy the whole buffer, however little of it is read.
                variables = [axis.var for axis in nest_of(stmt)[1].block.iter_vars]
                used = sorted(read.strides, key=lambda iterator: iterator == block.stores[0].contiguous)
                order = tirx.IndexMap(variables, [iterator.var for iterator in used], None)
                sch.reindex_cache_read(handle, position, "global", order)


def _movable(stmt: Stmt) -> list[int]:
    """TVM's primitives reach a loop only through a block under it."""
    return independent_loops(stmt) if find(stmt, s_tir.SBlock) else []


def _schedule_nest(
    sch: Schedule, stmt: Stmt, movable: list[int], hint: GeneralHint, sizes: Mapping[Var, int]
) -> None:
    nest, inside = nest_of(stmt)
    outermost = find(stmt, s_tir.SBlock)[-1]
    loops = sch.get_loops(sch.get_sblock(outermost.name_hint))[: len(nest)]
    outer = [loops[position] for position in movable]
    rest = [loop for position, loop in enumerate(loops) if position not in movable]
    axes = inside.block.iter_vars if isinstance(inside, s_tir.SBlockRealize) else []
    if hint.step > 1 and any(axis.iter_type == 2 for axis in axes):
        last = _contiguous(stmt, [nest[position] for position in movable])
        if fixed_extent(sch, outer[last]) is None and _is_within(nest[movable[last]], hint.step, sizes):
            # A tile would run mostly past its end, behind a test that keeps LLVM from vectorizing.
            tile = outer.pop(last)
        else:
            outer[last], tile = cut(sch, outer[last], hint.step)
        sch.reorder(*outer, *rest, tile)
    elif hint.parallel:
        sch.reorder(*outer, *rest[: max(movable) + 1 - len(movable)])
        # The innermost loop is left whole, for LLVM to vectorize.
        outer = outer if rest else outer[:-1] or outer
    if hint.parallel and outer:
        sch.parallel(fuse(sch, outer))


def _is_within(loop: Stmt, step: int, sizes: Mapping[Var, int]) -> bool:
    try:
        return bool(evaluate(loop.extent, sizes) <= step)
    except Undecidable:
        return False


def _contiguous(stmt: Stmt, loops: list[Stmt]) -> int:
    """Which of the loops moves the last index of what the nest writes."""
    order = scalars(list(accesses(stmt)[-1].indices))
    rank = {var: position for position, var in enumerate(order)}
    return max(range(len(loops)), key=lambda position: rank.get(loops[position].loop_var, -1))


RULE = Rule("cpu_general", "cpu", GeneralHint, propose, estimate, schedule)
