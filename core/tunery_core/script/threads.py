"""Refuses a function whose thread bindings do more than mark independent loops."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import s_tir, tirx

from tunery_core.evaluate import Undecidable, evaluate, shape_of, size_of
from tunery_core.ir import Access, accesses, buffers, find, line_of, loads, scalars
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.script.unscheduled import check_scope, needs_threads

# Two threads that meet are looked for at so many points of an access.
_POINTS = 1 << 16


def check_threads(func: PrimFunc, sizes: Mapping[Var, int]) -> None:
    """Threads that meet only through indices from data are taken at the author's word, and run in turn."""
    bound = [loop for loop in find(func.body, tirx.For) if loop.kind == tirx.ForKind.THREAD_BINDING]
    if not bound:
        return
    threads, found = {loop.loop_var for loop in bound}, accesses(func.body)
    lanes = [loop for loop in find(func.body, tirx.For) if loop.kind == tirx.ForKind.VECTORIZED]
    for realize in find(func.body, s_tir.SBlockRealize):
        for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
            if axis.iter_type == axis.CommReduce and not threads.isdisjoint(scalars(value)):
                raise needs_threads(f"they share the reduction over {axis.var.name}", line_of(realize))
    for buffer in buffers(func):
        check_scope(buffer.scope(), line_of(buffer))
        own = [access for access in found if access.buffer.same_as(buffer)]
        if buffer.scope() == "local":
            _check_private(own, threads)
        for loop in lanes if buffer.scope() == "local" else [*bound, *lanes]:
            if buffer not in set(buffers(tirx.PrimFunc([], loop))):
                _check_independent(own, loop, sizes)


def _check_private(found: Sequence[Access], threads: set[Var]) -> None:
    """Each thread has its own copy. One serves them all if it is written and used in the same loops."""

    def around(access: Access) -> set[Var]:
        return {loop.var for loop in access.loops} & threads

    for store, other in itertools.product((access for access in found if access.value is not None), found):
        if not around(store) <= around(other):
            cause = f"each keeps its own {store.buffer.name} outside the bound loop that writes it"
            raise needs_threads(cause, other.line)


def _check_independent(found: Sequence[Access], bound: Stmt, sizes: Mapping[Var, int]) -> None:
    inside = [access for access in found if any(loop.var.same_as(bound.loop_var) for loop in access.loops)]
    stores = [access for access in inside if access.value is not None]
    reads = [access for access in inside if access.value is None]
    if not (stores and reads):
        return
    written = np.concatenate([_visits(store, bound.loop_var, sizes) for store in stores])
    places, first, last = _threads_by_place(written)
    for load in reads if len(places) else ():
        place, thread = _visits(load, bound.loop_var, sizes).T
        at = np.minimum(np.searchsorted(places, place), len(places) - 1)
        if ((places[at] == place) & ((first[at] != thread) | (last[at] != thread))).any():
            cause = f"along {bound.loop_var.name}, one reads what another writes to {load.buffer.name}"
            raise needs_threads(cause, load.line)


def _threads_by_place(visits: Any) -> tuple[Any, Any, Any]:
    """Each place once, with its least and its greatest thread."""
    place, thread = np.unique(visits, axis=0).T
    places, starts, counts = np.unique(place, return_index=True, return_counts=True)
    return places, thread[starts], thread[starts + counts - 1]


def _needs_data(guard: Expr, values: Mapping[Var, Any]) -> bool:
    return bool(loads(guard)) or not set(scalars(guard)) <= values.keys()


def _visits(access: Access, thread: Var, sizes: Mapping[Var, int]) -> Any:
    """Rows of an element's place and the thread that gets there, in the first run of that thread's loop."""
    with contextlib.suppress(Undecidable):
        depth = next(n for n, loop in enumerate(access.loops) if loop.var.same_as(thread))
        extents = [1] * depth + [max(0, size_of(loop.extent, sizes)) for loop in access.loops[depth:]]
        while math.prod(extents) > _POINTS:
            extents[extents.index(max(extents))] = (max(extents) + 1) // 2
        values: dict[Var, Any] = dict(sizes)
        for loop, steps in zip(access.loops, np.indices(extents).reshape(len(extents), -1), strict=True):
            values[loop.var] = evaluate(loop.start, values) + steps
        live, place = np.ones(math.prod(extents), bool), np.zeros(math.prod(extents), np.int64)
        # A test of data that is the same for all threads may hold.
        for guard in (g for g in access.guards if thread in set(scalars(g)) or not _needs_data(g, values)):
            live &= evaluate(guard, values)
        for index, size in zip(access.indices, shape_of(access.buffer, sizes), strict=True):
            at = evaluate(index, values)
            live, place = live & (at >= 0) & (at < size), place * size + at
        return np.stack([place, values[thread]], axis=1)[live]
    return np.zeros((0, 2), np.int64)
