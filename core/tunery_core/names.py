"""Turns named values into registers, where TVM would mishandle a name."""

from collections import Counter
from collections.abc import Collection

from tvm import ir, tirx

from tunery_core.ir import call_name, dtype_of, find, rewrite, sequence, statements, substitute
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var

_MOST_COPIED_NODES = 1024


def with_large_names_held(func: PrimFunc, scope: str = "local") -> PrimFunc:
    """TVM writes a name's value out at each use, so a chain of names would double with every link.

    A name that branches within a vector is held too: TVM would give every lane the last one's value.
    """
    if not (binds := [bind for bind in find(func.body, tirx.Bind) if isinstance(bind.var.ty, ir.PrimType)]):
        return func
    mentions, sizes, large = Counter(find(func.body, ir.Var)), dict[Var, int](), set[Var]()
    for loop in (loop for loop in find(func.body, tirx.For) if loop.kind == tirx.ForKind.VECTORIZED):
        own = find(loop.body, tirx.Bind)
        if any(call_name(call) == "if_then_else" for call in find([bind.value for bind in own], ir.Call)):
            large.update(bind.var for bind in own)
    for bind in binds:
        size = sum(sizes.get(node, 1) for node in find(bind.value, ir.Expr))
        # The first mention gives it the name, and one use is no copy.
        if size * (mentions[bind.var] - 2) > _MOST_COPIED_NODES:
            large.add(bind.var)
        else:
            sizes[bind.var] = size
    return func.with_body(held(func.body, large, scope)) if large else func


def held(body: Stmt, names: Collection[Var], scope: str = "local") -> Stmt:
    """Each of them gets an array, with an element for each lane of the vector that it is in."""
    cells: dict[Var, Expr] = {}

    def holding(stmt: Stmt, lanes: Expr | int, lane: Expr | int) -> Stmt:
        own = [bind.var for bind in find(stmt, tirx.Bind) if bind.var in names]
        arrays = {var: tirx.decl_buffer([lanes], dtype_of(var), var.name, scope=scope) for var in own}
        cells.update({var: tirx.BufferLoad(array, [lane]) for var, array in arrays.items()})
        stored = rewrite(
            stmt,
            tirx.Bind,
            lambda b: tirx.BufferStore(arrays[b.var], b.value, [lane]) if b.var in arrays else b,
        )
        return sequence([*map(tirx.AllocBuffer, arrays.values()), stored])

    def by_lane(loop: Stmt) -> Stmt:
        return (
            holding(loop, loop.extent, loop.loop_var - loop.min)
            if loop.kind == tirx.ForKind.VECTORIZED
            else loop
        )

    body = rewrite(rewrite(body, tirx.For, by_lane), tirx.Bind, lambda bind: holding(bind, 1, 0))
    return substitute(rewrite(body, tirx.SeqStmt, lambda steps: sequence(statements(steps))), cells)
