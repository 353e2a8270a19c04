"""How the threads of a scan or a top-k are laid over its rows: a group of them for each part of a row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tunery_core.devices import Device
from tunery_core.ir import dtype_of
from tunery_core.nodes import Expr
from tunery_rules.analysis.rows import Rows
from tunery_rules.cuda.hints import THREADS, Count, Splits, Threads
from tunery_rules.hints import Hint
from tunery_rules.writing.code import WARP, Code, ceil_div, product
from tunery_rules.writing.rows import Row

_BLOCK = 128
# So many threads fill a sector with 16-bit elements.
_SECTOR_LANES = 16


class RowGroupHint(Hint):
    # The threads that share a part of a row.
    thread: Threads
    # The elements that each of them holds at once.
    step: Count
    # The parts of a row. With more than one there is a second kernel.
    split: Splits = 1

    @property
    def tile(self) -> int:
        return self.thread * self.step

    @property
    def block(self) -> int:
        return max(self.thread, _BLOCK) if self.thread < WARP else self.thread

    def blocks(self, rows: int, parts: int) -> int:
        return math.ceil(rows * parts * self.thread / self.block)

    def tiles(self, length: Expr) -> Expr:
        """Of one part."""
        return ceil_div(tirx.max(length, 1), self.tile * self.split)

    def waste(self, stride: int) -> float:
        """How many times the bytes that it needs a warp moves."""
        return max(1, 8 / self.thread) if stride == 1 else min(8, self.thread, max(1, stride))


def layouts(
    rows: int, length: int, device: Device, stride: int, may_be_alone: bool = True
) -> Iterator[dict[str, int]]:
    """Parts are made until every multiprocessor has several blocks, if the rows are long enough for that."""
    # Neighbouring threads take neighbouring elements: of one row, or else of neighbouring rows.
    least = min(length, _SECTOR_LANES) if stride == 1 else 1
    most = 1 if may_be_alone and min(stride, rows) >= _SECTOR_LANES // 2 else min(256, 2 * length - 1)
    for thread in (x for x in THREADS if least <= x <= most):
        for step in sorted({min(held, math.ceil(length / thread)) for held in (4, 8)}):
            enough = 2048 * device.card.multiprocessors
            splits = [
                x
                for x in THREADS
                if x == 1 or (x * thread * step < 2 * length and x * rows * thread < enough)
            ]
            yield from ({"thread": thread, "step": step, "split": split} for split in {1, *splits[-4:]})


@dataclass(frozen=True, eq=False)
class RowGroup:
    """A thread's place. Groups past the last row take part in every shuffle, and touch no memory."""

    size: int
    member: Expr
    # Among the groups of its block.
    number: Expr
    row_number: Expr
    part: Expr
    row: Row
    is_real: Expr

    @classmethod
    def bound(cls, code: Code, rows: Rows, hint: RowGroupHint, parts: int) -> "RowGroup":
        count, groups = product(rows.extents), hint.block // hint.thread
        block = code.bind("blockIdx.x", ceil_div(tirx.max(count, 1), groups))
        part, thread = code.bind("blockIdx.y", parts), code.bind("threadIdx.x", hint.block)
        number = code.simplify(thread // hint.thread)
        is_real = code.simplify(block * groups + number < count)
        own = code.named("number", block * groups + number, ceil_div(tirx.max(count, 1), groups) * groups)
        places = code.array("place", len(rows.loops) + 1, "int32")
        rest = own
        for axis, extent in reversed(list(enumerate(rows.extents))):
            code.store(places, axis, rest % tirx.max(extent, 1) if axis else rest)
            rest = rest // tirx.max(extent, 1)
        row = Row(code, rows, [places[axis] for axis in range(len(rows.loops))])
        return cls(hint.thread, code.simplify(thread % hint.thread), number, own, part, row, is_real)

    @property
    def lanes(self) -> int:
        """Its threads in one warp."""
        return min(self.size, WARP)

    @property
    def warps(self) -> int:
        return self.size // self.lanes

    def shuffled(self, value: Expr, kind: str, lane: Expr | int) -> Expr:
        """`kind` is "", "_up" or "_xor"."""
        every = tirx.const(2**WARP - 1, "uint32")
        return tirx.call_intrin(
            dtype_of(value), f"tirx.tvm_warp_shuffle{kind}", every, value, lane, self.lanes, WARP
        )
