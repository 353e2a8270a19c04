"""The recipe for many queries. Vectors run along them, so a softmax needs no sum or maximum across lanes.

for each (batch, block of queries), over the threads:
    pack the queries as panels, one register tile wide
    for each tile of keys that they see: pack its keys and values
        for each panel: dots, in register tiles; their weights; the weighted values, in register tiles
"""

import math
from collections.abc import Callable, Iterator

from tvm import tirx

from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.attention import Attention
from tunery_rules.cpu.attention.task import SUM, ZERO, AttentionHint, Task, larger
from tunery_rules.cpu.tiled.tile import Span, Tile, pitch_of_rows, spans
from tunery_rules.cpu.tiled.vectors import along, pieces, transpose
from tunery_rules.writing.code import ceil_div, integer


def write(attention: Attention, hint: AttentionHint) -> Stmt:
    return _Recipe(Task(attention, hint)).written()


class _Recipe:
    def __init__(self, task: Task) -> None:
        self._task, (rows, keys), self._vector = task, task.hint.block, task.hint.vectorize
        self._high, self._wide = task.hint.step
        self._depth, self._width = task.attention.extents[3:]
        self._pitches = [pitch_of_rows(length, self._vector) for length in (self._depth, self._width)]
        self._queries, self._sums = (
            task.scratch("queries", rows * self._depth),
            task.scratch("sums", rows * self._width),
        )
        self._keys, self._values = (
            task.scratch(x, keys * n) for x, n in zip("kv", self._pitches, strict=True)
        )
        self._scores, self._totals = task.scratch("scores", keys * self._wide), task.scratch("totals", rows)
        self._rescales = task.array("rescales", self._wide, "float32")
        self._panels = ceil_div(task.rows, self._wide)

    def written(self) -> Stmt:
        task, hint = self._task, self._task.hint
        self._pack_queries()
        with task.tiles(self._sums, self._totals) as first:
            self._pack_keys(first, task.length(task.number, hint.block[0], first))
            with task.loop("panel", self._panels) as panel:
                number = task.number * (hint.block[0] // self._wide) + panel
                with task.when(*task.sees(number, self._wide, first)):
                    length = task.length(number, self._wide, first)
                    with task.apart():
                        self._multiply_keys(panel, length)
                    total = self._weigh(panel, number, first, length)
                    with task.apart():
                        self._multiply_values(panel, length)
                    for row in along(task, self._wide, self._vector):
                        own = panel * self._wide + row
                        task.store(self._totals, own, self._totals[own] * self._rescales[row] + total[row])
        self._write_out()
        return task.all(hint.parallel)

    def _at(self, row: Expr, place: Expr, length: int) -> Expr:
        return (row // self._wide * length + place) * self._wide + row % self._wide

    def _turned(self, get: Callable[[Expr, Expr], Expr], first_line: Expr, first_lane: Expr) -> Var:
        """A square of vectors, transposed."""
        task, side = self._task, self._vector
        square = task.array("square", side * side, "float32")
        with task.unrolled("line", side) as line, task.vectorized(side) as lane:
            task.store(square, line * side + lane, get(first_line + line, first_lane + lane))
        transpose(task, square, side)
        return square

    def _pack_queries(self) -> None:
        task, side = self._task, self._vector
        with task.loop("rows", self._panels * (self._wide // side)) as rows:
            for start, count in pieces(task, self._depth, side):
                at = self._at(rows * side, start, self._depth)
                if count == side > 1:
                    square = self._turned(task.query, rows * side, start)
                    with task.unrolled("depth", side) as depth, task.vectorized(side) as lane:
                        task.store(self._queries, at + depth * self._wide + lane, square[depth * side + lane])
                    continue
                with task.nested("rest", [side, count]) as (row, depth):
                    task.store(
                        self._queries,
                        at + depth * self._wide + row,
                        task.query(rows * side + row, start + depth),
                    )

    def _pack_keys(self, first: Expr, length: Expr) -> None:
        task = self._task
        with task.loop("key", ceil_div(length, self._high) * self._high) as key:
            for depth in along(task, self._depth, self._vector):
                task.store(
                    self._keys,
                    key * self._pitches[0] + depth,
                    task.key(first + tirx.min(key, length - 1), depth),
                )
        with task.loop("key", length) as key:
            for column in along(task, self._width, self._vector):
                task.store(self._values, key * self._pitches[1] + column, task.value(first + key, column))

    def _multiply_keys(self, panel: Expr, length: Expr) -> None:
        task, high, wide = self._task, self._high, self._wide
        with task.loop("keys", ceil_div(length, high)) as keys:
            tile = Tile(task, SUM, high, wide, self._vector)
            tile.accumulate(
                [integer(self._depth)],
                lambda key, at: self._keys[(keys * high + key) * self._pitches[0] + at[0]],
                lambda row, at: self._queries[(panel * self._depth + at[0]) * wide + row],
            )
            tile.store(self._scores, keys * high * wide, wide)

    def _weigh(self, panel: Expr, number: Expr, first: Expr, length: Expr) -> Var:
        """Turns the dots into weights, and returns their sums."""
        task, wide, scores = self._task, self._wide, self._scores
        top, total = task.array("top", wide, "float32"), task.array("total", wide, "float32")

        def rows() -> Iterator[Expr]:
            with (
                task.unrolled("vector", wide // self._vector) as vector,
                task.vectorized(self._vector) as lane,
            ):
                yield vector * self._vector + lane

        for row in rows():
            task.store(top, row, task.maxima[panel * wide + row])
            task.store(total, row, ZERO)
        for score in task.scores(number, wide, first, length):
            with task.loop("key", length) as key:
                for row in rows():
                    task.store(
                        scores,
                        key * wide + row,
                        score(panel * wide + row, first + key, scores[key * wide + row]),
                    )
                for row in rows():
                    task.store(top, row, larger(scores[key * wide + row], top[row]))
        with task.loop("key", length) as key:
            for row in rows():
                task.store(scores, key * wide + row, task.exp(scores[key * wide + row] - top[row]))
                task.store(total, row, total[row] + scores[key * wide + row])
        for row in rows():
            own = panel * wide + row
            task.store(self._rescales, row, task.exp(task.maxima[own] - top[row]))
            task.store(task.maxima, own, top[row])
        return total

    def _multiply_values(self, panel: Expr, length: Expr) -> None:
        tiles = math.ceil(self._width / self._high)
        for columns in spans(self._task, integer(0), tiles, integer(self._width), self._high):
            self._mix(panel, length, columns)

    def _mix(self, panel: Expr, length: Expr, columns: Span) -> None:
        wide = self._wide
        tile = Tile(self._task, SUM, columns.width, wide, self._vector)
        tile.accumulate(
            [length],
            lambda column, at: self._values[at[0] * self._pitches[1] + columns.start + column],
            lambda row, at: self._scores[at[0] * wide + row],
        )
        start = (panel * self._width + columns.start) * wide
        tile.scale_into(self._sums, start, wide, lambda _, row: self._rescales[row])

    def _write_out(self) -> None:
        task, side, inverses = self._task, self._vector, self._task.maxima
        for row in along(task, task.hint.block[0], side):
            task.store(inverses, row, tirx.const(1, "float32") / self._totals[row])
        with task.loop("rows", ceil_div(task.rows, side)) as rows:
            for start, count in pieces(task, self._width, side):
                at, square = self._at(rows * side, start, self._width), None
                if count == side > 1:
                    square = self._turned(
                        lambda line, lane: self._sums[line * self._wide + lane], integer(0), at
                    )
                with (
                    task.loop("row", tirx.min(side, task.rows - rows * side)) as row,
                    task.vectorized(count) as lane,
                ):
                    mixed = (
                        self._sums[at + lane * self._wide + row]
                        if square is None
                        else square[row * side + lane]
                    )
                    own = rows * side + row
                    task.write(own, start + lane, mixed, self._totals[own], inverses[own])
