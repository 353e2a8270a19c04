"""Leaves out the stores to a scratch array at a negative constant, which nothing can read back.

Their author meant to give that array its first values. It gets zeros, so that what it holds is defined.
"""

from tvm import s_tir, tirx

from tunery_core.ir import accesses, constant, dtype_of, find, rewritten, sequence, statements
from tunery_core.nodes import PrimFunc, Stmt, Var


def without_lost_stores(func: PrimFunc) -> PrimFunc:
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

    def allocated(allocation: Stmt) -> Stmt:
        return (
            sequence([allocation, _zeroed(allocation.buffer)]) if allocation.buffer in early else allocation
        )

    def entered(block: Stmt) -> Stmt:
        if block.init is not None or early.isdisjoint(block.alloc_buffers):
            return block
        body = sequence([*(_zeroed(buffer) for buffer in block.alloc_buffers if buffer in early), block.body])
        rest = None, block.alloc_buffers, block.match_buffers
        return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, body, *rest)

    func = rewritten(rewritten(func, tirx.BufferStore, kept), tirx.AllocBuffer, allocated)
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
