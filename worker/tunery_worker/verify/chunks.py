"""Cuts a long reduction with few results into chunks, so that a GPU's reference has a thread for each."""

import math
from collections.abc import Sequence

from tvm import tirx

from tunery_core.ir import (
    dtype_of,
    intermediates,
    loads,
    replaced,
    sequence,
    substitute,
    top_level,
    with_root,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_rules.analysis.access import size
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.reading import operation_of
from tunery_rules.analysis.reducers import Reducer, reducer_of
from tunery_rules.writing.code import ceil_div, product, unravel

# What a buffer's name gains for its partial results.
CHUNKS = "_chunks"
_LONG = 4096
# With this many terms to each result or fewer, the results alone keep a card busy for about as long.
_TERMS_PER_RESULT = 16


def with_chunked_reductions(analysis: Analysis) -> tuple[PrimFunc, dict[str, int]]:
    """With the length of a chunk, by the name of each buffer of partial results."""
    if analysis.no_normal_form:
        return analysis.func, {}
    nests, lengths = [], dict[Var, int]()
    for nest in top_level(analysis.func):
        operation = operation_of(nest, analysis.sizes)
        reducer, terms = reducer_of(operation), size(operation.reduced)
        if reducer is None or terms <= max(_LONG, _TERMS_PER_RESULT * size(operation.spatial)):
            nests.append(nest)
            continue
        length = 1 << math.isqrt(terms).bit_length()
        partials, both = _chunked(operation, reducer, length)
        nests += both
        lengths |= dict.fromkeys(partials, length)
    if not lengths:
        return analysis.func, {}
    func = with_root(analysis.func, nests, [*intermediates(analysis.func), *lengths])
    return func, {buffer.name: length for buffer, length in lengths.items()}


def _chunked(operation: Operation, reducer: Reducer, length: int) -> tuple[list[Var], list[Stmt]]:
    """Each chunk by the script's own formula, and then the chunks in their order."""
    writes, extents = operation.writes, [axis.declared.astype("int64") for axis in operation.reduced]
    chunk, step = tirx.Var("chunk", "int32"), tirx.Var("step", "int32")
    terms, first = product(extents), chunk.astype("int64") * length
    count, rows = ceil_div(terms, length).astype("int32"), [(a.var, a.declared) for a in operation.spatial]
    shape, place = [*(extent for _, extent in rows), count], [*(var for var, _ in rows), chunk]
    partials = [tirx.decl_buffer(shape, dtype_of(w.buffer), w.buffer.name + CHUNKS) for w in writes]
    parts = [tirx.BufferLoad(partial, place) for partial in partials]
    totals = [tirx.BufferLoad(write.buffer, write.indices) for write in writes]

    places = [place.astype("int32") for place in unravel(first + step, extents)]
    values = substitute(
        [w.value for w in writes], dict(zip((a.var for a in operation.reduced), places, strict=True))
    )
    for total, part in zip(totals, parts, strict=True):
        values = replaced(values, total, part)
    inside = tirx.IfThenElse(first + step < terms, _assigned(parts, values), None)
    by_chunk = sequence([_assigned(parts, reducer.identities), _looped([(step, length)], inside)])

    merged = reducer.merge(*([_mergeable(load) for load in side] for side in (totals, parts)))
    starts = _assigned(totals, [start.value for start in operation.starts()])
    merging = sequence([starts, _looped([(chunk, count)], _assigned(totals, merged))])
    return partials, [_looped([*rows, (chunk, count)], by_chunk), _looped(rows, merging)]


def _mergeable(load: Expr) -> Expr:
    return load.astype("int32") if dtype_of(load) == "bool" else load


def _assigned(targets: list[Expr], values: Sequence[Expr]) -> Stmt:
    """All at once. A value that reads no other target is stored directly, which shows a sum for one."""
    before, stores = [], []
    for target, value in zip(targets, values, strict=True):
        value = value.astype(dtype_of(target))
        if {load.source for load in loads(value)} & {t.source for t in targets} - {target.source}:
            before.append(tirx.Bind(tirx.Var("next", dtype_of(target)), value))
            value = before[-1].var
        stores.append(tirx.BufferStore(target.source, value, target.indices))
    return sequence([*before, *stores])


def _looped(axes: Sequence[tuple[Var, Expr | int]], body: Stmt) -> Stmt:
    """Over variables of its own, since two nests can't share one."""
    for var, extent in reversed(axes):
        own = tirx.Var(var.name, "int32")
        body = tirx.For(own, 0, extent, tirx.ForKind.SERIAL, substitute(body, {var: own}))
    return body
