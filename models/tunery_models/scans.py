"""Makes workloads of a model's scans and top-k. TVM would write them itself, for each target."""

import json
from typing import Any

from tvm import ir, relax, tirx

from tunery_core.ir import is_constant
from tunery_core.nodes import Expr, PrimFunc
from tunery_core.script.allowlist import DTYPES
from tunery_models.gpu_kernels import is_scheduled
from tunery_models.graph import Graph, Module, dimensions, op_name, rewriting
from tunery_models.scan_kernels import scan_kernel, top_k_kernel
from tunery_rules.analysis.top_k.selection import MOST_PICKS

# An attribute of a function: as JSON, the name and the arguments of the operator that it stands for.
OPERATOR = "tunery.operator"


def as_kernel(graph: Graph, call: Expr) -> Expr | None:
    if (op := op_name(call)) not in ("cumsum", "cumprod", "topk"):
        return None
    x, attrs, shape = call.args[0], call.attrs, dimensions(call.args[0])
    dtype, own = str(x.ty.dtype), str(attrs.dtype or x.ty.dtype)
    if not shape or any(is_constant(n, 0) for n in shape) or dtype not in DTYPES or own not in DTYPES[1:]:
        return None
    axis = None if attrs.axis is None else int(attrs.axis)
    if op != "topk":
        arguments: dict[str, Any] = {"axis": axis, "dtype": own, "exclusive": bool(attrs.exclusive)}
        func = scan_kernel(
            shape, dtype, axis, product=op == "cumprod", exclusive=bool(attrs.exclusive), result_dtype=own
        )
        return _call(graph, func, op, arguments, x, call.ty)
    # A larger k is nearer to a sort.
    if (
        axis is None
        or not 0 < (k := int(attrs.k)) <= MOST_PICKS
        or dtype == "bool"
        or own not in ("int32", "int64")
    ):
        return None
    arguments = {"k": k, "axis": axis, "ret_type": "both", "largest": bool(attrs.largest), "dtype": own}
    func = top_k_kernel(shape, dtype, axis, k, largest=bool(attrs.largest), index_dtype=own)
    both = _call(
        graph, func, op, arguments, x, list(graph.builder.normalize(relax.op.topk(x, **arguments)).ty.fields)
    )
    part = {"values": 0, "indices": 1}.get(str(attrs.ret_type))
    return both if part is None else relax.TupleGetItem(graph.builder.emit(both), part)


def _call(graph: Graph, func: PrimFunc, op: Any, arguments: dict[str, Any], x: Expr, result: Any) -> Expr:
    func = func.with_attr(OPERATOR, json.dumps([op, arguments]))
    return relax.call_tir(graph.builder.add_func(func, op), [x], result)


def with_unscheduled_as_operators(mod: Module) -> Module:
    """For a GPU, where TVM's own kernels are parallel, and its schedule for a workload would not be."""

    def is_left(func: Any) -> bool:
        return isinstance(func, tirx.PrimFunc) and OPERATOR in func.attrs and not is_scheduled(func)

    def as_operator(graph: Graph, call: Expr) -> Expr | None:
        if (
            op_name(call) != "call_tir"
            or not isinstance(name := call.args[0], ir.GlobalVar)
            or not is_left(mod[name])
        ):
            return None
        op, arguments = json.loads(mod[name].attrs[OPERATOR])
        return getattr(relax.op, op)(*call.args[1].fields, **arguments)

    return rewriting(as_operator)(mod) if any(map(is_left, mod.functions.values())) else mod
