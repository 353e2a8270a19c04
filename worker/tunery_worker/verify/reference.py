"""The reference: the submitted function with float64 accumulators, and a bound beside each output."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, s_tir, tirx

from tunery_core.extremes import with_nan_in_argmaxes
from tunery_core.ir import (
    Nodes,
    accesses,
    accumulator_of,
    buffers,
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
from tunery_rules.analysis.dependence import independent_loops
from tunery_worker.verify.chunks import CHUNKS
from tunery_worker.verify.rounding import Bounded, Bounds

_TO_PLAIN_LOOPS = (
    s_tir.transform.LowerInitBlock,
    s_tir.transform.PlanAndUpdateBufferAllocationLocation,
    s_tir.transform.ConvertBlocksToOpaque,
    s_tir.transform.CompactBufferAllocation,
    s_tir.transform.LowerOpaqueBlock,
)


@dataclass(frozen=True)
class Reference:
    """`func` takes the original parameters, some of them widened, then a bound for each of `bounded`."""

    func: PrimFunc
    bounded: list[int]


def make_reference(
    plainly_scheduled: PrimFunc,
    register_scope: str,
    chunks: Mapping[str, int],
    skip_hidden: bool = False,
    short_sums: Collection[str] = (),
    apart: bool = False,
) -> Reference:
    """`chunks` says, by name, how many terms each element of a buffer of partial sums stands for.

    `short_sums` names the buffers whose products of 8-bit floats tensor cores may sum. With `apart`, totals
    that lie side by side get their starting values in a loop of their own.
    """
    mod = ir.IRModule({"main": with_nan_in_argmaxes(plainly_scheduled)})
    for lowering in _TO_PLAIN_LOOPS:
        mod = lowering()(mod)
    func = mod["main"]
    if apart:
        func = func.with_body(rewrite(func.body, tirx.For, _with_start_apart))
    rewriter = _Rewriter(func, register_scope, chunks, skip_hidden, short_sums)
    # A buffer's error may come from one that is written after it, around a loop.
    while True:
        count = len(rewriter.errors)
        body = rewriter.rewrite(func.body)
        if len(rewriter.errors) == count:
            break
    bounded = [position for position, param in enumerate(func.params) if param in rewriter.errors]
    params = [rewriter.wide.get(param, param) for param in func.params]
    params += [rewriter.errors[func.params[position]] for position in bounded]
    return Reference(tirx.PrimFunc(params, _with_wide_indices(body), attrs=func.attrs), bounded)


def _with_start_apart(loop: Stmt) -> Stmt:
    """LLVM would test for the first term once for every vector, and couldn't mask a ragged last one."""
    start, *rest = statements(loop.body)
    if not rest or not isinstance(start, tirx.IfThenElse) or start.else_case is not None:
        return loop
    if loop.kind != tirx.ForKind.SERIAL or loads(start.condition) or find(loop.body, tirx.For):
        return loop
    if loop.loop_var in set(scalars(start.condition)) or independent_loops(loop) != [0]:
        return loop
    var = tirx.Var(loop.loop_var.name, loop.loop_var.ty)
    starts = tirx.For(
        var, loop.min, loop.extent, loop.kind, substitute(start.then_case, {loop.loop_var: var})
    )
    steps = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, sequence(rest))
    return tirx.SeqStmt([tirx.IfThenElse(start.condition, starts, None), steps])


def _with_wide_indices(body: Stmt) -> Stmt:
    """LLVM won't vectorize a 32-bit sum of several symbols, which for all it knows may wrap around."""

    def wide(index: Expr) -> Expr:
        if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul) and dtype_of(index) == "int32":
            return type(index)(wide(index.a), wide(index.b))
        return index.astype("int64")

    body = rewrite(body, ir.TensorLoad, lambda x: tirx.BufferLoad(x.source, list(map(wide, x.indices))))
    return rewrite(
        body, tirx.BufferStore, lambda s: tirx.BufferStore(s.buffer, s.value, list(map(wide, s.indices)))
    )


def _like(buffer: Var, dtype: str, suffix: str) -> Var:
    return tirx.decl_buffer(buffer.shape, dtype, buffer.name + suffix, scope=buffer.scope())


class _Rewriter:
    def __init__(
        self,
        func: PrimFunc,
        register_scope: str,
        chunks: Mapping[str, int],
        skip_hidden: bool,
        short_sums: Collection[str],
    ) -> None:
        self._chunks, self._skip_hidden, self._short_sums = chunks, skip_hidden, short_sums
        self._register_scope = register_scope
        values = (access.value for access in accesses(func.body) if access.value is not None)
        doubles = any(str(kind.dtype) == "float64" for kind in find([*values, *buffers(func)], ir.PrimType))
        self.dtype = "float64" if doubles else "float32"
        stores = find(func.body, tirx.BufferStore)
        self.wide = {
            s.buffer: _like(s.buffer, "float64", "_wide") for s in stores if accumulator_of(s) is not None
        }
        self.errors: dict[Var, Var] = {}
        self._lets: dict[Var, Bounded] = {}

    def rewrite(self, stmt: Stmt) -> Stmt:
        parts = self._statement(stmt)
        return parts[0] if len(parts) == 1 else tirx.SeqStmt(parts)

    def _statement(self, stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, tirx.SeqStmt):
            return [part for inner in stmt.seq for part in self._statement(inner)]
        if isinstance(stmt, tirx.For):
            start, extent = self._narrowed([stmt.min, stmt.extent])
            body = self.rewrite(stmt.body)
            return [
                tirx.For(stmt.loop_var, start, extent, stmt.kind, body, stmt.thread_binding, stmt.annotations)
            ]
        if isinstance(stmt, tirx.AttrStmt):
            return [tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, self.rewrite(stmt.body))]
        if isinstance(stmt, tirx.IfThenElse):
            otherwise = None if stmt.else_case is None else self.rewrite(stmt.else_case)
            return [tirx.IfThenElse(self._narrowed(stmt.condition), self.rewrite(stmt.then_case), otherwise)]
        if isinstance(stmt, tirx.AllocBuffer):
            allocated = (self.wide.get(stmt.buffer, stmt.buffer), self.errors.get(stmt.buffer))
            return [tirx.AllocBuffer(buffer) for buffer in allocated if buffer is not None]
        if isinstance(stmt, tirx.Bind):
            steps, error = self._error(stmt.value)
            self._lets[stmt.var] = Bounded(stmt.var, error)
            return [*steps, tirx.Bind(stmt.var, self._narrowed(stmt.value))]
        return self._store(stmt) if isinstance(stmt, tirx.BufferStore) else [stmt]

    def _store(self, store: Stmt) -> list[Stmt]:
        buffer, indices = store.buffer, self._narrowed(list(store.indices))
        steps, error = self._error(store.value, accumulator_of(store))
        if error is not None and buffer not in self.errors:
            self.errors[buffer] = _like(buffer, self.dtype, "_error")
        if buffer in self.errors:
            steps.append(
                tirx.BufferStore(
                    self.errors[buffer], tirx.FloatImm(self.dtype, 0) if error is None else error, indices
                )
            )
        if buffer not in self.wide:
            return [*steps, tirx.BufferStore(buffer, self._narrowed(store.value), indices)]
        if (own := accumulator_of(store)) is None:
            value = self._narrowed(store.value).astype("float64")
        else:
            running = tirx.BufferLoad(self.wide[buffer], indices)
            sides = (store.value.a, store.value.b)
            value = type(store.value)(
                *(running if s.same_as(own) else self._narrowed(s).astype("float64") for s in sides)
            )
        return [*steps, tirx.BufferStore(self.wide[buffer], value, indices)]

    def _error(self, value: Expr, total: Expr | None = None) -> tuple[list[Stmt], Expr | None]:
        bounds = Bounds(self.dtype, self._register_scope, self._lets, self._load, self._skip_hidden)
        if total is not None:
            terms = self._chunks.get(value.b.source.name, 1) if isinstance(value.b, ir.TensorLoad) else 1
            is_short = terms == 1 and total.source.name.removesuffix(CHUNKS) in self._short_sums
            error = bounds.of_accumulation(
                value, terms, int(value.a.same_as(total)) if is_short else None
            ).error
        else:
            error = bounds.of(value).error
        return ([] if error is None else bounds.steps), error

    def _load(self, load: Expr) -> Bounded:
        if load.source not in self.errors:
            return Bounded(self._narrowed(load))
        return Bounded(
            self._narrowed(load),
            tirx.BufferLoad(self.errors[load.source], self._narrowed(list(load.indices))),
        )

    def _narrowed(self, root: Nodes) -> Nodes:
        """Everything but its own update sees an accumulator in the dtype that the script gave it."""

        def narrow(load: Expr) -> Expr:
            if load.source not in self.wide:
                return load
            return tirx.BufferLoad(self.wide[load.source], load.indices).astype(dtype_of(load))

        return tvm_ffi.structural_map(root, (ir.TensorLoad, narrow))
