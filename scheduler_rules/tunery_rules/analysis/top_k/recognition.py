"""Finds what a row is ordered by, and tries each way of picking from it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Set

import tvm_ffi
from tvm import ir, tirx

from tunery_core.evaluate import Undecidable
from tunery_core.ir import accesses, dtype_of, find, loads, scalars, sources, stored_in
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import remembered
from tunery_rules.analysis.rows import Rows, Unrecognised, rows_of, steps_of
from tunery_rules.analysis.top_k.first_element import with_whole_passes
from tunery_rules.analysis.top_k.insertion import by_insertion
from tunery_rules.analysis.top_k.interpreter import holds_all
from tunery_rules.analysis.top_k.order import TIES
from tunery_rules.analysis.top_k.passes import by_passes
from tunery_rules.analysis.top_k.ranks import by_ranks, is_along
from tunery_rules.analysis.top_k.selection import Keys, TopK

_ORDERINGS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.Max, tirx.Min)


@remembered
def top_k_of(analysis: Analysis) -> TopK | str:
    """Or why it is none."""
    if not analysis.no_normal_form or not any(loads(test) for test in find(analysis.func.body, _ORDERINGS)):
        return "no loop keeps the best elements of a row in order"
    try:
        rows = rows_of(analysis.func, analysis.sizes)
        found = {greatest: _keys(with_whole_passes(rows, greatest)) for greatest in (True, False)}
        rows.size(found[True].length)
    except Unrecognised as reason:
        return str(reason)
    except Undecidable:
        return "the length of a row is not known ahead"
    reasons = []
    for way, (greatest, keys) in itertools.product(_ways(found[True]), found.items()):
        try:
            return way(keys, greatest)
        except Unrecognised as reason:
            reasons.append(str(reason))
    return f"it is no top-k: {reasons[0]}"


def _ways(keys: Keys) -> Iterator[Callable[[Keys, bool], TopK]]:
    """The likeliest first, since its refusal is the one that is given."""
    along = [loop for loop in find(keys.rows.body, tirx.For) if is_along(loop, keys)]
    is_once = any(part.same_as(along[0]) for part in steps_of(keys.rows.body)) and len(along) == 1
    if any(is_along(inner, keys) for loop in along for inner in find(loop.body, tirx.For)):
        yield by_ranks
    if not is_once:
        yield from (functools.partial(by_passes, ties=ties) for ties in TIES)
    yield by_insertion


def _keys(rows: Rows) -> Keys:
    first: dict[Var, bool] = {}
    for access in accesses(rows.body):
        first.setdefault(access.buffer, access.value is None)
    inputs, stored = {buffer for buffer, is_read in first.items() if is_read}, stored_in(rows.body)
    names = {x.loop_var for x in find(rows.body, tirx.For)} | {x.var for x in find(rows.body, tirx.Bind)}
    for allowed, loop in itertools.product((inputs - stored, inputs), _outermost_first(rows.body)):
        for key in _formulas(loop, allowed, stored, names - {loop.loop_var}):
            if names.isdisjoint(scalars(loop.extent)) and not loads(loop.extent):
                return Keys(rows, key, loop.loop_var, loop.extent)
    raise Unrecognised("no loop compares the elements of a row")


def _outermost_first(body: Stmt) -> list[Stmt]:
    found: list[Stmt] = []
    tvm_ffi.structural_walk(body, (tirx.For, lambda loop: found.append(loop)), order="pre")
    return found


def _formulas(loop: Stmt, inputs: set[Var], stored: Set[Var], others: set[Var]) -> Iterator[Expr]:
    """The largest first, of those that depend on the inputs and this loop alone."""
    tests = [x.condition for x in find(loop.body, tirx.IfThenElse)]
    values = [x.value for x in find(loop.body, (tirx.BufferStore, tirx.Bind))]
    kinds = (ir.TensorLoad, ir.Call, tirx.Cast, tirx.Select, tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)
    found = []
    for node in find([*tests, *values], kinds):
        used, read, dtype = set(scalars(node)), sources(node), dtype_of(node)
        is_load = isinstance(node, ir.TensorLoad)
        widens = isinstance(node, tirx.Cast) and holds_all(dtype_of(node.value), dtype)
        # Arithmetic in 16 bits may be rounded in one place and not in another.
        is_steady = is_load or not (dtype.endswith("float16") or read & stored)
        if (
            read
            and read <= inputs
            and loop.loop_var in used
            and not used & others
            and is_steady
            and not widens
        ):
            found += [node] * (dtype != "bool" and "float8" not in dtype)
    yield from sorted(found, key=lambda node: -len(find(node, ir.Expr)))
