"""Works out once what many iterations share, as all heads of a token share the sines of its RoPE."""

from collections.abc import Mapping
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from tunery_core.ir import constant, dtype_of, find, loads, replaced, scalars, sources, stored_in
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.loops import defined_in, with_inlined_names
from tunery_rules.analysis.operation import costly, distinct
from tunery_rules.analysis.updates.loops import workspace
from tunery_rules.analysis.updates.update import DIVISIONS, Update, count_of, is_inside

# A table pays if each of its elements is used so often.
_LEAST_USES = 4


def with_tables(updates: list[Update], sizes: Mapping[Var, int]) -> list[Update]:
    """Ahead of each update, those that fill its tables."""
    found = []
    for update in updates:
        filling: dict[frozenset[Var], list[Stmt]] = {}
        body = with_inlined_names(update.body, lambda value: dtype_of(value) != "bfloat16")
        if not (calls := _shared_calls(replace(update, body=body), sizes)):
            found.append(update)
            continue
        for call in calls:
            loops = _loops_of(call, update)
            place = [loop.loop_var for loop in loops]
            table = workspace("table", [loop.extent for loop in loops], dtype_of(call))
            filling.setdefault(frozenset(place), []).append(tirx.BufferStore(table, call, place or [0]))
            body = replaced(body, call, tirx.BufferLoad(table, place or [0]))
        for stores in filling.values():
            steps = tirx.SeqStmt(stores) if len(stores) > 1 else stores[0]
            found += with_tables([Update(tuple(_loops_of(stores[0].value, update)), (), steps)], sizes)
        found.append(replace(update, body=body))
    return found


def _loops_of(value: Expr, update: Update) -> list[Stmt]:
    used = set(scalars(value))
    return [loop for loop in update.loops if loop.loop_var in used]


def _shared_calls(update: Update, sizes: Mapping[Var, int]) -> list[Expr]:
    """A table is filled whatever the guards say, so nothing in it may fail."""
    varying, found = defined_in(update.body) | stored_in(update.body), []
    count = count_of([loop.extent for loop in update.loops], sizes)

    def visit(call: Expr) -> object:
        if dtype_of(call) not in ("float32", "float64") or not costly([call]) > costly(list(call.args)):
            return None
        divisors = (x.b for x in find(call, DIVISIONS) if "int" in dtype_of(x))
        safe = all(map(constant, divisors)) and varying.isdisjoint([*scalars(call), *sources(call)])
        safe = safe and all(is_inside(x.source, list(x.indices), update.loops) for x in loads(call))
        if not safe or _LEAST_USES * count_of([x.extent for x in _loops_of(call, update)], sizes) > count:
            return None
        found.append(call)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(update.body, (ir.Call, visit), order="pre")
    # One may be a part of another.
    return sorted(distinct(found), key=lambda call: -len(find(call, ir.Expr)))
