"""The hints of the attention rule: which are proposed, whether one fits, and what it takes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from tvm import ir, tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import call_name, find, itemsize, rewritten, scalars, with_root
from tunery_core.nodes import Stmt
from tunery_rules.analysis.attention import Attention
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import instructions
from tunery_rules.cpu import machine
from tunery_rules.cpu.attention import along_keys, along_queries
from tunery_rules.cpu.attention.task import AttentionHint
from tunery_rules.cpu.hints import even_tile
from tunery_rules.cpu.machine import Work
from tunery_rules.hints import InvalidHint, Rule, schedule_of
from tunery_rules.passes.inline_exp import inline_exp
from tunery_rules.writing.attention import mean_tiles, only_attention

# For one vector of scores.
_SOFTMAX_CYCLES = 11
_MOST_DECODED = 16


def propose(analysis: Analysis, device: Device) -> Iterator[AttentionHint]:
    _, rows, keys, depth, width = only_attention(analysis).extents
    lanes, threads, registers = (
        machine.lanes(device, "float32"),
        machine.thread_choices(device),
        device.vector_registers,
    )
    vector = min(lanes, 1 << (rows - 1).bit_length())
    for count in range(1, min(4, math.ceil(rows / vector)) + 1):
        high, wide = min((registers - count - 1) // count, 8), count * vector
        if high >= 4:
            heights = {even_tile(rows, wide, most) for most in (96, 192, 384, 768)}
            lengths = {even_tile(keys, high, most) for most in (64, 128, 256)}
            fixed: dict[str, Any] = {"step": [(high, wide)], "vectorize": [vector], "parallel": threads}
            yield from AttentionHint.each(block=itertools.product(heights, lengths), **fixed)
    if rows <= 2 * _MOST_DECODED and (vector := math.gcd(lanes, depth, width)) > 1:
        block = even_tile(rows, 1, _MOST_DECODED)
        high = max(count for count in range(1, registers // 3 + 1) if block % count == 0)
        most = min((registers - 1) // (high + 1), width // vector, 8)
        yield from AttentionHint.each(
            along=["keys"],
            block=[(block, length) for length in (16, 32, 64, 128) if length < 2 * keys or length == 16],
            step={(high, count * vector) for count in (most, 1 << most.bit_length() - 1)},
            vectorize=[vector],
            prefetch=(False, True),
            parallel=threads,
        )


def estimate(analysis: Analysis, device: Device, hint: AttentionHint) -> float:
    attention = only_attention(analysis)
    batches, rows, _, depth, width = attention.extents
    (high, wide), vector = hint.step, hint.vectorize
    units = (wide, high) if hint.along == "queries" else (high, vector)
    if any(block % unit for block, unit in zip(hint.block, units, strict=True)) or wide % vector:
        raise InvalidHint(f"block must be a multiple of {list(units)}, and a step hold whole vectors")
    if hint.along == "keys" and (depth % vector or width % vector):
        raise InvalidHint(
            f"along keys, the heads' widths must be multiples of vectorize; they are {depth} and {width}"
        )
    vectors = math.ceil(wide / min(vector, machine.lanes(device, "float32")))
    needed = max(high * vectors + vectors + 1, vector * (hint.along == "keys"))
    if needed > device.vector_registers:
        raise InvalidHint(f"needs {needed} vector registers; {device.name} has {device.vector_registers}")
    machine.check_scratch(device, 4 * (sum(hint.block) * (depth + width) + hint.block[1] * max(hint.step)))
    machine.check_scratch(device, 4 * math.prod(hint.block) * (hint.along == "keys"))
    work = (_along_queries if hint.along == "queries" else _along_keys)(attention, device, hint)
    tasks = batches * math.ceil(rows / hint.block[0])
    # A long tile's prefetches come in bursts, during which the core waits.
    exposed = min(1, hint.block[1] / 96) if hint.prefetch else 1
    return machine.seconds(device, tasks * work, tasks, hint.parallel, exposed)


def _tile_cycles(rows: int, vectors: int) -> float:
    """For one element of the sum."""
    busy = max(rows * vectors, machine.CHAINS) / machine.VECTOR_OPERATIONS_PER_CYCLE
    return max(busy, (rows + vectors) / 2) + 0.1 * (rows + vectors)


def _softmax_cycles(attention: Attention) -> float:
    return _SOFTMAX_CYCLES + instructions([attention.mask.within])


def _fetched(attention: Attention, device: Device, keys: float) -> Work:
    batches, rows, whole, depth, width = attention.extents
    row_bytes = (depth + width) * itemsize(attention.k)
    return machine.traffic(device, keys * row_bytes, whole * row_bytes * (batches if rows <= 96 else 2))


def _along_queries(attention: Attention, device: Device, hint: AttentionHint) -> Work:
    (high, wide), (_, rows, keys, depth, width) = hint.step, attention.extents
    vectors, tasks = wide // hint.vectorize, math.ceil(rows / hint.block[0])
    panels, tiles = math.ceil(rows / wide) / tasks, mean_tiles(attention, (wide, hint.block[1]))
    seen = min(keys, high * mean_tiles(attention, (wide, high)))
    packed = min(keys, hint.block[1] * mean_tiles(attention, hint.block))
    columns = width // high * _tile_cycles(high, vectors) + bool(width % high) * _tile_cycles(
        width % high, vectors
    )
    each = (depth * _tile_cycles(high, vectors) + 10 + high * vectors) / high + columns
    # The scores and the values pass through the first cache together.
    each *= 1 + 0.04 * (4 * hint.block[1] * (wide + width) > device.l1_bytes)
    work = panels * seen * (each + vectors * _softmax_cycles(attention)) * machine.ARITHMETIC
    work += panels * tiles * (150 + width * (20 / high + 1.5 * vectors)) * machine.OVERHEAD
    work += (2 * packed + 5 * panels * wide) * (depth + width) / hint.vectorize * machine.PACKING
    held = 4 * sum(hint.block) * (depth + width)
    work += 0.2 * machine.traffic(device, 4 * panels * tiles * wide * (depth + 2 * width), 1.5 * held)
    return work + _fetched(attention, device, packed)


def _along_keys(attention: Attention, device: Device, hint: AttentionHint) -> Work:
    (high, wide), (rows, length), (_, _, keys, depth, width) = hint.step, hint.block, attention.extents
    tiles, vector = mean_tiles(attention, hint.block), hint.vectorize
    seen, across = min(keys, tiles * length), math.ceil(width / wide)
    each = rows * (0.6 * depth + 3 * vector + _softmax_cycles(attention)) / vector
    each += rows / high * across * _tile_cycles(high, wide // vector)
    each *= 1 + 0.15 * (length * width * itemsize(attention.v) > device.l1_bytes // 2)
    work = seen * each * machine.ARITHMETIC + tiles * rows * (60 + 2 * width / vector) * machine.OVERHEAD
    return work + _fetched(attention, device, seen)


def schedule(analysis: Analysis, device: Device, hint: AttentionHint) -> Schedule:
    recipe = along_queries if hint.along == "queries" else along_keys
    body = recipe.write(only_attention(analysis), hint)
    return schedule_of(
        rewritten(inline_exp(with_root(analysis.func, [body])), tirx.For, _in_lanes_if_guarded)
    )


def _in_lanes_if_guarded(loop: Stmt) -> Stmt:
    """TVM takes a guarded load out of the vector lane by lane, where a named vector would be undefined."""
    tests = [call.args[0] for call in find(loop.body, ir.Call) if call_name(call) == "if_then_else"]
    if loop.kind != tirx.ForKind.VECTORIZED or loop.loop_var not in set(scalars(tests)):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


RULE = Rule("cpu_attention", "cpu", AttentionHint, propose, estimate, schedule)
