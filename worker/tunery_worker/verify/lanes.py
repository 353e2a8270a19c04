"""Lays a reduction's totals out so that the reference fills its vectors, as with a convolution's channels.

The reference works on neighbouring totals side by side. Which totals those are changes no arithmetic.
"""

import math

from tvm import tirx
from tvm.s_tir import Schedule, ScheduleError

from tunery_core.ir import top_level
from tunery_rules.analysis.access import Access, Iterator, size
from tunery_rules.analysis.function import Analysis, graph_of
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.reading import operation_of

_LANES = 16
# In steps of a full vector: the ragged end of a row, and a vector whose lanes are loaded one by one.
_RAGGED, _GATHERED = 2.5, 4
_LEAST_GAIN = 1.25
# With so many terms to a total, or uses of an element, a copy in another order costs little.
_REUSE = 16


def with_full_lanes(analysis: Analysis) -> Analysis:
    """`analysis` itself, unless some reduction has a better axis than its last."""
    if analysis.no_normal_form:
        return analysis
    sch, changed = Schedule(analysis.func), False
    blocks = [operation_of(nest, analysis.sizes) for nest in top_level(analysis.func)]
    read = {load.source for block in blocks for load in block.loads}
    for block in blocks:
        if (axis := _better_axis(block)) is None or (analysis.is_output(block) and block.written & read):
            continue
        indices = [tirx.Var(f"i{number}", "int32") for number in range(len(block.stores[0].shape))]
        moved = tirx.IndexMap(indices, [*indices[:axis], *indices[axis + 1 :], indices[axis]], None)
        try:
            handle = sch.get_sblock(block.name)
            if analysis.is_output(block):
                sch.cache_write(handle, 0, "global")
            sch.transform_layout(handle, ("write", 0), moved)
        except ScheduleError:
            return analysis
        changed = True
    return graph_of(sch.mod["main"], analysis.sizes) if changed else analysis


def _better_axis(block: Operation) -> int | None:
    """Of the totals' buffer. The block must start and write every one of them."""
    if block.irregular is not None or len(block.writes) != 1 or size(block.reduced) < _REUSE:
        return None
    (write,), (store,) = block.writes, block.stores
    axes = store.plain_axes()
    if write.start is None or write.guards or any(axis.symbolic for axis in block.iterators):
        return None
    if not axes or axes.keys() != set(block.spatial) or size(block.spatial) != math.prod(store.shape):
        return None
    best, last = min(axes, key=lambda axis: _steps(block, axis)), max(axes, key=axes.__getitem__)
    return (
        axes[best]
        if _is_direct(block, best) and _LEAST_GAIN * _steps(block, best) < _steps(block, last)
        else None
    )


def _steps(block: Operation, along: Iterator) -> float:
    """For each term, if the lanes run `along` this iterator."""
    vectors = along.extent // _LANES + _RAGGED * bool(along.extent % _LANES)
    return vectors / along.extent * (1 if _is_direct(block, along) else _GATHERED)


def _is_direct(block: Operation, along: Iterator) -> bool:
    return along not in block.conditioned and all(
        _is_loaded_whole(block, read, along) for read in block.reads
    )


def _is_loaded_whole(block: Operation, read: Access, along: Iterator) -> bool:
    """Does one load fill the lanes, if need be from a transposed copy?"""
    using = [index for index in read.indices if along in index.iterators]
    if not using:
        return True
    if len(using) > 1 or using[0].kind not in ("plain", "shifted", "window"):
        return False
    alone = sum(other.buffer == read.buffer for other in block.reads) == 1
    is_transposed = using[0].kind == "plain" and alone and block.count >= _REUSE * math.prod(read.shape)
    return read.step(along) == 1 or is_transposed
