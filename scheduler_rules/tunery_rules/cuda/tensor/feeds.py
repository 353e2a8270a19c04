"""Brings an operand to shared memory, one stage at a time: by `cp.async`, or by way of registers."""

import contextlib
from collections.abc import Iterator, Sequence

from tvm import tirx

from tunery_core.ir import itemsize, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import Iterator as Axis
from tunery_rules.cuda.staging import Copy
from tunery_rules.cuda.tensor import ptx
from tunery_rules.cuda.tensor.packing import packed_extents
from tunery_rules.cuda.tensor.place import Block
from tunery_rules.cuda.tensor.product import guarded_load
from tunery_rules.cuda.tensor.tiling import Tile
from tunery_rules.cuda.tiles import Side, spread
from tunery_rules.writing.code import Code, integer


class Feed:
    """One operand of one block. `staged` is its tile in shared memory, and `packed` its transformed copy.

    In a gated product, each `b` fills one `half` of the tile.
    """

    def __init__(
        self, code: Code, place: Block, side: int, staged: Var | None, packed: Var | None, half: int = 0
    ) -> None:
        self._code, self._place, self.half = code, place, half
        self.side, self.tile, self._staged, self.packed = side, place.tiling.tiles[side], staged, packed

    @property
    def staged(self) -> Var:
        assert self._staged is not None
        return self._staged

    def packed_number(self, round_: Expr) -> Expr:
        """Which of the packed tiles the block needs in this round."""
        place = self._place
        _, numbers, rounds, *_ = packed_extents(place.tiling, self.tile)
        tile = place.batch_number * numbers + place.numbers[self.side]
        return tile * rounds + place.part * place.rounds + round_

    def start(self, round_: Expr) -> Copy:
        """Into registers. Past the block's last round it reads nothing."""
        return self._copy(round_).start()

    def finish(self, copy: Copy, round_: Expr) -> None:
        copy.finish(self.staged, self._indices(copy, round_), not self.tile.turned)

    def start_async(self, round_: Expr) -> None:
        copy = self._copy(round_)
        copy_async(self._code, copy, self.staged, self._indices(copy, round_))

    def _along_k(self, round_: Expr, due: tuple[Expr, ...]) -> Side:
        place, rstep, coarse = self._place, self._place.tiling.hint.rstep, self.tile.coarse
        number = place.part * place.rounds + round_
        if coarse is None:
            return Side(place.tiling.product.gemm.k, number, rstep, due)
        number = number // (coarse.period * coarse.held // rstep) if coarse.k else integer(0)
        return Side(coarse.k, number, coarse.held, due)

    def _indices(self, copy: Copy, round_: Expr) -> list[Expr]:
        point = [copy.spread.line, copy.spread.column]
        if self.half:
            point[0 if self.tile.operand.along_k else 1] += self.tile.reach
        return [round_ % self.tile.stages, *(point[::-1] if self.tile.turned else point)]

    def _copy(self, round_: Expr) -> Copy:
        place, tile, tiling = self._place, self.tile, self._place.tiling
        due = (round_ < place.rounds,)
        if self.packed is None:
            value = tile.operands[self.half].value.astype(tile.dtype)
            own = Side(tile.operand.axes, place.numbers[self.side], tile.reach)
            k = self._along_k(round_, due)
        else:
            rows, columns = _axis(int(self.packed.shape[0]) // tile.width), _axis(tile.width)
            value = self.packed[rows.var * tile.width + columns.var]
            own = Side((rows,), self.packed_number(round_), tile.rows, due)
            k = Side((columns,), integer(0), tile.width)
        sides = (own, k) if tile.operand.along_k or tile.transform else (k, own)
        points = spread(self._code, place.thread, tiling.threads, *sides, tile.lanes)
        return Copy(self._code, value, place.batch, points)


class CoarseFeed(Feed):
    """Words, or a group's values. `units` is the same memory, in the pieces in which a lane reads it."""

    def __init__(self, code: Code, place: Block, tile: Tile, staged: Var, units: Var) -> None:
        super().__init__(code, place, tile.side, staged, None)
        self.tile, self.units = tile, units


def copy_async(code: Code, copy: Copy, tile: Var, indices: list[Expr], checked: bool = False) -> None:
    """With zeros past the edges. If its place may come from data, that is `checked`: only within them."""
    found, spans = guarded_load(copy.value), copy.slice.spans
    assert found is not None
    (load, guards), size = found, spans[-1].lanes * itemsize(tile)
    conditions = [*(condition for span in spans for condition in span.conditions), *guards]
    yes, no, none = tirx.const(True), tirx.const(False), tirx.const(0, "int64")
    with copy.slice.chunks(inside=False) as at, code.when(at(copy.spread.busy, 0)):
        inside = code.undecided([at(condition, 0) for condition in conditions])
        target = ptx.address(tile, *(at(index, 0) for index in indices))
        if not checked:
            first, distance = (at(part, 0) for part in _first_and_distance(code, copy, load))
            source, offset = ptx.address(code.view(load.source), first), distance.astype("int64")
            code.add(
                ptx.copy_async(target, source, offset * itemsize(tile), size, tirx.all(*inside or [yes]))
            )
            return
        with code.when(*inside):
            source = ptx.address(load.source, *(code.simplify(at(index, 0)) for index in load.indices))
            code.add(ptx.copy_async(target, source, none, size, yes))
        with code.otherwise() if inside else code.when(no):
            source = ptx.address(load.source, *[integer(0)] * len(load.indices))
            code.add(ptx.copy_async(target, source, none, size, no))


def _first_and_distance(code: Code, copy: Copy, load: Expr) -> tuple[Expr, Expr]:
    """Where a thread's chunks lie at fixed distances, one address serves them all."""
    first = copy.slice.run(load.source, load.indices).first
    assert first is not None
    zeros = {span.chunk: integer(0) for span in copy.slice.spans}
    for span in copy.slice.spans:
        first = substitute(first, span.numbers)
    distance = code.simplify(first - substitute(first, zeros))
    return (
        (substitute(first, zeros), distance) if set(scalars(distance)) <= set(zeros) else (first, integer(0))
    )


def halves_of(tiles: Sequence[Tile]) -> list[tuple[int, int]]:
    """The side and the half of each operand."""
    return [(side, half) for side, tile in enumerate(tiles) for half in range(len(tile.operands))]


def start_async(feeds: Sequence[Feed], round_: Expr) -> None:
    for feed in (feed for feed in feeds if feed.tile.is_async):
        feed.start_async(round_)


@contextlib.contextmanager
def through_registers(feeds: Sequence[Feed], round_: Expr) -> Iterator[None]:
    """The other staged operands are loaded before what is written inside, and stored after it."""
    copies = {feed: feed.start(round_) for feed in feeds if feed.tile.stages and not feed.tile.is_async}
    yield
    for feed, copy in copies.items():
        feed.finish(copy, round_)


def copy_now(feeds: Sequence[Feed], round_: Expr) -> None:
    with through_registers(feeds, round_):
        pass


def _axis(extent: int) -> Axis:
    return Axis(-1, "S", extent, tirx.Var("packed", "int32"), integer(extent))
