"""Asks for a stream's memory ahead of its use.

The core's own prefetcher stops at each page, and rests while a row that is already in cache is worked on.
"""

from collections.abc import Collection

from tvm import tirx

from tunery_core.ir import accesses, itemsize, loads, rewritten, same, scalars, slope, substitute
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var

LINE_BYTES = 64


def prefetched(load: Expr, cache: int = 2) -> Stmt:
    """Into the cache of that level. Nothing is read, so the load may lie past its buffer's end."""
    address = tirx.address_of(load)
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 4 - cache, 1))


def prefetch_streams(func: PrimFunc, names: Collection[str], distance: int) -> PrimFunc:
    """Before each vector of the named parameters, for what lies `distance` elements further on."""
    streams = {param for param in func.params if param.name in names}

    def ahead(loop: Stmt) -> Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        wanted: list[Expr] = []
        for access in accesses(loop.body):
            if access.buffer in streams and _is_contiguous(list(access.indices), loop.loop_var):
                *outer, last = substitute(list(access.indices), {loop.loop_var: loop.min})
                line = LINE_BYTES // itemsize(access.buffer)
                for offset in range(distance, distance + loop.extent.value, line):
                    load = tirx.BufferLoad(access.buffer, [*outer, last + offset])
                    wanted += [load] * (not any(same(load, other) for other in wanted))
        return tirx.SeqStmt([*map(prefetched, wanted), loop]) if wanted else loop

    return rewritten(func, tirx.For, ahead)


def _is_contiguous(indices: list[Expr], lane: Var) -> bool:
    if not indices or loads(indices) or lane not in set(scalars(indices)):
        return False
    # A fused loop walks through several dimensions, by quotients and a remainder.
    return slope(indices[-1].a if isinstance(indices[-1], tirx.FloorMod) else indices[-1], lane) == 1
