"""What both recipes share: a task's queries, and its walk over the keys that they see."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Literal

from pydantic import StrictBool
from tvm import ir, tirx

from tunery_core.ir import call_name, loads, rewrite, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.attention import DOT, Attention
from tunery_rules.analysis.reducers import Reducer
from tunery_rules.cpu.hints import Lanes
from tunery_rules.cpu.tiled.tile import Tasks
from tunery_rules.cpu.tiled.vectors import along
from tunery_rules.hints import Extent, Hint
from tunery_rules.passes.vector_math import exp_up_to_zero
from tunery_rules.writing.attention import needs_hidden_keys, output_of, seen_keys
from tunery_rules.writing.code import ceil_div, extent_of, integer, point_of

ZERO = tirx.const(0, "float32")
SUM = Reducer((), (ZERO,), lambda totals, terms: [totals[0] + terms[0]], None, "sum")


# Along queries, a row's maximum and sum stay in one lane, and keys and values need no transposing.
class AttentionHint(Hint):
    """Fused attention with an online softmax. All arithmetic is float32, and `exp` is computed in vectors."""

    # The axis that vectors run along. `queries` packs each tile of keys and values. `keys` is for decoding: a
    # task's few queries share one pass over keys and values, which are read in place.
    along: Literal["queries", "keys"] = "queries"
    # A task's queries, and the keys that it takes at a time. The heads of a group count as queries.
    block: tuple[Extent, Extent] = (64, 64)
    # The register tile. Along queries: keys or columns, by queries. Along keys: queries, by columns.
    step: tuple[Extent, Extent] = (4, 8)
    # Elements per vector. Along keys it must divide both head widths.
    vectorize: Lanes = 4
    # Along keys: fetch the next keys and values during the arithmetic.
    prefetch: StrictBool = False
    # Spread the tasks over the device's threads. One head's keys are never split among them.
    parallel: StrictBool = False


class Task(Tasks):
    """`maxima` has each row's greatest score so far."""

    def __init__(self, attention: Attention, hint: AttentionHint) -> None:
        rows = extent_of(attention.rows)
        super().__init__(extent_of(attention.batch), count := ceil_div(rows, hint.block[0]))
        self.attention, self.hint, self.batch = attention, hint, point_of(attention.batch, self.place[0])
        # Under a causal mask the last queries take longest, so each thread gets some from both ends.
        number, half = self.place[1], self.place[1] // 2
        if hint.parallel and attention.mask.limits:
            number = half + number % 2 * (count - 1 - 2 * half)
        self.number = self.named("queries", number, count)
        self.rows = self.simplify(tirx.min(hint.block[0], rows - self.number * hint.block[0]))
        self.maxima = self.scratch("maxima", hint.block[0])
        self._attempt = integer(0)

    def scratch(self, name: str, length: int) -> Var:
        return self.array(name, length, "float32", "global")

    def point(self, row: Expr) -> dict[Var, Expr]:
        """Of one of its rows. Those past the end repeat the last."""
        place, rows = self.number * self.hint.block[0] + row, extent_of(self.attention.rows)
        whole = not self.undecided([tirx.EQ(rows % self.hint.block[0], 0)])
        return self.batch | point_of(self.attention.rows, place if whole else tirx.min(place, rows - 1))

    def query(self, row: Expr, depth: Expr) -> Expr:
        point = self.point(row) | {self.attention.depth.var: depth}
        return substitute(self.attention.q, point).astype("float32")

    def key(self, key: Expr, depth: Expr) -> Expr:
        return self._at_key(self.attention.k, key, {self.attention.depth.var: depth})

    def value(self, key: Expr, column: Expr) -> Expr:
        return self._at_key(self.attention.v, key, {self.attention.column.var: column})

    @contextlib.contextmanager
    def tiles(self, *sums: Var) -> Iterator[Expr]:
        """The first key of each tile that its queries see. The `sums` begin at 0.

        If the hidden keys turn out to have a weight in some row, it starts again and takes all of them.
        """
        attention, again = self.attention, self.array("again", 1, "int32")
        may_repeat = attention.mask.ceiling > -math.inf
        self.store(again, 0, integer(1))
        with self.loop("attempt", 1 + may_repeat) as self._attempt, self.when(*[again[0] > 0] * may_repeat):
            with self.loop("row", self.hint.block[0]) as row:
                self.store(self.maxima, row, tirx.const(attention.softmax.floor, "float32"))
            for array in sums:
                for place in along(self, int(array.shape[0]), self.hint.vectorize):
                    self.store(array, place, ZERO)
            with (
                self.loop("tile", ceil_div(attention.key.declared, self.hint.block[1])) as tile,
                self.when(*self.sees(self.number, self.hint.block[0], tile * self.hint.block[1])),
            ):
                yield tile * self.hint.block[1]
            if may_repeat:
                self.store(again, 0, integer(0))
                with (
                    self.loop("row", self.rows) as row,
                    self.when(needs_hidden_keys(attention, self.maxima[row])),
                ):
                    self.store(again, 0, integer(1))

    def sees(self, number: Expr, rows: int, first: Expr) -> list[Expr]:
        """Whether part `number` of the batch's rows takes the tile that begins at this key."""
        if not self.attention.mask.limits:
            return []
        start, stop = substitute(seen_keys(self.attention, number, rows, by_all=False), self.batch)
        return [tirx.Or(self._attempt > 0, tirx.And(start < first + self.hint.block[1], first < stop))]

    def length(self, number: Expr, rows: int, first: Expr) -> Expr:
        """How many of that tile's keys it takes. No index comes from data, or it would need a check."""
        keys, most = self.attention.key.declared, self.hint.block[1]
        stop = substitute(seen_keys(self.attention, number, rows, by_all=False)[1], self.batch)
        stop = keys if loads(stop) else tirx.Select(self._attempt > 0, keys, stop)
        return self.named("length", tirx.min(stop - first, most), most + 1)

    def scores(self, number: Expr, rows: int, first: Expr, length: Expr) -> Iterator[Callable[..., Expr]]:
        """A function from a row, a key and their dot to the score: for a tile within the mask's limits, and
        for one on their edge."""
        attention, keys = self.attention, self.attention.key
        start, stop = substitute(seen_keys(attention, number, rows, by_all=True), self.batch)

        def within(row: Expr, key: Expr, dot: Expr) -> Expr:
            return substitute(_in_vectors(attention.mask.within), self.point(row) | {keys.var: key, DOT: dot})

        def on_edge(row: Expr, key: Expr, dot: Expr) -> Expr:
            place = tirx.min(key, keys.declared - 1) if self.hint.along == "keys" else key
            return substitute(_in_vectors(attention.score), self.point(row) | {keys.var: place, DOT: dot})

        clear = self.undecided([start <= first, first + length <= stop])
        with self.when(*clear):
            yield within
        if clear:
            with self.otherwise():
                yield on_edge

    def exp(self, power: Expr) -> Expr:
        def named(value: Expr) -> Expr:
            self.add(tirx.Bind(var := tirx.Var("part", value.ty), value))
            return var

        return exp_up_to_zero(power, named)

    def write(self, row: Expr, column: Expr, mixed: Expr, total: Expr, inverse: Expr) -> None:
        output, point = self.attention.output, self.point(row) | {self.attention.column.var: column}
        value = substitute(output_of(self.attention, mixed, total, inverse), point)
        self.store(output.buffer, [substitute(index, point) for index in output.indices], value)

    def _at_key(self, operand: Expr, key: Expr, place: dict[Var, Expr]) -> Expr:
        return substitute(operand, self.batch | place | {self.attention.key.var: key}).astype("float32")


def _in_vectors(score: Expr) -> Expr:
    """A choice that guards no load needs no branch."""

    def selected(call: Expr) -> Expr:
        is_free = call_name(call) == "if_then_else" and not loads(list(call.args[1:]))
        return tirx.Select(*call.args) if is_free else call

    return rewrite(score, ir.Call, selected)


def larger(a: Expr, b: Expr) -> Expr:
    """It drops a NaN in `a`, whose weight then spoils the row all the same."""
    return tirx.Select(b < a, a, b)
