"""Matrix products and convolutions without tensor cores.

A block stages a tile of each operand in shared memory, and each thread keeps a small tile of the output in
registers. The next tiles are on their way from global memory while the threads work on these.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from tvm import tirx

from tunery_core.devices import Device
from tunery_core.ir import constant, dtype_of, itemsize
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.product import Operand
from tunery_rules.cuda import cost
from tunery_rules.cuda.gated import product_rule
from tunery_rules.cuda.hints import Lanes
from tunery_rules.cuda.rows import Rows
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.staging import Copy, copy_cost, copy_lanes
from tunery_rules.cuda.thread_slice import Span, most_lanes
from tunery_rules.cuda.tiles import Side, bind_tile, spread
from tunery_rules.hints import Hint, InvalidHint
from tunery_rules.writing.code import VECTOR_BYTES, WARP, Code, ceil_div, extent_of, integer

Position = TypeVar("Position", Expr, int)
Length = Literal[1, 2, 4, 8, 16, 32, 64, 128, 256]
Step = Literal[1, 2, 4, 8, 16]

# Enough to hide the wait for shared memory. Compiling takes more than twice as long for twice as many.
_UNROLLED_TERMS = 256


class ContractionHint(Hint):
    """Matrix products, batches and convolutions of any dtype, as one implicit GEMM without tensor cores.

    It can't split the reduction among blocks, so `cuda_reduction` may win where the output is small. A gated
    product is one launch if `step` has 2 columns or more.
    """

    # Rows and columns of a block's output tile.
    block: tuple[Length, Length] = (64, 64)
    # Rows and columns of a thread's tile, in registers.
    step: tuple[Step, Step] = (4, 4)
    # How much of the reduction is staged at once.
    rstep: Literal[1, 2, 4, 8, 16, 32, 64] = 16
    # Consecutive elements that a thread copies at once, as far as they divide the operand's lines.
    vectorize: Lanes = 1

    @property
    def threads(self) -> tuple[int, int]:
        return self.block[0] // self.step[0], self.block[1] // self.step[1]


@dataclass(frozen=True, eq=False)
class _Layout:
    """A staged tile: a line of `length` for each k. Each `lanes` lines are followed by `padding`."""

    # In a gated product, each `b` has half of a line.
    operands: tuple[Operand, ...]
    length: int
    lanes: int
    padding: int
    # A thread's rows or columns come in runs that one read takes. Its neighbour's run lies next.
    step: int
    run: int

    @property
    def operand(self) -> Operand:
        return self.operands[0]

    @property
    def reach(self) -> int:
        """How many of the output's rows or columns it covers."""
        return self.length // len(self.operands)

    def start(self, k: Position) -> Position:
        return k * self.length + k // self.lanes * self.padding


def propose(stage: Stage, device: Device) -> Iterator[ContractionHint]:
    gemm = stage.gemm
    _, m, n, k = gemm.extents
    sizes = m, n * stage.sums
    lengths = [[x for x in (2, 4, 8, 16, 32, 64, 128) if min(16, e) <= x < max(2 * e, 9)] for e in sizes]
    steps = ((1, 1), (2, 2), (1, 4), (2, 4), (4, 4), (4, 8), (8, 4), (8, 8))
    depths = [depth for depth in (8, 16, 32) if depth < max(2 * k, 9)]
    for block, step, rstep in itertools.product(itertools.product(*lengths), steps, depths):
        if step[0] <= block[0] and step[1] <= block[1] and WARP <= math.prod(block) // math.prod(step) <= 256:
            limits = (min(8, VECTOR_BYTES // operand.dominant.itemsize) for operand in gemm.operands)
            sides = zip(gemm.operands, block, limits, strict=True)
            widest = max(copy_lanes(gemm, operand, length, rstep, limit) for operand, length, limit in sides)
            yield ContractionHint.checked({"block": block, "step": step, "rstep": rstep, "vectorize": widest})


def estimate(stage: Stage, device: Device, hint: ContractionHint) -> float:
    gemm = stage.gemm
    if hint.step[0] > hint.block[0] or hint.step[1] > hint.block[1]:
        raise InvalidHint(f"a thread's step {list(hint.step)} is larger than the block {list(hint.block)}")
    if hint.step[1] % stage.sums:
        raise InvalidHint("one kernel needs both sums of a gated product's element in one thread")
    batch, m, n, k = gemm.extents
    threads, rounds = math.prod(hint.threads), math.ceil(k / hint.rstep)
    layouts = _layouts(stage, hint)
    if max(layout.lanes for layout in layouts) < hint.vectorize:
        raise InvalidHint(f"no operand's lines are a multiple of {hint.vectorize} elements at every shape")
    copies = [
        copy_cost(gemm, own, x.reach, hint.rstep, threads, x.lanes) for x in layouts for own in x.operands
    ]
    words = max(1, itemsize(gemm.reducer.terms[0]) // 4)
    reads = sum(layout.step / layout.run for layout in layouts)
    staged = sum(hint.block) * hint.rstep / threads
    per_round = hint.rstep * (math.prod(hint.step) * words**2 + reads)
    per_round += sum(copy.instructions for copy in copies) + staged
    blocks = batch * math.ceil(m / hint.block[0]) * math.ceil(n / layouts[1].reach)
    return cost.seconds(
        device,
        blocks=blocks,
        threads=threads,
        registers=24 + words * (math.prod(hint.step) + 2 * sum(hint.step)) + sum(c.registers for c in copies),
        dram_bytes=stage.bytes,
        l2_bytes=blocks * rounds * sum(copy.l2_bytes for copy in copies),
        instructions=rounds * (per_round + 10) + math.prod(hint.step) // stage.sums * (2 + stage.following),
        round_trips=2 + rounds * max(0, 1 - per_round / 400),
        barriers=2 * rounds,
        shared_bytes=sum(layout.start(hint.rstep) * itemsize(layout.operand.value) for layout in layouts),
        # Threads of a warp read much the same words, and are served together.
        near_bytes=rounds * (hint.rstep * reads * 8 + 12 * staged),
    )


def kernels(stage: Stage, device: Device, hint: ContractionHint, views: dict[Var, Var]) -> list[Stmt]:
    code, gemm, (rows, columns), (down, across) = Code(views), stage.gemm, hint.step, hint.threads
    layouts = _layouts(stage, hint)
    batch, sides = bind_tile(code, gemm.batch, (gemm.m, gemm.n), [layout.reach for layout in layouts])
    thread = code.bind("threadIdx.x", down * across)
    tiles = {x: code.array("tile", x.start(hint.rstep), dtype_of(x.operand.value), "shared") for x in layouts}
    places, runs = (thread // across, thread % across), [layout.run for layout in layouts]
    sums = code.array("sums", list(hint.step), stage.reducer.dtypes[0])

    def start(round_: Expr) -> Iterator[Copy]:
        for side, layout in zip(sides, layouts, strict=True):
            pair = (side, Side(gemm.k, round_, hint.rstep))[:: 1 if layout.operand.along_k else -1]
            for operand in layout.operands:
                points = spread(code, thread, down * across, pair[0], pair[1], layout.lanes)
                yield Copy(code, operand.value, batch, points).start()

    def finish(copies: list[Copy]) -> None:
        halves = ((layout, first) for layout in layouts for first in range(0, layout.length, layout.reach))
        for copy, (layout, first) in zip(copies, halves, strict=True):
            k, own = (copy.spread.line, copy.spread.column)[:: -1 if layout.operand.along_k else 1]
            copy.finish(tiles[layout], [layout.start(k) + own + first], not layout.operand.along_k)

    def multiply(round_: Expr) -> None:
        unrolled = min(hint.rstep, max(1, _UNROLLED_TERMS // math.prod(hint.step)))
        with code.loop("part", hint.rstep // unrolled) as far, code.unrolled("k", unrolled) as near:
            k = far * unrolled + near
            inside = [] if gemm.multiplies else [round_ * hint.rstep + k < extent_of(gemm.k)]
            lines = [code.array("line", layout.step, dtype_of(tiles[layout])) for layout in layouts]
            for line, layout, place, count in zip(lines, layouts, places, hint.threads, strict=True):
                with (
                    code.unrolled("part", layout.step // layout.run) as part,
                    code.vectorized(layout.run) as lane,
                ):
                    first = layout.start(k) + (part * count + place) * layout.run
                    code.store(line, part * layout.run + lane, tiles[layout][first + lane])
            with code.when(*inside), code.grid(i=rows, j=columns) as (i, j):
                code.store(sums, [i, j], sums[i, j] + gemm.term_of(lines[0][i], lines[1][j]))

    with code.grid(i=rows, j=columns) as point:
        code.store(sums, point, stage.reducer.identities[0])
    rounds = code.simplify(ceil_div(extent_of(gemm.k), hint.rstep))
    finish(list(start(integer(0))))
    with code.loop("round", rounds) as round_:
        code.barrier()
        if constant(rounds) == 1:
            multiply(round_)
        else:
            with code.when(round_ + 1 < rounds):
                copies = list(start(round_ + 1))
            multiply(round_)
            code.barrier()
            with code.when(round_ + 1 < rounds):
                finish(copies)

    lanes, width = math.gcd(runs[1], most_lanes(gemm.n[-1:])), columns // stage.sums
    with code.grid(i=rows, piece=runs[1] // lanes) as (i, piece):
        line = (i // runs[0] * down + places[0]) * runs[0] + i % runs[0]
        first = ((sides[1].number * layouts[1].reach + places[1] * runs[1]) // lanes) + piece
        along = Span(code, gemm.n, first, across * runs[1] // lanes, width // runs[1], lanes)
        own = Rows(code, stage, batch, Span(code, gemm.m, sides[0].number * hint.block[0] + line), along)
        column = along.chunk * runs[1] + piece * lanes + along.lane
        own.finish(stage, *(tirx.BufferLoad(sums, [i, column + half * width]) for half in range(stage.sums)))
    return [code.kernel()]


def _layouts(stage: Stage, hint: ContractionHint) -> list[_Layout]:
    """A tile that is turned on its way in is padded, so that each thread along k has banks of its own."""
    layouts, gemm = [], stage.gemm
    sides = (gemm.a,), (gemm.b, stage.second_b) if stage.second_b else (gemm.b,)
    for operands, length, step in zip(sides, hint.block, hint.step, strict=True):
        operand, item = operands[0], itemsize(operands[0].value)
        lanes = copy_lanes(gemm, operand, length // len(operands), hint.rstep, hint.vectorize)
        padding = max(VECTOR_BYTES, 4 * WARP * lanes // hint.rstep) // item * operand.along_k
        run = 1 if dtype_of(operand.value) == "bool" else min(step // len(operands), VECTOR_BYTES // item)
        layouts.append(_Layout(operands, length, lanes, padding, step, run))
    return layouts


RULE = product_rule("cuda_contraction", ContractionHint, propose, estimate, kernels)
