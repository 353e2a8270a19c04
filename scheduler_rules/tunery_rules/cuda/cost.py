"""What the GPU rules count with: the blocks that a multiprocessor holds, and what loads and stores move."""

import math
from dataclasses import dataclass

from tunery_core.cuda.cost import GpuCosts, Kernel
from tunery_core.devices import Device
from tunery_rules.analysis.access import Access, Axes
from tunery_rules.hints import InvalidHint
from tunery_rules.writing.code import VECTOR_BYTES, WARP

SECTOR_BYTES = 32
# A request for less than a line of the cache still takes a turn.
LINE_BYTES = 128
# Of a library function such as `sin`, or of a division.
CALL_INSTRUCTIONS = 20
# More needs dynamic shared memory, and the function's consent.
STATIC_SHARED_BYTES = 48 << 10


def residents(
    device: Device, threads: int, registers: float, shared_bytes: int, dynamic: bool = False
) -> int:
    """The blocks that one multiprocessor holds at once. Raises InvalidHint where that is none."""
    gpu = device.card
    assert device.max_threads_per_block is not None
    if threads > (most := device.max_threads_per_block):
        raise InvalidHint(f"needs {threads} threads in a block; {device.name} has {most}")
    if shared_bytes > (most := gpu.shared_bytes_per_block):
        raise InvalidHint(f"needs {shared_bytes} B of shared memory; {device.name} has {most} B")
    if shared_bytes > (most := STATIC_SHARED_BYTES) and not dynamic:
        raise InvalidHint(f"needs {shared_bytes} B of static shared memory; a block has {most} B")
    threads = math.ceil(threads / WARP) * WARP
    most = min(device.vector_registers, gpu.registers_per_multiprocessor // threads // 8 * 8)
    if registers > most:
        raise InvalidHint(
            f"needs about {registers:.0f} registers a thread; {threads} threads have {most} each"
        )
    # What the system takes for each block.
    reserved = gpu.shared_bytes_per_multiprocessor - gpu.shared_bytes_per_block
    return min(
        gpu.blocks_per_multiprocessor,
        gpu.threads_per_multiprocessor // threads,
        gpu.registers_per_multiprocessor // (threads * math.ceil(registers / 8) * 8),
        gpu.shared_bytes_per_multiprocessor // max(1, shared_bytes + reserved),
    )


def seconds(
    device: Device, blocks: int, threads: int, registers: float, shared_bytes: int = 0, **counts: float
) -> float:
    """`registers` are a thread's and `shared_bytes` a block's. `counts` are a `Kernel`'s other fields."""
    resident = residents(device, threads, registers, shared_bytes)
    return GpuCosts.of(device).estimate(Kernel(blocks, threads, resident, **counts))


@dataclass(frozen=True)
class Chunk:
    """For one chunk of one access. `bytes` are those it needs, and it moves `waste` times as many."""

    instructions: float
    registers: float
    bytes: float
    waste: float


def chunk_cost(access: Access, axes: Axes, lanes: int, threads: int) -> Chunk:
    """Neighbouring `threads` take neighbouring chunks of `axes`."""
    stride = access.step(axes[-1] if axes else None)
    words = max(1.0, lanes * min(stride, 1))
    run = _evenly_spaced(access, axes)
    aligned = math.gcd(int(words), max(1, int(run * stride)), VECTOR_BYTES // access.itemsize)
    width = aligned if stride <= 1 and access.dtype != "bool" else 1
    used = words * access.itemsize
    if stride > 1:
        waste = min(stride, SECTOR_BYTES / access.itemsize)
    elif stride:
        together = min(threads, WARP, math.ceil(run / lanes)) * used
        waste = max(1, SECTOR_BYTES / together) * (1 + 0.1 * max(0, 1 - together / LINE_BYTES))
        # One instruction then takes only a part of each sector, and the next relies on the cache.
        waste *= 1 + 0.03 * (words / width - 1)
    else:
        waste = 1
    return Chunk(words / width, math.ceil(used / 4) if width > 1 else words, used, waste)


def dram_waste(access: Access, axes: Axes, reach: int) -> float:
    """DRAM time, in bytes, that is lost where only `reach` neighbouring points are taken together."""
    if not (stride := access.step(axes[-1] if axes else None)) or reach >= _evenly_spaced(access, axes):
        return 0
    # Half the rate for single sectors, 80% for runs of 64 bytes, 94% for 128 and 98% for 256.
    return access.bytes * min(1, SECTOR_BYTES / (reach * stride * access.itemsize)) ** 2


def _evenly_spaced(access: Access, axes: Axes) -> int:
    """How many consecutive points lie one stride apart."""
    run = 1
    for axis in reversed(axes):
        if not math.isclose(access.step(axis), run * access.step(axes[-1])):
            break
        run *= axis.extent
    return run


def lane_choices(access: Access, axes: Axes, most: int) -> list[int]:
    """The lanes that fill a 16-byte load, as far as `most` divides. Packed values also get half as many."""
    stride = access.strides.get(axes[-1], 1) if axes else 1
    full = VECTOR_BYTES / access.itemsize / min(stride or 1, 1)
    lanes = min(most, 32, 1 << int(math.log2(full)))
    return sorted({lanes, max(1, lanes // 2) if 0 < stride < 1 else lanes})
