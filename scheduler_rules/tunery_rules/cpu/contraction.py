"""Matrix products and convolutions: cache tiles, packed operands, a register tile of vectors, threads.

It uses TVM's schedule primitives alone, so that its results have a trace. The rules in `tiled` are faster.
For that trace it takes a whole function, and gives its other products the main one's tiles.
"""

import itertools
import math
from collections.abc import Iterator

from tvm import ir, tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import dtype_of, find, is_float, loads, rewrite, sources
from tunery_rules.analysis.access import size
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import Operation, remembered
from tunery_rules.analysis.product import Product
from tunery_rules.cpu import machine
from tunery_rules.cpu.gemm import Gemm, gemm_of, reads_along_k, schedule_gemm
from tunery_rules.cpu.hints import PackingHint, even_tile, exp_choices, matrix_products
from tunery_rules.cpu.streaming import default_tiling, schedule_blocks
from tunery_rules.cpu.streaming_cost import estimate_rest
from tunery_rules.cpu.wide_sums import summing_in_float32
from tunery_rules.hints import InvalidHint, NotApplicable, Rule, schedule_of

# What padded tiles and the extra copies cost, beside the tiled rules' loops.
_BY_PRIMITIVES = 1.15


class ContractionHint(PackingHint):
    """Products and convolutions as one implicit GEMM, by TVM's schedule primitives alone.

    `cpu_panels` and `cpu_planes` are often faster, but leave no trace for stock TVM to replay.
    This rule takes the whole function, so other products get the largest one's tiles.
    """


def propose(analysis: Analysis, device: Device) -> Iterator[ContractionHint]:
    gemm = max(_contractions(analysis), key=lambda found: found.block.count)
    _, m, n, k = gemm.extents
    native = machine.block_lanes(device, gemm.block)
    for vector, (rows, columns) in _register_tiles(device, native, m, n):
        heights = {even_tile(m, rows, bound) for bound in (256, 1024, m // device.threads)}
        widths = {even_tile(n, columns, bound) for bound in (128, 512, n // device.threads)}
        yield from ContractionHint.each(
            block=itertools.product(heights, widths),
            step=[(rows, columns)],
            vectorize=[vector],
            rstep={even_tile(k, 8 if k % 8 == 0 or k > 512 else 1, bound) for bound in (256, 1024)},
            cached_tensors=[("a", "b"), ("b",), *[()] * (n <= 16 * native)],
            parallel=machine.thread_choices(device),
            inline_exp=exp_choices(analysis)[:1],
        )


def estimate(analysis: Analysis, device: Device, hint: ContractionHint) -> float:
    gemms = _contractions(analysis)
    own = sum(_gemm_seconds(analysis, device, gemm, hint) for gemm in gemms)
    fused = {block for gemm in gemms for block in (gemm.block, gemm.epilogue, *gemm.producers.values())}
    return own + estimate_rest(analysis, device, fused, hint.inline_exp)


def schedule(analysis: Analysis, device: Device, hint: ContractionHint) -> Schedule:
    sch, gemms = analysis.normal_form(), _contractions(analysis)
    done = [block for gemm in gemms for block in schedule_gemm(sch, gemm, _fit(analysis, gemm, hint))]
    rest = [block for block in analysis.blocks if block not in done]
    schedule_blocks(sch, analysis, device, rest, default_tiling(device, rest))
    return schedule_of(hint.finish(sch.mod["main"]), sch)


@remembered
def _contractions(analysis: Analysis) -> list[Gemm]:
    if not (found := [pair for pair in matrix_products(analysis).items() if _pads_with_zeros(*pair)]):
        raise NotApplicable("TVM packs only two different buffers' elements, times a constant")
    return [gemm_of(analysis, *pair) for pair in found]


def _pads_with_zeros(block: Operation, product: Product) -> bool:
    """Is its term two buffers' elements and constants alone, and does each have all that it sums over?"""
    a, b, value = product.a.dominant, product.b.dominant, block.writes[0].value
    nodes = find(rewrite(value, ir.TensorLoad, lambda load: tirx.const(1, dtype_of(load))), ir.Expr)
    plain = sum(not isinstance(x, tirx.Mul | tirx.Cast | tirx.IntImm | tirx.FloatImm) for x in nodes) == 1
    left, right = a.strides.keys(), b.strides.keys()
    whole = left | right >= set(block.spatial) and left & right >= set(product.k)
    apart = a.buffer != b.buffer and not sources(value) & sources([block.writes[0].start])
    return plain and whole and apart and len(loads(value)) == 3


def _register_tiles(device: Device, native: int, m: int, n: int) -> Iterator[tuple[int, tuple[int, int]]]:
    vector = min(native, 1 << (n - 1).bit_length())
    for count in range(1, min(4, math.ceil(n / vector)) + 1):
        most = min(m, (device.vector_registers - count - 1) // count, 14)
        dividing = max(rows for rows in range(1, most + 1) if m % rows == 0)
        for rows in {even_tile(m, 1, most), dividing}:
            yield vector, (rows, count * vector)


def _fit(analysis: Analysis, gemm: Gemm, hint: ContractionHint) -> ContractionHint:
    """The hint is for the largest contraction. The others take its tiles cut down to their size."""
    if all(b is gemm.block or (not b.reduced and b.count <= gemm.block.count) for b in analysis.blocks):
        return hint
    _, m, n, k = gemm.extents
    block = tuple(map(even_tile, (m, n), hint.step, hint.block))
    return hint.model_copy(update={"block": block, "rstep": even_tile(k, 1, hint.rstep)})


def _gemm_seconds(analysis: Analysis, device: Device, gemm: Gemm, hint: ContractionHint) -> float:
    (batch, m, n, k), out = gemm.extents, gemm.block.stores[0]
    vectors, hint = hint.vectors(device, out.dtype), _fit(analysis, gemm, hint)
    (rows, columns), (tile_rows, tile_columns), depth = hint.block, hint.step, hint.rstep
    a_bytes, b_bytes = rows * depth * gemm.a.itemsize, columns * depth * gemm.b.itemsize
    out_bytes = rows * columns * out.itemsize
    machine.check_scratch(device, held := a_bytes + b_bytes + out_bytes)
    _check_in_place(gemm, hint)

    steps = math.ceil(k / depth)
    multiplies = tile_rows * vectors * (1 if is_float(out.dtype) else 2)
    converts = (tile_rows * (gemm.a.dtype != out.dtype) + vectors * (gemm.b.dtype != out.dtype)) / 2
    per_k = max(multiplies + converts, machine.CHAINS, tile_rows + vectors)
    per_k /= machine.VECTOR_OPERATIONS_PER_CYCLE
    # Rows of `a` stream past a panel of `b`. Both should come from near the core.
    panel = depth * (tile_columns * gemm.b.itemsize if hint.packed[1] else min(n * gemm.b.itemsize, 1024))
    per_k += 0.15 * machine.load_cycles(device, tile_columns * gemm.b.itemsize, 1.5 * panel)
    per_k += 0.5 * machine.load_cycles(device, tile_rows * gemm.a.itemsize, a_bytes + b_bytes)
    per_k *= 1 + 0.04 * (not hint.packed[0] and m * k * gemm.a.itemsize > device.l2_bytes)
    per_tile = per_k * depth * machine.ARITHMETIC + 30 * machine.OVERHEAD
    per_tile += machine.traffic(device, 2 * tile_rows * tile_columns * out.itemsize, held)
    per_step = per_tile * math.prod(hint.tiles)
    for operand, moved, packed in zip((gemm.a, gemm.b), (a_bytes, b_bytes), hint.packed, strict=True):
        per_step += machine.traffic(device, moved * (1.5 if packed else 0.5), analysis.bytes)
        shuffled = reads_along_k(gemm, operand) == (operand is gemm.b)
        computing = producer.instructions / 2 if (producer := gemm.producers.get(operand.buffer)) else 0
        each = (0.4 if shuffled else 1 / hint.vectorize) + computing / hint.vectorize
        cycles = moved / operand.itemsize * each
        per_step += packed * cycles * machine.PACKING
    tasks = batch * math.ceil(m / rows) * math.ceil(n / columns)
    per_task = steps * per_step + machine.traffic(device, out_bytes, analysis.bytes) + 100 * machine.OVERHEAD
    return machine.seconds(device, tasks * per_task * _BY_PRIMITIVES, tasks, hint.parallel)


def _check_in_place(gemm: Gemm, hint: ContractionHint) -> None:
    sides = zip("ab", (gemm.a, gemm.b), (gemm.m, gemm.n), hint.block, strict=True)
    for name, operand, group, tile in (side for side in sides if side[0] not in hint.cached_tensors):
        if size(group) % tile or size(gemm.k) % hint.rstep or any(axis.symbolic for axis in group + gemm.k):
            raise InvalidHint(f"operand {name} must be in cached_tensors: its edge needs padding")
        if operand.buffer in gemm.producers or sum(index.kind == "window" for index in operand.indices):
            raise InvalidHint(f"operand {name} must be in cached_tensors: it is computed as it is packed")
        if name == "b" and (len(group) > 1 or operand.strides[group[0]] != 1):
            raise InvalidHint("operand b must be in cached_tensors: it is not contiguous along the vectors")


RULE = summing_in_float32(Rule("cpu_contraction", "cpu", ContractionHint, propose, estimate, schedule))
