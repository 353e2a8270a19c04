"""Makes workloads of a model's scatters. TVM would write them itself, for each target.

Their indices are in range and not negative by now: see `indices.py`.
"""

import json
from collections.abc import Callable, Sequence

from tvm import relax, tirx

from tunery_core.ir import constant, same, serial, with_root
from tunery_core.nodes import Expr, Stmt, Var
from tunery_core.script.allowlist import DTYPES
from tunery_models.graph import Graph, dimensions, op_name
from tunery_models.scans import OPERATOR

# An element's new value, from its old one and the update.
_REDUCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "update": lambda _, update: update,
    "add": tirx.Add,
    "mul": tirx.Mul,
    "max": tirx.Max,
    "min": tirx.Min,
}


def as_kernel(graph: Graph, call: Expr) -> Expr | None:
    if (op := op_name(call)) not in ("scatter_elements", "scatter_nd"):
        return None
    reduction, dtype = str(call.attrs.reduction), str(call.args[0].ty.dtype)
    if reduction not in _REDUCTIONS or dtype not in DTYPES or (dtype == "bool" and reduction != "update"):
        return None
    if (arrays := _arrays(call.args)) is None:
        return None
    data, indices, updates = arrays
    out, arguments = tirx.decl_buffer(data.shape, dtype, "out"), dict[str, object](reduction=reduction)
    if op == "scatter_nd":
        if (depth := constant(indices.shape[-1])) is None:
            return None
        outer, extents = len(indices.shape) - 1, updates.shape

        def target(place: list[Var]) -> list[Expr]:
            return [*(indices[*place[:outer], axis] for axis in range(depth)), *place[outer:]]
    else:
        arguments["axis"] = along = int(call.attrs.axis) % len(data.shape)
        extents = indices.shape

        def target(place: list[Var]) -> list[Expr]:
            return [*place[:along], indices[*place], *place[along + 1 :]]

    def updated(place: list[Var]) -> Stmt:
        value = _REDUCTIONS[reduction](tirx.BufferLoad(out, target(place)), tirx.BufferLoad(updates, place))
        return tirx.BufferStore(out, value, target(place))

    copy = _for_each(data.shape, lambda place: tirx.BufferStore(out, data[*place], place))
    attributes = {"tirx.noalias": True, "s_tir": True, OPERATOR: json.dumps([op, arguments])}
    func = with_root(
        tirx.PrimFunc([*arrays, out], copy).with_attrs(attributes), [copy, _for_each(extents, updated)]
    )
    return relax.call_tir(graph.builder.add_func(func, op), list(call.args), call.ty)


def _arrays(tensors: Sequence[Expr]) -> list[Var] | None:
    """A size that is no constant gets a variable of the function's own."""
    sizes: list[tuple[Expr, Var]] = []

    def extent(size: Expr) -> Expr:
        if constant(size) is not None:
            return size
        if not any(same(size, known) for known, _ in sizes):
            sizes.append((size, tirx.Var(f"n{len(sizes)}", "int64")))
        return next(var for known, var in sizes if same(size, known))

    arrays = []
    for tensor, name in zip(tensors, ("data", "indices", "updates"), strict=True):
        if (
            (shape := dimensions(tensor)) is None
            or 0 in map(constant, shape)
            or (not shape and name != "updates")
        ):
            return None
        arrays.append(tirx.decl_buffer([extent(size) for size in shape], str(tensor.ty.dtype), name))
    return arrays


def _for_each(extents: Sequence[Expr], body: Callable[[list[Var]], Stmt]) -> Stmt:
    place = [tirx.Var(f"i{axis}", "int64") for axis in range(len(extents))]
    nest = body(place)
    for var, extent in reversed(list(zip(place, extents, strict=True))):
        nest = serial(var, extent, nest)
    return nest
