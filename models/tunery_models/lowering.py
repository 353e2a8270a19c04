"""From a Relax module to fused kernels. The outcome is the same for every target."""

from collections.abc import Collection
from typing import Any

import tvm
from tvm import ir, relax, s_tir, tirx
from tvm.relax import transform

from tunery_backends.registry import HOST
from tunery_core.errors import BadInput
from tunery_core.global_functions import replaced
from tunery_core.ir import find, same
from tunery_core.nodes import PrimFunc
from tunery_models import attention, bounds, constants, indices, layouts, products, scans, scatters, views
from tunery_models.gpu_kernels import is_scheduled
from tunery_models.graph import Module, bindings, op_name, relax_functions, rewriting
from tunery_models.inlining import inlined

# TVM's kinds of operator, by which it fuses.
INJECTIVE, TAKES_EPILOGUE, OPAQUE = 2, 4, 8
# An attribute of a module: its front end has made its kernels already.
FUSED = "tunery.fused"
# TVM's build picks their code by target. Most scans, top-k and scatters have become workloads by then.
LEFT_TO_TVM = (
    *("sort", "argsort", "topk", "bucketize", "cumsum", "cumprod"),
    *("scatter_nd", "scatter_elements", "multinomial_from_uniform"),
)


def lower(mod: Module) -> Module:
    return fused(grouped(mod))


def grouped(mod: Module) -> Module:
    """With a Relax function for each set of calls to fuse. Those that were lowered already may be in one."""
    if FUSED in mod.attrs:
        return mod.without_attr(FUSED)
    steps = [
        transform.ConvertToDataflow(),
        transform.CanonicalizeBindings(),
        rewriting(constants.fold_layout, constants.fold_shape, constants.infinite_fill, constants.square),
        rewriting(*indices.RULES),
        rewriting(constants.fold_batch_norm, bounds.as_operator),
        _pass(decomposed),
        rewriting(views.without_copy),
        rewriting(*layouts.RULES),
        rewriting(views.without_copy),
        transform.EliminateCommonSubexpr(),
        rewriting(constants.fold_layout, views.as_reshape),
        # FoldConstant fails on this one, since it lowers to two kernels.
        transform.LegalizeOps(skip_ops=_all_but("relax.dynamic_strided_slice")),
        _pass(_with_folded_constants),
        _pass(attention.outlined),
        rewriting(views.reshape_last),
        rewriting(constants.fold_layout, views.as_reshape),
        rewriting(products.transposed_result),
        rewriting(products.transposed_operands),
        rewriting(scans.as_kernel, scatters.as_kernel),
        transform.LegalizeOps(skip_ops=[f"relax.{op}" for op in ("reshape", *LEFT_TO_TVM)]),
        transform.AnnotateTIROpPattern(),
        _pass(_with_fusion_kinds),
        transform.FuseOps(fuse_opt_level=2),
    ]
    return _applied(steps, mod)


def fused(mod: Module, apart: Collection[str] = ()) -> Module:
    """Of a `grouped` module. The fusions that are named `apart` stay separate kernels."""
    mod = attention.as_kernels(mod, apart)
    mod = inlined(mod, {name: func for name, func in relax_functions(mod) if name.name_hint in apart})
    return _applied([transform.FuseTIR(), transform.DeadCodeElimination()], mod)


def fusions(mod: Module) -> dict[str, list[str]]:
    """Of a `grouped` module: by the name of each fusion, those of its parts that take the time."""
    found = {}
    callers = (func for _, func in relax_functions(mod) if not attention.is_attention(func))
    for name in dict.fromkeys(name for func in callers for name in _callees(func)):
        func = mod[name]
        if attention.is_attention(func) or (isinstance(func, relax.Function) and "Primitive" in func.attrs):
            parts = _callees(func)
            reducing = [part for part in parts if _takes_time(mod, mod[part])]
            found[str(name.name_hint)] = [str(part.name_hint) for part in reducing or parts]
    return found


def _callees(func: Any) -> list[Any]:
    calls = (binding.value for binding in bindings(func) if isinstance(binding.value, ir.Call))
    named = (call.args[0] if (op_name(call) or "").startswith("call_tir") else call.op for call in calls)
    return [name for name in named if isinstance(name, ir.GlobalVar)]


def _takes_time(mod: Module, func: Any) -> bool:
    if isinstance(func, relax.Function):
        return any(_takes_time(mod, mod[name]) for name in _callees(func))
    return _reduces(func)


def _applied(steps: list[Any], mod: Module) -> Module:
    try:
        with tvm.transform.PassContext(opt_level=3):
            return tvm.transform.Sequential(steps)(mod.clone())
    except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise BadInput(f"TVM can't lower the model: {last_line(error)}") from error


def last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:400]


def _all_but(op: str) -> list[str]:
    return [name for name in map(str, tvm.ir.Op.list_op_names()) if name.startswith("relax.") and name != op]


def _pass(change: Any) -> Any:
    return tvm.transform.module_pass(lambda mod, _: change(mod), opt_level=0, name="tunery")


def decomposed(mod: Module) -> Module:
    """TVM would also give a batch norm that is training its moving statistics."""
    calls = (binding.value for _, func in relax_functions(mod) for binding in bindings(func))
    trains = any(op_name(call) == "nn.batch_norm" and call.attrs.training for call in calls)
    return mod if trains else transform.DecomposeOpsForInference()(mod)


def _with_folded_constants(mod: Module) -> Module:
    """TVM's pass builds each kernel that it runs by the global function `tirx.build`."""
    with replaced("tirx.build", lambda func, *options: tirx.build(HOST.models.unscheduled(func), *options)):
        return transform.FoldConstant()(mod)


def _with_fusion_kinds(mod: Module) -> Module:
    """TVM ends a kernel at each reduction. Passed off as injective, those of a norm stay in one kernel."""
    for name, func in mod.functions_items():
        if not isinstance(func, tirx.PrimFunc):
            continue
        is_apart = is_scheduled(func) or scans.OPERATOR in func.attrs
        if is_apart or _reduces_rows(func):
            mod[name] = func.with_attr("op_pattern", OPAQUE if is_apart else INJECTIVE)
    return mod


def _reduces_rows(func: PrimFunc) -> bool:
    """Over the last axis alone, which it keeps so that the result can be broadcast back."""
    shapes = [list(param.shape) for param in func.params if tirx.is_buffer_var(param)]
    if len(shapes) != 2 or not all(shapes) or getattr(shapes[1][-1], "value", None) != 1:
        return False
    return _reduces(func) and same(shapes[0][:-1], shapes[1][:-1])


def _reduces(func: PrimFunc) -> bool:
    return any(block.init is not None for block in find(func.body, s_tir.SBlock))
