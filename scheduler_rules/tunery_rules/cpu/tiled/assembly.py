"""Puts written loops in the place of their blocks, and schedules the function's other blocks around them."""

from collections.abc import Mapping, Sequence

from tvm import ir, s_tir, tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import Stmt, find, loads, sequence, top_level
from tunery_rules.analysis.block import Block
from tunery_rules.analysis.function import Analysis
from tunery_rules.cpu.streaming import default_tiling, schedule_blocks
from tunery_rules.cpu.streaming_cost import estimate_blocks
from tunery_rules.cpu.tiled.product import Product


def rest_seconds(analysis: Analysis, device: Device, products: Sequence[Product], inline_exp: bool) -> float:
    rest = _rest(analysis, products)
    return estimate_blocks(analysis, device, rest, default_tiling(device, rest), inline_exp)


def assembled(analysis: Analysis, device: Device, written: Mapping[Product, Stmt]) -> Schedule:
    sch, rest = analysis.normal_form(), _rest(analysis, list(written))
    schedule_blocks(sch, analysis, device, rest, default_tiling(device, rest))
    func = sch.mod["main"]
    instead: dict[str, list[Stmt]] = {block.name: [] for found in written for block in found.blocks[1:]}
    instead |= {found.blocks[0].name: [loops] for found, loops in written.items()}
    parts: list[Stmt] = []
    for stmt in top_level(func):
        parts += instead.get(str(find(stmt, s_tir.SBlock)[0].name_hint), [stmt])
    used = {load.source for load in loads(parts)} | {store.buffer for store in find(parts, tirx.BufferStore)}
    allocated = [buffer for buffer in func.body.block.alloc_buffers if buffer in used]
    root = s_tir.SBlock([], [], [], "root", sequence(parts), alloc_buffers=allocated)
    func = func.with_body(s_tir.SBlockRealize([], True, root))
    return Schedule(ir.IRModule({"main": func}), enable_check=False)


def _rest(analysis: Analysis, products: Sequence[Product]) -> list[Block]:
    return [block for block in analysis.blocks if not any(block in found.blocks for found in products)]
