"""Whether a function has a normal form: a list of blocks that may be inlined, fused and tiled."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, s_tir, sym, tirx

from tunery_core.errors import Error
from tunery_core.ir import accesses, find, is_constant, nest_of, same, scalars
from tunery_core.nodes import Stmt, Var
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.reading import operation_of
from tunery_rules.analysis.reducers import reducer_of


class NoNormalForm(Error):
    pass


def is_regular(nests: Sequence[Stmt], sizes: Mapping[Var, int]) -> bool:
    try:
        regular_operations(nests, sizes)
    except NoNormalForm:
        return False
    return True


def regular_operations(nests: Sequence[Stmt], sizes: Mapping[Var, int]) -> list[Operation]:
    """One for each loop nest. Raises NoNormalForm."""
    found = []
    for nest in nests:
        _check_nest(*nest_of(nest))
        found.append(operation := operation_of(nest, sizes))
        in_order = _takes_terms_in_order(*nest_of(nest))
        if not in_order and ((reducer := reducer_of(operation)) is None or reducer.onward):
            raise NoNormalForm(
                f"the order of block {operation.name}'s terms matters, and is not its iterators'"
            )
    _check_order([nest_of(nest)[1].block for nest in nests])
    return found


def _check_nest(loops: list[Stmt], realize: Stmt) -> None:
    if not isinstance(realize, s_tir.SBlockRealize):
        several = len(find(realize, s_tir.SBlock)) > 1
        raise NoNormalForm("several blocks share a loop" if several else "a statement is outside any block")
    block = realize.block
    name = f"block {block.name_hint}"
    if find(block.body, (s_tir.SBlock, tirx.For, tirx.AllocBuffer)) or block.alloc_buffers:
        raise NoNormalForm(f"{name} holds loops, blocks or buffers of its own")
    if any(axis.iter_type not in (0, 2) for axis in block.iter_vars):
        raise NoNormalForm(f"{name} has an iterator that is neither spatial nor a reduction")
    if not _covers_its_domain(loops, realize):
        raise NoNormalForm(f"the loops around {name} don't visit each point of its domain once")

    found = accesses(block.body)
    domain = {axis.var: axis.dom for axis in block.iter_vars}
    reduced = {axis.var for axis in block.iter_vars if axis.iter_type == 2}
    spatial = {var for var in domain.keys() - reduced if not is_constant(domain[var].extent, 1)}
    for store in (access for access in found if access.value is not None):
        used = set(scalars(list(store.indices)))
        if used & reduced or not spatial <= used or (spatial and not _is_injective(store, domain)):
            raise NoNormalForm(f"{name} doesn't write one element for each point of its spatial iterators")
        if not all(same(use.indices, store.indices) for use in found if use.buffer.same_as(store.buffer)):
            raise NoNormalForm(f"{name} reads or writes {store.buffer.name} at several places")
    if reduced and block.init is None:
        raise NoNormalForm(f"{name} is a reduction without T.init")


def _takes_terms_in_order(loops: list[Stmt], realize: Stmt) -> bool:
    bound = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    axes = [(value, axis.dom.extent) for axis, value in bound if axis.iter_type == 2]
    used = set(scalars([value for value, _ in axes]))
    steps = [(loop.loop_var, loop.extent) for loop in loops if loop.loop_var in used]
    analyzer = sym.Analyzer()
    for var, extent in steps:
        analyzer.bind(var, ir.Range(0, extent))
    flat = (functools.reduce(lambda at, x: at * x[1] + x[0], side, tirx.const(0)) for side in (axes, steps))
    return len(steps) < 2 or bool(analyzer.can_prove_equal(*flat))


def _is_injective(store: Any, domain: Mapping[Var, Any]) -> bool:
    indices = [index for index in store.indices if set(scalars(index)) & domain.keys()]
    used = {var: domain[var] for var in scalars(indices) if var in domain}
    separate = sym.detect_iter_map(list(store.indices), domain, check_level="nocheck").indices
    return bool(separate and sym.detect_iter_map(indices, used, check_level="bijective").indices)


def _covers_its_domain(loops: list[Stmt], realize: Stmt) -> bool:
    axes = realize.block.iter_vars
    variables = {loop.loop_var for loop in loops}
    spans = [*loops, *(axis.dom for axis in axes)]
    if not is_constant(realize.predicate, 1) or not all(is_constant(span.min, 0) for span in spans):
        return False
    if variables & set(scalars([[span.extent for span in spans], realize.block.body, realize.block.init])):
        return False
    ranges = {loop.loop_var: ir.Range(0, loop.extent) for loop in loops if not is_constant(loop.extent, 1)}
    bound = [
        (a, x) for a, x in zip(axes, realize.iter_values, strict=True) if not is_constant(a.dom.extent, 1)
    ]
    if not bound:
        return not ranges
    sums = sym.detect_iter_map([value for _, value in bound], ranges, check_level="bijective").indices
    analyzer = sym.Analyzer()
    return len(sums) == len(bound) and all(
        len(total.args) == 1
        and is_constant(total.base, 0)
        and is_constant(total.args[0].scale, 1)
        and analyzer.can_prove_equal(total.args[0].extent, axis.dom.extent)
        for total, (axis, _) in zip(sums, bound, strict=True)
    )


def _check_order(blocks: list[Any]) -> None:
    """With one writer to a buffer, ahead of its readers, blocks may be inlined and fused."""
    touched: set[Var] = set()
    for block in blocks:
        found = [access for part in (block.init, block.body) if part is not None for access in accesses(part)]
        for store in found:
            if store.value is not None and store.buffer in touched:
                name = store.buffer.name
                raise NoNormalForm(f"block {block.name_hint} overwrites {name}, which an earlier one uses")
        touched |= {access.buffer for access in found}
