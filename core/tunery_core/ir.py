"""Small questions about TVM's IR that every package asks."""

from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from tunery_core.errors import Error
from tunery_core.nodes import Expr, Load, PrimFunc, Stmt, Var

# A node, or a list of them.
Nodes = TypeVar("Nodes")

# An attribute of a scheduled function: the positions of the parameters that its first kernels pack, one each.
PACKS = "tunery.packs"
# An attribute of a function: the positions of the parameters that may be packed.
LAYOUT_FREE = "layout_free_buffers"


def find(root: Any, kind: Any) -> list[Any]:
    """Every node of a kind under `root`, children first."""
    found: list[Any] = []

    def visit(node: Any) -> None:
        found.append(node)

    tvm_ffi.structural_walk(root, (kind, visit))
    return found


def loads(root: Any) -> list[Load]:
    return find(root, ir.TensorLoad)


def sources(root: Any) -> set[Var]:
    """The buffers that are loaded."""
    return {load.source for load in loads(root)}


def stored_in(root: Any) -> KeysView[Var]:
    """The buffers that are stored to: a set, in the order of the text."""
    return dict.fromkeys(store.buffer for store in find(root, tirx.BufferStore)).keys()


def scalars(root: Any) -> list[Var]:
    """The scalar variables that an expression uses, in order, leaving out those of buffers' shapes."""
    found: dict[Var, None] = {}

    def visit(var: Var) -> Any:
        if not tirx.is_buffer_var(var):
            found[var] = None
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(root, (ir.Var, visit), order="pre")
    return list(found)


def substitute(expr: Nodes, values: Mapping[Var, Expr]) -> Nodes:
    if not values:
        return expr
    return tvm_ffi.structural_map(expr, (ir.Var, lambda var: values.get(var, var)))


def rewrite(root: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Children first."""
    raised: list[Error] = []

    def changed(node: Any) -> Any:
        try:
            return node if raised else change(node)
        # On its way through TVM it would become a RuntimeError.
        except Error as error:
            raised.append(error)
            return node

    result = tvm_ffi.structural_map(root, (kind, changed))
    if raised:
        raise raised[0]
    return result


def rewritten(func: PrimFunc, kind: Any, change: Callable[[Any], Any]) -> PrimFunc:
    """`func` itself, if nothing changes."""
    body = rewrite(func.body, kind, change)
    return func if body.same_as(func.body) else func.with_body(body)


def replaced(root: Any, part: Expr, value: Expr) -> Any:
    """With `value` wherever an expression is the same as `part`."""
    return rewrite(root, type(part), lambda node: value if same(node, part) else node)


def relocated(root: Nodes, element: Callable[[Var, list[Expr]], tuple[Var, list[Expr]]]) -> Nodes:
    """With each load and store at the buffer and the indices that `element` gives for its own."""

    def store(old: Stmt) -> Stmt:
        buffer, indices = element(old.buffer, list(old.indices))
        return tirx.BufferStore(buffer, old.value, indices, old.span)

    root = rewrite(
        root, ir.TensorLoad, lambda x: tirx.BufferLoad(*element(x.source, list(x.indices)), x.span)
    )
    return rewrite(root, tirx.BufferStore, store)


def same(a: Any, b: Any) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def dtype_of(node: Expr) -> str:
    """Of an expression, or of a buffer's elements."""
    return str(node.dtype if tirx.is_buffer_var(node) else node.ty.dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def itemsize(of: Expr | str) -> int:
    return numpy_dtype(of if isinstance(of, str) else dtype_of(of)).itemsize


def call_name(expr: Expr) -> str | None:
    return str(expr.op.name).rpartition(".")[2] if isinstance(expr, ir.Call) else None


def operands(expr: Expr) -> list[Expr]:
    if isinstance(expr, ir.TensorLoad):
        return list(expr.indices)
    if isinstance(expr, ir.Call):
        return list(expr.args)
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Cast | tirx.Broadcast):
        return [expr.value]
    return [] if isinstance(expr, ir.Var) else [getattr(expr, side) for side in "ab" if hasattr(expr, side)]


def line_of(node: Any) -> int | None:
    return getattr(node.span, "line", None)


def statements(stmt: Stmt) -> list[Stmt]:
    return [s for part in stmt.seq for s in statements(part)] if isinstance(stmt, tirx.SeqStmt) else [stmt]


def sequence(parts: Sequence[Stmt]) -> Stmt:
    return tirx.SeqStmt(parts) if len(parts) > 1 else parts[0] if parts else tirx.Evaluate(0)


def serial(var: Var, extent: Expr, body: Stmt) -> Stmt:
    return tirx.For(var, 0, extent, tirx.ForKind.SERIAL, body)


def top_level(func: PrimFunc) -> list[Stmt]:
    return statements(func.body.block.body if isinstance(func.body, s_tir.SBlockRealize) else func.body)


def nest_of(stmt: Stmt) -> tuple[list[Stmt], Stmt]:
    """The perfectly nested loops that `stmt` begins with, and what is inside them."""
    loops = []
    while isinstance(stmt, tirx.For):
        loops.append(stmt)
        stmt = stmt.body
    return loops, stmt


def is_constant(expr: Expr, value: int) -> bool:
    return isinstance(expr, tirx.IntImm) and expr.value == value


def constant(value: Expr | int) -> int | None:
    return value if isinstance(value, int) else value.value if isinstance(value, tirx.IntImm) else None


def slope(index: Expr, var: Var) -> int | None:
    """How far a step of the variable moves the index, if that is a constant."""
    line = sym.detect_linear_equation(index, [var])
    return constant(line[0]) if line else None


def with_root(func: PrimFunc, body: Sequence[Stmt], allocated: Sequence[Var] = ()) -> PrimFunc:
    """With these statements, and these intermediate buffers, in the place of its own."""
    root = s_tir.SBlock([], [], [], "root", sequence(body), None, list(allocated))
    return func.with_body(s_tir.SBlockRealize([], True, root))


def intermediates(func: PrimFunc) -> list[Var]:
    """The buffers that its root block allocates."""
    return list(func.body.block.alloc_buffers) if isinstance(func.body, s_tir.SBlockRealize) else []


def touched(root: Any) -> list[Var]:
    """The buffers that are loaded, and then those that are only stored."""
    return list(dict.fromkeys([*(load.source for load in loads(root)), *stored_in(root)]))


def accumulator_of(store: Stmt) -> Expr | None:
    """The load in a floating `x = x + term`, `x - term` or `x * term`."""
    if isinstance(store.value, tirx.Add | tirx.Sub | tirx.Mul) and is_float(dtype_of(store.buffer)):
        for side in (store.value.a, store.value.b):
            if isinstance(side, ir.TensorLoad) and same(
                [side.source, side.indices], [store.buffer, store.indices]
            ):
                return side
    return None


def conjuncts(condition: Expr) -> list[Expr]:
    return conjuncts(condition.a) + conjuncts(condition.b) if isinstance(condition, tirx.And) else [condition]


def buffers(func: PrimFunc) -> list[Var]:
    """Parameters first, then what the function allocates."""
    allocated = [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    allocated += [allocation.buffer for allocation in find(func.body, tirx.AllocBuffer)]
    return [param for param in func.params if tirx.is_buffer_var(param)] + allocated


def symbols(func: PrimFunc) -> list[Var]:
    """What a `shape` gives values to: symbolic dimensions, then parameters that bound a loop or index."""
    found = [var for buffer in buffers(func) for var in scalars(list(buffer.shape))]
    structural = {
        var
        for access in accesses(func.body)
        for var in scalars(
            [*access.indices, *(e for loop in access.loops for e in (loop.start, loop.extent))]
        )
    }
    found += [param for param in func.params if param in structural and dtype_of(param) in ("int32", "int64")]
    return list(dict.fromkeys(found))


@dataclass(frozen=True, eq=False)
class Loop:
    var: Var
    start: Expr
    extent: Expr


@dataclass(frozen=True, eq=False)
class Access:
    """One load or store, in terms of the loops around it. It happens where all `guards` hold."""

    buffer: Var
    indices: tuple[Expr, ...]
    loops: tuple[Loop, ...]
    guards: tuple[Expr, ...]
    line: int | None
    # What is stored; None for a load.
    value: Expr | None = None
    # Of a store: the innermost block around it, and whether it is in that block's `T.init`.
    block: str = ""
    initial: bool = False


@dataclass(frozen=True, eq=False)
class _Scope:
    loops: tuple[Loop, ...]
    guards: tuple[Expr, ...]
    values: Mapping[Var, Expr]
    block: str = ""
    initial: bool = False

    def under(self, guard: Expr) -> "_Scope":
        return (
            self
            if isinstance(guard, tirx.IntImm) and guard.value
            else replace(self, guards=(*self.guards, guard))
        )


def accesses(body: Stmt) -> list[Access]:
    """Every access, in the order of the text; a store follows the loads of its value."""
    return list(_in_statement(body, _Scope((), (), {})))


def guarded_loads(expr: Expr) -> list[Access]:
    """An expression's loads, outermost first."""
    return _in_expression(expr, _Scope((), (), {}), None)


def roles(func: PrimFunc) -> tuple[set[Var], set[Var]]:
    """The buffers that are read before they are written, and those that are written."""
    read: set[Var] = set()
    written: set[Var] = set()
    for access in accesses(func.body):
        if access.value is not None:
            written.add(access.buffer)
        elif access.buffer not in written:
            read.add(access.buffer)
    return read, written


def _in_statement(body: Stmt, scope: _Scope) -> Iterator[Access]:
    for stmt in statements(body):
        if isinstance(stmt, tirx.For):
            loop = Loop(stmt.loop_var, *substitute([stmt.min, stmt.extent], scope.values))
            yield from _in_expression([loop.start, loop.extent], scope, line_of(stmt))
            yield from _in_statement(stmt.body, replace(scope, loops=(*scope.loops, loop)))
        elif isinstance(stmt, s_tir.SBlockRealize):
            block, bound = stmt.block, substitute(list(stmt.iter_values), scope.values)
            values = {axis.var: value for axis, value in zip(block.iter_vars, bound, strict=True)}
            inner = replace(scope, values={**scope.values, **values}, block=str(block.name_hint))
            inner = inner.under(substitute(stmt.predicate, scope.values))
            if block.init is not None:
                yield from _in_statement(block.init, replace(inner, initial=True))
            yield from _in_statement(block.body, inner)
        elif isinstance(stmt, tirx.IfThenElse):
            condition = substitute(stmt.condition, scope.values)
            yield from _in_expression(condition, scope, line_of(stmt))
            yield from _in_statement(stmt.then_case, scope.under(condition))
            if stmt.else_case is not None:
                yield from _in_statement(stmt.else_case, scope.under(tirx.Not(condition)))
        elif isinstance(stmt, tirx.Bind):
            value = substitute(stmt.value, scope.values)
            yield from _in_expression(value, scope, line_of(stmt))
            # A chain of bindings can double with each link; a long one stays a name.
            if len(find(value, ir.Expr)) <= 200:
                scope = replace(scope, values={**scope.values, stmt.var: value})
        elif isinstance(stmt, tirx.BufferStore):
            value, *indices = substitute([stmt.value, *stmt.indices], scope.values)
            yield from _in_expression([value, *indices], scope, line_of(stmt))
            place = stmt.buffer, tuple(indices), scope.loops, scope.guards
            yield Access(*place, line_of(stmt), value, scope.block, scope.initial)


def _in_expression(root: Any, scope: _Scope, line: int | None) -> list[Access]:
    found: list[Access] = []

    def visit(node: Expr) -> Any:
        if isinstance(node, ir.TensorLoad):
            found.append(Access(node.source, tuple(node.indices), scope.loops, scope.guards, line))
        elif call_name(node) == "if_then_else":
            condition, yes, no = node.args
            found.extend(_in_expression(condition, scope, line))
            found.extend(_in_expression(yes, scope.under(condition), line))
            found.extend(_in_expression(no, scope.under(tirx.Not(condition)), line))
            return tvm_ffi.WalkResult.SKIP
        return None

    tvm_ffi.structural_walk(root, ((ir.TensorLoad, ir.Call), visit), order="pre")
    return found
