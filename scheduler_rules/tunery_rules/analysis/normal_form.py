"""The graph as a TVM schedule: its inlining replayed by primitives, and a loop for each iterator."""

from collections.abc import Collection

from tvm import ir, s_tir, tirx
from tvm.s_tir import Schedule

from tunery_core.extremes import choice_of
from tunery_core.ir import (
    accesses,
    find,
    intermediates,
    loads,
    nest_of,
    scalars,
    top_level,
    touched,
    with_root,
)
from tunery_core.nodes import PrimFunc, Stmt
from tunery_rules.analysis.operation import Operation, remembered
from tunery_rules.analysis.reading import kept_axes
from tunery_rules.analysis.reducers import reducer_of
from tunery_rules.passes.starting_values import with_usual_starts


def normal_form(func: PrimFunc, kept: Collection[str]) -> Schedule:
    """Every block but those that are `kept` is inlined."""
    # The graph's checks stand in for TVM's, which refuse to thread an update in place, and to decompose a
    # second ragged reduction. A trace that needed either doesn't replay in stock TVM.
    sch = Schedule(with_usual_starts(_with_plain_bindings(func)), enable_check=False)
    blocks = [nest_of(nest)[1].block for nest in top_level(func)]
    for block in blocks:
        _one_loop_per_iterator(sch, block)
    for name in (str(block.name_hint) for block in reversed(blocks)):
        if name not in kept:
            sch.compute_inline(sch.get_sblock(name))
    return sch


def _with_plain_bindings(func: PrimFunc) -> PrimFunc:
    """TVM lays out a block anew only if each iterator is a loop's variable, and no constant or formula."""

    def rebound(nest: Stmt) -> Stmt:
        realize = nest_of(nest)[1]
        if all(isinstance(value, ir.Var) for value in realize.iter_values):
            return nest
        axes = list(realize.block.iter_vars)
        loops = [tirx.Var(f"i_{axis.var.name}", axis.var.ty) for axis in axes]
        body = s_tir.SBlockRealize(loops, True, realize.block)
        for var, axis in reversed(list(zip(loops, axes, strict=True))):
            body = tirx.For(var, 0, axis.dom.extent, tirx.ForKind.SERIAL, body)
        return body

    nests = top_level(func)
    plain = list(map(rebound, nests))
    unchanged = all(new is old for new, old in zip(plain, nests, strict=True))
    return func if unchanged else with_root(func, plain, intermediates(func))


def _one_loop_per_iterator(sch: Schedule, block: s_tir.SBlock) -> None:
    axes, kept, handle = list(block.iter_vars), kept_axes(block), sch.get_sblock(block.name_hint)
    if not axes or (len(axes) == len(kept) == 1 and not sch.get_loops(handle)):
        # A block that computes one element has no loop to regenerate, and `rfactor` fails beside it.
        sch.add_unit_loop(handle)
        return
    variables = [tirx.Var(f"i{position}", axis.var.ty) for position, axis in enumerate(axes)]
    sch.transform_block_layout(handle, tirx.IndexMap(variables, [variables[p] for p in kept], None))


@remembered
def is_factorable(operation: Operation) -> bool:
    """Can TVM split the reduction into partial results? It is tried on the block alone."""
    _, nest = operation.nests[-1]
    loops, realize = nest_of(nest)
    if reducer_of(operation) is None or _breaks_ties_by_order(realize.block):
        return False
    defined = {x.loop_var for x in loops} | {
        x.var for x in (*realize.block.iter_vars, *find(nest, tirx.Bind))
    }
    alone = tirx.PrimFunc([*(var for var in scalars(nest) if var not in defined), *touched(nest)], nest)
    try:
        sch = normal_form(with_root(alone, [nest]), [operation.name])
        sch.rfactor(sch.get_loops(sch.get_sblock(operation.name))[-1], factor_axis=0)
    # Not only ScheduleError: for a bool, TVM fails in its search for a matching reducer.
    except RuntimeError:
        return False
    return True


def _breaks_ties_by_order(block: s_tir.SBlock) -> bool:
    """An argmax that compares no places. TVM would factor it, and let the first lane win a tie."""
    stores = ((a.buffer, choice_of(a.value)) for a in accesses(block.body) if a.value is not None)
    picks = {buffer: choice[0] for buffer, choice in stores if choice}
    return len(picks) > 1 and bool(picks.keys() - {load.source for load in loads(list(picks.values()))})
