"""A function's groups on a CPU: each product or window with what folds into it, and the runs between them."""

from collections.abc import Sequence
from dataclasses import replace

from tunery_core.devices import Device
from tunery_core.ir import with_root
from tunery_core.nodes import PrimFunc, Stmt
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.gated import gated_products
from tunery_rules.analysis.operation import Operation, remembered
from tunery_rules.analysis.quantized import Quantized, quantized_products
from tunery_rules.cpu.packing import Packer, with_packers
from tunery_rules.cpu.streaming import default_tiling, schedule_blocks
from tunery_rules.cpu.tiled.planes import window_of
from tunery_rules.cpu.tiled.product import Tiled, tiled_of, tiled_pair
from tunery_rules.hints import NotApplicable, require_normal_form
from tunery_rules.writing.code import joined


@remembered
def anchors_of(analysis: Analysis) -> list[Tiled]:
    found = (tiled_of(analysis, block) for block in analysis.blocks if block.reduced)
    anchors = {tiled.block: tiled for tiled in found if tiled and (tiled.m or window_of(tiled))}
    paired: set[Operation] = set()
    for gated in gated_products(analysis):
        first, second = anchors.get(gated.first), anchors.get(gated.second)
        if first and second and not (window_of(first) or window_of(second)):
            del anchors[gated.first]
            anchors[gated.second] = tiled_pair(gated, first, second)
            paired.update(gated.epilogue)
    # A third product whose epilogue runs into a gated one's stores its sums instead.
    return [
        t if t.second or paired.isdisjoint(t.epilogue) else replace(t, epilogue={}) for t in anchors.values()
    ]


def groups_of(analysis: Analysis) -> list[Analysis]:
    # A block that follows one product and leads to another goes with the first.
    owners = {block: anchor for anchor in reversed(_anchors(analysis)) for block in anchor.blocks}
    runs: list[list[Operation]] = [[]]
    for block in analysis.blocks:
        if block not in owners:
            runs[-1].append(block)
        elif _last_sum(anchor := owners[block]) is block:
            runs += [[own for own in anchor.blocks if owners[own] is anchor], []]
    return [analysis.part(run) for run in runs if run]


def _anchors(analysis: Analysis) -> list[Tiled | Quantized]:
    """In the order in which they run. Quantised sums are faster apart than as a gated product."""
    found = quantized_products(analysis)
    apart = (t for t in anchors_of(analysis) if not all(own.blocks[0] in found for own in t.sums))
    tiled = {_last_sum(anchor): anchor for anchor in apart}
    paired = {block for anchor in tiled.values() if anchor.second for block in anchor.blocks}
    quantized = [own for own in found.values() if paired.isdisjoint(own.blocks)]
    taken = {block for own in quantized for block in (own.block, own.inner)}
    anchors: list[Tiled | Quantized] = [
        *quantized,
        *(anchor for block, anchor in tiled.items() if block not in taken),
    ]
    return sorted(anchors, key=lambda anchor: analysis.position[_last_sum(anchor)])


def _last_sum(anchor: Tiled | Quantized) -> Operation:
    return anchor.sums[-1].blocks[0] if isinstance(anchor, Tiled) else anchor.block


def are_twins(one: Analysis, other: Analysis) -> bool:
    """Products of one shape that are cut alike find each other's results in the same core's cache."""
    ours, theirs = ([(t.extents, t.b_step, len(t.sums)) for t in anchors_of(group)] for group in (one, other))
    return bool(ours) and ours == theirs


def only_anchor(analysis: Analysis) -> Tiled | None:
    """Raises NotApplicable for a function of several groups."""
    require_normal_form(analysis)
    anchors = anchors_of(analysis)
    if anchors and len(anchors[0].blocks) < len(analysis.blocks):
        raise NotApplicable("it takes one group at a time")
    return next(iter(anchors), None)


def assembled(
    analysis: Analysis, device: Device, found: Tiled | Quantized, loops: Stmt, packers: Sequence[Packer] = ()
) -> PrimFunc:
    """After the producers that a hint leaves to loops of their own."""
    func = with_packers(analysis.func, packers, loops) if packers else with_root(analysis.func, [loops])
    if apart := [block for block in analysis.blocks if block not in found.blocks]:
        before = analysis.part(apart)
        schedule_blocks(sch := before.normal_form(), before, device, apart, default_tiling(device, apart))
        func = joined(analysis.func, [sch.mod["main"], func])
    return func
