"""Prints a function as its canonical script: names by position, int32 indices, one spelling of all else.

The workload key is a hash of this text, so any change to it needs a new `KEY_VERSION` and a migration.
It is the project's own printer, since TVM's changes from release to release.
"""

import itertools
from collections import defaultdict

from tvm import ir, s_tir, tirx

from tunery_core.errors import BadInput
from tunery_core.ir import (
    accesses,
    find,
    is_constant,
    line_of,
    loads,
    rewrite,
    scalars,
    statements,
    substitute,
    symbols,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.script.allowlist import FLOAT8
from tunery_core.script.dialect import ASSERTED
from tunery_core.script.expressions import Expressions, checked_dtype
from tunery_core.script.lets import INLINED_NODES

_AXES = {0: "spatial", 2: "reduce", 3: "scan", 4: "opaque"}


def canonical_script(func: PrimFunc) -> str:
    return "\n".join(_Printer(func).function()) + "\n"


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines or ["T.evaluate(0)"]]


class _Printer:
    def __init__(self, func: PrimFunc) -> None:
        self.func = func
        self.symbols = symbols(func)
        self.text = Expressions(func, self.symbols)
        self.counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self.loops = {loop.loop_var for loop in find(func.body, tirx.For)}
        self.first_use = list(dict.fromkeys(access.buffer for access in accesses(func.body)))

    def name(self, var: Var, prefix: str) -> str:
        self.text.names[var] = f"{prefix}{next(self.counters[prefix])}"
        return self.text.names[var]

    def function(self) -> list[str]:
        func = self.func
        for symbol in self.symbols:
            self.name(symbol, "n")
        body = [f"{self.text.names[s]} = T.int32()" for s in self.symbols if s not in set(func.params)]
        parameters = []
        for position, param in enumerate(func.params):
            if param in set(self.symbols):
                parameters.append(f"{self.text.names[param]}: T.{self.text.dtype(param)}")
                continue
            name = self.text.names[param] = f"p{position}"
            if not tirx.is_buffer_var(param):
                if not isinstance(param.ty, ir.PrimType):
                    raise BadInput(f"the parameter {param.name} is never matched to a buffer", line_of(param))
                if (dtype := checked_dtype(param)) in FLOAT8:
                    raise BadInput(f"only an array can be {dtype}; make {param.name} float32", line_of(param))
                parameters.append(f"{name}: T.{dtype}")
            elif all(isinstance(extent, tirx.IntImm) for extent in param.shape):
                parameters.append(f"{name}: T.Buffer({self.buffer_type(param)})")
            else:
                parameters.append(f"{name}_handle: T.handle")
                body.append(f"{name} = T.match_buffer({name}_handle, {self.buffer_type(param)})")

        constant = [int(position) for position in func.attrs.get("layout_free_buffers", [])]
        attributes = f'"layout_free_buffers": {constant}, ' * bool(constant) + '"tirx.noalias": True'
        root = func.body
        allocated: list[Var] = []
        while isinstance(root, s_tir.SBlockRealize) and not root.block.iter_vars and _is_plain(root):
            allocated += root.block.alloc_buffers
            root = root.block.body
        body += self.allocations(allocated)
        body += self.body(root)
        header = ["@T.prim_func(s_tir=True)", f"def main({', '.join(parameters)}):"]
        return header + _indented([f"T.func_attr({{{attributes}}})", *body])

    def buffer_type(self, buffer: Var) -> str:
        offset = buffer.elem_offset
        # A symbol of its own only says that the argument may be a view, as any argument may.
        is_free = isinstance(offset, ir.Var) and offset not in {*self.symbols, *self.func.params}
        if len(buffer.strides) or not (
            is_constant(offset, 0) or (is_free and buffer in set(self.func.params))
        ):
            raise BadInput(
                f"{buffer.name} has strides or a fixed offset; buffers must be compact", line_of(buffer)
            )
        extents = [self.text.index(extent) for extent in buffer.shape]
        return f'({", ".join(extents)}{"," * (len(extents) == 1)}), "{checked_dtype(buffer)}"'

    def allocations(self, allocated: list[Var]) -> list[str]:
        return [
            f"{self.name(buffer, 't')} = T.sblock_alloc_buffer({self.buffer_type(buffer)})"
            for buffer in self.first_use
            if buffer in set(allocated)
        ]

    def body(self, body: Stmt) -> list[str]:
        lines = []
        for stmt in _without_lets(statements(body), self.loops):
            try:
                lines += self.statement(stmt)
            except BadInput as error:
                raise BadInput(error.cause, error.line or line_of(stmt)) from None
        return lines

    def statement(self, stmt: Stmt) -> list[str]:
        text = self.text
        if isinstance(stmt, tirx.For):
            return self.loop(stmt)
        if isinstance(stmt, s_tir.SBlockRealize):
            return self.block(stmt)
        if isinstance(stmt, tirx.BufferStore):
            return [f"{text.element(stmt.buffer, stmt.indices)} = {text.value(stmt.value)}"]
        if isinstance(stmt, tirx.Bind):
            value = text.value(stmt.value)
            return [f"{self.name(stmt.var, 'x')}: T.let[T.{checked_dtype(stmt.var)}] = {value}"]
        if isinstance(stmt, tirx.IfThenElse):
            lines = [f"if {text.value(stmt.condition)}:", *_indented(self.body(stmt.then_case))]
            return (
                lines if stmt.else_case is None else [*lines, "else:", *_indented(self.body(stmt.else_case))]
            )
        if isinstance(stmt, tirx.AllocBuffer):
            return [f"{self.name(stmt.buffer, 't')} = T.alloc_buffer({self.buffer_type(stmt.buffer)})"]
        if isinstance(stmt, tirx.AssertStmt):
            return [f'assert {text.value(stmt.condition)}, "{ASSERTED}"']
        if isinstance(stmt, tirx.Evaluate):
            return []
        raise BadInput(f"a statement of the kind {type(stmt).__name__} is not supported", line_of(stmt))

    def loop(self, loop: Stmt) -> list[str]:
        if loop.step is not None and not is_constant(loop.step, 1):
            raise BadInput("a loop with a step is not supported; multiply the index instead", line_of(loop))
        limits = self.range(loop.min, loop.extent, line_of(loop))
        self.text.bind(loop.loop_var, loop.min, loop.extent)
        return [f"for {self.name(loop.loop_var, 'i')} in range({limits}):", *_indented(self.body(loop.body))]

    def range(self, start: Expr, extent: Expr, line: int | None) -> str:
        if isinstance(extent, tirx.IntImm) and extent.value >= 2**31:
            raise BadInput(f"a loop of {extent.value} steps is past the limit of 2^31 - 1", line)
        if is_constant(start, 0):
            return self.text.index(extent, int32=True)
        # The parser made `extent` as `stop - start`.
        is_difference = isinstance(extent, tirx.Sub) and extent.b.same_as(start)
        stop = extent.a if is_difference else start + extent
        return f"{self.text.index(start, int32=True)}, {self.text.index(stop, int32=True)}"

    def block(self, realize: Stmt) -> list[str]:
        block, text = realize.block, self.text
        if block.match_buffers:
            raise BadInput("T.match_buffer inside a block is not supported", line_of(realize))
        header = f'with T.sblock("b{next(self.counters["b"])}"):'
        lines = []
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            domain = self.range(axis.dom.min, axis.dom.extent, line_of(realize))
            domain = domain if is_constant(axis.dom.min, 0) else f"({domain})"
            binding = text.index(value, int32=True)
            text.bind(axis.var, axis.dom.min, axis.dom.extent)
            lines.append(f"{self.name(axis.var, 'v')} = T.axis.{_AXES[axis.iter_type]}({domain}, {binding})")
        if not is_constant(realize.predicate, 1):
            lines.append(f"T.where({text.value(realize.predicate)})")
        lines += self.allocations(list(block.alloc_buffers))
        if block.init is not None:
            lines += ["with T.init():", *_indented(self.body(block.init))]
        return [header, *_indented(lines + self.body(block.body))]


def _is_plain(realize: Stmt) -> bool:
    return (
        is_constant(realize.predicate, 1) and realize.block.init is None and not realize.block.match_buffers
    )


def _enters_a_block(bind: Stmt, rest: list[Stmt], loops: set[Var]) -> bool:
    """Does it carry a loop's variable into a block with axes, where TVM allows only a name for it?"""
    if loops.isdisjoint(scalars(bind.value)):
        return False
    nothing = s_tir.SBlock([], [], [], "inner", tirx.Evaluate(0))
    own = [[block.init, block.body] for block in find(rest, s_tir.SBlock) if block.iter_vars]
    return bind.var in set(scalars(rewrite(own, s_tir.SBlock, lambda _: nothing)))


def _without_lets(body: list[Stmt], loops: set[Var]) -> list[Stmt]:
    """Writes a named value out in place, wherever no store comes between its loads and its uses."""
    kept: list[Stmt] = []
    values: dict[Var, Expr] = {}
    for position, original in enumerate(body):
        stmt = substitute(original, values)
        if isinstance(stmt, tirx.Bind) and len(find(stmt.value, ir.Expr)) <= INLINED_NODES:
            rest = [s for s in body[position:] if not isinstance(s, tirx.Bind | tirx.Evaluate)]
            is_pure = not loads(stmt.value) and not _enters_a_block(stmt, body[position + 1 :], loops)
            if is_pure or (len(rest) == 1 and isinstance(rest[0], tirx.BufferStore)):
                values[stmt.var] = stmt.value
                continue
        kept.append(stmt)
    return kept
