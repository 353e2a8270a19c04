"""The policy's estimates for the two tiled recipes."""

import math
from collections.abc import Collection

from tunery_core.devices import Device
from tunery_core.ir import is_float, itemsize
from tunery_rules.analysis.access import size
from tunery_rules.analysis.operation import Operation
from tunery_rules.cpu import machine
from tunery_rules.cpu.hints import TiledHint
from tunery_rules.cpu.machine import Work
from tunery_rules.cpu.tiled.blocks import PanelsHint, cut_of
from tunery_rules.cpu.tiled.panels import packs_b
from tunery_rules.cpu.tiled.planes import Window
from tunery_rules.cpu.tiled.product import Tiled

# Of a cache, what a loop can count on beside all else that passes through.
_USABLE = 0.65
_WAY_BYTES = 4096


def panels_seconds(device: Device, found: Tiled, hint: PanelsHint) -> float:
    sums, (_, m, _, k), n = len(found.sums), found.extents, found.n[-1].extent
    batch = found.block.count // (m * n * k)
    work = _panels_work(device, found, hint, sums)
    if found.second:
        work += _panels_work(device, found.second, hint, sums)
    work += m * n * write_out(found.epilogue, hint)
    tasks = batch * math.ceil(m / hint.block[0]) * math.ceil(n / hint.block[1])
    return machine.seconds(device, batch * work, tasks, hint.parallel)


def _panels_work(device: Device, found: Tiled, hint: PanelsHint, sums: int) -> Work:
    """Of one batch, for one of so many `sums` that share `a` and the caches."""
    (rows, columns), vector, item = hint.step, hint.vectorize, itemsize(found.dtype)
    _, m, _, k = found.extents
    n, batch = found.n[-1].extent, found.block.count // (m * found.n[-1].extent * k)
    position, most = cut_of(found.k, hint.rstep)
    depth = most * size(found.k[position + 1 :])
    steps = size(found.k[:position]) * math.ceil(found.k[position].extent / most)
    down, across = math.ceil(m / hint.block[0]), math.ceil(n / hint.block[1])
    block_bytes = sums * depth * min(hint.block[1], n + vector) * item
    sums_bytes, packed = math.prod(hint.block) * item * (steps > 1), packs_b(found, hint)
    machine.check_scratch(device, hint.block[1] * depth * item + sums_bytes + rows * depth * item)

    # Rows that lie far apart fall into few sets of a cache.
    apart = 1 if packed or n <= columns else max(1.5, math.gcd(n * item, 4096) / hint.block[1] / item)
    b_cycles = machine.load_cycles(device, vector * item, block_bytes * apart / _USABLE)
    multiply = _tiles_cycles(device, found, (m, n), hint, b_cycles, found.m[-1].symbolic) * k
    # Rows at no fixed distance each take an integer register.
    multiply *= 1 + 0.02 * max(0, rows - (6 if len(found.m) > 1 and not hint.packed[0] else 9))
    multiply *= (
        1.05 if not hint.packed[0] and _fill_a_set(device, rows, found.a_read.step(found.m[-1]) * item) else 1
    )
    # A caller's array need not be aligned, and then each vector takes two lines of the cache.
    multiply *= 1 if packed else 1.15
    multiply *= 1 + 0.01 * (rows * depth * item > device.l1_bytes * _USABLE) + 0.05 * (apart > 1)
    tiles = math.ceil(m / rows) * math.ceil(n / columns)
    ends = tiles * steps * (40 + 1.5 * rows * columns / vector) * machine.OVERHEAD
    ends += machine.traffic(
        device, 2 * (steps - 1) * m * n * item, (sums * sums_bytes + block_bytes) / _USABLE
    )

    whole = batch * (m * k + sums * k * n + m * n) * item
    # Many of a window's elements are one and the same in memory.
    reuse = max(1, size(found.batch) * m * k / math.prod(found.a_read.shape))
    fetch_a = machine.traffic(device, across * m * k * item, whole) / reuse / sums
    pack_a = across * m * k * (found.a_cycles / vector if found.a_read.step(found.k[-1]) == 1 else 1.5)
    fetch_b = machine.traffic(device, down * k * n * item, max(whole, device.l2_bytes * 2))
    pack_b = down * k * n * (2 / vector if found.b_step == 1 else 6 / vector if found.lies_along_k else 1.5)
    pack_b += down * k * n * found.b_instructions / 2 / vector
    work = multiply * (1.005 if hint.prefetch else 1) * machine.ARITHMETIC + ends
    work += (pack_a / sums * hint.packed[0] + pack_b * (packed and not hint.packs)) * machine.PACKING
    work += fetch_a * (0.1 if hint.prefetch == "a" else 1 if hint.packed[0] else 0.4)
    if hint.packs:
        return work + fetch_b * (0.15 if hint.prefetch == "b" else 0.6)
    return work + fetch_b * (0.3 + 0.7 / steps if hint.prefetch == "b" else 1)


def planes_seconds(device: Device, window: Window, hint: TiledHint) -> float:
    found, (channels, band), vector = window.product, hint.block, hint.vectorize
    _, m, _, k = found.extents
    bands, groups = math.ceil(window.slides[0].axis.extent / band), math.ceil(m / channels)
    planes = size(window.channels) * window.phases * math.prod(window.plane(band))
    item, run = itemsize(found.dtype), window.run(band)
    machine.check_scratch(device, (held := planes * item) + hint.step[0] * run * item)

    # A vector that starts anywhere takes two lines of the cache, but neighbouring taps share them.
    taps = k / size(window.channels) / window.phases
    b_cycles = max(1, machine.load_cycles(device, vector * item, held / _USABLE) / math.sqrt(taps))
    multiply = _tiles_cycles(device, found, (m, run), hint, b_cycles, False) * k
    tiles = math.ceil(m / hint.step[0]) * math.ceil(run / hint.step[1])
    weights = machine.traffic(device, m * k * item, m * k * item + held) / 2
    width = window.results(band)[-1]
    lines = math.prod(window.results(band)) / width
    copies = groups * planes * (3 + 2 * window.phases) / min(vector, width)
    line = 3 * machine.OVERHEAD + math.ceil(width / vector) * vector * write_out(found.epilogue, hint)
    work = multiply * machine.ARITHMETIC + copies * machine.PACKING + weights + m * lines * line
    work += tiles * (40 + math.prod(hint.step) / vector) * machine.OVERHEAD
    tasks = size(window.outer) * bands
    return machine.seconds(device, tasks * work, tasks * groups, hint.parallel)


def _fill_a_set(device: Device, rows: int, pitch_bytes: float) -> bool:
    """Do these rows leave no way of their set in the first cache for the panel that streams past?"""
    sharing = rows * math.gcd(int(pitch_bytes), _WAY_BYTES) / _WAY_BYTES
    return sharing >= device.l1_bytes // _WAY_BYTES


def _tiles_cycles(
    device: Device, found: Tiled, extents: tuple[int, int], hint: TiledHint, b_cycles: float, padded: bool
) -> float:
    """For one element of the reduction, over all tiles."""
    lanes, cycles = min(hint.vectorize, machine.lanes(device, found.dtype)), 0.0
    (m, n), (rows, columns) = extents, hint.step
    for high, down in ((rows, m // rows), (rows if padded else m % rows, bool(m % rows))):
        for wide, across in ((columns, n // columns), (n % columns, bool(n % columns))):
            vectors = math.ceil(wide / lanes)
            arithmetic = max(high * vectors * (1 if is_float(found.dtype) else 2), machine.CHAINS)
            busy = arithmetic / machine.VECTOR_OPERATIONS_PER_CYCLE
            loading = vectors * b_cycles + high / 2
            cycles += down * across * (max(busy, loading) + 0.2 * min(busy, loading) + 0.3)
    return cycles


def write_out(epilogue: Collection[Operation], hint: TiledHint) -> Work:
    """For one result."""
    cycle = machine.ARITHMETIC / hint.vectorize
    counts = (machine.function_counts(block, hint.inline_exp) for block in epilogue)
    plain = (2 + sum(block.flops for block in epilogue) / 2) * cycle
    return plain + sum(inlined / 2 * cycle + calls * machine.CALLS for inlined, calls in counts)
