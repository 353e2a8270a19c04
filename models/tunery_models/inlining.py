"""Puts Relax functions' bodies in the place of their calls. TVM's own pass leaves their sizes undefined."""

from collections.abc import Mapping
from typing import Any

from tvm import ir, relax

from tunery_core.nodes import Expr
from tunery_models.graph import Graph, Module, bindings, dimensions, renamed, rewriting


def inlined(mod: Module, functions: Mapping[Any, Any]) -> Module:
    """By their global variables. Each is one dataflow block."""

    def body(graph: Graph, call: Expr) -> Expr | None:
        if (func := functions.get(call.op)) is None:
            return None
        pairs = zip(func.params, call.args, strict=True)
        sizes = [pair for both in pairs for pair in zip(*map(_sizes, both), strict=False)]
        func = func.bind_symbolic_vars({own: given for own, given in sizes if isinstance(own, ir.Var)})
        new = dict(zip(func.params, call.args, strict=True))
        for binding in bindings(func):
            new[binding.var] = graph.builder.emit(renamed(binding.value, new))
        return renamed(func.body.body, new)

    return rewriting(body)(mod) if functions else mod


def _sizes(x: Expr) -> list[Expr]:
    return list(x.ty.values or ()) if isinstance(x.ty, relax.ShapeType) else dimensions(x) or []
