"""The online softmax of a thread's rows. Each keeps its greatest score so far, and sums relative to it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from tunery_core.ir import dtype_of, itemsize, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.attention import DOT, Attention
from tunery_rules.analysis.operation import Write
from tunery_rules.cuda.attention.place import Place
from tunery_rules.cuda.combine import exchanged
from tunery_rules.cuda.tensor.ptx import function
from tunery_rules.cuda.tensor.warpgroup.group import neighbours
from tunery_rules.cuda.thread_slice import Span, ThreadSlice
from tunery_rules.writing.attention import needs_hidden_keys, output_of
from tunery_rules.writing.code import VECTOR_BYTES, Code, integer

_LOG2_E = 1 / math.log(2)
_LOWEST = -3.4028234663852886e38


@dataclass(frozen=True, eq=False)
class Layout:
    """A thread has some rows, from `first_row` on, and of each some keys' scores and some columns' sums.

    `peers` neighbouring threads share those rows, and it is number `peer` among them. In `fragments`, rows
    are 8 apart and the rest comes in pairs, as tensor cores have it.
    """

    rows: int
    keys: int
    columns: int
    peers: int
    peer: Expr
    first_row: Expr
    fragments: bool

    def slot(self, row: Expr, number: Expr, count: int) -> Expr:
        """In an array with `count` for each row."""
        if self.fragments:
            return row // 2 * 2 * count + number // 2 * 4 + row % 2 * 2 + number % 2
        return row * count + number

    def row(self, row: Expr) -> Expr:
        return self.first_row + row * (8 if self.fragments else 1)

    def place(self, number: Expr) -> Expr:
        """Which key of the tile, or which column."""
        if self.fragments:
            return number // 2 * 8 + self.peer * 2 + number % 2
        return number * self.peers + self.peer


@dataclass(frozen=True, eq=False)
class Partials:
    """What the blocks of a split leave for the merge, each by part, batch and row."""

    sums: Var
    maxima: Var
    totals: Var

    @classmethod
    def of(cls, attention: Attention, parts: int) -> "Partials":
        shape = [parts, *(axis.declared for axis in attention.batch + attention.rows)]
        sums = tirx.decl_buffer([*shape, attention.column.extent], "float32", "sums_parts")
        return cls(sums, *(tirx.decl_buffer(shape, "float32", f"{x}_parts") for x in ("maxima", "totals")))


class OnlineSoftmax:
    """`scores` holds a tile's dots, and then its weights. A thread's `totals` are its own part of them."""

    def __init__(self, code: Code, attention: Attention, layout: Layout) -> None:
        self._code, self._attention, self.layout = code, attention, layout
        self.scores = code.array("scores", layout.rows * layout.keys, "float32")
        self.sums = code.array("sums", layout.rows * layout.columns, "float32")
        names = "maxima", "totals", "rescales"
        self.maxima, self.totals, self._rescales = (code.array(x, layout.rows, "float32") for x in names)

    def clear(self) -> None:
        code = self._code
        with code.unrolled("sum", int(self.sums.shape[0])) as position:
            code.store(self.sums, position, _f32(0))
        with code.unrolled("row", self.layout.rows) as row:
            code.store(self.maxima, row, _f32(self._attention.softmax.floor))
            code.store(self.totals, row, _f32(0))

    def weigh(self, place: Place, tile: Expr, offset: Expr | int = 0) -> None:
        """Turns dots into weights. Its keys begin `offset` into the tile. `rescale` must follow."""
        code, layout, gains = self._code, self.layout, self._score(place, tile, offset)
        with code.unrolled("row", layout.rows) as row:
            top, shift = (code.array(name, 1, "float32") for name in ("top", "shift"))
            code.store(top, 0, self.score(row, integer(0)))
            with code.unrolled("key", layout.keys - 1) as key:
                code.store(top, 0, _larger(top[0], self.score(row, key + 1)))
            self._across_peers(top, integer(0), _larger)
            before = _larger(self.maxima[row] * gains[1], _f32(_LOWEST))
            code.store(shift, 0, tirx.Select(top[0] * gains[0] < self.maxima[row], before, top[0]))
            self._raise(row, top[0] * gains[0])
            with code.unrolled("key", layout.keys) as key:
                power = _exp2((self.score(row, key) - shift[0]) * gains[2])
                code.store(self.scores, layout.slot(row, key, layout.keys), power)
                code.store(self.totals, row, self.totals[row] + self.score(row, key))

    def rescale(self) -> None:
        with self._code.unrolled("row", self.layout.rows) as row:
            self._rescale(row)

    def score(self, row: Expr, key: Expr) -> Expr:
        return self.scores[self.layout.slot(row, key, self.layout.keys)]

    def add(self, row: Expr, column: Expr, weight: Expr, value: Expr) -> None:
        slot = self.layout.slot(row, column, self.layout.columns)
        self._code.store(self.sums, slot, fma(weight, value, self.sums[slot]))

    def merge(self, row: Expr, count: int, parts: Callable[[Expr, Expr], Expr]) -> None:
        """Takes in what was worked out for the row from other keys.

        Each of so many `parts` has its maximum at 0, its total at 1, and then its sums.
        """
        code, weight = self._code, self._code.array("weight", 1, "float32")
        code.store(weight, 0, self.maxima[row])
        with code.unrolled("part", count) as part:
            code.store(weight, 0, _larger(weight[0], parts(part, integer(0))))
        self._raise(row, weight[0])
        self._rescale(row)
        with code.unrolled("part", count) as part:
            code.store(weight, 0, _exp2((parts(part, integer(0)) - self.maxima[row]) * _f32(_LOG2_E)))
            code.store(self.totals, row, fma(weight[0], parts(part, integer(1)), self.totals[row]))
            with code.unrolled("column", self.layout.columns) as column:
                self.add(row, column, weight[0], parts(part, column + 2))

    def gather_totals(self) -> None:
        with self._code.unrolled("row", self.layout.rows) as row:
            self._across_peers(self.totals, row, tirx.Add)

    def finish(self, place: Place, first_column: Expr | int = 0) -> None:
        """After `gather_totals`."""
        code, attention, inverses = self._code, self._attention, self._rescales
        self._take_hidden_keys(place, first_column)
        with code.unrolled("row", self.layout.rows) as row:
            code.store(inverses, row, _f32(1) / self.totals[row])
        for own, row, mixed in self._pieces(place, itemsize(attention.output.buffer), first_column):
            value = output_of(attention, mixed, self.totals[row], inverses[row])
            _write(own, replace(attention.output, value=value))

    def leave(self, place: Place, partials: Partials, part: Expr) -> None:
        """After `gather_totals`, for the merge of a split."""
        code, attention, layout = self._code, self._attention, self.layout
        at = part, *(axis.var for axis in attention.batch + attention.rows)
        for own, _, mixed in self._pieces(place, 4, 0):
            _write(own, Write(partials.sums, (*at, attention.column.var), mixed))
        with code.when(tirx.EQ(layout.peer, 0)), code.unrolled("row", layout.rows) as row:
            own = ThreadSlice(
                code, place.batch, Span(code, attention.rows, place.first_row + layout.row(row))
            )
            _write(own, Write(partials.maxima, at, self.maxima[row]))
            _write(own, Write(partials.totals, at, self.totals[row]))

    def _score(self, place: Place, tile: Expr, offset: Expr | int) -> list[Expr]:
        """Returns what is left to multiply the scores by, its inverse, and the same for `exp2`.

        Only a tile on the edge pays for the mask.
        """
        code, attention = self._code, self._attention
        keys, gains = attention.key, code.array("gains", 3, "float32")

        def apply(score: Expr | None, gain: float) -> None:
            for position, factor in enumerate((gain, 1 / gain, gain * _LOG2_E)):
                code.store(gains, position, _f32(factor))
            with code.grid(row=self.layout.rows, key=self.layout.keys) as (row, number):
                if score is not None:
                    key = tile * place.block[1] + offset + self.layout.place(number)
                    point = place.point(self.layout.row(row)) | {DOT: self.score(row, number)}
                    value = substitute(score, point | {keys.var: tirx.min(key, keys.declared - 1)})
                    slot = self.layout.slot(row, number, self.layout.keys)
                    code.store(self.scores, slot, value)
                    # Apart, or TVM would take this test to make the key's clamp idle.
                    if score is attention.score and (keys.symbolic or keys.extent % place.block[1]):
                        kept = tirx.Select(key < keys.declared, self.scores[slot], _f32(-math.inf))
                        code.store(self.scores, slot, kept)

        clear = code.undecided([place.keys.is_clear(tile)])
        with code.when(*clear):
            apply(None if attention.gain else attention.mask.within, attention.gain or 1)
        if clear:
            with code.otherwise():
                apply(attention.score, 1)
        return [gains[position] for position in range(3)]

    def _raise(self, row: Expr, score: Expr) -> None:
        code, higher = self._code, _larger(self.maxima[row], score)
        code.store(self._rescales, row, _exp2((self.maxima[row] - higher) * _f32(_LOG2_E)))
        code.store(self.maxima, row, higher)
        code.store(self.totals, row, self.totals[row] * self._rescales[row])

    def _rescale(self, row: Expr) -> None:
        with self._code.unrolled("column", self.layout.columns) as column:
            slot = self.layout.slot(row, column, self.layout.columns)
            self._code.store(self.sums, slot, self.sums[slot] * self._rescales[row])

    def _across_peers(self, values: Var, slot: Expr, merge: Callable[[Expr, Expr], Expr]) -> None:
        for level in range(self.layout.peers.bit_length() - 1):
            self._code.store(values, slot, merge(values[slot], exchanged(values[slot], integer(1 << level))))

    def _take_hidden_keys(self, place: Place, first_column: Expr | int) -> None:
        """One by one, since it is rare. No dot has a part in their scores."""
        code, attention, layout, tiles = self._code, self._attention, self.layout, place.keys
        if attention.mask.ceiling == -math.inf:
            return
        with (
            code.unrolled("row", layout.rows) as row,
            code.when(needs_hidden_keys(attention, self.maxima[row])),
            code.loop("key", attention.key.declared) as key,
            code.when(
                tirx.Or(key // tiles.length < tiles.first, key // tiles.length >= tiles.first + tiles.count)
            ),
        ):
            point = place.point(layout.row(row)) | {attention.key.var: key, DOT: _f32(0)}

            part = code.array("part", 2 + layout.columns, "float32")
            code.store(part, 0, substitute(attention.score, point))
            code.store(part, 1, _f32(1))
            with code.unrolled("column", layout.columns) as number:
                column = tirx.min(first_column + layout.place(number), attention.column.extent - 1)
                value = substitute(attention.v, point | {attention.column.var: column})
                code.store(part, 2 + number, value.astype("float32"))
            self.merge(row, 1, lambda _, at: part[at])

    def _pieces(
        self, place: Place, item_bytes: int, first: Expr | int
    ) -> Iterator[tuple[ThreadSlice, Expr, Expr]]:
        """The thread's sums, a few at a time: where they belong, their row, and their value."""
        code, attention, layout = self._code, self._attention, self.layout
        top, axes = place.first_row + layout.first_row, (attention.column,)
        if not layout.fragments:
            lines = Span(code, attention.rows, top, 1, layout.rows)
            columns = Span(code, axes, first + layout.peer, layout.peers, layout.columns)
            mixed = self.sums[layout.slot(lines.chunk, columns.chunk, layout.columns)]
            yield ThreadSlice(code, place.batch, lines, columns), lines.chunk, mixed
            return
        lanes = math.gcd(attention.column.extent, layout.columns, VECTOR_BYTES // item_bytes, 8)
        pairs, quarter = max(1, lanes // 2), layout.peer
        with code.grid(band=layout.rows // 2, run=layout.columns // 2 // pairs) as (band, run):
            values = neighbours(code, self.sums, band * 2 * layout.columns + run * 4 * pairs, pairs, quarter)
            column = run * 8 * pairs + quarter % pairs * 8 + quarter // pairs * pairs * 2
            with code.unrolled("piece", 2 * pairs // lanes) as piece:
                lines = Span(code, attention.rows, top + band * 16, 8, 2)
                columns = Span(code, axes, code.simplify(column // lanes) + piece, lanes=lanes)
                at = piece + columns.lane
                mixed = values[at // 2 * 4 + lines.chunk * 2 + at % 2]
                yield ThreadSlice(code, place.batch, lines, columns), band * 2 + lines.chunk, mixed


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return tirx.call_intrin("float32", "tirx.fma", a, b, c)


def _write(own: ThreadSlice, write: Write) -> None:
    (register,) = own.evaluated([write], [write.value.astype(dtype_of(write.buffer))])
    own.store(write.buffer, write.indices, register)


def _f32(value: float) -> Expr:
    return tirx.FloatImm("float32", value)


def _larger(a: Expr, b: Expr) -> Expr:
    """It drops a NaN, whose weight then spoils the row all the same."""
    return function("larger(float a, float b)", "return fmaxf(a, b);", a, b, returns="float32")


def _exp2(power: Expr) -> Expr:
    body = 'float y;\n  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));\n  return y;'
    return function("exp2(float x)", body, power, returns="float32")
