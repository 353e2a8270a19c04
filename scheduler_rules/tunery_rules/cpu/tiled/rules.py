"""The hints of the two tiled rules: which are proposed, and whether one fits."""

import functools
import itertools
import math
from collections.abc import Iterator

from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import itemsize
from tunery_rules.analysis.access import size
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import remembered
from tunery_rules.cpu import machine
from tunery_rules.cpu.hints import TiledHint, even_tile, exp_choices, matrix_products
from tunery_rules.cpu.streaming_cost import estimate_rest
from tunery_rules.cpu.tiled import cost
from tunery_rules.cpu.tiled.blocks import PanelsHint, constants_of, cut_of
from tunery_rules.cpu.tiled.groups import assembled, only_anchor
from tunery_rules.cpu.tiled.panels import write_panels
from tunery_rules.cpu.tiled.planes import Window, window_of, write_planes
from tunery_rules.cpu.tiled.product import Tiled
from tunery_rules.hints import InvalidHint, NotApplicable, Rule, schedule_of

# x86 has too few integer registers for the addresses of more rows.
_MOST_ROWS = 12
_MOST_VECTORS = 6


def _register_tiles(device: Device, vector: int, m: int, n: int) -> Iterator[tuple[int, int]]:
    most_vectors = _MOST_VECTORS if m > 2 else 8
    for count in range(1, min(most_vectors, math.ceil(n / vector)) + 1):
        most = min(m, (device.vector_registers - count - 1) // count, _MOST_ROWS)
        dividing = max((rows for rows in range(1, most + 1) if m % rows == 0), default=0)
        if most:
            yield from {(rows, count * vector) for rows in (most, dividing) if 3 * rows >= 2 * most}


def _vector(device: Device, found: Tiled, length: int) -> int:
    return min(machine.lanes(device, found.dtype), 1 << (length - 1).bit_length())


def _matrix_product(analysis: Analysis) -> Tiled:
    if (found := only_anchor(analysis)) is None or not found.m:
        matrix_products(analysis)
        raise NotApplicable("no operand lies along the output's rows alone")
    return found


def propose_panels(analysis: Analysis, device: Device) -> Iterator[PanelsHint]:
    found = _matrix_product(analysis)
    m, n, k = found.extents[1], found.n[-1].extent, found.extents[3]
    vector, item = _vector(device, found, n), itemsize(found.dtype)
    packs_a = [False] if found.a_is_plain else [True, False] if found.with_a_apart.a_is_plain else [True]
    constant = constants_of(analysis, found) is not None
    tiles, threads = _register_tiles(device, vector, m, n), machine.thread_choices(device)
    for (rows, columns), depth, parallel in itertools.product(tiles, _depths(found, vector), threads):
        fitting = device.l2_bytes // (depth * item * len(found.sums))
        widths = {max(columns, fitting // 4), max(columns, fitting // 2), *[n // device.threads] * parallel}
        heights = {m if depth >= k else 1024, *[m // device.threads] * parallel}
        small = len(found.sums) * k * n * item <= device.l2_bytes // 4 or m <= 2 * rows
        packs_b = (True, False) if small and _in_place(found, vector) else (True,)
        for width in {even_tile(n, columns, width // columns * columns) for width in widths}:
            large = analysis.bytes > device.l2_bytes // 2
            each = functools.partial(
                PanelsHint.each,
                block={(even_tile(m, rows, height), width) for height in heights},
                step=[(rows, columns)],
                rstep=[depth],
                vectorize=[vector],
                parallel=[parallel],
                inline_exp=exp_choices(analysis)[:1],
            )
            yield from each(
                cached_tensors=[(*("a",) * a, *("b",) * b) for a in packs_a for b in packs_b],
                prefetch=_prefetches(found, width, depth) if large else [None],
            )
            yield from each(
                cached_tensors=[(*("a",) * a, "b") for a in packs_a],
                prefetch=_prefetches(found, width, depth, True) if large else [None],
                weight_transform=[1] * constant,
            )


def _depths(found: Tiled, vector: int) -> set[int]:
    """Steps of equal size, in whole vectors where they are long."""
    depths = set()
    for bound in (128, 256, 512, 1152, 2304):
        position, most = cut_of(found.k, bound)
        length, inner = found.k[position].extent, size(found.k[position + 1 :])
        depths.add(inner * min(length, even_tile(length, vector if inner == 1 else 1, most)))
    return depths


def _in_place(found: Tiled, vector: int) -> bool:
    return any(own.b_is_whole_vectors(vector) for own in found.sums)


def _prefetches(found: Tiled, block_columns: int, depth: int, ahead: bool = False) -> list[str | None]:
    one_run = any(own.b_is_one_run for own in found.sums)
    whole_rows = one_run and block_columns >= found.n[-1].extent and depth < found.extents[3]
    possible: dict[str | None, bool] = {None: True, "a": found.a_is_rows, "b": ahead or whole_rows}
    return [operand for operand in possible if possible[operand]]


def estimate_panels(analysis: Analysis, device: Device, hint: PanelsHint) -> float:
    found = _matrix_product(analysis)
    hint.vectors(device, found.dtype)
    if not hint.packed[1] and not _in_place(found, hint.vectorize):
        raise InvalidHint("operand b must be in cached_tensors: it is not contiguous in whole vectors")
    if hint.prefetch not in _prefetches(found, hint.block[1], hint.rstep, hint.packs):
        raise InvalidHint(f"what comes next of operand {hint.prefetch} is not one run of memory to prefetch")
    found = found if hint.packed[0] else found.with_a_apart
    if hint.packs and not (hint.packed[1] and constants_of(analysis, found)):
        raise InvalidHint(
            "weight_transform needs b in cached_tensors, and made of one parameter of a fixed size that "
            "`layout_free_buffers` lists and nothing else reads"
        )
    apart = estimate_rest(analysis, device, found.blocks, hint.inline_exp)
    return apart + cost.panels_seconds(device, found, hint)


def schedule_panels(analysis: Analysis, device: Device, hint: PanelsHint) -> Schedule:
    found = _matrix_product(analysis) if hint.packed[0] else _matrix_product(analysis).with_a_apart
    loops, packers = write_panels(found, hint, (hint.packs and constants_of(analysis, found)) or ())
    return schedule_of(hint.finish(assembled(analysis, device, found, loops, packers)))


class PlanesHint(TiledHint):
    """Convolutions, depthwise ones and poolings with channels first, with any stride and dilation.

    In `block` and `step`, rows are output channels. The columns of `block` are the image rows of a band, and
    those of `step` are output positions. The weights are read in place.
    """


@remembered
def _window(analysis: Analysis) -> Window:
    if (found := only_anchor(analysis)) is None or (window := window_of(found)) is None:
        raise NotApplicable("no window of a fixed size slides along the output's rows")
    return window


def propose_planes(analysis: Analysis, device: Device) -> Iterator[PlanesHint]:
    window = _window(analysis)
    found, height = window.product, window.slides[0].axis.extent
    m, vector = found.extents[1], _vector(device, found, window.run(height))
    line, unit = window.run(height) / height, vector if len(window.slides) == 1 else 1
    runs = (128, 256, 512, 1024, 4096)
    bands = {min(height, even_tile(height, unit, math.ceil(run / line))) for run in runs}
    for threads in {1, device.threads}:
        for band in bands | {even_tile(height, 1, math.ceil(height / threads))} if threads > 1 else bands:
            for step in _register_tiles(device, vector, m, window.run(band)):
                yield from PlanesHint.each(
                    block={(even_tile(m, step[0], m // parts), band) for parts in (1, threads)},
                    step=[step],
                    vectorize=[vector],
                    parallel=[threads > 1],
                    inline_exp=exp_choices(analysis)[:1],
                )


def _banded(window: Window, hint: PlanesHint) -> PlanesHint:
    return hint.model_copy(
        update={"block": (hint.block[0], min(hint.block[1], window.slides[0].axis.extent))}
    )


def estimate_planes(analysis: Analysis, device: Device, hint: PlanesHint) -> float:
    window = _window(analysis)
    hint.vectors(device, window.product.dtype)
    return cost.planes_seconds(device, window, _banded(window, hint))


def schedule_planes(analysis: Analysis, device: Device, hint: PlanesHint) -> Schedule:
    window = _window(analysis)
    loops = write_planes(window, _banded(window, hint))
    return schedule_of(hint.finish(assembled(analysis, device, window.product, loops)))


PANELS = Rule("cpu_panels", "cpu", PanelsHint, propose_panels, estimate_panels, schedule_panels)
PLANES = Rule("cpu_planes", "cpu", PlanesHint, propose_planes, estimate_planes, schedule_planes)
