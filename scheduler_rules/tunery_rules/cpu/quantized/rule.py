"""`cpu_quantized`: which tiles are proposed, and what each is expected to cost."""

import functools
import math
from collections.abc import Iterator

from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import itemsize, same
from tunery_rules.analysis.access import size
from tunery_rules.analysis.codes import Codes
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import instructions
from tunery_rules.analysis.quantized import Quantized, quantized_products
from tunery_rules.cpu import machine
from tunery_rules.cpu.hints import even_tile, exp_choices
from tunery_rules.cpu.quantized.activations import pitch_of
from tunery_rules.cpu.quantized.dots import Dot, dot_for, permutation_for
from tunery_rules.cpu.quantized.kernel import QuantizedHint, write_quantized
from tunery_rules.cpu.quantized.layout import Layout
from tunery_rules.cpu.quantized.tile import table_part
from tunery_rules.cpu.quantized.weights import Matrix, lies_along_k, lies_in_words, matrices_of
from tunery_rules.cpu.tiled.cost import write_out
from tunery_rules.cpu.tiled.groups import assembled
from tunery_rules.hints import InvalidHint, NotApplicable, Rule, require_normal_form, schedule_of

_MOST_ROWS, _MOST_VECTORS = 12, 4
_PREFETCH_BYTES = 4096


def _product(analysis: Analysis) -> Quantized:
    require_normal_form(analysis)
    found = next(iter(quantized_products(analysis).values()), None)
    if found is None:
        raise NotApplicable("no block sums products by integers of at most 8 bits, over a fixed length")
    if len(found.blocks) < len(analysis.blocks):
        raise NotApplicable("it takes one group at a time")
    return found


@functools.lru_cache(maxsize=8)
def _laid_out(analysis: Analysis, dot: Dot, one_row: bool) -> tuple[Layout, list[Matrix], float]:
    """And the cycles that packing one vector of words takes. Several rows share a scaled weight."""
    found = _product(analysis)
    layout = Layout(found.with_scales_apart if one_row else found, dot)
    each = 1 + instructions([found.b.code]) / 2
    gathering = layout.per_word * each * (dot.lanes if lies_along_k(found) else 1)
    return layout, matrices_of(analysis, layout), 8 if lies_in_words(layout) else gathering


def _layout(analysis: Analysis, device: Device, rows: int) -> tuple[Layout, list[Matrix], float]:
    found = _product(analysis)
    dot = dot_for(device, found.b.bits) if isinstance(found.a, Codes) else Dot(device.vector_bytes // 4, 32)
    return _laid_out(analysis, dot, rows == 1)


def propose(analysis: Analysis, device: Device) -> Iterator[QuantizedHint]:
    found, lanes = _product(analysis), device.vector_bytes // 4
    m, n = max(1, size(found.m)), found.n[-1].extent
    for vectors in range(1, min(_MOST_VECTORS, math.ceil(n / lanes)) + 1):
        most = min(m, (device.vector_registers - vectors - 2) // vectors, _MOST_ROWS)
        # Totals beside the groups' sums take as many registers again.
        heights = {
            most,
            max(min(m, 2), most // 2),
            *(rows for rows in range(max(2, most // 2 - 1), most) if m % rows == 0),
        }
        for rows in heights:
            (layout, matrices, _), columns = _layout(analysis, device, rows), vectors * lanes
            fitting = device.l2_bytes // 2 // (pitch_of(layout) * layout.dot.element_bits // 8)
            whole = even_tile(m, rows, fitting), math.ceil(n / columns) * columns
            shares = [(whole[0], even_tile(n, columns, math.ceil(n / device.threads)))]
            shares += [(even_tile(m, rows, min(fitting, math.ceil(m / device.threads))), whole[1])]
            for parallel in machine.thread_choices(device):
                each = functools.partial(
                    QuantizedHint.each,
                    block=shares if parallel else [whole],
                    step=[(rows, columns)],
                    vectorize=[lanes],
                    parallel=[parallel],
                    inline_exp=exp_choices(analysis)[:1],
                )
                yield from each()
                if matrices[0].param is not None:
                    streams = analysis.bytes > device.l2_bytes // 2 and m <= 4 * rows
                    yield from each(weight_transform=[1], prefetch=[None, *[_PREFETCH_BYTES] * streams])


def estimate(analysis: Analysis, device: Device, hint: QuantizedHint) -> float:
    layout, matrices, packing = _layout(analysis, device, hint.step[0])
    found, (rows, columns), lanes = layout.product, hint.step, layout.dot.lanes
    if hint.vectorize != lanes:
        raise InvalidHint(f"vectorize must be {lanes}, the words in a register of {device.name}")
    hint.vectors(device, "int32")
    if hint.block[1] % columns:
        raise InvalidHint(f"block {hint.block} must hold whole steps {hint.step}")
    if hint.packs and matrices[0].param is None:
        raise InvalidHint(
            "weight_transform needs the weights to come from one parameter of a fixed size, which "
            "`layout_free_buffers` lists and nothing else reads"
        )
    if hint.prefetch and not hint.packs:
        raise InvalidHint("prefetch is for weights that are packed ahead")
    m, n, batch = max(1, size(found.m)), found.n[-1].extent, size(layout.outer)
    row_bytes = pitch_of(layout) * layout.dot.element_bits // 8
    column_bytes = sum(matrix.rows * itemsize(matrix.dtype) for matrix in matrices)
    machine.check_scratch(device, hint.block[0] * row_bytes + columns * column_bytes)
    down, across = math.ceil(m / hint.block[0]), math.ceil(n / hint.block[1])

    cycles = 0.0
    last = rows if any(axis.symbolic for axis in found.m) else m % rows
    for high, times in ((rows, m // rows), (last, bool(m % rows))):
        for wide, count in ((columns, n // columns), (n % columns, bool(n % columns))):
            cycles += (
                times
                * count
                * _tile_cycles(device, layout, high, math.ceil(wide / lanes), columns * column_bytes)
            )
    work = cycles * machine.ARITHMETIC + math.ceil(m / rows) * math.ceil(n / columns) * 60 * machine.OVERHEAD
    work += m * n * write_out(found.epilogue, hint)
    contiguous = found.k[-1].extent
    work += across * m * (row_bytes / min(16, contiguous) + 8 * layout.groups) * machine.PACKING
    for at, matrix in enumerate(matrices):
        if not hint.packs or matrix.param is None:
            work += down * math.ceil(n / lanes) * matrix.rows * (8 if at else packing) * machine.PACKING
    fetched = machine.traffic(device, down * n * column_bytes + across * m * row_bytes, analysis.bytes)
    work += fetched * (0.5 if hint.prefetch else 0.6 if hint.packs else 1)
    return machine.seconds(device, batch * work, batch * down * across, hint.parallel)


def _tile_cycles(device: Device, layout: Layout, rows: int, vectors: int, panel_bytes: int) -> float:
    found, dot, tile = layout.product, layout.dot, rows * vectors
    if found.weight is None:
        unpacking = 1.5 * (layout.fields > 1)
    else:
        unpacking = instructions([found.weight]) + (2 if _permutation(device, layout) else 5)
    direct = layout.a is None and same(found.scaled, found.dot)
    registers = tile * (1 + dot.narrow + (layout.groups > 1 and not direct)) + vectors + 2
    busy = max(tile * dot.operations + vectors * unpacking, machine.CHAINS * (rows > 1 or not layout.a))
    busy /= machine.VECTOR_OPERATIONS_PER_CYCLE
    loading = rows / 2 + vectors / layout.fields * machine.load_cycles(
        device, 4 * dot.lanes, 1.5 * panel_bytes
    )
    step = max(busy, loading) + 0.2 * min(busy, loading) + 0.2
    scaling = 0 if direct else tile * (2 + (registers > device.vector_registers))
    return layout.groups * (layout.words * layout.fields * step + scaling + 2)


def _permutation(device: Device, layout: Layout) -> str | None:
    return None if table_part(layout) is None else permutation_for(device, layout.bits)


def schedule(analysis: Analysis, device: Device, hint: QuantizedHint) -> Schedule:
    layout, matrices, _ = _layout(analysis, device, hint.step[0])
    loops, packers = write_quantized(layout, matrices, hint, _permutation(device, layout))
    return schedule_of(hint.finish(assembled(analysis, device, layout.product, loops, packers)))


RULE = Rule("cpu_quantized", "cpu", QuantizedHint, propose, estimate, schedule)
