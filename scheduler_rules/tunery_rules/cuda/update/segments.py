"""A warp for each segment of single elements, as in a sparse row's sum.

Its lanes load 32 steps' terms at once. They hand them to the first lane, which keeps the script's order.
"""

from collections.abc import Mapping

from tvm import ir, tirx

from tunery_core.ir import (
    accesses,
    dtype_of,
    find,
    loads,
    replaced,
    rewrite,
    same,
    scalars,
    sources,
    statements,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.loops import defined_in
from tunery_rules.analysis.operation import distinct
from tunery_rules.analysis.updates.loops import allocated_in
from tunery_rules.analysis.updates.update import Update, redirected, under
from tunery_rules.writing.code import WARP, Code, ceil_div


def segments_for_warps(update: Update) -> list[Stmt]:
    """Its loops whose terms a warp can load together. A name outside them would have to reach every lane."""
    steps = statements(update.body)
    if update.ordered or update.columns is not None or any(isinstance(step, tirx.Bind) for step in steps):
        return []
    return [step for step in steps if isinstance(step, tirx.For) and terms_of(step, update.body)]


def terms_of(segment: Stmt, body: Stmt) -> list[Expr]:
    """What each step loads whatever happens, but for the indices of those loads."""
    varying = defined_in(segment.body) | stored_in(body)
    certain = (
        use for use in accesses(segment.body) if use.value is None and not use.guards and not use.loops
    )
    found = [
        load
        for load in distinct([tirx.BufferLoad(use.buffer, use.indices) for use in certain])
        if segment.loop_var in set(scalars(load)) and varying.isdisjoint([*scalars(load), *sources(load)])
        if dtype_of(load) in ("int32", "int64", "float16", "float32", "float64")
    ]
    terms, rest = [], segment.body
    for load in sorted(found, key=lambda load: -len(find(load, ir.TensorLoad))):
        if any(same(load, other) for other in loads(rest)):
            terms.append(load)
            rest = replaced(rest, load, tirx.Var("term", load.ty))
    return terms


def add_warp(code: Code, update: Update, point: Mapping[Var, Expr], lane: Expr) -> None:
    body = substitute(update.body, point)
    for cell in allocated_in(body):
        body = redirected(body, cell, code.array(f"{cell.name}_", 1, dtype_of(cell)))
    body = rewrite(body, tirx.AllocBuffer, lambda _: tirx.Evaluate(0))
    with code.within(lambda steps: under(tuple(substitute(list(update.guards), point)), steps)):
        for step in statements(body):
            if isinstance(step, tirx.For) and (terms := terms_of(step, body)):
                _add_segment(code, step, terms, lane)
            elif stored_in(step):
                with code.when(tirx.EQ(lane, 0)):
                    code.add(step)


def _add_segment(code: Code, segment: Stmt, terms: list[Expr], lane: Expr) -> None:
    own, taken = ([code.array(name, 1, dtype_of(term))[0] for term in terms] for name in ("own", "term"))
    ends = code.array("ends", 2, dtype_of(segment.loop_var))
    code.store(ends, 0, segment.min)
    code.store(ends, 1, segment.extent)
    body, every_lane = segment.body, tirx.const(2**WARP - 1, "uint32")
    for term, cell in zip(terms, taken, strict=True):
        body = replaced(body, term, cell)
    for cell in own:
        code.store(cell.source, 0, tirx.const(0, dtype_of(cell)))
    with code.loop("round", ceil_div(tirx.max(ends[1], 0), WARP).astype("int32")) as number:
        first, left = ends[0] + number * WARP, ends[1] - number * WARP
        with code.when(lane < left):
            for term, cell in zip(terms, own, strict=True):
                code.store(cell.source, 0, substitute(term, {segment.loop_var: first + lane}))
        with code.loop("step", tirx.min(left, WARP).astype("int32")) as step:
            for cell, to in zip(own, taken, strict=True):
                arguments = every_lane, cell, step, WARP, WARP
                code.store(
                    to.source, 0, tirx.call_intrin(dtype_of(cell), "tirx.tvm_warp_shuffle", *arguments)
                )
            with code.when(tirx.EQ(lane, 0)):
                code.add(substitute(body, {segment.loop_var: first + step}))
