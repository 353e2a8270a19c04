"""Keeps a bounds test from turning every vector into scalars.

A vectorized loop with a test on its own index becomes two: the vector without the test, where it holds
in all lanes, and the scalar loop otherwise. A concatenation gets a vector for each of its parts.
TVM's LoopPartition can do as much for a fixed edge, but where the edge depends on an outer loop it drops
iterations or fails.
"""

import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from tunery_core.ir import call_name, conjuncts, find, loads, rewrite, rewritten, same, scalars, substitute
from tunery_core.nodes import Expr, PrimFunc, Stmt

PARTITION_HINT = "pragma_loop_partition_hint"
_INEQUALITIES = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
# Each costs a copy of the loop.
_MOST_SEAMS = 8


def split_edges(func: PrimFunc) -> PrimFunc:
    loops: list[Stmt] = []

    def visit(loop: Stmt) -> tvm_ffi.WalkResult | None:
        if loop.kind == tirx.ForKind.VECTORIZED and isinstance(loop.body, s_tir.SBlockRealize):
            loops.append(loop)
        return tvm_ffi.WalkResult.SKIP if PARTITION_HINT in loop.annotations else None

    tvm_ffi.structural_walk(func.body, (tirx.For, visit), order="pre")
    split = {loop.loop_var: both for loop in loops if (both := _split(loop)) is not None}
    return rewritten(func, tirx.For, lambda loop: split.get(loop.loop_var, loop))


def _split(loop: Stmt) -> Stmt | None:
    realize, lane = loop.body, loop.loop_var
    block = realize.block
    bindings = {axis.var: value for axis, value in zip(block.iter_vars, realize.iter_values, strict=True)}
    local = {bind.var for bind in find(block.body, tirx.Bind)}

    def at_ends(condition: Expr) -> list[Expr]:
        """A linear inequality that holds, or fails, in the first and the last lane does so between them."""
        bound = substitute(condition, bindings)
        varies = isinstance(bound, _INEQUALITIES) and lane in set(scalars(bound)) and not loads(bound)
        linear = varies and sym.detect_linear_equation(bound.a - bound.b, [lane])
        if not (linear and local.isdisjoint(scalars(condition))):
            return []
        return [substitute(bound, {lane: end}) for end in (loop.min, loop.extent - 1)]

    def vector(failing: list[Expr]) -> tuple[list[Expr], Stmt]:
        """Its tests, and the loop for where the conditions that are `failing` fail and the others hold."""
        tests = [tirx.Not(end) for condition in failing for end in at_ends(condition)]

        def remaining(condition: Expr) -> Expr:
            parts = [(part, at_ends(part)) for part in conjuncts(condition)]
            tests.extend(end for _, ends in parts for end in ends)
            kept = [part for part, ends in parts if not ends]
            return tirx.all(*kept) if kept else tirx.const(True)

        def relaxed(call: Expr) -> Expr:
            if call_name(call) != "if_then_else":
                return call
            if any(same(call.args[0], condition) for condition in failing):
                return call.args[2]
            return tirx.if_then_else(remaining(call.args[0]), *call.args[1:])

        predicate, body = remaining(realize.predicate), rewrite(block.body, ir.Call, relaxed)
        whole = s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, body, block.init)
        untested = s_tir.SBlockRealize(realize.iter_values, predicate, whole)
        return tests, tirx.For(lane, loop.min, loop.extent, loop.kind, untested)

    def renamed(stmt: Stmt) -> Stmt:
        return substitute(stmt, {var: tirx.Var(var.name, var.ty) for var in (lane, *bindings, *local)})

    tests, first = vector([])
    if not tests:
        return None
    seams = [condition for condition in _seams(block.body) if at_ends(condition)][:_MOST_SEAMS]
    rest = renamed(tirx.For(lane, loop.min, loop.extent, tirx.ForKind.SERIAL, realize))
    for count in range(len(seams), 0, -1):
        own, later = vector(seams[:count])
        rest = tirx.IfThenElse(tirx.all(*own), renamed(later), rest)
    return tirx.IfThenElse(tirx.all(*tests), first, rest)


def _seams(body: Stmt) -> list[Expr]:
    """The conditions that choose between arrays, as a concatenation's do. The outermost is first."""
    found: list[Expr] = []
    for call in reversed(find(body, ir.Call)):
        is_seam = call_name(call) == "if_then_else" and loads(call.args[1]) and loads(call.args[2])
        if is_seam and not any(same(call.args[0], other) for other in found):
            found.append(call.args[0])
    return found
