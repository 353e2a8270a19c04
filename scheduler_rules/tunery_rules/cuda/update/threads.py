"""A thread for each point of some of an update's loops."""

import contextlib
from collections.abc import Iterator, Sequence

from tunery_core.ir import accesses, constant, dtype_of, scalars
from tunery_core.nodes import Expr, Stmt
from tunery_rules.analysis.polynomials import term_of
from tunery_rules.analysis.updates.loops import clipped
from tunery_rules.analysis.updates.update import Update
from tunery_rules.writing.code import Code, product, unravel


def extent_of(loop: Stmt) -> Expr:
    return clipped(loop.extent)


def fits_32_bits(update: Update, extents: Sequence[Expr]) -> bool:
    """Does their product? The size of any buffer does."""
    if all(constant(extent) is not None for extent in extents):
        return term_of(product([x.astype("int64") for x in extents])).scale < 2**31 - 1024
    count = term_of(product([x.astype("int64") for x in extents]))
    sizes = (
        term_of(product([x.astype("int64") for x in use.buffer.shape])) for use in accesses(update.guarded)
    )
    alone = count.scale == 1 and count.factors.total() == 1
    return alone or any(not count.factors - size.factors and count.scale <= size.scale for size in sizes)


@contextlib.contextmanager
def each_point(code: Code, update: Update, extents: Sequence[Expr], threads: int) -> Iterator[list[Expr]]:
    """Neighbouring threads take neighbouring points of the last extent."""
    dtype = "int32" if fits_32_bits(update, extents) else "int64"
    wide = [extent.astype(dtype) for extent in extents]
    count = code.simplify(product(wide).astype(dtype))
    block = code.bind("blockIdx.x", ((count - 1) // threads + 1).astype("int32")).astype(dtype)
    number = block * threads + code.bind("threadIdx.x", threads).astype(dtype)
    with code.when(number < count):
        places = zip(unravel(number, wide), extents, strict=True)
        yield [
            code.named("place", at if dtype_of(at) == "int32" else at.astype("int32"), n) for at, n in places
        ]


def in_memory_order(update: Update, loops: Sequence[Stmt]) -> list[Stmt]:
    """The columns come last. Without any, the script's order stays, unless the stores say otherwise."""
    if update.columns is not None:
        return sorted(loops, key=update.columns.same_as)
    last = {var for use in accesses(update.guarded) if use.indices for var in scalars(use.indices[-1])}
    return sorted(loops, key=lambda loop: loop.loop_var in last)
