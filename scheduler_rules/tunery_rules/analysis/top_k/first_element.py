"""Respells a pass that starts from the row's first element as one over the whole row."""

from dataclasses import replace

from tvm import ir, sym, tirx

from tunery_core.ir import (
    dtype_of,
    find,
    is_constant,
    loads,
    relocated,
    rewrite,
    same,
    scalars,
    sequence,
    serial,
    sources,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.rows import Rows, analyzer_of, steps_of
from tunery_rules.analysis.scan import extreme


def with_whole_passes(rows: Rows, greatest: bool) -> Rows:
    """It does just the same. `greatest` only chooses a starting value that is overwritten at once."""
    analyzer = analyzer_of(rows.func)

    def respelled(parts: Stmt) -> Stmt:
        done: list[Stmt] = []
        for part in steps_of(parts):
            starts: list[Stmt] = []
            if isinstance(part, tirx.For) and _skips_one(part) and analyzer.can_prove(part.extent >= 0):
                while done and isinstance(done[-1], tirx.BufferStore) and done[-1].buffer in stored_in(part):
                    starts.insert(0, done.pop())
            done += _whole(starts, part, greatest, analyzer) if starts else [part]
        return sequence(done)

    return replace(rows, body=rewrite(rows.body, tirx.SeqStmt, respelled))


def _skips_one(loop: Stmt) -> bool:
    return any(same(index, loop.loop_var + 1) for load in loads(loop.body) for index in load.indices)


def _whole(starts: list[Stmt], loop: Stmt, greatest: bool, analyzer: sym.Analyzer) -> list[Stmt]:
    var = tirx.Var("position", loop.loop_var.ty)
    zero = tirx.const(0, dtype_of(var))
    if not sources(starts).isdisjoint(stored_in(starts)):
        return [*starts, loop]
    body = rewrite(loop.body, tirx.Add, lambda x: var if same(x, loop.loop_var + 1) else x)
    body = substitute(body, {loop.loop_var: var - 1})
    keys = [load for load in loads(body) if var in set(scalars(load))]

    def moving(buffer: Var, indices: list[Expr]) -> tuple[Var, list[Expr]]:
        found = (key for key in keys if same(substitute(key, {var: zero}), buffer[*indices]))
        return buffer, next((list(key.indices) for key in found), indices)

    first, idle = [], []
    for store in starts:
        dtype, is_key = dtype_of(store.buffer), bool(find(store.value, ir.TensorLoad))
        value = var.astype(dtype) if is_constant(store.value, 0) else relocated(store.value, moving)
        first.append(tirx.BufferStore(store.buffer, value, store.indices))
        start = extreme(dtype, not greatest) if is_key and dtype != "bool" else store.value
        idle.append(tirx.BufferStore(store.buffer, start, store.indices))
    branch = tirx.IfThenElse(tirx.EQ(var, zero), sequence(first), body)
    return [*idle, serial(var, analyzer.simplify(loop.extent + 1), branch)]
