"""Keeps LLVM's loop vectorizer from the indices that it gets wrong.

It may take `a[row, i % 16]` for a run of neighbours, and read on past the point where `i % 16` starts again.
Whether it does depends on how `row` is spelled.

A prefetch keeps such a loop scalar. That is written into the TIR, so that it also reaches the reference and a
model that stock TVM builds.
"""

from tvm import ir, sym, tirx

from tunery_core.ir import accesses, find, rewrite, scalars
from tunery_core.nodes import Expr, PrimFunc, Stmt

_MASKS = (tirx.FloorMod, tirx.BitwiseAnd)


def with_wrapping_loops_scalar(func: PrimFunc) -> PrimFunc:
    """Returns `func` itself if no index wraps around at a power of two within an innermost scalar loop."""

    def kept_scalar(loop: Stmt) -> Stmt:
        if not _has_wrapping_index(loop):
            return loop
        # LLVM vectorizes no loop that holds a prefetch, and TVM has no way to ask for that.
        buffer = next(param for param in func.params if tirx.is_buffer_var(param))
        first = tirx.address_of(tirx.BufferLoad(buffer, [0] * len(buffer.shape)))
        body = tirx.SeqStmt(
            [tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", first, 0, 3, 1)), loop.body]
        )
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, None, loop.annotations)

    body = rewrite(func.body, tirx.For, kept_scalar)
    return func if body.same_as(func.body) else func.with_body(body)


def _has_wrapping_index(loop: Stmt) -> bool:
    if loop.kind != tirx.ForKind.SERIAL or find(loop.body, tirx.For) or not find(loop.body, _MASKS):
        return False
    masks = (mask for access in accesses(loop.body) for mask in find(list(access.indices), _MASKS))
    return any(_wraps(mask, loop) for mask in masks)


def _wraps(mask: Expr, loop: Stmt) -> bool:
    if loop.loop_var not in set(scalars(mask)):
        return False
    if isinstance(mask, tirx.BitwiseAnd):
        return True
    if not isinstance(mask.b, tirx.IntImm) or mask.b.value.bit_count() != 1:
        return False
    analyzer = sym.Analyzer()
    analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent))
    return loop.loop_var in set(scalars(analyzer.simplify(mask.a // mask.b)))
