"""Says where scratch arrays belong, and gives zeros to those that would be read before they are written."""

from tvm import s_tir, tirx

from tunery_core.bounds.data import DataFlow
from tunery_core.ir import (
    Access,
    accesses,
    constant,
    dtype_of,
    find,
    rewrite,
    rewritten,
    same,
    sequence,
    statements,
    top_level,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var


def with_arrays_in_blocks(func: PrimFunc) -> PrimFunc:
    """What a block's statements allocate, such as a variable that is assigned again, becomes its own.

    TVM would list those among the regions that the block takes from outside, which is ill-formed.
    """

    def owning(block: Stmt) -> Stmt:
        parts, listed = [block.init, block.body], {region.source for region in (*block.reads, *block.writes)}
        own = [*block.alloc_buffers, *(x.buffer for x in find(parts, tirx.AllocBuffer) if x.buffer in listed)]
        init, body = rewrite(parts, tirx.AllocBuffer, lambda x: tirx.Evaluate(0) if x.buffer in listed else x)
        return s_tir.SBlock(block.iter_vars, [], [], block.name_hint, body, init, own, block.match_buffers)

    return rewritten(func, s_tir.SBlock, owning)


def without_lost_stores(func: PrimFunc) -> PrimFunc:
    """Nothing can read back a store at a negative constant. It was meant to give its array a first value."""
    given = set(func.params)
    lost = [
        store
        for store in find(func.body, tirx.BufferStore)
        if store.buffer not in given and any((constant(index) or 0) < 0 for index in store.indices)
    ]
    if not lost:
        return func
    firsts = {store.buffer: store for store in reversed(lost)}
    early = {buffer for buffer, store in firsts.items() if not _begins_a_thread(func, store)}

    def kept(store: Stmt) -> Stmt:
        if not any(store.same_as(other) for other in lost):
            return store
        is_start = store.buffer not in early and store.same_as(firsts[store.buffer])
        return _zeroed(store.buffer) if is_start else tirx.Evaluate(0)

    return _starting_as_zeros(rewritten(func, tirx.BufferStore, kept), early)


def with_defined_scratch(func: PrimFunc, flow: DataFlow) -> PrimFunc:
    """Of inner blocks' arrays, those that are read whether or not data has let anything write them."""
    own = {buffer for block in find(top_level(func), s_tir.SBlock) for buffer in block.alloc_buffers}
    found = [access for access in accesses(func.body) if access.buffer in own] if own else []

    def conditions(access: Access) -> list[Expr]:
        return [*access.guards, *(loop.var for loop in access.loops if flow.is_data(loop.extent))]

    def may_be_unset(buffer: Var) -> bool:
        uses = [access for access in found if access.buffer.same_as(buffer)]
        stores = [conditions(access) for access in uses if access.value is not None]
        needed = [c for c in (stores or [[]])[0] if flow.is_data(c) and all(_has(s, c) for s in stores)]
        return any(not _has(conditions(access), c) for access in uses for c in needed)

    unset = set(filter(may_be_unset, own))
    return _starting_as_zeros(func, unset) if unset else func


def _has(conditions: list[Expr], wanted: Expr) -> bool:
    return any(same(condition, wanted) for condition in conditions)


def _starting_as_zeros(func: PrimFunc, buffers: set[Var]) -> PrimFunc:
    def allocated(allocation: Stmt) -> Stmt:
        return (
            sequence([allocation, _zeroed(allocation.buffer)]) if allocation.buffer in buffers else allocation
        )

    def entered(block: Stmt) -> Stmt:
        if block.init is not None or buffers.isdisjoint(block.alloc_buffers):
            return block
        body = sequence(
            [*(_zeroed(buffer) for buffer in block.alloc_buffers if buffer in buffers), block.body]
        )
        rest = None, block.alloc_buffers, block.match_buffers
        return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, body, *rest)

    func = rewritten(func, tirx.AllocBuffer, allocated)
    return rewritten(rewritten(func, s_tir.SBlock, entered), tirx.SeqStmt, lambda s: sequence(statements(s)))


def _begins_a_thread(func: PrimFunc, store: Stmt) -> bool:
    """Is it each thread's first use of an array of its own?"""
    threads = {
        loop.loop_var for loop in find(func.body, tirx.For) if loop.kind == tirx.ForKind.THREAD_BINDING
    }
    first = next(access for access in accesses(func.body) if access.buffer.same_as(store.buffer))
    is_lost = first.value is not None and any((constant(index) or 0) < 0 for index in first.indices)
    return is_lost and store.buffer.scope() == "local" and all(loop.var in threads for loop in first.loops)


def _zeroed(buffer: Var) -> Stmt:
    places = [tirx.Var("place", extent.ty) for extent in buffer.shape]
    stmt = tirx.BufferStore(buffer, tirx.const(0, dtype_of(buffer)), places)
    for place, extent in reversed(list(zip(places, buffer.shape, strict=True))):
        stmt = tirx.For(place, tirx.const(0, dtype_of(extent)), extent, tirx.ForKind.SERIAL, stmt)
    return stmt
