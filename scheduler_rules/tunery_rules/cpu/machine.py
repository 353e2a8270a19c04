"""What the CPU rules count with. Work is a vector of a `LoopNest`'s counts, so that it adds and scales."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import ir

from tunery_core.cpu.cost import CpuCosts, LoopNest
from tunery_core.devices import Device
from tunery_core.ir import call_name, find, itemsize, scalars
from tunery_rules.analysis.access import Iterator
from tunery_rules.analysis.operation import Operation, remembered
from tunery_rules.hints import InvalidHint
from tunery_rules.passes.vector_math import INLINED

Work = NDArray[np.float64]

VECTOR_OPERATIONS_PER_CYCLE = 2
# How many independent accumulators keep the arithmetic units busy.
CHAINS = 8
ARITHMETIC, PACKING, OVERHEAD, CALLS, *_LEVELS = np.eye(8)
_L3_BYTES = 16 << 20
_BYTES_PER_CYCLE = 64, 32, 16, 6


def lanes(device: Device, dtype: str) -> int:
    """Narrow floats are computed as float32, and narrow integers mostly end up in wider ones."""
    return device.vector_bytes // max(4, itemsize(dtype))


def block_lanes(device: Device, block: Operation) -> int:
    return min(lanes(device, store.dtype) for store in block.stores)


def function_counts(block: Operation, inline_exp: bool, along: Iterator | None = None) -> tuple[int, int]:
    """Of one iteration's functions: the vector operations of the inlined ones, and the library calls.

    Those that are the same all `along` the innermost loop are computed outside it.
    """
    names = [name for name in _varying_functions(block).get(along, block.functions) if "sqrt" not in name]
    inlined = [INLINED[name].operations for name in names if inline_exp and name in INLINED]
    return sum(inlined), len(names) - len(inlined)


@remembered
def _varying_functions(block: Operation) -> dict[Iterator | None, list[str]]:
    calls = [(str(call_name(call)), call) for call in find(block.formulas, ir.Call)]
    uses = [(name, set(scalars(call))) for name, call in calls if name in block.functions]
    return {axis: [name for name, used in uses if axis.var in used] for axis in block.iterators}


def traffic(device: Device, moved: float, working_set: float) -> Work:
    """Bytes, from wherever a working set of this size lives."""
    return moved * _LEVELS[_level(device, working_set)]


def load_cycles(device: Device, moved: float, working_set: float) -> float:
    """The same within an innermost loop, where it counts as arithmetic."""
    return moved / _BYTES_PER_CYCLE[_level(device, working_set)]


def _level(device: Device, working_set: float) -> int:
    return sum(working_set > capacity for capacity in (device.l1_bytes, device.l2_bytes, _L3_BYTES))


def check_scratch(device: Device, held: int) -> None:
    if held > 16 * device.l2_bytes:
        raise InvalidHint(f"its tiles take {held} B; {device.name} has {device.l2_bytes} B of cache per core")


def seconds(device: Device, work: Work, tasks: int, parallel: bool, exposed: float = 1) -> float:
    counts: list[Any] = [*work.tolist(), tasks, parallel, exposed]
    return CpuCosts.of(device).estimate(LoopNest(*counts))


def thread_choices(device: Device) -> Iterable[bool]:
    return (False, True) if device.threads > 1 else (False,)
