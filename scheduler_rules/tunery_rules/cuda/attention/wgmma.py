"""Attention by `wgmma`. A producer has TMA bring the keys and values, and each warpgroup takes 64 queries.

A warpgroup starts one tile's dots and the weighted values of the tile before it together, and works out the
softmax while the second of these products runs.

Warpgroups don't take turns to start their products: on an H200 that gained at most 2%, and lost up to 7%.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tunery_core.devices import Device
from tunery_core.gpus import HOPPER
from tunery_core.ir import sequence
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.attention import Attention
from tunery_rules.cuda.attention.hints import WgmmaHint
from tunery_rules.cuda.attention.operands import load_queries, matrices_of, round_weights, stage, tensor_dtype
from tunery_rules.cuda.attention.place import Place, place_at, query_tiles, tile_at
from tunery_rules.cuda.attention.softmax import Layout, OnlineSoftmax
from tunery_rules.cuda.tensor.ptx import commit_copies, pointer, sync_warp, wait_for_copies
from tunery_rules.cuda.tensor.warpgroup import maps, ptx
from tunery_rules.cuda.tensor.warpgroup.group import Slabs, hold
from tunery_rules.cuda.tensor.warpgroup.kernel import bounded_kernel
from tunery_rules.cuda.tensor.warpgroup.maps import MOST_ROWS, ROW_BYTES
from tunery_rules.cuda.tensor.warpgroup.policy import FILES, registers_each
from tunery_rules.cuda.tensor.warpgroup.tiling import DEPTH_BYTES, GROUP, MBARRIER_BYTES, ROWS
from tunery_rules.cuda.tiles import Side
from tunery_rules.hints import InvalidHint, NotApplicable
from tunery_rules.passes.permuted_layout import permute_tiles
from tunery_rules.passes.warpgroups import SWIZZLE_PERIOD
from tunery_rules.writing.code import WARP, Code, ceil_div, integer, unravel

_SCOPE = "shared.dyn"
_KEYS, _VALUES = 1, 2
_MOST_GROUPS = 3
# Attention's tiles hold 16-bit floats.
ITEMSIZE = 2
SLAB, DEPTH = ROW_BYTES // ITEMSIZE, DEPTH_BYTES // ITEMSIZE


@dataclass(frozen=True, eq=False)
class GroupTiling:
    attention: Attention
    hint: WgmmaHint
    dtype: str
    terms: int
    matrices: dict[int, maps.Matrix]

    @property
    def groups(self) -> int:
        return self.hint.block[0] // ROWS

    @property
    def threads(self) -> int:
        """Beside several warpgroups, the producer is a whole one, which gives up its registers."""
        return self.groups * GROUP + (GROUP if self.groups > 1 else WARP)

    @property
    def widths(self) -> list[int]:
        """The depth and the columns that are multiplied."""
        return [math.ceil(width / DEPTH) * DEPTH for width in self.attention.extents[3:]]

    def shape(self, operand: int) -> tuple[int, int]:
        """Of one staged tile: its slabs, and their rows."""
        matrix, own = matrices_of(self.attention)[operand], self.hint.block[bool(operand)]
        width = self.widths[operand == _VALUES]
        return (math.ceil(width / SLAB), own) if matrix.by_rows else (math.ceil(own / SLAB), width)

    def length(self, operand: int) -> int:
        return math.prod(self.shape(operand)) * SLAB

    def start(self, operand: int) -> int:
        """In the block's shared memory, in elements. The mbarriers come after the values."""
        counts = int(self.hint.stage_queries), self.hint.pipeline_stage, self.hint.pipeline_stage
        return sum(counts[earlier] * self.length(earlier) for earlier in range(operand))

    @property
    def shared_bytes(self) -> int:
        return self.start(3) * ITEMSIZE + MBARRIER_BYTES * (4 * self.hint.pipeline_stage + self.groups)

    @property
    def registers(self) -> int:
        (depth, columns), keys = self.widths, self.hint.block[1]
        queries = 0 if self.hint.stage_queries else depth // 4
        return 36 + 12 * self.hint.persistent + columns // 2 + keys // 2 + self.terms * keys // 4 + queries

    def shares(self, device: Device) -> tuple[int, int]:
        """The registers of a thread that multiplies, and of one of the producer."""
        if self.groups == 1:
            return (registers_each(device.card, FILES + 1),) * 2
        each, least = registers_each(device.card, FILES * (self.groups + 1)), 24 if self.groups == 2 else 32
        return (each * (self.groups + 1) - least) // self.groups // 8 * 8, least


def tiling_of(attention: Attention, device: Device, hint: WgmmaHint) -> GroupTiling:
    """Raises InvalidHint, and NotApplicable."""
    if device.target["arch"] != f"sm_{HOPPER}a":
        raise NotApplicable(f"only sm_{HOPPER}a has wgmma; {device.name} is {device.target['arch']}")
    (dtype, terms), matrices = tensor_dtype(attention), {}
    for operand in (_KEYS, _VALUES):
        own = matrices_of(attention)[operand]
        if isinstance(matrix := maps.matrix_of(own.operand, (own.width,), attention.batch, dtype), str):
            raise NotApplicable(f"TMA doesn't fit: {matrix}")
        matrices[operand] = matrix
    if hint.block[0] % ROWS or hint.block[0] > _MOST_GROUPS * ROWS or hint.block[1] > MOST_ROWS:
        raise InvalidHint(f"a block takes 64, 128 or 192 queries, and at most {MOST_ROWS} keys")
    if hint.persistent and hint.stage_queries:
        raise InvalidHint("persistent needs the queries in registers")
    return GroupTiling(attention, hint, dtype, terms, matrices)


def kernels(attention: Attention, device: Device, hint: WgmmaHint, views: dict[Var, Var]) -> list[Stmt]:
    return [_Kernel(Code(views), tiling_of(attention, device, hint), device).written()]


class _Kernel:
    def __init__(self, code: Code, tiling: GroupTiling, device: Device) -> None:
        self._code, self._tiling, self._device, hint = code, tiling, device, tiling.hint
        self._count = query_tiles(code, tiling.attention, hint.block[0])
        self._blocks = tirx.min(self._count, device.card.multiprocessors) if hint.persistent else self._count
        self._block = code.bind("blockIdx.x", self._blocks)
        self._thread = code.bind("threadIdx.x", tiling.threads)
        length, name = tiling.shared_bytes // ITEMSIZE, f"{tiling.dtype}_tiles"
        self._pool = tirx.decl_buffer(length, tiling.dtype, name, scope=_SCOPE, data_alignment=SWIZZLE_PERIOD)
        code.add(tirx.AllocBuffer(self._pool))
        self._group = code.array("group", 1, "int32")[0]
        code.store(self._group.source, 0, ptx.uniform(self._thread // GROUP))
        # How many tiles of keys the block has taken, for its earlier queries.
        self._turns = code.array("turns", 1, "int32")[0]
        code.store(self._turns.source, 0, integer(0))
        lane, (depth, columns) = self._thread % WARP, tiling.widths
        first_row = self._thread % (tiling.groups * GROUP) // WARP * 16 + lane // 4
        layout = Layout(2, hint.block[1] // 4, columns // 4, 4, lane % 4, first_row, fragments=True)
        self._softmax = OnlineSoftmax(code, tiling.attention, layout)
        self._weights = code.array("weights", tiling.terms * hint.block[1] // 2, tiling.dtype)
        self._queries = None if hint.stage_queries else code.array("queries", depth // 2, tiling.dtype)
        self._staged: list[Var] = []

    def written(self) -> Stmt:
        code, tiling = self._code, self._tiling
        encoded = {x: m.encoded(f"{'qkv'[x]}_map", tiling.shape(x)[1]) for x, m in tiling.matrices.items()}
        produces, (raised, lowered) = (
            tirx.EQ(self._thread, tiling.groups * GROUP),
            tiling.shares(self._device),
        )
        with code.when(produces):
            for operand, (tensor_map, _) in encoded.items():
                code.add(ptx.prefetch(tensor_map))
                with code.unrolled("stage", tiling.hint.pipeline_stage) as turn:
                    code.add(ptx.init_mbarrier(self._full(operand, turn), 1))
                    code.add(ptx.init_mbarrier(self._empty(operand, turn), tiling.groups * FILES))
            with code.unrolled("group", tiling.groups) as group:
                code.add(ptx.init_mbarrier(self._queries_full(group), FILES))
            code.add(ptx.fence_inits())
            code.add(ptx.fence_proxy())
        code.barrier()
        with code.when(self._group < tiling.groups):
            if raised > lowered:
                code.add(ptx.set_registers("inc", raised))
            self._consume()
        with code.otherwise():
            if raised > lowered:
                code.add(ptx.set_registers("dec", lowered))
            with code.when(produces), self._places() as (place, _):
                self._produce(place, {operand: var for operand, (var, _) in encoded.items()})
        kernel = permute_tiles(bounded_kernel(code, 1), self._staged)
        return sequence([*(stmt for _, making in encoded.values() for stmt in making), kernel])

    def _tile(self, wave: Expr) -> Expr:
        """Tiles come longest first, so the blocks take every second wave from its other end."""
        return wave * self._blocks + self._block + wave % 2 * (self._blocks - 1 - 2 * self._block)

    def _queries_at(self, wave: Expr) -> tuple[Expr, Expr]:
        tiling = self._tiling
        return tile_at(
            self._code, tiling.attention, self._device.card, tiling.hint.block[0], self._tile(wave)
        )

    @contextlib.contextmanager
    def _places(self) -> Iterator[tuple[Place, Expr]]:
        code, tiling = self._code, self._tiling
        waves = ceil_div(self._count, self._device.card.multiprocessors) if tiling.hint.persistent else 1
        with code.loop("wave", waves) as wave, code.when(self._tile(wave) < self._count):
            place = place_at(code, tiling.attention, tiling.hint.block, *self._queries_at(wave))
            yield place, wave
            code.store(self._turns.source, 0, self._turns + place.keys.count)

    def _produce(self, place: Place, tensor_maps: dict[int, Var]) -> None:
        code, tiling, hint = self._code, self._tiling, self._tiling.hint
        batch = unravel(place.batch_number, [axis.declared for axis in tiling.attention.batch])[::-1]

        def load(operand: int, round_: Expr) -> None:
            turn, key = self._turns + round_, (place.keys.first + round_) * hint.block[1]
            (slabs, rows), by_rows = tiling.shape(operand), matrices_of(tiling.attention)[operand].by_rows
            code.add(ptx.wait_for_phase(self._empty(operand, turn), self._phase(turn) ^ 1))
            code.add(ptx.expect_bytes(self._full(operand, turn), tiling.length(operand) * ITEMSIZE))
            with code.unrolled("slab", slabs) as slab:
                target = pointer(self._pool, self._slabs(operand, turn).start + slab * rows * SLAB)
                corner = [slab * SLAB, key] if by_rows else [key + slab * SLAB, integer(0)]
                code.add(
                    ptx.copy_box(target, tensor_maps[operand], self._full(operand, turn), corner + batch)
                )

        # In the order in which they are needed.
        with code.loop("round", place.keys.count + 1) as round_:
            with code.when(round_ < place.keys.count):
                load(_KEYS, round_)
            with code.when(round_ > 0):
                load(_VALUES, round_ - 1)

    def _consume(self) -> None:
        code, tiling, softmax = self._code, self._tiling, self._softmax
        self._load_queries(integer(0))
        with self._places() as (place, wave):
            self._stage_queries(place)
            softmax.clear()
            hold(code, softmax.sums)
            self._start_dots(self._turns)
            self._await(softmax.scores, 0, _KEYS, self._turns)
            softmax.weigh(place, place.keys.first)
            round_weights(code, softmax, self._weights)
            with code.loop("round", place.keys.count - 1) as round_:
                turn = self._turns + round_
                self._start_dots(turn + 1)
                self._start_mixing(turn)
                self._await(softmax.scores, 1, _KEYS, turn + 1)
                softmax.weigh(place, place.keys.first + round_ + 1)
                # This phase is long over. But without a loop here, the assembler would wait for the product
                # before the softmax, and not after it.
                hold(code, softmax.scores)
                code.add(ptx.wait_for_phase(self._full(_VALUES, turn), self._phase(turn)))
                self._await(softmax.sums, 0, _VALUES, turn)
                softmax.rescale()
                round_weights(code, softmax, self._weights)
            self._start_mixing(last := self._turns + place.keys.count - 1)
            self._await(softmax.sums, 0, _VALUES, last)
            if tiling.hint.persistent:
                self._load_queries(wave + 1)
            softmax.gather_totals()
            softmax.finish(place)

    def _load_queries(self, wave: Expr) -> None:
        if self._queries is not None:
            with self._code.when(self._tile(wave) < self._count):
                batch, number = self._queries_at(wave)
                own = self._softmax.layout, batch, number * self._tiling.hint.block[0]
                load_queries(self._code, self._tiling.attention, *own, self._queries)

    def _stage_queries(self, place: Place) -> None:
        """With rows of 128 bytes, the permuted layout is the swizzle that `wgmma` undoes."""
        if self._queries is not None:
            return
        code, tiling, group = self._code, self._tiling, self._thread // GROUP % self._tiling.groups
        tile = tirx.decl_buffer((*tiling.shape(0), SLAB), tiling.dtype, "q_tile", scope=_SCOPE)
        code.add(tirx.DeclBuffer(tile, data=self._pool.data))
        self._staged.append(tile)
        own = Side(tiling.attention.rows, place.number * tiling.groups + group, ROWS)
        to = tile, lambda row, column: [code.simplify(column // SLAB), group * ROWS + row, column % SLAB]
        threads, matrix = (self._thread % GROUP, GROUP), matrices_of(tiling.attention)[0]
        stage(code, place, matrix, threads, own, tiling.shape(0)[0] * SLAB, *to, use_async=True, by_rows=True)
        for step in (commit_copies(), wait_for_copies(0), ptx.fence_proxy(), sync_warp()):
            code.add(step)
        self._arrive(self._queries_full(self._group))
        code.add(ptx.wait_for_phase(self._queries_full(self._group), integer(0)))

    def _start_dots(self, turn: Expr) -> None:
        code, tiling, keys, zero = self._code, self._tiling, self._slabs(_KEYS, turn), integer(0)
        shape, scores = (ROWS, tiling.hint.block[1], DEPTH), pointer(self._softmax.scores, zero)
        code.add(ptx.wait_for_phase(self._full(_KEYS, turn), self._phase(turn)))
        code.add(ptx.fence_sums())
        for step in map(integer, range(tiling.widths[0] // DEPTH)):
            if self._queries is None:
                a = self._slabs(0, zero).descriptor(code, self._group * ROWS, zero, step)
            else:
                a = pointer(self._queries, step * 8)
            b, turned = keys.descriptor(code, zero, zero, step), (False, not keys.k_major)
            code.add(ptx.multiply(shape, [tiling.dtype] * 2, turned, scores, a, b, adds=step.value > 0))
        code.add(ptx.commit_products())

    def _start_mixing(self, turn: Expr) -> None:
        code, tiling, values, zero = self._code, self._tiling, self._slabs(_VALUES, turn), integer(0)
        shape, steps = (ROWS, tiling.widths[1], DEPTH), tiling.hint.block[1] // DEPTH
        code.add(ptx.wait_for_phase(self._full(_VALUES, turn), self._phase(turn)))
        code.add(ptx.fence_sums())
        with code.grid(term=tiling.terms, step=steps) as (term, step):
            a, b = (
                pointer(self._weights, (term * steps + step) * 8),
                values.descriptor(code, zero, zero, step),
            )
            sums = pointer(self._softmax.sums, zero)
            code.add(ptx.multiply(shape, [tiling.dtype] * 2, (False, not values.k_major), sums, a, b))
        code.add(ptx.commit_products())

    def _await(self, sums: Var, groups_left: int, operand: int, turn: Expr) -> None:
        """And frees the stage that the product read."""
        self._code.add(ptx.wait_for_products(groups_left))
        hold(self._code, sums)
        self._arrive(self._empty(operand, turn))

    def _arrive(self, mbarrier: Expr) -> None:
        with self._code.when(tirx.EQ(self._thread % WARP, 0)):
            self._code.add(ptx.arrive(mbarrier))

    def _slabs(self, operand: int, turn: Expr) -> Slabs:
        tiling, by_rows = self._tiling, matrices_of(self._tiling.attention)[operand].by_rows
        start = tiling.start(operand) + self._stage(turn) * tiling.length(operand)
        return Slabs(self._pool, start, tiling.shape(operand)[1], by_rows != (operand == _VALUES))

    def _stage(self, turn: Expr) -> Expr:
        return turn % self._tiling.hint.pipeline_stage

    def _phase(self, turn: Expr) -> Expr:
        return turn // self._tiling.hint.pipeline_stage % 2

    def _full(self, operand: int, turn: Expr) -> Expr:
        return self._mbarrier(self._stage(turn) * 4 + 2 * (operand - _KEYS))

    def _empty(self, operand: int, turn: Expr) -> Expr:
        return self._mbarrier(self._stage(turn) * 4 + 2 * (operand - _KEYS) + 1)

    def _queries_full(self, group: Expr) -> Expr:
        return self._mbarrier(4 * self._tiling.hint.pipeline_stage + group)

    def _mbarrier(self, number: Expr) -> Expr:
        return pointer(self._pool, self._tiling.start(3) + number * (MBARRIER_BYTES // ITEMSIZE))
