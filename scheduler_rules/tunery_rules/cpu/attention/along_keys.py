"""The recipe for a few queries, as in decoding. Keys and values are read in place, once for all of them.

for each (batch, block of queries), over the threads:
    for each tile of keys that they see:
        for each vector of keys, and each query: the dots, along the depth and then across the lanes
        for each query: the weights
        the weighted values, in register tiles
"""

import functools
import math
import operator
from collections.abc import Callable

from tvm import ir, tirx

from tunery_core.ir import itemsize
from tunery_core.nodes import Expr, Stmt
from tunery_rules.analysis.attention import Attention
from tunery_rules.analysis.product import narrowest
from tunery_rules.cpu.attention.task import SUM, ZERO, AttentionHint, Task, larger
from tunery_rules.cpu.tiled.tile import Span, Tile, spans
from tunery_rules.cpu.tiled.vectors import along, transpose
from tunery_rules.passes.prefetch import LINE_BYTES, prefetched
from tunery_rules.writing.code import ceil_div, integer


def write(attention: Attention, hint: AttentionHint) -> Stmt:
    return _Recipe(Task(attention, hint)).written()


class _Recipe:
    def __init__(self, task: Task) -> None:
        self._task, (self._rows, self._keys), self._vector = task, task.hint.block, task.hint.vectorize
        self._depth, self._width = task.attention.extents[3:]
        self._queries, self._sums = (
            task.scratch(x, self._rows * n) for x, n in (("queries", self._depth), ("sums", self._width))
        )
        self._scores = task.scratch("scores", self._rows * self._keys)
        # A vector for each row, whose lanes are added at the end.
        self._totals = task.scratch("totals", self._rows * self._vector)
        self._rescales = task.array("rescales", self._rows, "float32")

    def written(self) -> Stmt:
        task = self._task
        with task.loop("row", self._rows) as row:
            for depth in along(task, self._depth, self._vector):
                task.store(self._queries, row * self._depth + depth, task.query(row, depth))
        with task.tiles(self._sums, self._totals) as first:
            length = task.length(task.number, self._rows, first)
            self._multiply_keys(first, ceil_div(length, self._vector))
            with task.loop("row", self._rows) as row:
                self._weigh(row, first, length)
            self._multiply_values(first, length)
        total = task.array("total", 2, "float32")
        with task.loop("row", task.rows) as row:
            lanes = (self._totals[row * self._vector + lane] for lane in range(self._vector))
            task.store(total, 0, functools.reduce(operator.add, lanes))
            task.store(total, 1, tirx.const(1, "float32") / total[0])
            for column in along(task, self._width, self._vector):
                task.write(row, column, self._sums[row * self._width + column], total[0], total[1])
        return task.all(task.hint.parallel)

    def _inside(self, key: Expr) -> Expr:
        return tirx.min(key, self._task.attention.key.declared - 1)

    def _ask_for(self, element: Callable[[Expr, Expr], Expr], width: int, first: Expr, keys: int) -> None:
        task = self._task
        if task.hint.prefetch and isinstance(load := narrowest(element(first, integer(0))), ir.TensorLoad):
            line = LINE_BYTES // itemsize(load)
            with task.loop("key", keys) as key, task.unrolled("line", math.ceil(width / line)) as number:
                task.add(prefetched(narrowest(element(self._inside(first + key), number * line))))

    def _multiply_keys(self, first: Expr, vectors: Expr) -> None:
        task, side, share = self._task, self._vector, math.ceil(self._vector / self._rows)
        square = task.array("square", side * side, "float32")
        with task.loop("keys", vectors) as keys, task.loop("row", self._rows) as row:
            start = first + keys * side
            self._ask_for(task.value, self._width, start + row * share, share)
            with task.unrolled("key", side) as key, task.vectorized(side) as lane:
                task.store(square, key * side + lane, ZERO)
            with (
                task.loop("piece", self._depth // side) as piece,
                task.unrolled("key", side) as key,
                task.vectorized(side) as lane,
            ):
                depth = piece * side + lane
                term = self._queries[row * self._depth + depth] * task.key(self._inside(start + key), depth)
                task.store(square, key * side + lane, square[key * side + lane] + term)
            transpose(task, square, side)
            with task.vectorized(side) as lane:
                dot = functools.reduce(operator.add, (square[part * side + lane] for part in range(side)))
                task.store(self._scores, row * self._keys + keys * side + lane, dot)

    def _weigh(self, row: Expr, first: Expr, length: Expr) -> None:
        vectors = ceil_div(length, self._vector)
        task, side, scores, own = self._task, self._vector, self._scores, row * self._keys
        tops, top = task.array("tops", side, "float32"), task.array("top", 1, "float32")
        with task.vectorized(side) as lane:
            task.store(tops, lane, task.maxima[row])
        for score in task.scores(task.number, self._rows, first, vectors * side):
            with task.loop("keys", vectors) as keys, task.vectorized(side) as lane:
                key = keys * side + lane
                task.store(scores, own + key, score(row, first + key, scores[own + key]))
        # The last vector may reach past the keys.
        with task.loop("key", vectors * side - length) as key:
            task.store(scores, own + length + key, tirx.const(-math.inf, "float32"))
        with task.loop("keys", vectors) as keys, task.vectorized(side) as lane:
            task.store(tops, lane, larger(scores[own + keys * side + lane], tops[lane]))
        task.store(top, 0, tops[0])
        with task.unrolled("lane", side) as lane:
            task.store(top, 0, larger(tops[lane], top[0]))
        task.store(self._rescales, row, task.exp(task.maxima[row] - top[0]))
        task.store(task.maxima, row, top[0])
        with task.vectorized(side) as lane:
            task.store(self._totals, row * side + lane, self._totals[row * side + lane] * self._rescales[row])
        with task.loop("keys", vectors) as keys, task.vectorized(side) as lane:
            key = own + keys * side + lane
            task.store(scores, key, task.exp(scores[key] - top[0]))
            task.store(self._totals, row * side + lane, self._totals[row * side + lane] + scores[key])

    def _multiply_values(self, first: Expr, length: Expr) -> None:
        task, (high, wide) = self._task, self._task.hint.step
        across = math.ceil(self._width / wide)
        share = math.ceil(self._keys / across)
        for columns in spans(task, integer(0), across, integer(self._width), wide):
            self._ask_for(task.key, self._depth, first + self._keys + columns.number * share, share)
            with task.loop("rows", self._rows // high) as rows:
                self._mix(first, length, rows * high, columns)

    def _mix(self, first: Expr, length: Expr, top: Expr, columns: Span) -> None:
        tile = Tile(self._task, SUM, self._task.hint.step[0], columns.width, self._vector)
        tile.accumulate(
            [length],
            lambda row, at: self._scores[(top + row) * self._keys + at[0]],
            lambda column, at: self._task.value(first + at[0], columns.start + column),
        )
        start = top * self._width + columns.start
        tile.scale_into(self._sums, start, self._width, lambda row, _: self._rescales[top + row])
