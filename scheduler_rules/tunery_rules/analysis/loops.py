"""Questions about a nest of plain loops, and the respellings that several patterns begin with."""

import functools
from collections.abc import Callable, Sequence

from tvm import ir, sym, tirx

from tunery_core.ir import (
    conjuncts,
    constant,
    dtype_of,
    find,
    loads,
    rewrite,
    scalars,
    sequence,
    serial,
    sources,
    statements,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.polynomials import are_equal, without_casts

_MOST_INLINED_NODES = 200


def defined_in(nest: Stmt) -> set[Var]:
    """Its loops' variables and its names."""
    return {x.loop_var if isinstance(x, tirx.For) else x.var for x in find(nest, (tirx.For, tirx.Bind))}


def within(loops: Sequence[Stmt], body: Stmt) -> Stmt:
    for loop in reversed(loops):
        body = serial(loop.loop_var, loop.extent, body)
    return body


def outer_loops(nest: Stmt) -> tuple[list[Stmt], Stmt]:
    """The loops at its top whose lengths sizes alone decide, and what is inside them."""
    local, loops = defined_in(nest), []
    while isinstance(nest, tirx.For) and is_fixed(nest, local):
        loops.append(nest)
        nest = nest.body
    return loops, nest


def is_fixed(loop: Stmt, local: set[Var]) -> bool:
    return not loads([loop.min, loop.extent]) and local.isdisjoint(scalars([loop.min, loop.extent]))


def with_inlined_names(nest: Stmt, wanted: Callable[[Expr], bool] = lambda _: True) -> Stmt:
    """Without the names of those values that nothing in the nest changes."""
    written, values, kept = stored_in(nest), dict[Var, Expr](), set[Var]()
    for bind in find(nest, tirx.Bind):
        value = substitute(bind.value, values)
        fixed = written.isdisjoint(sources(value)) and kept.isdisjoint(scalars(value))
        if wanted(value) and fixed and len(find(value, ir.Expr)) <= _MOST_INLINED_NODES:
            values[bind.var] = value
        else:
            kept.add(bind.var)

    def without_them(steps: Stmt) -> Stmt:
        return sequence([s for s in statements(steps) if not (isinstance(s, tirx.Bind) and s.var in values)])

    return substitute(rewrite(rewrite(nest, tirx.SeqStmt, without_them), tirx.Bind, without_them), values)


def merged(nest: Stmt) -> Stmt | None:
    """Two loops that are used only as `block * threads + thread` become one. All count from 0."""
    loops, body = outer_loops(nest)
    for at in range(len(loops) - 1):
        outer, inner = loops[at : at + 2]
        var, pair = tirx.Var(outer.loop_var.name, outer.loop_var.ty), {outer.loop_var, inner.loop_var}
        rest = rewrite(body, tirx.Add, functools.partial(_in_one, var, outer.loop_var, inner))
        if (length := constant(inner.extent)) and pair.isdisjoint(used := set(scalars(rest))) and var in used:
            return within(loops[:at], serial(var, outer.extent * length, within(loops[at + 2 :], rest)))
    return None


def _in_one(var: Var, outer: Var, inner: Stmt, total: Expr) -> Expr:
    """The sum in terms of `var`, if it is that. In a loop's ends, TVM's parser divides it term by term."""
    if dtype_of(total) not in ("int32", "int64") or not (length := constant(inner.extent)):
        return total
    divisor = (constant(total.b.b) or 0) if isinstance(total.b, tirx.FloorDiv) else 0
    for by in (1, *[divisor] * (divisor > 1 and length % divisor == 0)):
        if are_equal(total, outer * (length // by) + inner.loop_var // by):
            return (var // by).astype(dtype_of(total))
    return total


def without_spare_steps(nest: Stmt, proved_by: sym.Analyzer | None = None) -> Stmt | None:
    """A test `i < n` around everything becomes the end of the loop, which counts from 0.

    With an analyzer, only where that proves that the loop reaches `n`.
    """
    (loops, body), local = outer_loops(nest), defined_in(nest)
    if not isinstance(body, tirx.IfThenElse) or body.else_case is not None:
        return None
    for test in (tests := conjuncts(body.condition)):
        if not isinstance(test, tirx.LT) or loads(test) or not local.isdisjoint(scalars(test.b)):
            continue
        for at, loop in enumerate(loops):
            if without_casts(test.a).same_as(loop.loop_var):
                dtype = dtype_of(loop.loop_var)
                end, reach = test.b.astype(dtype), loop.extent.astype(dtype_of(test.b))
                if not _covers(loop.extent, end, proved_by or sym.Analyzer()):
                    if proved_by is not None:
                        continue
                    end = tirx.max(tirx.min(reach, test.b), 0).astype(dtype)
                others = [other for other in tests if not other.same_as(test)]
                rest = tirx.IfThenElse(tirx.all(*others), body.then_case, None) if others else body.then_case
                return within(loops[:at], serial(loop.loop_var, end, within(loops[at + 1 :], rest)))
    return None


def _covers(extent: Expr, end: Expr, analyzer: sym.Analyzer) -> bool:
    plain = (rewrite(side, tirx.Cast, _narrowed) for side in (extent, end))
    return are_equal(extent, end) or bool(analyzer.can_prove(tirx.GE(*plain)))


def _narrowed(cast: Expr) -> Expr:
    """A cast of arithmetic, as arithmetic on casts."""
    value = cast.value
    if (
        not isinstance(value, (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod))
        or dtype_of(cast) != "int32"
    ):
        return cast
    sides = (side.astype("int32") for side in (value.a, value.b))
    return type(value)(*(_narrowed(side) if isinstance(side, tirx.Cast) else side for side in sides))
