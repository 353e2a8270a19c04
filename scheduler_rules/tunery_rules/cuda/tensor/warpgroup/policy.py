"""What a `wgmma` kernel does, and the registers that it takes, counted from its tiles alone."""

import math

from tunery_core.devices import Device, Gpu
from tunery_core.gpus import PROMOTION_INTERVAL
from tunery_rules.cuda import cost
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.staging import CopyCost
from tunery_rules.cuda.tensor.grid import grid_seconds, plain_copy_cost
from tunery_rules.cuda.tensor.hints import WgmmaHint
from tunery_rules.cuda.tensor.warpgroup.tiling import GROUP, ROWS, GroupTiling, tiling_of
from tunery_rules.cuda.tensor.warpgroup.turned import turned_cost
from tunery_rules.hints import InvalidHint
from tunery_rules.writing.code import WARP

FILES = 4
PRODUCER_REGISTERS = 40
# Beside its sums, the least that a thread needs.
OTHER_REGISTERS = 32
_MOST = 248
# Beside its sums, what a thread may need for any epilogue, and what it keeps for the next tile.
_COMFORTABLE = 64


def estimate(stage: Stage, device: Device, hint: WgmmaHint) -> float:
    tiling, points = tiling_of(stage, device, hint), math.prod(hint.block)
    hint, copies, (registers, resident) = tiling.hint, _copy_costs(tiling), occupancy(tiling, device)
    # Every instruction reads both of its operands from shared memory.
    near_bytes = points / ROWS / hint.warpgroup[1] * (ROWS + hint.warpgroup[1]) * hint.rstep * tiling.itemsize
    near_bytes += sum(
        2 * tile.rows * tile.width * tiling.itemsize for tile in tiling.tiles if not tile.is_async
    )
    instructions = 16 + sum(copy.instructions for copy in copies)
    # Each partial sum is added once for every interval.
    instructions += tiling.promotes * tiling.sums * hint.rstep / PROMOTION_INTERVAL
    # A block waits for its first stage, and a tensor map must be fetched before that.
    starting = 1.5 + 0.5 * hint.use_tma
    return grid_seconds(
        tiling,
        device,
        copies,
        instruction="wgmma",
        tma=hint.use_tma,
        registers=registers,
        resident=resident,
        flops=2 * points * hint.rstep,
        near_bytes=near_bytes,
        instructions=tiling.threads * instructions,
        dependent=2 * instructions,
        # One warpgroup fills the gaps between another's instructions, unless a barrier holds both.
        barriers=int(not hint.use_tma or tiling.groups == 1),
        lead=min(tile.stages for tile in tiling.tiles) - (1.5 if hint.use_tma else 2),
        epilogue_instructions=4 * points + tiling.outputs * (stage.following + 4 / tiling.out_lanes),
        epilogue_near_bytes=0,
        epilogue_l2_bytes=tiling.outputs * max(2, 8 / tiling.out_lanes),
        epilogue_barriers=0,
        round_trips=0 if hint.persistent else starting,
        first_round_trips=starting if hint.persistent else 0,
    )


def occupancy(tiling: GroupTiling, device: Device) -> tuple[int, int]:
    """A thread's registers, and the blocks on a multiprocessor. Raises InvalidHint."""
    gpu, copies, threads = device.card, _copy_costs(tiling), tiling.all_threads
    registers = OTHER_REGISTERS + tiling.held_sums + math.ceil(sum(copy.registers for copy in copies))
    resident = cost.residents(device, threads, registers, tiling.shared_bytes, dynamic=True)
    # Partial sums may take what the producer gives up.
    raised = tiling.promotes and raised_registers(tiling, gpu, 1)
    if registers > (most := raised or registers_each(gpu, threads // WARP)):
        raise InvalidHint(f"needs about {registers} registers a thread; with {threads} threads it has {most}")
    while resident > 1 and registers > registers_each(gpu, resident * threads // WARP):
        resident -= 1
    return registers, resident


def _copy_costs(tiling: GroupTiling) -> list[CopyCost]:
    if tiling.hint.use_tma:
        return [CopyCost(0, 0, tile.rows * tile.width * tiling.itemsize) for tile in tiling.tiles]
    return [(turned_cost if tile.turned else plain_copy_cost)(tiling, tile) for tile in tiling.tiles]


def registers_each(gpu: Gpu, warps: int) -> int:
    """For a thread, among so many warps. A multiprocessor has four files, and a warp's all lie in one."""
    return min(_MOST, gpu.registers_per_multiprocessor // FILES // WARP // math.ceil(warps / FILES) // 8 * 8)


def raised_registers(tiling: GroupTiling, gpu: Gpu, resident: int) -> int | None:
    """What those that multiply get if the producer is a whole warpgroup that gives up its own. None where
    that is not needed, gains nothing, or can't be assembled."""
    even = registers_each(gpu, resident * tiling.all_threads // WARP)
    at_launch = registers_each(gpu, resident * (tiling.groups + 1) * FILES)
    # The assembler fits each instruction into what a thread starts with, whatever it is given later.
    if at_launch < math.prod(tiling.shape[:2]) // GROUP + OTHER_REGISTERS:
        return None
    raised = min(_MOST, (at_launch * (tiling.groups + 1) - PRODUCER_REGISTERS) // tiling.groups // 8 * 8)
    return raised if tiling.hint.use_tma and even < min(raised, tiling.held_sums + _COMFORTABLE) else None
