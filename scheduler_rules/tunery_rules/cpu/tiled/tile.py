"""The register tile, and the walk over tiles that both tiled rules share.

The tile is a function of its own. Otherwise LLVM may spill its totals to keep an epilogue's operands in
registers, which halves its speed.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_core.ir import constant, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.access import Axes, size
from tunery_rules.analysis.reducers import Reducer
from tunery_rules.cpu.tiled.product import Point, Tiled
from tunery_rules.cpu.tiled.vectors import along
from tunery_rules.passes.prefetch import prefetched
from tunery_rules.writing.code import Code, flattened, integer, point_of, product, unravel

# An operand's element: at a row or a column of the tile, and at one place for each axis of k.
Feed = Callable[[Expr, Sequence[Expr]], Expr]
# The load whose memory is asked for at a place of k.
Ahead = Callable[[Sequence[Expr]], Expr]


@dataclass(frozen=True, eq=False)
class Span:
    """A tile's part of an axis. `width` are computed, of which `length` lie within the axis."""

    number: Expr
    start: Expr
    length: Expr
    width: int


def spans(code: Code, block: Expr, per_block: int, extent: Expr, step: int) -> Iterator[Span]:
    """The whole tiles of one block; then the axis's last, with code of its own size where that is known."""
    whole, rest = code.simplify(extent // step), code.simplify(extent % step)
    if constant(whole) != 0:
        with code.loop("tile", tirx.min(per_block, whole - block * per_block)) as tile:
            yield Span(tile, (block * per_block + tile) * step, integer(step), step)
    if constant(rest) != 0:
        with code.when(rest > 0, tirx.EQ(whole // per_block, block)):
            yield Span(whole % per_block, whole * step, rest, constant(rest) or step)


@dataclass(frozen=True, eq=False)
class Depth:
    """One step of the reduction: `length` places of the first of `axes`, at `most`, and all of the others.

    Axes outside those stand still, at `fixed`.
    """

    fixed: Point
    axes: Axes
    start: Expr
    length: Expr
    most: int

    @classmethod
    def whole(cls, axes: Axes) -> "Depth":
        return cls({}, axes, integer(0), axes[0].declared, axes[0].extent)

    @property
    def extents(self) -> list[Expr]:
        return [self.length, *(axis.declared for axis in self.axes[1:])]

    @property
    def size(self) -> int:
        return self.most * size(self.axes[1:])

    def point(self, places: Sequence[Expr]) -> dict[Var, Expr]:
        absolute = [self.start + places[0], *places[1:]]
        return {**self.fixed, **{axis.var: place for axis, place in zip(self.axes, absolute, strict=True)}}

    def flat(self, places: Sequence[Expr]) -> Expr:
        return flattened(places, self.extents)


def row_point(found: Tiled, rows: Span, row: Expr) -> dict[Var, Expr]:
    """Rows past a symbolic end repeat the last one."""
    within = row if constant(rows.length) else tirx.min(row, rows.length - 1)
    return point_of(found.m, rows.start + within)


def feed_of_a(
    code: Code, found: Tiled, batch: Point, rows: Span, depth: Depth, packed: Var | None, vector: int
) -> Feed | None:
    """Packs the tile's rows first, if there is an array for them."""
    if (a := found.a) is None:
        return None

    def in_place(row: Expr, places: Sequence[Expr]) -> Expr:
        return substitute(a, {**batch, **row_point(found, rows, row), **depth.point(places)})

    if packed is None:
        return in_place
    pitch = pitch_of_rows(depth.size, vector)
    with code.loop("row", rows.width) as row, code.nested("k", depth.extents[:-1]) as outer:
        for last in along(code, depth.extents[-1], vector):
            code.store(packed, row * pitch + depth.flat([*outer, last]), in_place(row, [*outer, last]))
    return lambda row, places: packed[row * pitch + depth.flat(places)]


def rows_array(code: Code, found: Tiled, rows: int, depth: Depth, vector: int) -> Var:
    return code.array("rows", rows * pitch_of_rows(depth.size, vector), found.dtype, "global")


def pitch_of_rows(length: int, vector: int) -> int:
    """An odd number of vectors, so that the rows don't compete for one set of the cache."""
    return (math.ceil(length / vector) | 1) * vector


class Tasks(Code):
    """The code of one task, which has scratch arrays of its own. `place` numbers it within `counts`."""

    def __init__(self, *counts: Expr) -> None:
        super().__init__({})
        extents = [self.simplify(count) for count in counts]
        self._count = self.simplify(product(extents))
        self._task = self.variable("task", self._count)
        self.place = [self.simplify(place) for place in unravel(self._task, extents)]

    def all(self, parallel: bool) -> Stmt:
        if constant(self._count) == 1:
            return substitute(self.kernel(), {self._task: integer(0)})
        return self.as_loop(parallel)

    def as_loop(self, parallel: bool) -> Stmt:
        """One statement, even for a single task."""
        kind = tirx.ForKind.PARALLEL if parallel and constant(self._count) != 1 else tirx.ForKind.SERIAL
        return tirx.For(self._task, 0, self._count, kind, self.kernel())

    def apart(self) -> contextlib.AbstractContextManager[None]:
        """As a function of its own, or LLVM may spill totals to keep an epilogue's operands at hand.

        A statement must follow it in its loop: TVM takes up the caller's debug scope only at the next one.
        """
        return self.within(lambda body: tirx.AttrStmt(integer(0), "compute_scope", "tile", body))


class Tile:
    """Running totals. While they accumulate, every index into them is constant, so they are registers."""

    def __init__(self, code: Code, reducer: Reducer, rows: int, columns: int, vector: int) -> None:
        self._code, self._reducer = code, reducer
        self._rows, self._vector, self._vectors = rows, vector, math.ceil(columns / vector)
        self._totals = code.array("totals", rows * self._vectors * vector, reducer.dtypes[0])
        with self._each() as (_, _, own):
            code.store(self._totals, own, reducer.identities[0])

    def accumulate(
        self, extents: Sequence[Expr], a: Feed | None, b: Feed, ahead: Ahead | None = None
    ) -> None:
        with self._code.nested("k", extents) as places:
            if ahead:
                self._code.add(prefetched(ahead(places)))
            with self._each() as (row, column, own):
                self._take(own, b(column, places) if a is None else a(row, places) * b(column, places))

    def total(self, row: Expr, column: Expr) -> Expr:
        return self._totals[row * self._vectors * self._vector + column]

    def add(self, buffer: Var, start: Expr, pitch: int) -> None:
        with self._each() as (row, column, own):
            self._take(own, buffer[start + row * pitch + column])

    def store(self, buffer: Var, start: Expr, pitch: int) -> None:
        with self._each() as (row, column, own):
            self._code.store(buffer, start + row * pitch + column, self._totals[own])

    def scale_into(self, buffer: Var, start: Expr, pitch: int, scale: Callable[[Expr, Expr], Expr]) -> None:
        """Adds the totals to what the buffer holds, times the scale of that row and column."""
        with self._each() as (row, column, own):
            place = start + row * pitch + column
            self._code.store(buffer, place, buffer[place] * scale(row, column) + self._totals[own])

    def _take(self, own: Expr, term: Expr) -> None:
        self._code.store(self._totals, own, self._reducer.merge([self._totals[own]], [term])[0])

    @contextlib.contextmanager
    def _each(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        with (
            self._code.grid(row=self._rows, vector=self._vectors) as (row, vector),
            self._code.vectorized(self._vector) as lane,
        ):
            column = vector * self._vector + lane
            yield row, column, row * self._vectors * self._vector + column
