"""Lets a CPU run the graph around the kernels that a caller has written or scheduled for a GPU.

No rewrite changes such a kernel. So a check runs one simple mix of its operands in its place, on both sides.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, s_tir, te, tirx, topi

from tunery_core.ir import find, is_float
from tunery_core.nodes import Expr, PrimFunc
from tunery_models.graph import Graph, Module, dimensions, op_name, rewriting
from tunery_rules.registry import RULE_SETS

# An attribute of a function that TVM's default schedules for a GPU fail on.
_OWN_LOOPS = "tunery.own_loops"


def has_gpu_threads(func: PrimFunc) -> bool:
    return any(loop.kind == tirx.ForKind.THREAD_BINDING for loop in find(func.body, tirx.For)) or any(
        stmt.attr_key == "thread_extent" for stmt in find(func.body, tirx.AttrStmt)
    )


def is_scheduled(func: PrimFunc) -> bool:
    has_marked_loops = any(loop.kind != tirx.ForKind.SERIAL for loop in find(func.body, tirx.For))
    return bool(func.attrs.get("tirx.is_scheduled")) or has_marked_loops or has_gpu_threads(func)


def marked_if_irregular(func: PrimFunc) -> PrimFunc:
    """Such as a scatter or a scan: not every store is a block of its own."""
    parts = (part for block in find(func.body, s_tir.SBlock) for part in (block.body, block.init))
    regular = sum(isinstance(part, tirx.BufferStore) for part in parts)
    return func if regular == len(find(func.body, tirx.BufferStore)) else func.with_attr(_OWN_LOOPS, True)


def with_own_loops(mod: Module, device_kind: str) -> Module:
    """Each marked function that has no schedule gets a thread for each independent iteration."""
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and _OWN_LOOPS in func.attrs and not is_scheduled(func):
            mod[name] = RULE_SETS[device_kind].runnable(func).with_attr("tirx.is_scheduled", True)
    return mod


def without_gpu_kernels(mod: Module) -> Module:
    """Returns `mod` itself if it has none."""
    functions = mod.functions_items()
    names = [name for name, func in functions if isinstance(func, tirx.PrimFunc) and has_gpu_threads(func)]
    if not names:
        return mod
    mod = mod.clone()
    for name in names:
        # Nothing that has a symbol is dropped as unused.
        mod[name] = mod[name].without_attr("global_symbol")
    return rewriting(_replaced)(mod)


def _replaced(graph: Graph, call: Expr) -> Expr | None:
    if not (op_name(call) or "").startswith("call_tir") or not has_gpu_threads(graph.module[call.args[0]]):
        return None
    operands = [x for x in call.args[1].fields if dimensions(x) is not None]
    is_tuple = isinstance(call.ty, relax.TupleType)
    results = [
        graph.builder.emit_te(_mix, operands, list(kind.shape.values), str(kind.dtype))
        for kind in (call.ty.fields if is_tuple else [call.ty])
    ]
    return relax.Tuple(results) if is_tuple else results[0]


def _mix(operands: Sequence[Any], shape: Sequence[Expr], dtype: str) -> Any:
    """Integers may be used as indices, so they are all 0."""

    def element(*place: Expr) -> Expr:
        total, offset = tirx.const(0, dtype), topi.utils.ravel_index(place, shape) if place else 0
        for number, x in enumerate(operands if is_float(dtype) else (), 1):
            there = topi.utils.unravel_index(offset % math.prod(x.shape), x.shape) if x.shape else ()
            total += x[tuple(there)].astype(dtype) * tirx.const(1 / number, dtype)
        return total

    return te.compute(shape, element, name="mix")
