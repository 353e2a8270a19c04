"""Layout changes: a tile in shared memory is filled along the input's lines, emptied along the output's."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, get_args

from tunery_core.devices import Device
from tunery_core.ir import dtype_of, guarded_loads, itemsize, replaced
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.access import Axes, size
from tunery_rules.analysis.access import Iterator as Axis
from tunery_rules.cuda import cost
from tunery_rules.cuda.cost import chunk_cost, dram_waste
from tunery_rules.cuda.elementwise import accesses_of
from tunery_rules.cuda.hints import Lanes, Threads, stage_rule
from tunery_rules.cuda.rows import Rows
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.thread_slice import ThreadSlice, most_lanes
from tunery_rules.cuda.tiles import bind_tile, spread
from tunery_rules.hints import Hint, InvalidHint, NotApplicable
from tunery_rules.writing.code import VECTOR_BYTES, WARP, Code

Length = Literal[4, 8, 16, 32, 64, 128]


class TransposeHint(Hint):
    """A kernel that reads across the lines that it writes, through a padded tile in shared memory."""

    # The tile: along the input's contiguous axis, and along the output's.
    block: tuple[Length, Length] = (32, 32)
    # Threads in a block.
    thread: Threads = 256
    # Consecutive elements that a thread takes at once, as far as they divide each axis.
    vectorize: Lanes = 1


def _crossing(stage: Stage) -> tuple[Axes, Axes, list[Expr]]:
    """The axes that are contiguous in the input, those that are in the output, and the loads to stage."""
    operation = stage.first
    if stage.columns:
        raise NotApplicable(f"block {operation.name} is a reduction")
    guarded = [a.buffer for formula in operation.formulas for a in guarded_loads(formula) if a.guards]
    found = [
        (read, load)
        for read, load in zip(operation.reads, operation.loads, strict=True)
        if stage.rows and read.step(stage.rows[-1]) > 1 and read.contiguous != stage.rows[-1]
        if read.affine and load.source not in set(guarded)
    ]
    if not found:
        raise NotApplicable(f"block {operation.name} has no plain read across the lines that it writes")
    largest = max((read for read, _ in found), key=lambda read: read.bytes)
    across = largest.contiguous
    assert across is not None
    # Short axes are joined by those that continue them in memory, so that a tile is full.
    written = stage.rows[stage.rows.index(across) + 1 :]
    others: list[Axis] = [axis for axis in stage.rows if axis not in written and axis in largest.strides]
    read_axes = tuple(sorted(others, key=lambda axis: -largest.strides[axis]))
    return read_axes, written, [load for read, load in found if read.contiguous == across]


def propose(stage: Stage, device: Device) -> Iterator[TransposeHint]:
    read, written, staged = _crossing(stage)
    full = VECTOR_BYTES // itemsize(staged[0])
    lanes = math.gcd(full, max(most_lanes(read), most_lanes(written)))
    lengths = [
        [n for n in get_args(Length) if min(32, x) <= n <= max(4, 2 * x)] for x in map(size, (read, written))
    ]
    for a, b, thread in itertools.product(*lengths, (32, 64, 128, 256, 512)):
        if thread == WARP or lanes * thread <= a * b <= 16 * lanes * thread:
            yield TransposeHint.checked({"block": (a, b), "thread": thread, "vectorize": lanes})


def _lanes(axes: Axes, length: int, hint: TransposeHint) -> int:
    return math.gcd(most_lanes(axes), length, hint.vectorize)


def _pitch(hint: TransposeHint, load: Expr) -> int:
    """An odd number of words, so that a column of the tile lies in every bank."""
    return hint.block[0] + max(1, 4 // itemsize(load))


def estimate(stage: Stage, device: Device, hint: TransposeHint) -> float:
    read, written, staged = _crossing(stage)
    sides = list(zip((read, written), hint.block, strict=True))
    if all(_lanes(axes, length, hint) < hint.vectorize for axes, length in sides):
        raise InvalidHint(f"neither side of the tile is a multiple of {hint.vectorize} at every shape")
    tiles = math.prod(math.ceil(size(axes) / length) for axes, length in sides)
    points = math.ceil(math.prod(hint.block) / hint.thread)
    names = {load.source.name for load in staged}
    instructions, moved = 25.0 + points * (2 * len(staged) + stage.first.instructions), 0.0
    wasted = 0.0
    for access in accesses_of(stage):
        axes, length = sides[access.buffer not in names]
        lanes = _lanes(axes, length, hint)
        chunk = chunk_cost(access, axes, lanes, length // lanes)
        instructions += points / lanes * (chunk.instructions + 2)
        moved += chunk.bytes * chunk.waste / lanes
        wasted += dram_waste(access, axes, length)
    # A line of more words than there are banks meets itself.
    conflicts = sum(max(1, length / WARP) if _lanes(axes, length, hint) > 1 else 1 for axes, length in sides)
    return cost.seconds(
        device,
        blocks=max(1, tiles * size(stage.rows) // max(1, size(read) * size(written))),
        threads=hint.thread,
        registers=20 + points * len(staged),
        dram_bytes=stage.bytes + wasted,
        l2_bytes=moved * size(stage.rows),
        instructions=instructions,
        round_trips=1.5,
        barriers=1,
        shared_bytes=sum(_pitch(hint, x) * hint.block[1] * itemsize(x) for x in staged),
        near_bytes=points * (moved + 4 * len(staged) * conflicts),
    )


def kernels(stage: Stage, device: Device, hint: TransposeHint, views: dict[Var, Var]) -> list[Stmt]:
    code, (read, written, staged) = Code(views), _crossing(stage)
    rest = tuple(axis for axis in stage.rows if axis not in read + written)
    batch, (source, target) = bind_tile(code, rest, (read, written), hint.block)
    thread = code.bind("threadIdx.x", hint.thread)
    inward = spread(code, thread, hint.thread, target, source, _lanes(read, source.length, hint))
    outward = spread(code, thread, hint.thread, source, target, _lanes(written, target.length, hint))

    thread_slice = ThreadSlice(code, batch, *inward.spans)
    tiles = [code.array("tile", _pitch(hint, x) * target.length, dtype_of(x), "shared") for x in staged]

    def cells(line: Expr, column: Expr) -> list[Expr]:
        return [tile[line * _pitch(hint, load) + column] for tile, load in zip(tiles, staged, strict=True)]

    thread_slice.set(cells(inward.line, inward.column), thread_slice.fetch(staged))
    code.barrier()
    first = stage.first
    for load, cell in zip(staged, cells(outward.column, outward.line), strict=True):
        first = first.changed(functools.partial(replaced, part=load, value=cell))
    rows = Rows(code, stage, batch, *outward.spans)
    rows.compute(first)
    for step in stage.steps[1:]:
        rows.compute(step.operation)
    return [code.kernel()]


RULE = stage_rule("cuda_transpose", TransposeHint, propose, estimate, kernels)
