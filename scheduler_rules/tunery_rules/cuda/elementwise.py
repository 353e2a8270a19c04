"""Operations without a reduction. Neighbouring threads write neighbouring chunks."""

import itertools
import math
from collections.abc import Iterator

from tunery_core.devices import Device
from tunery_core.nodes import Stmt, Var
from tunery_rules.analysis.access import Access, size
from tunery_rules.cuda import cost
from tunery_rules.cuda.cost import chunk_cost, lane_choices
from tunery_rules.cuda.hints import Count, Lanes, Threads, stage_rule
from tunery_rules.cuda.rows import Rows
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.thread_slice import Span, most_lanes
from tunery_rules.hints import Hint, InvalidHint, NotApplicable
from tunery_rules.writing.code import WARP, Code, ceil_div, extent_of


class ElementwiseHint(Hint):
    """Any kernel without a reduction."""

    # Threads in a block.
    thread: Threads = 128
    # Consecutive elements that a thread takes at once.
    vectorize: Lanes = 1
    # How many such chunks a thread takes.
    unroll: Count = 1


def accesses_of(stage: Stage) -> list[Access]:
    """Those of a stage without columns that go to global memory."""
    kept, found, known = {buffer.name for buffer in stage.kept}, [], set[str]()
    for operation in (step.operation for step in stage.steps):
        found += [read for read in operation.reads if read.buffer not in known]
        found += [write for write in operation.stores if write.buffer in kept]
        known |= {write.buffer for write in operation.stores}
    return found


def propose(stage: Stage, device: Device) -> Iterator[ElementwiseHint]:
    if stage.columns:
        raise NotApplicable(f"block {stage.first.name} is a reduction")
    most, uses = most_lanes(stage.rows), (stage.dominant, *stage.first.reads)
    lanes = {n for access in uses for n in lane_choices(access, stage.rows, most)}
    for width, thread, unroll in itertools.product(sorted(lanes), (32, 128, 256, 512), (1, 2, 4, 8)):
        # Blocks of one warp can fill only half a multiprocessor.
        if unroll == 1 if thread == WARP else thread * unroll * width < 2 * size(stage.rows):
            yield ElementwiseHint(thread=thread, vectorize=width, unroll=unroll)


def estimate(stage: Stage, device: Device, hint: ElementwiseHint) -> float:
    if most_lanes(stage.rows) % hint.vectorize:
        raise InvalidHint(f"the output is not a multiple of {hint.vectorize} elements at every shape")
    chunks = [chunk_cost(access, stage.rows, hint.vectorize, hint.thread) for access in accesses_of(stage)]
    count = max(1, size(stage.rows) // hint.vectorize)
    arithmetic = hint.vectorize * sum(step.operation.instructions for step in stage.steps)
    moved = sum(chunk.bytes * chunk.waste for chunk in chunks)
    return cost.seconds(
        device,
        blocks=math.ceil(count / hint.thread / hint.unroll),
        threads=hint.thread,
        registers=16 + hint.unroll * sum(chunk.registers for chunk in chunks[:4]),
        dram_bytes=stage.bytes,
        l2_bytes=count * moved,
        instructions=15 + hint.unroll * (arithmetic + sum(chunk.instructions + 3 for chunk in chunks)),
        round_trips=1.5,
        near_bytes=hint.unroll * moved,
    )


def kernels(stage: Stage, device: Device, hint: ElementwiseHint, views: dict[Var, Var]) -> list[Stmt]:
    code, reach = Code(views), hint.thread * hint.unroll
    block = code.bind("blockIdx.x", ceil_div(extent_of(stage.rows) // hint.vectorize, reach))
    start = block * reach + code.bind("threadIdx.x", hint.thread)
    rows = Rows(code, stage, Span(code, stage.rows, start, hint.thread, hint.unroll, hint.vectorize))
    # No index guards a single element, so every thread would load what the first one updates.
    with code.when(*[start < 1] * (not stage.rows)):
        for step in stage.steps:
            rows.compute(step.operation)
    return [code.kernel()]


RULE = stage_rule("cuda_elementwise", ElementwiseHint, propose, estimate, kernels)
