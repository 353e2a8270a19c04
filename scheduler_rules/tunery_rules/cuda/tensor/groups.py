"""What a warp does for each group of k: it unpacks weights into fragments, and scales and adds up sums."""

import contextlib
from collections.abc import Iterator, Sequence

from tvm import tirx

from tunery_core.ir import dtype_of, itemsize, replaced, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.cuda.fields import WORD_BITS, repeated, spread_out, word
from tunery_rules.cuda.grouped import FIELD
from tunery_rules.cuda.tensor.feeds import CoarseFeed, Feed
from tunery_rules.cuda.tensor.packing import within_square
from tunery_rules.cuda.tensor.place import Place
from tunery_rules.cuda.tensor.tiling import SQUARE
from tunery_rules.writing.code import WARP, Code, integer

# A float32 whose last place is 1, with as much room below it as above.
_BIAS, _BIAS_BITS = 1.5 * 2**23, 0x4B400000


def _first_k(place: Place, round_: Expr, step: Expr) -> Expr:
    """Of one of this warp's steps, in the whole reduction."""
    tiling = place.tiling
    return (place.part * place.rounds + round_) * tiling.hint.rstep + place.step(step) * tiling.depth


def _feeds_of(formula: Expr, feeds: Sequence[Feed]) -> dict[Var, Feed]:
    """By the names that their values have in it."""
    return {name: feed for name in scalars(formula) for feed in feeds if name.same_as(feed.tile.value)}


def _group_value(code: Code, place: Place, feed: Feed, round_: Expr, step: Expr, own: Expr) -> Expr:
    tile, coarse = feed.tile, feed.tile.coarse
    assert coarse is not None
    group = _first_k(place, round_, step) // coarse.period % coarse.held if coarse.held > 1 else integer(0)
    point = [own, code.simplify(group)]
    return feed.staged[round_ % tile.stages, *(point if tile.k_major else point[::-1])]


class Unpacker:
    """From the weight's staged words to a square's four registers. `feeds` are those of the group values."""

    def __init__(self, code: Code, place: Place, feeds: Sequence[Feed]) -> None:
        product = place.tiling.product
        assert product.grouped is not None and product.weight_formula is not None
        self._code, self._place, self._grouped = code, place, product.grouped
        self._formula, self._bits = product.weight_formula, product.grouped.codes.bits
        self._feeds = _feeds_of(self._formula, feeds)
        self._per_word = place.tiling.depth // 8

    def load(self, feed: Feed, round_: Expr, step: Expr, square: Expr, registers: Var, first: Expr) -> None:
        code, place = self._code, self._place
        top = place.square(feed.side, square) + place.lane // 4
        formulas = []
        for row in (top, top + 8):
            values = {
                name: self._held(_group_value(code, place, own, round_, step, row))
                for name, own in self._feeds.items()
            }
            formulas.append(substitute(self._formula, values))
        packed = self._packed(feed, round_, step, square) if feed.tile.transform else None
        for matrix in range(4):
            half, k_half = within_square(feed.tile, matrix)
            assert isinstance(half, int)
            k = (k_half * 4 + place.lane % 4) * self._per_word
            fields = packed[matrix] if packed else (self._lying(feed, round_, step, top + 8 * half, k), 0)
            target = registers, first + matrix * self._per_word
            if self._grouped.is_integer:
                self._to_bytes(*target, *fields, formulas[half])
            else:
                self._to_halves(*target, *fields, formulas[half], _first_k(place, round_, step) + k)

    def _packed(self, feed: Feed, round_: Expr, step: Expr, square: Expr) -> list[tuple[Expr, int]]:
        """For each register, a word that has its fields evenly apart, and how far up they begin."""
        code, place, tile = self._code, self._place, feed.tile
        steps, count = tile.steps_in_row, tile.width // WARP
        row = place.step(step) // steps * (tile.length // SQUARE) + place.square(feed.side, square) // SQUARE
        words = code.array("words", count, "uint32")
        with code.vectorized(count) as at:
            code.store(words, at, feed.staged[round_ % tile.stages, row, place.lane * count + at])
        if steps > 1:
            code.store(words, 0, words[0] >> (place.step(step) % steps * 4 * self._bits).astype("uint32"))
        return [(words[matrix * count // 4], matrix % (4 // count) * self._bits) for matrix in range(4)]

    def _lying(self, feed: Feed, round_: Expr, step: Expr, own: Expr, k: Expr) -> Expr:
        """The same word, from one that has them side by side."""
        assert isinstance(feed, CoarseFeed)
        place, tile, units, words = self._place, feed.tile, feed.units, self._place.tiling.product.words
        assert words is not None
        run, unit = self._per_word * self._bits, 8 * itemsize(units)
        bit = (place.step(step) * place.tiling.depth + k) * self._bits
        point = [own, self._code.simplify(bit // unit)]
        fields = units[round_ % tile.stages, *(point if tile.k_major else point[::-1])].astype("uint32")
        if run < unit:
            fields = fields >> self._code.simplify(bit % unit).astype("uint32") & word((1 << run) - 1)
        fields = spread_out(self._held(fields), self._bits, self._per_word)
        return self._held(
            fields ^ repeated(words.flip, WORD_BITS // self._per_word) if words.flip else fields
        )

    def _to_bytes(self, registers: Var, first: Expr, fields: Expr, shift: int, formula: Expr) -> None:
        """One addition serves four weights, as none leaves its byte. Signed ones are 128 more meanwhile."""
        bias = 128 * (dtype_of(registers) == "int8")
        least = self._code.simplify(substitute(formula, {FIELD: word(0)}) + bias).astype("uint32")
        four = (fields >> word(shift) & repeated((1 << self._bits) - 1, 8)) + least * repeated(1, 8)
        value = tirx.reinterpret(f"{dtype_of(registers)}x4", four ^ repeated(bias, 8))
        self._code.store(registers, tirx.Ramp(first, 1, 4), value)

    def _to_halves(
        self, registers: Var, first: Expr, fields: Expr, shift: int, formula: Expr, k: Expr
    ) -> None:
        """In the form that lowering does in pairs. A weight past the end might be infinite, so it is 0."""
        tiling, dtype = self._place.tiling, dtype_of(registers)
        for element in range(2):
            field = fields >> word(shift + 16 * element) & word((1 << self._bits) - 1)
            value = substitute(formula, {FIELD: field}).astype(dtype)
            if tiling.is_ragged:
                value = tirx.Select(k + element < tiling.product.gemm.extents[3], value, tirx.const(0, dtype))
            self._code.store(registers, first + element, value)

    def _held(self, value: Expr) -> Expr:
        register = self._code.array("held", 1, dtype_of(value))
        self._code.store(register, 0, value)
        return register[0]


class Totals:
    """The instruction sums a short run of k. That sum is then scaled, and added to a total of its own."""

    def __init__(self, code: Code, place: Place, feeds: Sequence[Feed], sums: Var) -> None:
        tiling, product = place.tiling, place.tiling.product
        self._code, self._place, self._sums = code, place, sums
        self.array = code.array("totals", sums.shape, tiling.accumulator)
        self._dot = product.grouped.quantized.dot if product.grouped else tirx.Var("dot", "float32")
        self._formula = self._dot if product.scaled is None else product.scaled
        self._scales: dict[Var, tuple[Feed, Var]] = {}
        for name, feed in _feeds_of(self._formula, feeds).items():
            count = tiling.slots * feed.tile.squares * 2 * (1 + feed.side)
            self._scales[name] = feed, code.array("scales", count, feed.tile.dtype)
        self._is_biased = False
        if product.grouped and product.grouped.is_integer:
            left, right = map(product.grouped.largest, (0, 1))
            self._is_biased = left * right * tiling.run * tiling.depth < 2**22

    def load(self, round_: Expr, step: Expr) -> None:
        """The scales leave shared memory with the fragments: their stage may be gone when they are used."""
        code, place = self._code, self._place
        for feed, scales in self._scales.values():
            squares, side = feed.tile.squares, feed.side
            with code.when(self._ends(step)), code.grid(square=squares, half=2, next=1 + side) as point:
                square, half, neighbour = point
                own = place.lane % 4 * 2 + neighbour if side else place.lane // 4
                own += place.square(side, square) + 8 * half
                value = _group_value(code, place, feed, round_, step, own)
                code.store(scales, self._slot(feed, step, *point), value)

    @contextlib.contextmanager
    def adding(self, round_: Expr, step: Expr, i: Expr, j: Expr) -> Iterator[None]:
        """Around the instructions of one square and one step."""
        code, tiling = self._code, self._place.tiling
        first = (i * tiling.tiles[1].squares + j) * 8
        with code.when(tirx.EQ(step % tiling.run, 0)), code.unrolled("element", 8) as at:
            code.store(self._sums, first + at, tirx.const(_BIAS_BITS * self._is_biased, dtype_of(self._sums)))
        yield
        # Past the end of k, a scale might make anything of a sum of 0.
        inside = []
        if tiling.product.scaled is not None and tiling.is_ragged:
            inside = [
                _first_k(self._place, round_, step - step % tiling.run) < tiling.product.gemm.extents[3]
            ]
        with code.when(self._ends(step), *inside), code.grid(n=2, m=2, next=2) as (n_half, m_half, neighbour):
            at = first + 4 * n_half + 2 * m_half + neighbour
            points = (i, m_half, integer(0)), (j, n_half, neighbour)
            values = {
                name: held[self._slot(feed, step, *points[feed.side])]
                for name, (feed, held) in self._scales.items()
            }
            code.store(self.array, at, self.array[at] + substitute(self._scaled(self._sums[at]), values))

    def _scaled(self, total: Expr) -> Expr:
        """A sum that begins as a float's bits needs no conversion, which is slow."""
        formula = self._formula
        if self._is_biased:
            as_float = tirx.reinterpret("float32", total) - tirx.const(_BIAS, "float32")
            formula, total = replaced(formula, self._dot.astype("float32"), as_float), total - _BIAS_BITS
        return substitute(formula, {self._dot: total})

    def _ends(self, step: Expr) -> Expr:
        return tirx.EQ(step % self._place.tiling.run, self._place.tiling.run - 1)

    def _slot(self, feed: Feed, step: Expr, square: Expr, half: Expr, neighbour: Expr) -> Expr:
        first = step % self._place.tiling.slots * feed.tile.squares + square
        return (first * 2 + half) * (1 + feed.side) + neighbour
