"""A warp's fragments, and its four operations on them, for each family of instructions."""

import itertools
from collections.abc import Sequence

from tvm import tirx
from tvm.backend.cuda.op import ptx_legacy_mma

from tunery_core.nodes import Expr, Var
from tunery_rules.cuda.staging import zero_filled
from tunery_rules.cuda.tensor import ptx
from tunery_rules.cuda.tensor.feeds import Feed
from tunery_rules.cuda.tensor.groups import Totals, Unpacker
from tunery_rules.cuda.tensor.packing import within_square
from tunery_rules.cuda.tensor.place import Place
from tunery_rules.cuda.tensor.tiling import SQUARE
from tunery_rules.cuda.thread_slice import Span, ThreadSlice
from tunery_rules.passes.fragments import Shape
from tunery_rules.writing.code import WARP, Code

_PTX_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_PTX_NAMES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def multiply_fragments(shape: Shape, dtypes: Sequence[str], a: Expr, b: Expr, sums: Expr) -> Expr:
    """One `mma.sync`. Offsets go in the pointers: TVM may retype an array as vectors, but not an offset."""
    names = [_PTX_NAMES.get(dtype, dtype) for dtype in dtypes]
    return ptx_legacy_mma("m{}n{}k{}".format(*shape), "row", "col", *names, a, 0, b, 0, sums, 0, False)


class Wmma:
    """A square is one fragment, and only CUDA knows which lane holds what."""

    def __init__(self, code: Code, place: Place) -> None:
        self._code, self._place, self._tiling = code, place, place.tiling
        scopes = ("wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")
        fragments = zip(place.tiling.fragments, scopes, strict=True)
        *self._operands, self._sums = (code.array(x.buffer, x.elements, x.dtype, at) for x, at in fragments)

    def clear(self, square: Expr) -> None:
        zero = tirx.const(0, self._tiling.accumulator)
        self._code.call(tirx.op.tvm_fill_fragment(self._sums.data, *self._tiling.shape, square, zero))

    def load(self, feed: Feed, round_: Expr, step: Expr, square: Expr, fragment: Expr) -> None:
        tile, place, tiling = feed.tile, self._place, self._tiling
        corner = [place.square(feed.side, square), place.step(step) * tiling.depth]
        point = [round_ % tile.stages, *(corner if tile.k_major else corner[::-1])]
        source = ptx.pointer(feed.staged, self._code.flat(feed.staged, point)), tile.width + tile.padding
        target = self._operands[feed.side].data, *tiling.shape, fragment
        self._code.call(tirx.op.tvm_load_matrix_sync(*target, *source, tiling.fragments[feed.side].layout))

    def multiply(self, a: Expr, b: Expr, square: Expr) -> None:
        sums, (left, right) = (self._sums.data, square), self._operands
        self._code.call(tirx.op.tvm_mma_sync(*sums, left.data, a, right.data, b, *sums))

    def store(self, square: Expr, out_tile: Var, group: Expr, row: Expr, column: Expr) -> None:
        target = ptx.address(out_tile, group, row, column), out_tile.shape[-1], "row_major"
        self._code.call(tirx.op.tvm_store_matrix_sync(self._sums.data, *self._tiling.shape, square, *target))


class Mma:
    """An operand's square is four matrices of 8 rows of 16 bytes, and so is every instruction's part of it.

    Of each matrix, lane `i` holds word `i % 4` of row `i // 4`. Of the sums it holds two neighbours in that
    place, for each of the square's four quarters.
    """

    def __init__(self, code: Code, place: Place, groups: Sequence[Feed] = ()) -> None:
        """`groups` bring each group's scales and zero points."""
        self._code, self._place, self._tiling = code, place, place.tiling
        fragments = place.tiling.fragments
        *self._operands, self._sums = (code.array(x.buffer, x.elements // WARP, x.dtype) for x in fragments)
        self._per_word, self._groups = place.tiling.depth // 8, groups
        self.totals = Totals(code, place, groups, self._sums) if place.tiling.run else None
        self._results = self.totals.array if self.totals else self._sums

    def clear(self, square: Expr) -> None:
        with self._code.unrolled("element", 8) as element:
            self._code.store(self._results, square * 8 + element, tirx.const(0, self._tiling.accumulator))

    def load(self, feed: Feed, round_: Expr, step: Expr, square: Expr, fragment: Expr) -> None:
        code, tile, place, per_chunk = self._code, feed.tile, self._place, 4 * self._per_word
        registers, first = self._operands[feed.side], fragment * per_chunk
        own, k = place.square(feed.side, square), place.step(step) * self._tiling.depth
        if self._tiling.product.unpacks(feed.side):
            Unpacker(code, place, self._groups).load(feed, round_, step, square, registers, first)
        elif tile.transform == 2:
            row = place.step(step) * (tile.length // SQUARE) + own // SQUARE
            with code.vectorized(per_chunk) as element:
                column = place.lane * per_chunk + element
                if feed.tile.stages:
                    value = feed.staged[round_ % tile.stages, row, column]
                else:
                    assert feed.packed is not None
                    number = feed.packed_number(tirx.min(round_, place.rounds - 1))
                    value = feed.packed[(number * tile.rows + row) * tile.width + column]
                code.store(registers, first + element, value)
        elif not feed.tile.stages:
            self._load_from_global(feed, round_, own, k, first)
        else:
            own_half, k_half = within_square(tile, place.lane // 8)
            own, k = own + own_half * 8, k + k_half * per_chunk
            point = (own + place.lane % 8, k) if tile.k_major else (k + place.lane % 8, own)
            source = ptx.address(feed.staged, round_ % tile.stages, *point)
            code.add(ptx.load_matrices(ptx.pointer(registers, first), source, not tile.k_major))

    def multiply(self, a: Expr, b: Expr, square: Expr) -> None:
        tiling, (left, right) = self._tiling, self._operands
        m, _, k = tiling.shape
        dtypes = [fragment.dtype for fragment in tiling.fragments]
        for k_half, n_half, m_half in itertools.product(*map(range, (tiling.depth // k, 2, SQUARE // m))):
            operands = (
                ptx.pointer(left, (a * 4 + 2 * k_half + m_half) * self._per_word),
                ptx.pointer(right, (b * 4 + 2 * n_half + k_half) * self._per_word),
                ptx.pointer(self._sums, square * 8 + 4 * n_half + 2 * m_half),
            )
            self._code.call(multiply_fragments(tiling.shape, dtypes, *operands))

    def total(self, square: Expr, m_half: Expr, n_half: Expr, neighbour: Expr) -> Expr:
        return self._results[square * 8 + 4 * n_half + 2 * m_half + neighbour]

    def store(self, square: Expr, out_tile: Var, group: Expr, row: Expr, column: Expr) -> None:
        code, lane = self._code, self._place.lane
        with code.grid(n=2, m=2) as (n_half, m_half), code.vectorized(2) as neighbour:
            point = [group, row + m_half * 8 + lane // 4, column + n_half * 8 + lane % 4 * 2 + neighbour]
            code.store(out_tile, point, self.total(square, m_half, n_half, neighbour))

    def _load_from_global(self, feed: Feed, round_: Expr, own: Expr, k: Expr, first: Expr) -> None:
        code, tile, place, tiling, per_word = self._code, feed.tile, self._place, self._tiling, self._per_word
        own = place.numbers[feed.side] * tile.length + own + place.lane // 4
        k = (place.part * place.rounds + round_) * tiling.hint.rstep + k
        rows = Span(code, tile.operand.axes, own, 8, 2)
        words = Span(code, tiling.product.gemm.k, k // per_word + place.lane % 4, 4, 2, per_word)
        thread_slice = ThreadSlice(code, place.batch, rows, words)
        (value,) = thread_slice.fetch([tile.operand.value.astype(tile.dtype)])
        value = zero_filled(code, thread_slice, value)
        matrix = rows.chunk + 2 * words.chunk if tile.name == "a" else 2 * rows.chunk + words.chunk
        with thread_slice.each(inside=False) as at:
            code.store(self._operands[feed.side], at(first + matrix * per_word + words.lane), at(value))
