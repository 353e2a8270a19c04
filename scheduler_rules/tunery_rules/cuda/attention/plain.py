"""Attention without tensor cores. Tiles are staged as float32, and a thread has a few rows."""

import math
from dataclasses import dataclass

from tvm import tirx

from tunery_core.devices import Device
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.attention import Attention
from tunery_rules.cuda.attention.hints import PlainHint
from tunery_rules.cuda.attention.merge import conclude, merging_kernels, partials_of
from tunery_rules.cuda.attention.operands import matrices_of, stage
from tunery_rules.cuda.attention.place import bind_place
from tunery_rules.cuda.attention.softmax import Layout, OnlineSoftmax, fma
from tunery_rules.cuda.tiles import Side
from tunery_rules.hints import InvalidHint
from tunery_rules.writing.code import Code, integer

THREADS = 128
# What one load from shared memory takes.
_LANES = 4
_SCOPE = "shared.dyn"


@dataclass(frozen=True, eq=False)
class PlainTiling:
    attention: Attention
    hint: PlainHint

    @property
    def counts(self) -> tuple[int, int, int]:
        """A thread's rows, keys and columns."""
        (rows, keys), peers = self.hint.block, self.hint.reduce_thread
        return rows * peers // THREADS, keys // peers, math.ceil(self.attention.column.extent / peers)

    @property
    def depth(self) -> int:
        return math.ceil(self.attention.depth.extent / _LANES) * _LANES

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of the queries, keys, values and weights. An odd number of loads to a row has no conflict."""
        (rows, keys), pitch = self.hint.block, self.depth | _LANES
        return [
            (rows, pitch),
            (keys, pitch),
            (keys, self.counts[2] * self.hint.reduce_thread),
            (rows, keys | _LANES),
        ]

    @property
    def shared_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))

    @property
    def registers(self) -> int:
        rows, keys, columns = self.counts
        return 48 + rows * (keys + columns + 3) + _LANES * (rows + keys)


def tiling_of(attention: Attention, device: Device, hint: PlainHint) -> PlainTiling:
    """Raises InvalidHint."""
    (rows, keys), peers = hint.block, hint.reduce_thread
    if rows % (THREADS // peers) or keys % peers:
        raise InvalidHint(
            f"with {peers} threads to a query, block must be a multiple of [{THREADS // peers}, {peers}]"
        )
    return PlainTiling(attention, hint)


def kernels(attention: Attention, device: Device, hint: PlainHint, views: dict[Var, Var]) -> list[Stmt]:
    code, tiling, partials = Code(views), tiling_of(attention, device, hint), partials_of(attention, hint)
    place, part, first, rounds = bind_place(code, attention, device.card, hint.block, hint.split_k)
    thread, peers = code.bind("threadIdx.x", THREADS), hint.reduce_thread
    layout = Layout(
        *tiling.counts, peers, thread % peers, thread // peers * tiling.counts[0], fragments=False
    )
    softmax, sizes = OnlineSoftmax(code, attention, layout), list(map(math.prod, tiling.shapes))
    pool = code.array("float32_pool", sum(sizes), "float32", _SCOPE)
    tiles = [
        code.declare(
            tirx.decl_buffer(shape, "float32", f"{name}_tile", elem_offset=sum(sizes[:at]), scope=_SCOPE),
            pool,
        )
        for at, (name, shape) in enumerate(zip("qkvw", tiling.shapes, strict=True))
    ]

    def copy(operand: int, own: Side) -> None:
        width = tiling.depth if operand < 2 else tiling.shapes[2][1]
        to = tiles[operand], lambda row, column: [row, column]
        stage(
            code,
            place,
            matrices_of(attention)[operand],
            (thread, THREADS),
            own,
            width,
            *to,
            False,
            by_rows=True,
        )

    copy(0, Side(attention.rows, place.number, hint.block[0]))
    softmax.clear()
    with code.loop("round", rounds) as round_:
        for operand in (1, 2):
            copy(operand, Side((attention.key,), first + round_, hint.block[1]))
        code.barrier()
        _dots(code, softmax, tiles[0], tiles[1], tiling.depth)
        softmax.weigh(place, first + round_)
        softmax.rescale()
        # TVM can't tell the pool's tiles apart, and in a saved library it can't add a barrier of its own.
        code.barrier()
        with code.grid(row=layout.rows, key=layout.keys) as (row, key):
            code.store(tiles[3], [layout.row(row), layout.place(key)], softmax.score(row, key))
        code.barrier()
        with code.loop("keys", hint.block[1] // _LANES) as step:
            weights = _runs(code, tiles[3], [layout.row(integer(row)) for row in range(layout.rows)], step)
            with code.grid(lane=_LANES, column=layout.columns, row=layout.rows) as (lane, column, row):
                value = tiles[2][step * _LANES + lane, layout.place(column)]
                softmax.add(row, column, weights[row * _LANES + lane], value)
        code.barrier()
    conclude(softmax, place, partials, part)
    return [code.kernel(unrolled_by_nvrtc=True), *merging_kernels(attention, hint, partials, views)]


def _dots(code: Code, softmax: OnlineSoftmax, queries: Var, keys: Var, depth: int) -> None:
    layout = softmax.layout
    with code.unrolled("score", layout.rows * layout.keys) as position:
        code.store(softmax.scores, position, tirx.const(0, "float32"))
    with code.loop("depth", depth // _LANES) as step:
        left = _runs(code, queries, [layout.row(integer(row)) for row in range(layout.rows)], step)
        right = _runs(code, keys, [layout.place(integer(key)) for key in range(layout.keys)], step)
        with code.grid(lane=_LANES, row=layout.rows, key=layout.keys) as (lane, row, key):
            dot = fma(left[row * _LANES + lane], right[key * _LANES + lane], softmax.score(row, key))
            code.store(softmax.scores, layout.slot(row, key, layout.keys), dot)


def _runs(code: Code, tile: Var, rows: list[Expr], step: Expr) -> Var:
    """One load's worth of each of these rows, in registers."""
    runs = code.array("runs", len(rows) * _LANES, "float32")
    for number, row in enumerate(rows):
        with code.vectorized(_LANES) as lane:
            code.store(runs, number * _LANES + lane, tile[row, step * _LANES + lane])
    return runs
