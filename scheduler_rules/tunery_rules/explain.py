"""An analysis and a plan as plain data, for `tunery explain`."""

from tunery_core.devices import Device
from tunery_core.plans import Explanation
from tunery_core.traffic import touched_bytes
from tunery_core.wire import Json
from tunery_rules.analysis.access import Access, Iterator
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.patterns import kind_of, pattern_of
from tunery_rules.analysis.reducers import reducer_of
from tunery_rules.planning import plan

_HINTS_SHOWN, _GROUP_HINTS_SHOWN = 20, 4


def explain(key: str, analysis: Analysis, device: Device, pack: bool = False) -> Explanation:
    planned = plan(analysis, device, pack=pack)
    groups = [g.model_copy(update={"candidates": g.candidates[:_GROUP_HINTS_SHOWN]}) for g in planned.groups]
    shown = {"not_applicable": planned.not_applicable, "hints": planned.candidates[:_HINTS_SHOWN]}
    return describe(key, analysis, device).model_copy(update={**shown, "groups": groups})


def describe(key: str, analysis: Analysis, device: Device) -> Explanation:
    """The analysis alone, which takes far less time than a plan."""
    return Explanation(
        workload=key,
        device=device.name,
        pattern=analysis.pattern,
        flops=analysis.flops,
        bytes=touched_bytes(analysis.func, analysis.sizes),
        no_normal_form=analysis.no_normal_form,
        blocks=[_block(analysis, block, device) for block in analysis.blocks],
        not_applicable={},
        hints=[],
    )


def _block(analysis: Analysis, block: Operation, device: Device) -> Json:
    reducer = reducer_of(block)
    # Does a consumer read the reduced value with fewer iterators than it has itself?
    consumers = analysis.consumers(block)
    broadcast = any(len(read.strides) < len(c.iterators) for c in consumers for read in c.reads_of(block))
    return {
        "name": block.name,
        "kind": kind_of(block),
        "pattern": pattern_of(block),
        "signature": "".join(iterator.kind for iterator in block.iterators),
        "extents": [iterator.extent for iterator in block.iterators],
        "symbolic": [iterator.symbolic for iterator in block.iterators],
        "reducer": reducer.name if reducer else "other" if block.reduced else None,
        "dominant_read": block.dominant.buffer if block.dominant else None,
        "contiguous_loop": _position(block.contiguous),
        "broadcast_epilogue": bool(block.reduced) and broadcast,
        "reads": [_access(read, device) for read in block.reads],
        "writes": [_access(write, device) for write in block.stores],
    }


def _access(access: Access, device: Device) -> Json:
    return {
        "buffer": access.buffer,
        "dtype": access.dtype,
        "shape": list(access.shape),
        "indices": [{"kind": index.kind, "loop": _position(index.driver)} for index in access.indices],
        "widest_vector": access.widest_vector(device.vector_bytes),
    }


def _position(iterator: Iterator | None) -> int | None:
    return iterator.position if iterator else None
