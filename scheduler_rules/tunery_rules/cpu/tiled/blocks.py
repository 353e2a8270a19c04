"""Lays the blocks of b out as panels: in scratch memory, or ahead of the calls, in their own dtype."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import tirx

from tunery_core.ir import constant, dtype_of, loads, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import Axes, size
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.product import narrowest
from tunery_rules.cpu.hints import PackingHint, WeightsHint
from tunery_rules.cpu.packing import Packer, axes_of, constant_of, packed_buffer, transposed
from tunery_rules.cpu.tiled.product import Point, Tiled
from tunery_rules.cpu.tiled.tile import (
    Depth,
    Feed,
    Span,
    Tasks,
    spans,
)
from tunery_rules.cpu.tiled.vectors import along
from tunery_rules.writing.code import Code, ceil_div, extent_of, flattened, integer, point_of


class PanelsHint(PackingHint, WeightsHint):
    """Matrix products of any layout, batches, gated products, and convolutions with channels last.

    Padding and dequantisation are computed as an operand is packed, and an epilogue as a tile is written.
    """

    # The operands that are packed. `b` is the one along the output's rows. An `a` that isn't packed is padded
    # beforehand.
    cached_tensors: tuple[Literal["a", "b"], ...] = ("b",)
    # `a` fetches the next tile's rows during the arithmetic. `b` fetches the next step's, if a block takes
    # all columns or the weights are packed ahead.
    prefetch: Literal["a", "b"] | None = None


def cut_of(k: Axes, rstep: int) -> tuple[int, int]:
    """Which axis of k is cut into steps, and how many of its places one step takes."""
    position = len(k) - 1
    while position and not k[position].symbolic and size(k[position:]) <= rstep:
        position -= 1
    most = rstep // size(k[position + 1 :])
    return position, most if k[position].symbolic else min(most, k[position].extent)


@dataclass(frozen=True, eq=False)
class Block:
    """Where the panels of one block of b, and of one step of k, lie."""

    buffer: Var
    start: Expr


def constants_of(analysis: Analysis, found: Tiled) -> list[Var] | None:
    """For each sum, the parameter that its b can be packed from."""
    others = [*loads(found.a), *(write.value for write in found.epilogue.values())]
    others += [part for own in found.sums for part in (*own.reducer.scales, *(own.reducer.starts or ()))]
    others += [x for block in analysis.blocks if block not in found.blocks for x in block.formulas]
    axes = found.batch + found.n + found.k
    params = [constant_of(analysis, own.b, axes, others) for own in found.sums]
    static = not any(axis.symbolic for axis in (found.n[-1], *found.k))
    return [param for param in params if param is not None] if static and None not in set(params) else None


def steps_of(code: Code, found: Tiled, hint: PanelsHint) -> Expr:
    position, most = cut_of(found.k, hint.rstep)
    return code.simplify(extent_of(found.k[:position]) * ceil_div(found.k[position].declared, most))


def depth_of(code: Code, found: Tiled, hint: PanelsHint, step: Expr) -> Depth:
    position, most = cut_of(found.k, hint.rstep)
    cut = found.k[position].declared
    parts = code.simplify(ceil_div(cut, most))
    start = code.simplify(step % parts * most)
    length = code.simplify(tirx.min(most, cut - start))
    return Depth(point_of(found.k[:position], step // parts), found.k[position:], start, length, most)


def _outer(found: Tiled) -> Axes:
    """The axes along which there are several matrices b."""
    return axes_of([own.b for own in found.sums], (*found.batch, *found.n[:-1]))


def place_of(code: Code, found: Tiled, hint: PanelsHint, batch: Point, block: Expr, step: Expr) -> Expr:
    """Of a block among those that are packed ahead."""
    outer, steps = _outer(found), steps_of(code, found, hint)
    places = [*(batch[axis.var] for axis in outer), block, step]
    extents: list[Expr | int] = [
        *(axis.extent for axis in outer),
        math.ceil(found.n[-1].extent / hint.block[1]),
        steps,
    ]
    return flattened(places, extents) * (hint.block[1] * depth_of(code, found, hint, integer(0)).size)


def packed_ahead(
    found: Tiled, hint: PanelsHint, params: Sequence[Var]
) -> tuple[list[Packer], dict[Tiled, Block]]:
    """And where each sum's first block lies."""
    packers, firsts, outer = [], dict[Tiled, Block](), _outer(found)
    for param in dict.fromkeys(params):
        sums = [own for own, source in zip(found.sums, params, strict=True) if source.same_as(param)]
        narrow = {dtype_of(narrowest(own.b)) for own in sums}
        dtype = narrow.pop() if len(narrow) == 1 and "bool" not in narrow else found.dtype
        blocks = math.ceil(found.n[-1].extent / hint.block[1])
        code = Tasks(extent_of(outer), integer(blocks))
        batch, steps = point_of(outer, code.place[0]), steps_of(code, found, hint)
        length = (
            size(outer) * blocks * int(steps) * hint.block[1] * depth_of(code, found, hint, integer(0)).size
        )
        packed = packed_buffer(param, len(sums) * length, dtype)
        firsts |= {own: Block(packed, integer(number * length)) for number, own in enumerate(sums)}
        with code.loop("step", steps) as step:
            for own in sums:
                at = firsts[own].start + place_of(code, found, hint, batch, code.place[1], step)
                pack_panels(
                    code,
                    own,
                    hint,
                    batch,
                    code.place[1],
                    depth_of(code, found, hint, step),
                    Block(packed, at),
                )
        packers.append(Packer(param, code.as_loop(hint.parallel)))
    return packers, firsts


def _element(found: Tiled, batch: Point, depth: Depth, column: Expr, places: Sequence[Expr]) -> Expr:
    return substitute(found.b, {**batch, found.n[-1].var: column, **depth.point(places)})


def feed_of_b(
    found: Tiled, hint: PanelsHint, batch: Point, across: Span, depth: Depth, packed: Block | None
) -> Feed:
    if packed is None:
        return lambda column, places: _element(found, batch, depth, across.start + column, places)
    return lambda column, places: packed.buffer[
        packed.start + _packed_at(hint, across, depth, column, places)
    ].astype(found.dtype)


def _packed_at(hint: PanelsHint, across: Span, depth: Depth, column: Expr, places: Sequence[Expr]) -> Expr:
    return (across.number * depth.size + depth.flat(places)) * hint.step[1] + column


def pack_panels(
    code: Code, found: Tiled, hint: PanelsHint, batch: Point, block: Expr, depth: Depth, packed: Block
) -> None:
    vector, columns, dtype = hint.vectorize, hint.step[1], dtype_of(packed.buffer)

    def panels() -> Iterator[Span]:
        return spans(code, block, hint.tiles[1], found.n[-1].declared, columns)

    def element(across: Span, column: Expr, places: Sequence[Expr]) -> Expr:
        return _element(found, batch, depth, across.start + column, places)

    def write(across: Span, outer: Sequence[Expr], column: Expr, place: Expr, value: Expr) -> None:
        value = value if dtype == found.dtype else narrowest(value).astype(dtype)
        code.store(
            packed.buffer, packed.start + _packed_at(hint, across, depth, column, [*outer, place]), value
        )

    def read(
        across: Span, outer: Sequence[Expr], to: Var, at: Expr, column: Expr, k: Expr, count: int
    ) -> None:
        with code.vectorized(count) as lane:
            code.store(to, at + lane, element(across, column, [*outer, k + lane]))

    def clear_edge(across: Span, places: Sequence[Expr]) -> None:
        """What is left in scratch memory may be subnormal, and slow to multiply."""
        if constant(across.length) is None or across.width % vector:
            for column in along(code, math.ceil(across.width / vector) * vector, vector):
                write(across, places[:-1], column, places[-1], tirx.const(0, dtype))

    if vector == 1 or not found.lies_along_k:
        with code.nested("k", depth.extents) as places:
            for across in panels():
                clear_edge(across, places)
                for column in along(code, across.length, vector):
                    write(across, places[:-1], column, places[-1], element(across, column, places))
        return
    for across in panels():
        with code.nested("k", depth.extents) as places:
            clear_edge(across, places)
        with code.nested("k", depth.extents[:-1]) as outer:
            both = (functools.partial(step, across, outer) for step in (read, write))
            transposed(code, (across.length, depth.extents[-1]), vector, found.dtype, *both)
