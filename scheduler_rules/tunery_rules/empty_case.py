"""What a function does where an array or a reduction is empty, and an output is not.

No schedule is checked at such sizes, so the script's own loops run there. An empty reduction gives its
starting value, which TVM would leave unwritten.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import s_tir, tirx

from tunery_core.ir import (
    buffers,
    conjuncts,
    dtype_of,
    find,
    rewrite,
    roles,
    same,
    scalars,
    sequence,
    statements,
    substitute,
    symbols,
    with_root,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.quotients import with_safe_quotients
from tunery_rules.analysis.operation import distinct
from tunery_rules.registry import RULE_SETS


@dataclass(frozen=True, eq=False)
class EmptyCase:
    """`func` is for the calls at which one of the `lengths` is 0."""

    lengths: tuple[Expr, ...]
    func: PrimFunc

    def beside(self, scheduled: PrimFunc, device_kind: str) -> PrimFunc:
        """One function that takes the way of `scheduled` at all other sizes."""
        own = _corresponding(self.func.params, scheduled.params)
        plain = RULE_SETS[device_kind].runnable(with_safe_quotients(self.func))
        for old in set(buffers(plain)) - set(plain.params):
            shape = substitute(list(old.shape), own)
            own[old] = tirx.decl_buffer(shape, old.dtype, f"{old.name}_if_empty", scope=old.scope())
        hidden = {size: _hidden(own[size]) for size in symbols(self.func)}
        usual = rewrite(scheduled.body, tirx.SeqStmt, _kept_whole) if device_kind == "cpu" else scheduled.body
        (heads, body), (allocated, usual) = map(_split, (substitute(plain.body, own | hidden), usual))
        empty = functools.reduce(tirx.Or, [_hidden(substitute(length, own)) <= 0 for length in self.lengths])
        return with_root(scheduled, [*allocated, *heads, tirx.IfThenElse(empty, body, usual)])


def empty_case(func: PrimFunc) -> EmptyCase | None:
    """None where any empty length leaves every output empty, as a batch of 0 does."""
    if not (sizes := set(symbols(func))):
        return None
    arrays = [param for param in func.params if tirx.is_buffer_var(param)]
    outputs = [param for param in arrays if param in roles(func)[1]]
    reductions = [loop for loop in _reduction_loops(func.body) if set(scalars(loop.extent)) <= sizes]
    extents = distinct([*(extent for x in arrays for extent in x.shape), *(x.extent for x in reductions)])
    lengths = [
        x for x in extents if scalars(x) and not all(any(same(x, e) for e in o.shape) for o in outputs)
    ]
    if not lengths:
        return None
    symbolic = {loop.loop_var for loop in reductions if scalars(loop.extent)}
    return EmptyCase(tuple(lengths), func.with_body(_started(func.body, symbolic, [])))


def _reduction_loops(body: Stmt) -> list[Stmt]:
    realizes = [realize for realize in find(body, s_tir.SBlockRealize) if realize.block.init is not None]
    bound = (pair for r in realizes for pair in zip(r.block.iter_vars, r.iter_values, strict=True))
    used = set(scalars([value for axis, value in bound if axis.iter_type == axis.CommReduce]))
    return [loop for loop in find(body, tirx.For) if loop.loop_var in used]


def _started(stmt: Stmt, loops: set[Var], real: Sequence[Expr]) -> Stmt:
    """Gives each of the `loops` at least one step. One that is not `real` runs only the `T.init` in it."""

    def only_if_real(part: Stmt) -> Stmt:
        return tirx.IfThenElse(tirx.all(*real), part, None) if real else part

    if isinstance(stmt, tirx.SeqStmt):
        return sequence([_started(part, loops, real) for part in stmt.seq])
    if isinstance(stmt, tirx.Bind) and real:
        nothing = tirx.const(0, dtype_of(stmt.var))
        return tirx.Bind(stmt.var, tirx.if_then_else(tirx.all(*real), stmt.value, nothing))
    if isinstance(stmt, tirx.Bind | tirx.AllocBuffer):
        return stmt
    if all(block.init is None for block in find(stmt, s_tir.SBlock)):
        return only_if_real(stmt)
    if isinstance(stmt, tirx.For):
        own = [stmt.loop_var < stmt.min + stmt.extent] * (stmt.loop_var in loops)
        extent = tirx.Max(stmt.extent, tirx.const(1, dtype_of(stmt.extent))) if own else stmt.extent
        return tirx.For(stmt.loop_var, stmt.min, extent, stmt.kind, _started(stmt.body, loops, [*real, *own]))
    if isinstance(stmt, tirx.IfThenElse):
        otherwise = None if stmt.else_case is None else _started(stmt.else_case, loops, [])
        return only_if_real(tirx.IfThenElse(stmt.condition, _started(stmt.then_case, loops, []), otherwise))
    block = stmt.block
    tests = [
        tirx.Or(tirx.Not(tirx.all(*real)), test) if real and loops & set(scalars(test)) else test
        for test in conjuncts(stmt.predicate)
    ]
    parts = block.iter_vars, block.reads, block.writes, block.name_hint, _started(block.body, loops, real)
    started = s_tir.SBlock(*parts, block.init, block.alloc_buffers)
    return s_tir.SBlockRealize(stmt.iter_values, tirx.all(*tests), started)


def _kept_whole(parts: Stmt) -> Stmt:
    """TVM shrinks a scratch array to the part that is used, and allocates it ahead of any branch.

    At a length of 0 that size may be negative. An array whose address is taken keeps its own.
    """

    def kept(part: Stmt) -> list[Stmt]:
        is_scratch = isinstance(part, tirx.AllocBuffer) and part.buffer.scope() == "global"
        return [part, tirx.Evaluate(part.buffer.data)] if is_scratch else [part]

    return sequence([own for part in parts.seq for own in kept(part)])


def _hidden(size: Expr) -> Expr:
    """The same number. Index checks take a dimension for at least 1, and TVM would divide by a known 0."""
    return ~(-1 - size)


def _corresponding(params: Sequence[Var], others: Sequence[Var]) -> dict[Var, Var]:
    """The parameters of one function, and their dimensions, as another has them."""
    own = dict(zip(params, others, strict=True))
    sizes = (x for a, b in own.items() if tirx.is_buffer_var(a) for x in zip(a.shape, b.shape, strict=True))
    return own | {a: b for a, b in sizes if isinstance(a, Var) and isinstance(b, Var)}


def _split(body: Stmt) -> tuple[list[Stmt], Stmt]:
    """A GPU function's workspaces and views, which lowering looks for at the top; and the rest."""
    if not isinstance(body, s_tir.SBlockRealize) or body.block.iter_vars:
        return [], body
    block = body.block
    parts = statements(block.body)
    heads = [part for part in parts if isinstance(part, tirx.AllocBuffer | tirx.DeclBuffer)]
    rest = sequence([part for part in parts if not isinstance(part, tirx.AllocBuffer | tirx.DeclBuffer)])
    if block.alloc_buffers or block.annotations:
        inner = s_tir.SBlock([], [], [], "case", rest, None, block.alloc_buffers, [], block.annotations)
        rest = s_tir.SBlockRealize([], True, inner)
    return heads, rest
