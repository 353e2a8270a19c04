"""The recipe for a window that slides along the vectors: a convolution or a pooling with channels first.

A band of the input is copied once, with its padding, and with each phase of a stride as a plane of its own.
Every tap of the window is then the same plane at a fixed offset, so vectors run straight through the ends of
rows. The few results that fall between two rows are dropped as the band is written out.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_core.ir import constant, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.access import Axes, size
from tunery_rules.analysis.window import Slide, slides_of
from tunery_rules.cpu.hints import TiledHint
from tunery_rules.cpu.tiled.product import Point, Tiled
from tunery_rules.cpu.tiled.tile import (
    Depth,
    Tasks,
    Tile,
    feed_of_a,
    pitch_of_rows,
    row_point,
    rows_array,
    spans,
)
from tunery_rules.cpu.tiled.vectors import along, copy_row
from tunery_rules.writing.code import Code, ceil_div, extent_of, flattened, integer, point_of

# Each phase along the vectors is copied by code of its own.
_MOST_PHASES = 32


@dataclass(frozen=True, eq=False)
class Window:
    product: Tiled
    slides: tuple[Slide, ...]

    @functools.cached_property
    def channels(self) -> Axes:
        return tuple(axis for axis in self.product.k if all(axis != slide.tap for slide in self.slides))

    @functools.cached_property
    def outer(self) -> Axes:
        return (*self.product.batch, *self.product.n[: -len(self.slides)])

    @property
    def phases(self) -> int:
        return math.prod(slide.phases for slide in self.slides)

    def results(self, band: int) -> list[int]:
        """The extents of a band, which is cut from the first dimension."""
        return [band, *(slide.axis.extent for slide in self.slides[1:])]

    def plane(self, band: int) -> list[int]:
        return [n + int(slide.reach()) for n, slide in zip(self.results(band), self.slides, strict=True)]

    def run(self, band: int) -> int:
        """From a band's first result to its last."""
        return int(flattened([n - 1 for n in self.results(band)], self.plane(band))) + 1


def window_of(found: Tiled) -> Window | None:
    """Without a tap along the vectors, only a convolution with a window of one gains from planes."""
    slides = slides_of(found.plain_b, found.n, found.k)
    tapped = any(slide.tap for slide in slides)
    if not slides or (slides[-1].tap is None and (tapped or len(slides) == 1 or not found.m)):
        return None
    return Window(found, slides) if slides[-1].phases <= _MOST_PHASES else None


def write_planes(window: Window, hint: TiledHint) -> Stmt:
    """A block is a task's output channels, and the extent of its band."""
    found, vector, (channels, band), (rows, columns) = window.product, hint.vectorize, hint.block, hint.step
    first, m = window.slides[0].axis, extent_of(found.m)
    code = Tasks(extent_of(window.outer), ceil_div(first.extent, band), ceil_div(m, channels))
    flat, band_number, row_block = code.place
    batch, top = point_of(window.outer, flat), band_number * band
    height = code.simplify(tirx.min(band, first.extent - top))

    plane, run = window.plane(band), math.ceil(window.run(band) / vector) * vector
    pitch = pitch_of_rows(math.prod(plane), vector)
    count = size(window.channels) * window.phases * pitch + vector
    planes = code.array("planes", count, found.dtype, "global")
    totals = code.array("sums", rows * run, found.dtype, "global")
    # What is left in scratch memory may be subnormal, and slow to multiply.
    filled = math.prod(plane) // vector * vector if window.phases == 1 and constant(height) else 0
    with code.loop("plane", size(window.channels) * window.phases) as number:
        for place in along(code, pitch + vector - filled, vector):
            code.store(planes, number * pitch + filled + place, tirx.const(0, found.dtype))
    _copy_band(code, window, hint, batch, top, height, planes, pitch)

    depth = Depth.whole(found.k)
    packed = None if found.a_is_plain else rows_array(code, found, rows, depth, vector)

    def element(start: Expr, column: Expr, places: Sequence[Expr]) -> Expr:
        at = depth.point(places)
        taps = [(at[slide.tap.var] if slide.tap else integer(0), slide) for slide in window.slides]
        number = flattened(
            [*(at[axis.var] for axis in window.channels), *(tap % slide.phases for tap, slide in taps)],
            [*(axis.extent for axis in window.channels), *(slide.phases for slide in window.slides)],
        )
        shift = flattened([tap // slide.phases * slide.shift for tap, slide in taps], plane)
        return planes[number * pitch + shift + start + column]

    for down in spans(code, row_block, channels // rows, m, rows):
        a = feed_of_a(code, found, batch, down, depth, packed, vector)
        for across in spans(code, integer(0), run // columns + 1, integer(run), columns):
            with code.apart():
                tile = Tile(code, found.reducer, down.width, across.width, vector)
                tile.accumulate(depth.extents, a, functools.partial(element, across.start))
            tile.store(totals, across.start, run)
        extents: list[Expr | int] = [height, *window.results(band)[1:]]
        with code.loop("row", down.length) as row, code.nested("line", extents[:-1]) as line:
            for last in along(code, extents[-1], vector):
                places = [*line, last]
                point = {slide.axis.var: place for slide, place in zip(window.slides, places, strict=True)}
                point |= {**batch, **row_point(found, down, row), first.var: top + places[0]}
                code.add(found.written(point, totals[row * run + flattened(places, plane)]))
    return code.all(hint.parallel)


def _copy_band(
    code: Code,
    window: Window,
    hint: TiledHint,
    batch: Point,
    top: Expr,
    height: Expr,
    planes: Var,
    pitch: int,
) -> None:
    """The factor at a place past the last result, and at a phase's first tap, is a later tap's."""
    (*leading, last), counts = window.slides, [slide.phases for slide in window.slides]
    plane, place = window.plane(hint.block[1]), tirx.Var("place", "int32")
    lengths: list[Expr | int] = [height, *window.results(hint.block[1])[1:]]
    starts = [top, *[integer(0)] * len(leading)]
    with code.nested("plane", [size(window.channels), *counts[:-1]]) as (channel, *phases):
        lines = [n + slide.reach(phase) for n, slide, phase in zip(lengths, leading, phases, strict=False)]
        with code.nested("line", lines) as line:
            for phase in range(last.phases):
                point = {**batch, **point_of(window.channels, channel)}
                along_each = zip(
                    window.slides, starts, [*line, place], [*phases, integer(phase)], strict=True
                )
                for slide, start, at, tap in along_each:
                    point |= {slide.axis.var: start + at} | ({slide.tap.var: tap} if slide.tap else {})
                at = flattened([channel, *phases, phase], [1, *counts]) * pitch + flattened([*line, 0], plane)
                length = code.simplify(integer(lengths[-1] + last.reach(phase)))
                copy_row(code, substitute(window.product.b, point), place, length, hint.vectorize, planes, at)
