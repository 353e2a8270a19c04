"""Attention by `mma.sync`. A warp keeps its queries' scores, weights and sums in fragments throughout."""

import math
from dataclasses import dataclass

from tvm import tirx

from tunery_core.devices import Device
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.attention import Attention
from tunery_rules.cuda.attention.hints import MmaHint
from tunery_rules.cuda.attention.merge import conclude, merging_kernels, partials_of
from tunery_rules.cuda.attention.operands import (
    Matrix,
    load_queries,
    matrices_of,
    round_weights,
    stage,
    tensor_dtype,
)
from tunery_rules.cuda.attention.place import bind_place
from tunery_rules.cuda.attention.softmax import Layout, OnlineSoftmax, Partials
from tunery_rules.cuda.tensor import ptx
from tunery_rules.cuda.tensor.tiling import FIRST_ASYNC_ARCH, SQUARE
from tunery_rules.cuda.tensor.warps import multiply_fragments
from tunery_rules.cuda.tiles import Side
from tunery_rules.hints import InvalidHint, NotApplicable
from tunery_rules.passes.permuted_layout import permute_tiles
from tunery_rules.writing.code import WARP, Code, integer, unravel

_SCOPE = "shared.dyn"
# The least row that can be permuted.
_ROW = 32


@dataclass(frozen=True, eq=False)
class MmaTiling:
    attention: Attention
    hint: MmaHint
    dtype: str
    terms: int

    @property
    def warps(self) -> tuple[int, int]:
        """Along the queries, and along the keys."""
        return self.hint.block[0] // self.hint.warp[0], self.hint.block[1] // self.hint.warp[1]

    @property
    def threads(self) -> int:
        return WARP * math.prod(self.warps)

    @property
    def squares(self) -> tuple[int, ...]:
        """Of a warp: along its queries, its keys, the depth and the columns."""
        return tuple(math.ceil(length / SQUARE) for length in (*self.hint.warp, *self.attention.extents[3:]))

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """Of the staged queries, keys and values."""
        hint, found = self.hint, []
        counts = int(hint.stage_queries), hint.pipeline_stage, hint.pipeline_stage
        for matrix, count, own in zip(
            matrices_of(self.attention), counts, (*hint.block, hint.block[1]), strict=True
        ):
            width = math.ceil(matrix.width.extent / SQUARE) * SQUARE
            rows, columns = (own, width) if matrix.by_rows else (width, own)
            found.append((count, rows, math.ceil(columns / _ROW) * _ROW))
        return found

    @property
    def exchanged(self) -> tuple[int, int, int]:
        """What the warps that share queries hand to the first of them: by warp, value and thread."""
        bands, _, _, columns = self.squares
        return self.warps[1] - 1, bands * (8 * columns + 4), self.warps[0] * WARP

    @property
    def shared_bytes(self) -> int:
        return max(2 * sum(map(math.prod, self.shapes)), 4 * math.prod(self.exchanged))

    @property
    def registers(self) -> int:
        bands, keys, depth, columns = self.squares
        queries = 4 * bands * (2 if self.hint.stage_queries else depth)
        return 56 + bands * (8 * columns + (6 + 4 * self.terms) * keys + 6) + queries


def tiling_of(attention: Attention, device: Device, hint: MmaHint) -> MmaTiling:
    """Raises InvalidHint, and NotApplicable."""
    if device.card.arch < FIRST_ASYNC_ARCH:
        raise NotApplicable(f"it needs sm_{FIRST_ASYNC_ARCH}; {device.name} is sm_{device.card.arch}")
    if any(block % warp for block, warp in zip(hint.block, hint.warp, strict=True)):
        raise InvalidHint(f"warp {list(hint.warp)} doesn't divide block {list(hint.block)}")
    return MmaTiling(attention, hint, *tensor_dtype(attention))


def kernels(attention: Attention, device: Device, hint: MmaHint, views: dict[Var, Var]) -> list[Stmt]:
    partials = partials_of(attention, hint)
    main = _Kernel(Code(views), tiling_of(attention, device, hint), device).written(partials)
    return [main, *merging_kernels(attention, hint, partials, views)]


class _Kernel:
    def __init__(self, code: Code, tiling: MmaTiling, device: Device) -> None:
        self._code, self._tiling, attention, hint = code, tiling, tiling.attention, tiling.hint
        bands, keys, depth, columns = tiling.squares
        found = bind_place(code, attention, device.card, hint.block, hint.split_k)
        self._place, self._part, self._first, self._rounds = found
        self._thread = code.bind("threadIdx.x", tiling.threads)
        self._group, self._warp, self._lane = unravel(self._thread, [*tiling.warps[::-1], WARP])
        first_row = self._warp * hint.warp[0] + self._lane // 4
        layout = Layout(2 * bands, 4 * keys, 4 * columns, 4, self._lane % 4, first_row, fragments=True)
        self._softmax = OnlineSoftmax(code, attention, layout)
        self._pool = code.array(f"{tiling.dtype}_pool", tiling.shared_bytes // 2, tiling.dtype, _SCOPE)
        sizes = list(map(math.prod, tiling.shapes))
        self._tiles = {
            name: self._view(f"{name}_tile", shape, tiling.dtype, sum(sizes[:position]))
            for position, (name, shape) in enumerate(zip("qkv", tiling.shapes, strict=True))
            if shape[0]
        }
        self._queries = code.array("queries", 8 * bands * (1 if hint.stage_queries else depth), tiling.dtype)

    def written(self, partials: Partials | None) -> Stmt:
        code, tiling, place, softmax = self._code, self._tiling, self._place, self._softmax
        hint, ahead = tiling.hint, tiling.hint.pipeline_stage - 1
        if hint.stage_queries:
            self._stage("q", Side(tiling.attention.rows, place.number, hint.block[0]), integer(0))
        with code.loop("round", ahead) as round_:
            self._separate()
            self._start(round_)
        if not hint.stage_queries:
            load_queries(
                code, tiling.attention, softmax.layout, place.batch_number, place.first_row, self._queries
            )
        softmax.clear()
        with code.loop("round", self._rounds) as round_:
            code.add(ptx.wait_for_copies(ahead - 1))
            # It shows this round's stage to all warps, and frees the last one's.
            code.barrier()
            self._start(round_ + ahead)
            self._multiply_keys(round_ % hint.pipeline_stage)
            softmax.weigh(place, self._first + round_, self._group * hint.warp[1])
            softmax.rescale()
            self._multiply_values(round_ % hint.pipeline_stage)
        code.add(ptx.wait_for_copies(0))
        if tiling.warps[1] > 1:
            self._merge_warps()
        with code.when(tirx.EQ(self._group, 0)):
            conclude(softmax, place, partials, self._part)
        return permute_tiles(code.kernel(unrolled_by_nvrtc=True), list(self._tiles.values()))

    def _view(self, name: str, shape: tuple[int, ...], dtype: str, offset: int) -> Var:
        view = tirx.decl_buffer(shape, dtype, name, elem_offset=offset, scope=_SCOPE)
        return self._code.declare(view, self._pool)

    def _start(self, round_: Expr) -> None:
        hint = self._tiling.hint
        with self._code.when(round_ < self._rounds):
            for name in "kv":
                keys = Side((self._tiling.attention.key,), self._first + round_, hint.block[1])
                self._stage(name, keys, round_ % hint.pipeline_stage)
        self._code.add(ptx.commit_copies())

    def _stage(self, name: str, own: Side, turn: Expr) -> None:
        tiling, matrix = self._tiling, matrices_of(self._tiling.attention)["qkv".index(name)]
        # With its padding, since the copy of a row's last chunks alone would have bank conflicts.
        width, threads = int(self._tiles[name].shape[1 + matrix.by_rows]), (self._thread, tiling.threads)
        to = self._tiles[name], lambda row, column: [turn, row, column]
        stage(
            self._code, self._place, matrix, threads, own, width, *to, use_async=True, by_rows=matrix.by_rows
        )
        self._separate(matrix)

    def _separate(self, *others: Matrix) -> None:
        """TVM can't tell plain stores' tiles apart, and in a saved library it can't add a barrier itself."""
        matrices = (*matrices_of(self._tiling.attention)[1:], *others)
        if not all(matrix.is_async(self._tiling.dtype) for matrix in matrices):
            self._code.barrier()

    def _load(self, name: str, turn: Expr, own: Expr, k: Expr, to: Expr, along_k: bool) -> None:
        """A square whose rows or columns begin at `own`, at `k` of what is summed over."""
        halves = unravel(self._lane // 8, [2, 2])
        own_half, k_half = halves[::-1] if name == "q" else halves
        own, k = own + own_half * 8, k + k_half * 8
        point = (own + self._lane % 8, k) if along_k else (k + self._lane % 8, own)
        self._code.add(ptx.load_matrices(to, ptx.address(self._tiles[name], turn, *point), not along_k))

    def _multiply(self, a: Var, first: Expr, b: Var, sums: Var, square: Expr) -> None:
        for half in (0, 1):
            operands = (
                ptx.pointer(a, first),
                ptx.pointer(b, integer(4 * half)),
                ptx.pointer(sums, square * 8 + 4 * half),
            )
            self._code.call(
                multiply_fragments((16, 8, 16), [self._tiling.dtype] * 2 + ["float32"], *operands)
            )

    def _multiply_keys(self, turn: Expr) -> None:
        code, tiling, scores = self._code, self._tiling, self._softmax.scores
        (bands, squares, steps, _), hint = tiling.squares, tiling.hint
        keys, along_k = code.array("keys", 8, tiling.dtype), matrices_of(tiling.attention)[1].by_rows
        with code.unrolled("score", int(scores.shape[0])) as position:
            code.store(scores, position, tirx.const(0, "float32"))
        with code.unrolled("step", steps) as step:
            if hint.stage_queries:
                with code.unrolled("band", bands) as band:
                    own, to = self._warp * hint.warp[0] + band * SQUARE, ptx.pointer(self._queries, band * 8)
                    self._load("q", integer(0), own, step * SQUARE, to, along_k=True)
            with code.unrolled("square", squares) as square:
                own = self._group * hint.warp[1] + square * SQUARE
                self._load("k", turn, own, step * SQUARE, ptx.pointer(keys, integer(0)), along_k)
                with code.unrolled("band", bands) as band:
                    first = 8 * (band if hint.stage_queries else band * steps + step)
                    self._multiply(self._queries, first, keys, scores, band * squares + square)

    def _multiply_values(self, turn: Expr) -> None:
        code, tiling, softmax = self._code, self._tiling, self._softmax
        (bands, steps, _, squares), along_k = tiling.squares, not matrices_of(tiling.attention)[2].by_rows
        weights = code.array("weights", tiling.terms * bands * steps * 8, tiling.dtype)
        values = code.array("values", 8, tiling.dtype)
        round_weights(code, softmax, weights)
        with code.grid(step=steps, square=squares) as (step, square):
            key = self._group * tiling.hint.warp[1] + step * SQUARE
            self._load("v", turn, square * SQUARE, key, ptx.pointer(values, integer(0)), along_k)
            with code.grid(term=tiling.terms, band=bands) as (term, band):
                first = 8 * ((term * bands + band) * steps + step)
                self._multiply(weights, first, values, softmax.sums, band * squares + square)

    def _merge_warps(self) -> None:
        code, softmax, layout = self._code, self._softmax, self._softmax.layout
        handed = self._view("exchange", self._tiling.exchanged, "float32", 0)
        thread, each = self._warp * WARP + self._lane, layout.columns + 2
        code.barrier()
        # A tile of few queries has none in its later rows.
        rows, count = self._tiling.attention.rows, self._tiling.attention.extents[1]
        used = layout.rows if any(axis.symbolic for axis in rows) else min(layout.rows, math.ceil(count / 8))
        with code.when(self._group > 0), code.unrolled("row", used) as row:
            code.store(handed, [self._group - 1, row * each, thread], softmax.maxima[row])
            code.store(handed, [self._group - 1, row * each + 1, thread], softmax.totals[row])
            with code.unrolled("column", layout.columns) as column:
                own = softmax.sums[layout.slot(row, column, layout.columns)]
                code.store(handed, [self._group - 1, row * each + 2 + column, thread], own)
        code.barrier()
        with code.when(tirx.EQ(self._group, 0)), code.unrolled("row", used) as row:
            softmax.merge(
                row, self._tiling.warps[1] - 1, lambda warp, at: handed[warp, row * each + at, thread]
            )
