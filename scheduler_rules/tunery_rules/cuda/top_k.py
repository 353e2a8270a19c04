"""A top-k by rounds of shuffles. A long row is cut into parts, and a second kernel merges their picks."""

import math
from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import accesses, constant, dtype_of, itemsize, relocated, sources, stored_in
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.top_k.selection import TopK
from tunery_rules.cuda import cost
from tunery_rules.cuda.row_groups import RowGroup, RowGroupHint, layouts
from tunery_rules.hints import Rule, schedule_of
from tunery_rules.writing.code import WARP, Code, ceil_div, flattened, function_of, product, unravel
from tunery_rules.writing.top_k import finish_row, position_of, required_top_k, without_nan, worst

# The turn of no element.
_NEVER = 2**31 - 1
# Of a row's results that pass through shared memory.
_STAGED_ELEMENTS = 512
_PICKS_OF_ONE_THREAD = 8

# The value and the turn of the element of this number.
_Source = Callable[[Expr], tuple[Expr, Expr]]


class TopKHint(RowGroupHint):
    """The largest or smallest k of each row."""


def _shape(top: TopK) -> tuple[int, int]:
    return top.keys.rows.size(product(top.keys.rows.extents)), top.keys.rows.size(top.keys.length)


def _merging(top: TopK, hint: TopKHint) -> RowGroupHint:
    """For the second kernel."""
    count = hint.split * top.picks
    thread = min(512, max(WARP, 1 << (math.ceil(count / 8) - 1).bit_length()))
    return RowGroupHint(thread=thread, step=min(16, math.ceil(count / thread)))


def propose(analysis: Analysis, device: Device) -> Iterator[TopKHint]:
    top = required_top_k(analysis)
    found = layouts(
        *_shape(top), device, abs(top.keys.stride), may_be_alone=top.picks <= _PICKS_OF_ONE_THREAD
    )
    return map(TopKHint.model_validate, found)


def estimate(analysis: Analysis, device: Device, hint: TopKHint) -> float:
    top = required_top_k(analysis)
    (rows, length), size = _shape(top), itemsize(top.keys.dtype) + 4
    staged = sum(math.prod(extents) * itemsize(buffer) for buffer, (_, extents) in _results(top).items())

    def kernel(own: RowGroupHint, count: int, moved: float, waste: float) -> float:
        tiles, held = math.ceil(count / own.tile / own.split), own.step + math.ceil(top.picks / own.thread)
        each = 8 * held + 10 * math.log2(min(own.thread, WARP)) + 8 * (own.thread // WARP)
        return cost.seconds(
            device,
            blocks=own.blocks(rows, own.split),
            threads=own.block,
            registers=32 + size / 4 * (2 * held - own.step),
            shared_bytes=own.block // own.thread * (top.picks * size + 2 * staged) + 32 * size,
            dram_bytes=moved,
            l2_bytes=moved * waste,
            instructions=40 + tiles * (top.picks * each + 6 * own.step) + 8 * top.picks,
            round_trips=2 + tiles * (1 + waste) / 2,
            barriers=2 + 2 * tiles * top.picks * (own.thread > WARP),
        )

    stride = abs(top.keys.stride)
    first, count = kernel(hint, length, analysis.bytes, hint.waste(stride)), hint.split * top.picks
    return first + (kernel(_merging(top, hint), count, rows * count * size, 1) if hint.split > 1 else 0)


def schedule(analysis: Analysis, device: Device, hint: TopKHint) -> Schedule:
    top, code = required_top_k(analysis), Code({})
    keys, count = top.keys, hint.split * top.picks
    group, length = RowGroup.bound(code, keys.rows, hint, hint.split), keys.length.astype("int32")

    def key_at(turn: Expr) -> tuple[Expr, Expr]:
        return group.row(keys.at(position_of(top, turn))).astype(keys.dtype), turn

    kernels, picks = [], _picked(code, top, hint, group, key_at, length)
    if hint.split > 1:
        shape = [product(keys.rows.extents), count]
        found = [tirx.decl_buffer(shape, dtype_of(own), f"{own.name}_parts") for own in picks]
        for slot, rank in _ranks(code, top, group):
            with code.when(group.is_real):
                for whole, own in zip(found, picks, strict=True):
                    code.store(whole, [group.row_number, group.part * top.picks + rank], own[slot])
        kernels, code, merging = [code.kernel()], Code({}), _merging(top, hint)
        group = RowGroup.bound(code, keys.rows, merging, 1)
        picks = _picked(
            code,
            top,
            merging,
            group,
            lambda at: (found[0][group.row_number, at], found[1][group.row_number, at]),
            tirx.const(count),
        )
    _finish(code, top, group, picks, (merging if hint.split > 1 else hint).block)
    return schedule_of(function_of(analysis.func, [*kernels, code.kernel()], {}))


def _ranks(code: Code, top: TopK, group: RowGroup) -> Iterator[tuple[Expr, Expr]]:
    """The slots in which this thread holds picks, with their ranks."""
    with code.unrolled("slot", math.ceil(top.picks / group.size)) as slot:
        rank = slot * group.size + group.member
        with code.when(rank < top.picks):
            yield slot, rank


def _picked(
    code: Code, top: TopK, hint: RowGroupHint, group: RowGroup, source: _Source, length: Expr
) -> list[Var]:
    """The values and turns of the part's best, dealt out to the threads. Each tile challenges them."""
    slots, tiles = math.ceil(top.picks / group.size), code.simplify(hint.tiles(length))
    carried, nothing = slots * (constant(tiles) != 1), (worst(top), tirx.const(_NEVER))
    picks, held, leader, other = (
        [
            code.array(name + part, size, dtype)
            for part, dtype in (("_value", top.keys.dtype), ("_turn", "int32"))
        ]
        for name, size in (("pick", slots), ("held", hint.step + carried), ("leader", 1), ("other", 1))
    )
    exchange = [code.array("exchange", group.warps, dtype_of(x), "shared") for x in picks if group.warps > 1]

    def assign(arrays: list[Var], at: Expr | int, values: list[Expr] | tuple[Expr, ...]) -> None:
        for array, value in zip(arrays, values, strict=True):
            code.store(array, at, value)

    def challenge(value: Expr, turn: Expr) -> None:
        is_level = tirx.And(tirx.EQ(value, leader[0][0]), turn < leader[1][0])
        with code.when(tirx.Or(top.beats(value, leader[0][0]), is_level)):
            assign(leader, 0, [value, turn])

    def one_round() -> None:
        assign(leader, 0, [x[0] for x in held])
        for item in range(1, hint.step + carried):
            challenge(held[0][item], held[1][item])
        for level in range(group.lanes.bit_length() - 1):
            assign(other, 0, [group.shuffled(x[0], "_xor", 1 << level) for x in leader])
            challenge(other[0][0], other[1][0])
        if exchange:
            with code.when(tirx.EQ(group.member % WARP, 0)):
                for shared, own in zip(exchange, leader, strict=True):
                    code.store(shared, group.member // WARP, own[0])
            code.barrier()
            with code.unrolled("warp", group.warps) as warp:
                assign(other, 0, [shared[warp] for shared in exchange])
                challenge(other[0][0], other[1][0])
            code.barrier()
        with code.unrolled("item", hint.step + carried) as at, code.when(tirx.EQ(held[1][at], leader[1][0])):
            assign(held, at, nothing)

    with code.unrolled("slot", slots) as slot:
        assign(picks, slot, nothing)
    with code.loop("tile", tiles) as tile:
        with code.unrolled("run", hint.step) as run:
            assign(held, run, nothing)
            at = code.simplify(((group.part * tiles + tile) * hint.step + run) * group.size + group.member)
            with code.when(group.is_real, at < length):
                assign(held, run, source(at))
                code.store(held[0], run, without_nan(top, held[0][run]))
        for old in range(carried):
            assign(held, hint.step + old, [x[old] for x in picks])
        with code.loop("round", top.picks) as rank:
            one_round()
            with (
                code.unrolled("slot", slots) as slot,
                code.when(tirx.EQ(slot * group.size + group.member, rank)),
            ):
                assign(picks, slot, [x[0] for x in leader])
    return picks


def _results(top: TopK) -> dict[Var, tuple[list[Expr | None], list[int]]]:
    """The outputs of which a row has few elements: its indices, None on other axes, and their extents."""
    rows, found = top.keys.rows, {}
    for buffer in (x for x in stored_in(rows.body) if x not in {*rows.scratch, *sources(top.keys.value)}):
        uses = [use.indices for use in accesses(rows.body) if use.buffer.same_as(buffer)]
        place = [
            index if index in set(rows.variables) and all(use[axis].same_as(index) for use in uses) else None
            for axis, index in enumerate(uses[0])
        ]
        extents = [
            constant(n) or _NEVER for n, index in zip(buffer.shape, place, strict=True) if index is None
        ]
        if math.prod(extents) <= _STAGED_ELEMENTS and set(place).issuperset(rows.variables):
            found[buffer] = place, extents
    return found


def _finish(code: Code, top: TopK, group: RowGroup, picks: list[Var], block: int) -> None:
    """One thread ends the row in arrays of its own. All of them move its results, through shared memory.

    The script may leave some of those as they are, so they are moved both ways.
    """
    results = _results(top)
    own = {x: code.array(f"{x.name}_row", math.prod(n), dtype_of(x)) for x, (_, n) in results.items()}
    lists = [code.array(f"{x.name}_sorted", top.picks, dtype_of(x)) for x in picks]
    arriving, leaving = (
        {x: code.array(name, [block // group.size, *x.shape], dtype_of(x), "shared") for x in arrays}
        for name, arrays in (("arriving", [*lists, *own.values()]), ("leaving", own.values()))
    )

    def element(buffer: Var, indices: list[Expr]) -> tuple[Var, list[Expr]]:
        if buffer not in own:
            return buffer, indices
        place, extents = results[buffer]
        inside = [index.astype("int32") for index, fixed in zip(indices, place, strict=True) if fixed is None]
        return own[buffer], [flattened(inside, extents)]

    def placed(root: Stmt) -> Stmt:
        return group.row(relocated(root, element))

    def in_memory() -> Iterator[tuple[Expr, Var, list[Expr]]]:
        for buffer, (place, extents) in results.items():
            with code.loop("copy", ceil_div(size := math.prod(extents), group.size)) as step:
                inside = iter(unravel(at := step * group.size + group.member, extents))
                outer = group.row(buffer[*(next(inside) if index is None else index for index in place)])
                with code.when(group.is_real, at < size):
                    yield outer, own[buffer], [group.number, at]

    for slot, rank in _ranks(code, top, group):
        code.store(arriving[lists[0]], [group.number, rank], picks[0][slot])
        code.store(arriving[lists[1]], [group.number, rank], position_of(top, picks[1][slot]))
    for outer, array, at in in_memory():
        code.store(arriving[array], at, outer)
    code.barrier()
    with code.when(group.is_real, tirx.EQ(group.member, 0)):
        for array, shared in arriving.items():
            with code.loop("copy", array.shape[0]) as step:
                code.store(array, step, shared[group.number, step])
        finish_row(code, top, placed, *lists)
        for array, shared in leaving.items():
            with code.loop("copy", array.shape[0]) as step:
                code.store(shared, [group.number, step], array[step])
    code.barrier()
    for outer, array, at in in_memory():
        code.store(outer.source, list(outer.indices), leaving[array][*at])


RULE = Rule("cuda_top_k", "cuda", TopKHint, propose, estimate, schedule)
