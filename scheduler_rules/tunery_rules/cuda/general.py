"""A correct kernel for any function: one for each loop nest, with a thread for each independent iteration.

Each element is computed by the same operations in the same order as in the script. The reference is
scheduled by this rule for that reason.
"""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import (
    accesses,
    constant,
    dtype_of,
    find,
    loads,
    nest_of,
    rewrite,
    scalars,
    sequence,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.dependence import independent_loops
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import costly, remembered
from tunery_rules.analysis.updates.update import count_of
from tunery_rules.cuda import cost
from tunery_rules.cuda.hints import Threads
from tunery_rules.hints import Hint, Rule, schedule_of
from tunery_rules.passes.compaction import plain_nests
from tunery_rules.writing.code import Code, function_of, product, unravel

# The driver sets aside a thread's local memory for every thread that the card can hold.
_PRIVATE_ELEMENTS = 2048


class GeneralHint(Hint):
    """Any function: a thread for each independent iteration, with the arithmetic in the script's order."""

    # Threads in a block.
    thread: Threads = 128


def propose(analysis: Analysis, device: Device) -> Iterator[GeneralHint]:
    threaded = any(map(_threaded_loops, _nests(analysis)))
    return (GeneralHint(thread=thread) for thread in ((32, 128, 256) if threaded else (32,)))


def estimate(analysis: Analysis, device: Device, hint: GeneralHint) -> float:
    return sum(_nest_seconds(nest, analysis, device, hint.thread) for nest in _nests(analysis))


def schedule(analysis: Analysis, device: Device, hint: GeneralHint) -> Schedule:
    kernels = [nest_kernel(nest, hint.thread) for nest in _nests(analysis)]
    return schedule_of(function_of(analysis.func, kernels, {}))


def _nest_seconds(nest: Stmt, analysis: Analysis, device: Device, thread: int) -> float:
    def count(extents: Iterator[Expr]) -> int:
        return count_of(list(extents), analysis.sizes)

    threads = max(1, count(loop.extent for loop in _threaded_loops(nest)))
    each = max(1, sum(count(loop.extent for loop in access.loops) for access in accesses(nest)) // threads)
    stores = ((access.value, access.loops) for access in accesses(nest) if access.value is not None)
    calls = sum(costly([value]) * count(loop.extent for loop in loops) for value, loops in stores)
    return cost.seconds(
        device,
        blocks=math.ceil(threads / thread),
        threads=thread,
        registers=32,
        dram_bytes=analysis.bytes,
        # Neighbouring threads may be far apart in memory, and each then takes a sector of its own.
        l2_bytes=16 * each * threads,
        instructions=6 * each + cost.CALL_INSTRUCTIONS * calls / threads,
        round_trips=2 + each / 2,
    )


def nest_kernel(nest: Stmt, thread: int) -> Stmt:
    """For loops without blocks."""
    code, threaded = Code({}), _threaded_loops(nest)
    loops, body = nest_of(nest)
    for loop in reversed(loops):
        if not any(loop.same_as(other) for other in threaded):
            body = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)
    # An extent that is worked out from a size may be negative.
    count = product([tirx.max(loop.extent, 0) for loop in threaded])
    index = code.global_thread(count, thread if threaded else 1)
    places = unravel(index, [loop.extent for loop in threaded])
    if any(constant(loop.extent) is None for loop in threaded[1:]):
        # TVM would size a workspace by an index such as `i // n % 8`, with `i` still in it.
        held = code.array("place", len(places), "int32")
        stores = [tirx.BufferStore(held, place, [axis]) for axis, place in enumerate(places)]
        body, places = sequence([*stores, body]), [held[a] for a in range(len(places))]
    body = substitute(body, {loop.loop_var: loop.min + at for loop, at in zip(threaded, places, strict=True)})
    # What is left in global scope becomes a workspace.
    small = filter(_is_private, _allocated(body))
    private = {
        buffer: code.array(f"{buffer.name}_", list(buffer.shape), dtype_of(buffer)) for buffer in small
    }
    with code.when(index < count):
        code.add(substitute(rewrite(body, tirx.AllocBuffer, lambda _: tirx.Evaluate(0)), private))
    return code.kernel()


def _allocated(stmt: Stmt) -> list[Var]:
    return [allocation.buffer for allocation in find(stmt, tirx.AllocBuffer)]


def _is_private(buffer: Var) -> bool:
    size = constant(product(list(buffer.shape)))
    return size is not None and size <= _PRIVATE_ELEMENTS


def _threaded_loops(nest: Stmt) -> list[Stmt]:
    """The last is the one that moves the last index of what the nest writes."""
    if not all(map(_is_private, _allocated(nest))):
        return []
    loops, _ = nest_of(nest)
    stores = [access for access in accesses(nest) if access.value is not None]
    rank = {var: place for store in stores for place, var in enumerate(scalars(list(store.indices)))}
    # The host sizes the grid, and can't read a buffer.
    found = [loops[p] for p in independent_loops(nest) if not loads(loops[p].extent)]
    return sorted(found, key=lambda loop: rank.get(loop.loop_var, -1))


@remembered
def _nests(analysis: Analysis) -> list[Stmt]:
    return plain_nests(analysis.func)


RULE = Rule("cuda_general", "cuda", GeneralHint, propose, estimate, schedule)
