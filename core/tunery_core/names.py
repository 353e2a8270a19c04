"""Turns named values into registers, where TVM would mishandle a name."""

from collections import Counter
from collections.abc import Collection

from tvm import ir, tirx

from tunery_core.ir import (
    call_name,
    dtype_of,
    find,
    loads,
    rewrite,
    scalars,
    sequence,
    statements,
    substitute,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var

_MOST_COPIED_NODES = 1024
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)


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


def with_scaled_ranges_held(func: PrimFunc, scope: str = "local") -> PrimFunc:
    """TVM takes a float for an integer where it scales a known range by a factor of unknown sign.

    Ranges come from indices and from choices. It works them out for the names that read no memory.
    """
    shapes = [list(param.shape) for param in func.params if tirx.is_buffer_var(param)]
    ranged = dict.fromkeys([*func.params, *scalars(shapes)], False)

    def has_range(node: Expr) -> bool:
        if isinstance(node, ir.Var):
            return ranged.get(node, dtype_of(node).startswith(("int", "uint")))
        if isinstance(node, tirx.Cast):
            return has_range(node.value)
        if isinstance(node, tirx.Select):
            return not any(isinstance(arm, ir.Call) for arm in (node.true_value, node.false_value))
        return isinstance(node, _ARITHMETIC) and (has_range(node.a) or has_range(node.b))

    def scales(node: Expr) -> bool:
        factors = (node.a, node.b)
        by_constant = any(isinstance(factor, tirx.FloatImm) for factor in factors)
        return "float" in dtype_of(node) and not by_constant and any(map(has_range, factors))

    failing = set()
    for bind in (bind for bind in find(func.body, tirx.Bind) if isinstance(bind.var.ty, ir.PrimType)):
        is_pure = not loads(bind.value)
        if is_pure and any(map(scales, find(bind.value, (tirx.Mul, tirx.Div)))):
            failing.add(bind.var)
        ranged[bind.var] = is_pure and bind.var not in failing and has_range(bind.value)
    return func.with_body(held(func.body, failing, scope)) if failing else func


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
