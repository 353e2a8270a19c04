"""Moves each attention into a Relax function of its own, which carries the one kernel that can replace it.

The function's body is lowered like any other, and is what runs if the attention is kept apart.
"""

from collections.abc import Collection, Mapping
from typing import Any

import tvm_ffi
from tvm import ir, relax

from tunery_core.ir import same
from tunery_core.nodes import Expr
from tunery_models import bands
from tunery_models.attention_kernel import kernel_of
from tunery_models.graph import Module, operands, relax_functions, renamed
from tunery_models.inlining import inlined
from tunery_models.regions import Dataflow, Region

_KERNEL = "tunery.attention"


def outlined(mod: Module) -> Module:
    outliner = _Outliner(mod.clone())
    for name, func in relax_functions(mod):
        if "Primitive" not in func.attrs and "Codegen" not in func.attrs:
            outliner.module[name] = _with_body(func, outliner.changed(func.body))
    return relax.transform.DeadCodeElimination()(outliner.module) if outliner.has_found else mod


def is_attention(func: Any) -> bool:
    return isinstance(func, relax.Function) and _KERNEL in func.attrs


def as_kernels(mod: Module, apart: Collection[str]) -> Module:
    """Each attention gives way to its kernel, which takes its name; or to its steps, if it is `apart`."""
    mod, bodies = mod.clone(), {}
    for name, func in relax_functions(mod):
        if is_attention(func):
            del mod[name]
            bodies[name] = func if name.name_hint in apart else _calling(mod, str(name.name_hint), func)
    return inlined(mod, bodies)


def _calling(mod: Module, name: str, func: Any) -> Any:
    builder = relax.BlockBuilder()
    callee = builder.add_func(func.attrs[_KERNEL], name)
    mod[callee] = builder.get()[callee]
    tensors = [param for param in func.params if isinstance(param.ty, relax.TensorType)]
    sizes = [size for param in func.params[len(tensors) :] for size in param.ty.values]
    result = relax.Var("attention", func.ret_ty)
    call = builder.normalize(relax.call_tir(callee, [*tensors, *sizes], func.ret_ty))
    return _with_body(func, relax.SeqExpr([relax.DataflowBlock([relax.VarBinding(result, call)])], result))


def _with_body(func: Any, body: Expr) -> Any:
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)


class _Outliner:
    def __init__(self, mod: Module) -> None:
        self.module, self.has_found = mod, False
        # By their hashes. Layers repeat, and the recogniser is asked only once about each.
        self._asked: dict[int, list[tuple[Any, Expr | None]]] = {}

    def changed(self, body: Expr) -> Expr:
        blocks = [self._block(block) for block in body.blocks]
        return relax.BlockBuilder(self.module).normalize(relax.SeqExpr(blocks, body.body))

    def _block(self, block: Any) -> Any:
        if not isinstance(block, relax.DataflowBlock):
            return relax.BindingBlock([self._branches(binding) for binding in block.bindings])
        flow, calls, taken = Dataflow(self.module, block), {}, set[Expr]()
        for first in flow.values:
            for region in flow.candidates(first) if first not in taken else ():
                func, arguments = _function(flow.values, region)
                if callee := self._accepted(func):
                    flow.rebind(region[-1], call := ir.Call(callee, arguments))
                    calls[region[-1]] = relax.VarBinding(region[-1], call)
                    taken.update(region)
                    break
        return relax.DataflowBlock([calls.get(binding.var, binding) for binding in block.bindings])

    def _branches(self, binding: Any) -> Any:
        if not isinstance(choice := binding.value, relax.If):
            return binding
        branches = map(self.changed, (choice.true_branch, choice.false_branch))
        return relax.VarBinding(binding.var, relax.If(choice.cond, *branches))

    def _accepted(self, func: Any) -> Expr | None:
        alike = self._asked.setdefault(tvm_ffi.structural_hash(func), [])
        for other, callee in alike:
            if same(func, other):
                return callee
        callee = None
        if (kernel := kernel_of(self.module, func)) is not None:
            builder = relax.BlockBuilder(self.module)
            callee = builder.add_func(func.with_attr(_KERNEL, kernel), "fused_attention")
            self.module[callee], self.has_found = builder.get()[callee], True
        alike.append((func, callee))
        return callee


def _function(values: Mapping[Expr, Expr], region: Region) -> tuple[Any, list[Expr]]:
    """With the arguments to call it with. The last gives any size that no tensor's shape does."""
    inside = set(region)
    needed = dict.fromkeys(x for var in region for x in operands(values[var]) if x not in inside)
    arguments = [x for x in needed if not (isinstance(x, ir.GenericConst) and bands.band_of(x))]
    new = {x: relax.Var(f"x{number}", x.ty) for number, x in enumerate(arguments)}
    params, steps = list(new.values()), []
    for var in region:
        new[var] = (relax.Var if var.same_as(region[-1]) else relax.DataflowVar)(var.name, var.ty)
        steps.append(relax.VarBinding(new[var], renamed(values[var], new)))
    result = new[region[-1]]
    body = relax.SeqExpr([relax.DataflowBlock(steps)], result)
    if sizes := list(relax.analysis.free_symbolic_vars(relax.Function(params, body, result.ty))):
        sizes.sort(key=lambda size: str(size.name))
        params.append(relax.Var("sizes", relax.ShapeType(sizes)))
        arguments.append(relax.ShapeExpr(sizes))
    return relax.utils.copy_with_new_vars(relax.Function(params, body, result.ty)), arguments
