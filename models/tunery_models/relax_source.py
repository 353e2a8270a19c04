"""A Relax module as its own peer: each operator is a kernel by itself, with no schedule."""

import functools
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import ir, relax, tirx

from tunery_core.errors import BadInput
from tunery_core.ir import find
from tunery_core.nodes import Expr, PrimFunc
from tunery_core.tensors import Array
from tunery_models import indices
from tunery_models.checking.noisy_kernel import NoisyKernel
from tunery_models.gpu_kernels import without_gpu_kernels
from tunery_models.graph import Module, bindings, op_name, relax_functions, rewriting
from tunery_models.lowering import decomposed, last_line
from tunery_models.running import Executable, local_target, on_this_cpu
from tunery_models.source import Noise, Source


class RelaxSource(Source):
    peer = "the module as it was given"
    front_end = "relax"

    def __init__(self, mod: Module, entry: str) -> None:
        self._module, self.entry = mod, entry
        self._kernels: dict[str, NoisyKernel] = {}

    @property
    def module(self) -> Module:
        return self._module

    @property
    def operators(self) -> list[str]:
        return [f"{_name(binding.value)} ({binding.var.name})" for binding in self._bindings]

    def run(self, arguments: Sequence[Any], noise: Noise | None = None) -> list[Array]:
        def after_each(name: str, operands: Sequence[Any]) -> None:
            if noise and name in self._functions:
                if name not in self._kernels:
                    self._kernels[name] = NoisyKernel(self._functions[name])
                self._kernels[name].perturb(operands, noise)

        return self._built.run(self.entry, arguments, after_each)

    def until(self, count: int) -> Source:
        func, kept = self._in_order, self._bindings[:count]
        later = [*(binding.value for binding in self._bindings[count:]), func.body.body]
        needed = {var for value in later for var in find(value, ir.Var)}
        outputs = relax.Tuple([binding.var for binding in kept if binding.var in needed])
        kind = relax.TupleType([relax.AnyType()] * len(outputs))
        body = relax.SeqExpr([relax.BindingBlock(kept)], outputs)
        mod = self._module.clone()
        mod[self.entry] = relax.Function(func.params, body, kind, func.is_pure, func.attrs)
        steps = [relax.transform.Normalize(), relax.transform.DeadCodeElimination()]
        return RelaxSource(tvm.transform.Sequential(steps)(mod), self.entry)

    @functools.cached_property
    def _in_order(self) -> Any:
        """The entry with no dataflow block, so that any variable may be an output."""
        return relax.transform.ToNonDataflow()(self._module)[self.entry]

    @property
    def _bindings(self) -> list[Any]:
        return [binding for block in self._in_order.body.blocks for binding in block.bindings]

    @functools.cached_property
    def _legalized(self) -> Module:
        """With no rewrite but those that give an index its meaning."""
        steps = [
            relax.transform.ConvertToDataflow(1),
            relax.transform.CanonicalizeBindings(),
            rewriting(*indices.RULES),
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            relax.transform.LegalizeOps(),
        ]
        mod = without_gpu_kernels(self._module).clone()
        calls = (binding.value for _, func in relax_functions(mod) for binding in bindings(func))
        # TVM's build takes this operator in no other form.
        if any(op_name(call) == "tensor_to_shape" for call in calls):
            mod = decomposed(mod)
        with local_target():
            return tvm.transform.Sequential(steps)(mod)

    @functools.cached_property
    def _functions(self) -> dict[str, PrimFunc]:
        functions = self._legalized.functions_items()
        return {str(name.name_hint): func for name, func in functions if isinstance(func, tirx.PrimFunc)}

    @functools.cached_property
    def _built(self) -> Executable:
        try:
            return on_this_cpu(self._legalized)
        except Exception as error:
            cause = f"the model can't be checked: TVM can't build it for this CPU: {last_line(error)}"
            raise BadInput(cause) from error


def entries(mod: Module) -> list[str]:
    """The functions that a caller can reach, `main` first and those like `_initialize_effect` last."""
    functions = relax_functions(mod)
    public = [name for name, func in functions if "global_symbol" in func.attrs]
    names = (str(name.name_hint) for name in public or [name for name, _ in functions])
    return sorted(names, key=lambda name: (name != "main", name.startswith("_"), name))


def _name(value: Expr) -> str:
    op = op_name(value)
    if op and op.startswith("call_tir"):
        return str(value.args[0].name_hint)
    return op or type(value).__name__
