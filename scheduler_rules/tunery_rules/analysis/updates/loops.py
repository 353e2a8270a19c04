"""Respells a nest of plain loops so that each axis of what it writes has a loop of its own, at the top."""

import math
from collections.abc import Sequence, Set

from tvm import ir, sym, tirx

from tunery_core.ir import (
    constant,
    dtype_of,
    find,
    is_constant,
    is_float,
    loads,
    rewrite,
    same,
    scalars,
    sequence,
    serial,
    sources,
    statements,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.loops import (
    defined_in,
    is_fixed,
    merged,
    outer_loops,
    with_inlined_names,
    within,
    without_spare_steps,
)
from tunery_rules.analysis.operation import distinct
from tunery_rules.analysis.polynomials import term_of, without_casts
from tunery_rules.analysis.updates.separation import is_independent, uses_of

_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)


def clipped(extent: Expr) -> Expr:
    """One that is worked out from a size may be negative."""
    return extent if term_of(extent).is_size else tirx.max(extent, 0)


def workspace(name: str, extents: Sequence[Expr], dtype: str) -> Var:
    """It may be larger than any of the function's buffers, so its offsets have 64 bits."""
    return tirx.decl_buffer([tirx.max(extent, 1).astype("int64") for extent in extents] or [1], dtype, name)


def allocated_in(stmt: Stmt) -> set[Var]:
    return {allocation.buffer for allocation in find(stmt, tirx.AllocBuffer)}


def reshaped(nest: Stmt) -> Stmt:
    """It computes the same, and each element in the same order. Its outer loops count from 0, in int32."""
    nest = with_inlined_names(rewrite(nest, tirx.SeqStmt, _with_named_scalars), _is_cheap)
    nest = rewrite(nest, (tirx.Add, tirx.Mul), _folded)
    local = defined_in(nest)
    nest = rewrite(nest, tirx.For, lambda loop: _from_zero(loop) if is_fixed(loop, local) else loop)
    nest = _with_simple_quotients(nest)
    while (changed := _hoisted(nest)) is not None:
        nest = changed
    for change in (merged, without_spare_steps, _split):
        while (changed := change(nest)) is not None:
            nest = changed
    return _with_simple_quotients(nest)


def _from_zero(loop: Stmt) -> Stmt:
    var = tirx.Var(loop.loop_var.name, "int32")
    value = loop.min + var.astype(dtype_of(loop.loop_var))
    return serial(var, loop.extent.astype("int32"), substitute(loop.body, {loop.loop_var: value}))


def _with_named_scalars(steps: Stmt) -> Stmt:
    """A variable that only straight-line code assigns becomes a name for each of its values."""
    parts = statements(steps)
    arrays = (part.buffer for part in parts if isinstance(part, tirx.AllocBuffer))
    cells = {array for array in arrays if constant(math.prod(array.shape)) == 1}
    cells -= {b for part in parts if not isinstance(part, tirx.BufferStore) for b in stored_in(part)}
    names: dict[Var, Var] = {}
    found = []
    for part in (rewrite(part, ir.TensorLoad, lambda x: names.get(x.source, x)) for part in parts):
        if isinstance(part, tirx.BufferStore) and part.buffer in cells:
            names[part.buffer] = tirx.Var(part.buffer.name, dtype_of(part.buffer))
            found.append(tirx.Bind(names[part.buffer], part.value))
        elif not (isinstance(part, tirx.AllocBuffer) and part.buffer in cells):
            found.append(part)
    return sequence(parts if cells & sources(found) else found)


def _folded(node: Expr) -> Expr:
    """A loop of one step leaves sums with 0."""
    if dtype_of(node) not in ("int32", "int64"):
        return node
    return node.a + node.b if isinstance(node, tirx.Add) else node.a * node.b


def _is_cheap(value: Expr) -> bool:
    return isinstance(value, ir.TensorLoad) or not is_float(dtype_of(value))


def _with_simple_quotients(nest: Stmt) -> Stmt:
    """TOPI's scatters work out a flat index, and divide it again."""
    analyzer, local = sym.Analyzer(), defined_in(nest)
    fixed = [loop for loop in find(nest, tirx.For) if is_fixed(loop, local)]
    for loop in fixed:
        analyzer.bind(loop.loop_var, ir.Range(0, max(2, constant(loop.extent) or 2**31 - 1)))
    variables = {loop.loop_var for loop in fixed}

    def simple(division: Expr) -> Expr:
        bare = rewrite(division.a, ir.TensorLoad, lambda load: tirx.const(1, dtype_of(load)))
        plain = isinstance(division.b, tirx.IntImm) and variables.intersection(scalars(bare))
        if not plain or any(dtype_of(x) not in ("int32", "int64") for x in (division, *loads(division))):
            return division
        shorter = analyzer.simplify(division)
        return shorter if len(find(shorter, _DIVISIONS)) < len(find(division, _DIVISIONS)) else division

    return rewrite(nest, _DIVISIONS, simple)


def _hoisted(nest: Stmt) -> Stmt | None:
    """Inner loops of one length that hold every store become one outer loop."""
    (loops, body), local, written = outer_loops(nest), defined_in(nest), stored_in(nest)
    inner = [loop for loop in reversed(find(body, tirx.For)) if is_fixed(loop, local)]
    for extent in distinct([loop.extent for loop in inner]):
        var, taken = tirx.Var("column", "int32"), list[Stmt]()
        if (rest := _without_loops(body, var, extent, written, taken)) is None:
            continue
        whole = within(loops, loop := serial(var, extent, rest))
        private = allocated_in(sequence(taken))
        keeps_order = len(taken) == 1 and len(find(body, tirx.For)) == len(find(taken, tirx.For))
        if keeps_order and private == allocated_in(body):
            return whole
        if is_independent(loop, whole, uses_of(whole, private)):
            return whole
    return None


def _without_loops(stmt: Stmt, var: Var, extent: Expr, written: Set[Var], taken: list[Stmt]) -> Stmt | None:
    """None if something outside those loops writes, or reads what is written."""
    if isinstance(stmt, tirx.For) and is_constant(stmt.min, 0) and same(stmt.extent, extent):
        taken.append(stmt)
        return substitute(stmt.body, {stmt.loop_var: var.astype(dtype_of(stmt.loop_var))})
    if isinstance(stmt, tirx.BufferStore) or not written.isdisjoint(sources(heads_of(stmt))):
        return None
    inner = [_without_loops(part, var, extent, written, taken) for part in bodies_of(stmt)]
    found = [part for part in inner if part is not None]
    return with_bodies(stmt, found) if len(found) == len(inner) else None


def heads_of(stmt: Stmt) -> list[Expr]:
    """What a statement other than a store works out itself."""
    if isinstance(stmt, tirx.For):
        return [stmt.min, stmt.extent]
    if isinstance(stmt, tirx.IfThenElse):
        return [stmt.condition]
    return [stmt.value] if isinstance(stmt, tirx.Bind) else []


def bodies_of(stmt: Stmt) -> list[Stmt]:
    if isinstance(stmt, tirx.IfThenElse):
        return [part for part in (stmt.then_case, stmt.else_case) if part is not None]
    return (
        list(stmt.seq)
        if isinstance(stmt, tirx.SeqStmt)
        else [stmt.body]
        if isinstance(stmt, tirx.For)
        else []
    )


def with_bodies(stmt: Stmt, bodies: Sequence[Stmt]) -> Stmt:
    if isinstance(stmt, tirx.IfThenElse):
        return tirx.IfThenElse(stmt.condition, bodies[0], bodies[1] if len(bodies) > 1 else None)
    if isinstance(stmt, tirx.For):
        return tirx.For(stmt.loop_var, stmt.min, stmt.extent, tirx.ForKind.SERIAL, bodies[0])
    return sequence([part for body in bodies for part in statements(body)]) if bodies else stmt


def _split(nest: Stmt) -> Stmt | None:
    """A loop whose quotient and remainder choose where a store goes becomes two."""
    (loops, body), local = outer_loops(nest), defined_in(nest)
    divisions = find([list(store.indices) for store in find(body, tirx.BufferStore)], _DIVISIONS)
    for at, loop in enumerate(loops):
        own = (x.b for x in divisions if without_casts(x.a).same_as(loop.loop_var))
        divisors = [term_of(x) for x in own if not loads(x) and local.isdisjoint(scalars(x))]
        # The largest comes first, since what is left of the others then divides a remainder.
        for part in sorted(divisors, key=lambda term: (-term.factors.total(), -term.scale)):
            count = term_of(loop.extent).over(part)
            if count is not None and (part.is_size or count.is_size) and not is_constant(part.expr, 1):
                outer, inner = (tirx.Var(loop.loop_var.name, "int32") for _ in range(2))
                rest = within(loops[at + 1 :], _in_two(body, loop.loop_var, outer, inner, part.expr))
                if is_constant(count.expr, 1):
                    return within(
                        loops[:at], serial(inner, part.expr, substitute(rest, {outer: tirx.const(0)}))
                    )
                return within(loops[:at], serial(outer, count.expr, serial(inner, part.expr, rest)))
    return None


def _in_two(body: Stmt, var: Var, outer: Var, inner: Var, length: Expr) -> Stmt:
    """With `outer * length + inner` for the variable."""

    def divided(division: Expr) -> Expr:
        if not without_casts(division.a).same_as(var) or loads(division.b):
            return division
        times = term_of(length).over(divisor := term_of(division.b))
        if times is None or not (times.is_size or divisor.is_size):
            return division
        is_whole, by = is_constant(times.expr, 1), divisor.expr
        if isinstance(division, tirx.FloorMod):
            return (inner if is_whole else inner % by).astype(dtype_of(division))
        return (outer if is_whole else outer * times.expr + inner // by).astype(dtype_of(division))

    return substitute(rewrite(body, _DIVISIONS, divided), {var: outer * length + inner})
